"""A rank's rows divided into folds, which are sets of rows over one binned matrix.

No held-out label may reach a fold's trees. Zero gradients are not enough for that, since labels
also decide the base score, class weights, refitted leaves and more. So whatever reads labels is
given `Folds.training_info`, which has no other rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.meta_info import MetaInfo
from gpugbm_kernels.device import Array, Device, to_host


class HeldOut(NamedTuple):
    """One fold's held-out rows."""

    rows: Array  # int32, ascending
    info: MetaInfo  # of these rows alone, with the weights that their metrics use


@dataclass(frozen=True, eq=False)
class Folds:
    """The arrays are on the device. A fit that holds nothing out has one fold of all rows."""

    infos: tuple[MetaInfo, ...]  # of all rows, with the weights that each fold trains with
    is_training: Array  # uint8 [fold, row], as in `RowBuffers`
    held_out: tuple[HeldOut, ...] = ()

    @classmethod
    def of_all_rows(cls, info: MetaInfo, device: Device) -> Self:
        return cls((info,), device.xp.empty((1, 0), np.uint8))

    def __len__(self) -> int:
        return len(self.infos)

    def first(self) -> Self:
        return type(self)(self.infos[:1], self.is_training[:1], self.held_out[:1])

    def training_rows(self, fold: int, device: Device) -> Array | None:
        """The rows that a fold trains on, as ascending int32; None if nothing is held out."""
        if not self.held_out:
            return None
        return device.xp.flatnonzero(self.is_training[fold]).astype(np.int32)

    def training_info(self, fold: int, device: Device, collective: Collective) -> MetaInfo:
        """A copy of what is known of a fold's training rows. All ranks must call this together."""
        rows, info = self.training_rows(fold, device), self.infos[fold]
        return info if rows is None else select_info(info, rows, device, collective)

    def training_infos(self, device: Device, collective: Collective) -> Iterator[MetaInfo]:
        """Each fold's `training_info`, made one at a time."""
        return (self.training_info(fold, device, collective) for fold in range(len(self)))


def select_info(info: MetaInfo, rows: Array, device: Device, collective: Collective) -> MetaInfo:
    """The info of some ascending rows, numbered as if no rank had any others.

    All ranks must call this together.
    """
    ends = device.asarray(np.cumsum([0, *map(len, info.row_ranges)]))
    counts = np.diff(to_host(device.xp.searchsorted(rows, ends))).tolist()
    # A partition is known by its first row's old number, which also orders it among all ranks'.
    mine = [(old.start, count) for old, count in zip(info.row_ranges, counts, strict=True) if count]
    ranges, n_global_rows = {}, 0
    for start, count in sorted(one for of_rank in collective.allgather(mine) for one in of_rank):
        ranges[start] = range(n_global_rows, n_global_rows + count)
        n_global_rows += count

    def take(values: Array | None) -> Array | None:
        return None if values is None else device.asarray(values).take(rows, axis=-1)

    target, weight, margin, qid = map(take, (info.target, info.weight, info.base_margin, info.qid))
    row_ranges = tuple(ranges[start] for start, _ in mine)
    selected = MetaInfo(target, weight, margin, qid, info.classes, row_ranges, n_global_rows)
    return selected.with_outputs(info.n_outputs)


def spread(values: Array, rows: Array | None, n_rows: int, filler: float, device: Device) -> Array:
    """Undo a selection: the values of `rows` in their places among all rows, `filler` elsewhere."""
    if rows is None:
        return values
    whole = device.xp.full(n_rows, filler, values.dtype)
    whole[rows] = values
    return whole
