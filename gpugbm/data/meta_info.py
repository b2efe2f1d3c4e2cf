"""What a rank knows of its rows besides their features: targets, weights, margins and queries."""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import apply_mask, concatenate_rows, count_codes
from gpugbm.data.exact_sums import exact_sum, integer_weights
from gpugbm.data.quantiles import from_keys, to_keys
from gpugbm.data.selection import select_quantiles
from gpugbm.params import Task
from gpugbm_kernels.device import Array, Device, to_host

# How y is read: as its task usually has it, or as a lower and an upper bound on a time.
TargetKind = Task | Literal["bounds"]


class GivenRows(NamedTuple):
    """Where a partition lies among all rows as the user gave them, whatever their weight."""

    rows: range
    row_mask: np.ndarray | None  # bool [row]: those of nonzero weight; None if all are


@dataclass(frozen=True, eq=False)
class MetaInfo:
    """Named as in XGBoost. It covers only the rows of nonzero weight, partition after partition.

    The arrays are contiguous, may lie on either device, and share no memory with the user's. One
    that is None is None on all ranks. A method that takes a `collective` covers all ranks' rows, so
    they must call it together.
    """

    target: Array  # float64 [target, row]; for a classifier, positions in `classes`
    weight: Array | None  # float64 [row]; includes class weights, except in an eval set
    base_margin: Array | None  # float64 [output, row]
    qid: Array | None  # int64 [row]; a query has the same number on all ranks
    classes: np.ndarray | None  # With several labels, these are the two values of each: 0 and 1.
    # Where each of this rank's partitions lies among the rows of all ranks, in the user's order.
    row_ranges: tuple[range, ...]
    n_global_rows: int
    groups: np.ndarray | None = None  # int64 [row], on the host; numbered as `qid` is
    folds: np.ndarray | None = None  # int64 [row], on the host; -1 is in no fold
    given_rows: tuple[GivenRows, ...] = ()  # of the same partitions as `row_ranges`
    n_outputs: int = 0  # raw scores per row; 0 until the objective has counted them

    @property
    def n_rows(self) -> int:
        return self.target.shape[1]

    @property
    def n_classes(self) -> int | None:
        return None if self.classes is None else len(self.classes)

    @property
    def is_multilabel(self) -> bool:
        return self.classes is not None and len(self.target) > 1

    def with_outputs(self, n_outputs: int) -> "MetaInfo":
        """For a model with so many raw scores per row. Raises unless any margin has as many."""
        if self.base_margin is not None and (width := len(self.base_margin)) != n_outputs:
            raise ValueError(
                f"base_margin has {width} column(s), but the model has {n_outputs} output(s)."
            )
        return replace(self, n_outputs=n_outputs)

    def on(self, device: Device) -> "MetaInfo":
        """With the arrays that every round reads, the targets and weights, on a device."""
        weight = None if self.weight is None else device.asarray(self.weight)
        return replace(self, target=device.asarray(self.target), weight=weight)

    def weight_or_empty(self, device: Device) -> Array:
        """The weights as kernels take them, with an empty array in place of None."""
        return device.xp.empty(0) if self.weight is None else self.weight

    def row_numbers(self, xp: ModuleType = np) -> Array:
        """Each row's number among the rows of all ranks, which no partitioning changes."""
        numbers, done = xp.arange(self.n_rows, dtype=np.int64), 0
        for rows in self.row_ranges:
            numbers[done : done + len(rows)] += rows.start - done
            done += len(rows)
        return numbers

    def positions(self) -> np.ndarray:
        """As `row_numbers`, but counting the rows of weight zero too: int64 [row], on the host."""
        kept = [
            apply_mask(np.arange(rows.start, rows.stop), mask) for rows, mask in self.given_rows
        ]
        return concatenate_rows(kept, np.empty(0, np.int64))

    def total_weight(self, collective: Collective) -> float:
        return self.n_global_rows if self.weight is None else exact_sum(self.weight, collective)

    def target_means(self, collective: Collective) -> np.ndarray:
        """The weighted mean of each target."""
        weighted = self.target if self.weight is None else self.target * self.weight
        totals = np.array([exact_sum(values, collective) for values in weighted])
        return totals / self.total_weight(collective)

    def target_quantiles(self, level: float, device: Device, collective: Collective) -> np.ndarray:
        """The weighted quantile of each target."""
        weights, found = integer_weights(self.weight, collective), []
        for values in self.target:
            keys, one_group = to_keys(values, device), device.xp.zeros(self.n_rows, np.int32)
            key = select_quantiles(
                keys, one_group, 1, weights, level, self.n_global_rows, device, collective
            )
            found.append(from_keys(to_host(key)))
        return np.concatenate(found)

    def class_totals(self, device: Device, collective: Collective) -> np.ndarray:
        """Each class's total weight, as int64 in an arbitrary unit, so only ratios have meaning."""
        assert self.classes is not None and not self.is_multilabel
        xp, weights = device.xp, integer_weights(self.weight, collective)
        codes = self.target[0].astype(np.intp)
        if weights is None:
            return collective.allreduce(count_codes(codes, len(self.classes)))
        totals = xp.zeros(len(self.classes), np.uint64)  # CuPy has no atomic sum of int64.
        xp.add.at(totals, codes, weights.view(np.uint64))
        return to_host(collective.allreduce(totals.view(np.int64)))
