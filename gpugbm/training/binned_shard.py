"""One rank's part of a `Dataset`: rows that are binned before any fit, and then serve many.

It is the part of `prepare` that needs no task. What is left for each fit is to read the targets.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpugbm.backend import wait_for_all_streams
from gpugbm.collective import Collective
from gpugbm.data.bin_layout import BinLayout, lay_out_bins
from gpugbm.data.binned_matrix import move_bins
from gpugbm.data.cuts import find_cuts
from gpugbm.data.partition import Partition
from gpugbm.data.schema import Schema
from gpugbm.data.shard import gather_mismatches, read_shard_without_task
from gpugbm.notices import Notice
from gpugbm.params import Params
from gpugbm.training.data_digest import digest_data, hash_binned_rows
from gpugbm.training.dataset import BinnedDataset
from gpugbm.training.memory import check_memory, tree_bytes
from gpugbm.training.upload import UploadedTables
from gpugbm_kernels.device import Device, is_on_gpu
from gpugbm_kernels.layout import BinnedMatrix


@dataclass(frozen=True)
class BinnedSummary:
    """What the client is told of a `Dataset`, so that it can check a fit without any rows."""

    schema: Schema
    layout: BinLayout
    n_given_rows: int  # over all ranks, with those of weight zero


class BinnedShard:
    """It shares no memory with the partitions. All ranks must make theirs together.

    Of `params`, only `max_bin`, `categorical_features` and `monotone_constraints` count.
    """

    def __init__(
        self,
        partitions: Sequence[Partition],
        params: Params,
        device: Device,
        collective: Collective,
    ) -> None:
        self.notices: list[Notice] = []  # about the columns; each fit shows them, as on raw data
        shard, self.targets = read_shard_without_task(partitions, params, collective, self.notices)
        self.schema, self.info = schema, info = shard.schema, shard.info  # without targets
        uploaded = UploadedTables(shard.tables, info.weight is not None, device)
        cuts = find_cuts(
            uploaded.tables, info, schema.n_features, params.max_bin, device, collective
        )
        self.layout = lay_out_bins(cuts, schema, info.n_global_rows)
        self.n_nonzero = cuts.n_nonzero
        is_numeric = self.layout.features["categorical"] == 0
        self.has_cuts_by_weight = bool(cuts.is_by_weight[is_numeric].any())

        needs = tree_bytes(params, info, cuts.n_nonzero, self.layout, device, collective)
        uploaded.make_room(needs["bins"])
        check_memory({"bins": needs["bins"]}, device)
        self._bins = uploaded.bin_rows(self.layout)
        self.mismatches = gather_mismatches(shard.tables, collective)
        n_given_rows = sum(collective.allgather(self.targets.n_rows))
        self.summary = BinnedSummary(schema, self.layout, n_given_rows)
        self._row_hashes: dict[str, int] = {}
        wait_for_all_streams(device)  # A fit may run on another thread, and so on another stream.

    def digest(self, device: Device, collective: Collective) -> str:
        """Of all that fits read from all ranks' shards, to compare two binnings of the data."""
        info = self.info
        columns = (self.targets.identify(), info.positions(), info.groups, info.folds)
        info = replace(info, target=np.vstack([one for one in columns if one is not None]))
        dataset = BinnedDataset(self.schema, info, self.layout, self._bins, self.mismatches)
        return digest_data(Params(), dataset, [], device, collective)

    def is_on(self, device: Device) -> bool:
        return is_on_gpu(self._bins.by_row) == (device.kind == "cuda")

    def bins_on(self, device: Device) -> BinnedMatrix:
        """The bins. If they must move for that, they stay on this device for the next fit."""
        bins = self._bins  # read once, since a fit on another thread may move them meanwhile
        if is_on_gpu(bins.by_row) != (device.kind == "cuda"):
            bins = move_bins(bins, device)
            wait_for_all_streams(device)
            self._bins = bins
        return bins

    def with_row_hash(
        self, dataset: BinnedDataset, class_weight: Any, device: Device
    ) -> BinnedDataset:
        """Add this rank's term in the digest, which is cached by all that it can depend on."""
        classes = dataset.info.classes
        key = ascii(None if classes is None else (classes.tolist(), class_weight))
        if key not in self._row_hashes:
            self._row_hashes[key] = hash_binned_rows(dataset, device)
        return replace(dataset, row_hash=self._row_hashes[key])
