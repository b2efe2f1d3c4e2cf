"""A digest of the data, by which a resumed fit knows that it has the same."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import narwhals as nw
import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.binning import Binning
from gpugbm.data.counting import line_of_entries
from gpugbm.data.row_hashes import fold_bins, fold_values
from gpugbm.data.shard import Shard
from gpugbm.data.tables.base import ALL
from gpugbm.job import Job
from gpugbm.training.constraints import monotone_directions
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import BinnedMatrix

_BLOCK_ENTRIES = 1 << 22


def digest_data(
    job: Job,
    shard: Shard,
    eval_shards: Sequence[Shard],
    binning: Binning,
    bins: BinnedMatrix,
    device: Device,
    collective: Collective,
) -> str:
    """Covers what decides the model and its scores; not how rows are partitioned or bins stored."""
    hashes = _hash_rows(shard, device)
    fold_bins(hashes, binning, bins, device)
    totals = [np.array([int(hashes.sum())])]
    for one in eval_shards:
        if job.has_checkpoints:  # whether a frame is read as entries depends on its partitioning
            one = replace(one, tables=tuple(table.as_given() for table in one.tables))
        hashes = _hash_rows(one, device)
        totals.append(int(hashes.sum()) + _hash_features(hashes, one, device))
    digest = hashlib.sha256(collective.allreduce(np.concatenate(totals)).tobytes())
    *_, places = binning.list_bins()
    digest.update(binning.edges[places].tobytes())
    classes = None if shard.classes is None else shard.classes.tolist()
    digest.update(ascii((shard.schema.to_document(), classes)).encode())
    # A checkpoint's name covers the values of a series, but not the labels that may reorder them.
    if nw.dependencies.is_pandas_like_series(constraints := job.params.monotone_constraints):
        directions = monotone_directions(constraints, shard.schema).tolist()
        digest.update(b"" if directions == constraints.tolist() else str(directions).encode())
    return digest.hexdigest()


def have_same_rows(one: Shard, other: Shard, device: Device, collective: Collective) -> bool:
    """Whether two sets hold the same targets and features, in any order. A collective call."""

    def total(shard: Shard, with_features: bool) -> int:
        hashes = device.xp.zeros(shard.n_rows, np.int64)
        fold_values(hashes, shard.target, device)
        mine = _hash_features(hashes, shard, device) if with_features else [int(hashes.sum())]
        return collective.allreduce(np.array(mine, np.int64)).item()

    # The features, which take longest, are read only if all else agrees.
    return one.n_global_rows == other.n_global_rows and all(
        total(one, with_features) == total(other, with_features) for with_features in (False, True)
    )


def _hash_rows(shard: Shard, device: Device) -> Array:
    hashes = shard.row_numbers(device.xp)
    for values in (shard.target, shard.weight, shard.base_margin, shard.qid):
        if values is not None:
            fold_values(hashes, values, device)
    return hashes


def _hash_features(row_hashes: Array, shard: Shard, device: Device) -> np.ndarray:
    """An eval set has no bins, so its values count: a dense row whole, a sparse one by entries."""
    xp, total, first = device.xp, np.zeros(1, np.int64), 0
    for table in shard.tables:
        for rows in table.row_blocks(_BLOCK_ENTRIES):
            hashes = row_hashes[first + rows.start : first + rows.stop].copy()
            if table.is_sparse:
                starts, columns, values = map(device.asarray, table.csr(rows))
                hashes = hashes[line_of_entries(starts, len(values))]
                block = xp.stack([columns.astype(np.float64), values.astype(np.float64)], axis=1)
            else:
                block = device.asarray(table.dense(rows, ALL))
            cells = xp.empty(block.shape)
            cells[...] = block
            xp.copyto(cells.view(np.int64), -1, where=xp.isnan(cells))  # NaNs' bits vary
            device.mix_row_hashes(hashes, cells.view(np.uint32))
            total += int(hashes.sum())
        first += table.n_rows
    return total
