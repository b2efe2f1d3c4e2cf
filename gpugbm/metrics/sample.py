"""What a metric is given, and what it is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.shard import Shard
from gpugbm.data.sums import exact_sum
from gpugbm_kernels.device import Array, Device


class Sample:
    """One rank's rows of an eval set. Every rank must use it in the same way at the same time."""

    def __init__(self, name: str, shard: Shard, device: Device, collective: Collective) -> None:
        self.name, self.shard, self.device, self.collective = name, shard, device, collective
        self.target = device.asarray(shard.target)
        self.weight = None if shard.weight is None else device.asarray(shard.weight)
        self._total_weight = (
            shard.n_global_rows if self.weight is None else exact_sum(self.weight, collective)
        )

    def mean(self, values: Array) -> float:
        """The weighted mean of float64 [n_targets, n_rows] over all ranks."""
        per_row = reduce(self.device.xp.add, values)
        weighted = per_row if self.weight is None else per_row * self.weight
        return exact_sum(weighted, self.collective) / (self._total_weight * len(values))

    def gather(self, values: Array) -> Array:
        """All ranks' float64 [k, n_rows], in the order of all rows, on every rank."""
        if self.collective.size == 1 and len(self.shard.tables) == 1:
            return values
        whole = self.device.xp.zeros((len(values), self.shard.n_global_rows))
        start = 0
        for first, table in zip(self.shard.first_rows, self.shard.tables, strict=True):
            whole[:, first : first + table.n_rows] = values[:, start : start + table.n_rows]
            start += table.n_rows
        self.collective.allreduce(whole.view(np.int64))  # bits plus zeros are those bits
        return whole

    def gather_truth(self) -> tuple[Array, Array | None]:
        """The targets and the weights of all rows."""
        weight = None if self.weight is None else self.gather(self.weight[None])[0]
        return self.gather(self.target), weight


# Takes predictions on the target's scale, float64 [n_outputs, n_rows]. A collective call.
Scorer = Callable[[Array], float]


@dataclass(frozen=True)
class Measure:
    """A metric, built in or the user's."""

    prepare: Callable[[Sample], Scorer]  # does once what need not be done in every round
    greater_is_better: bool = False
    needs_calibration: bool = False  # it judges probabilities, and not only their order
