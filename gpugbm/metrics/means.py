"""Metrics that are a weighted mean over rows. Most rows' values come from an objective's `loss`."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from gpugbm.data.exact_sums import QueuedSums
from gpugbm.metrics.base import EvalData
from gpugbm.objectives.squared_error import SquaredErrorLoss
from gpugbm_kernels.device import Array, Device

# Takes the targets and the predictions, and returns a value for each row: float64 [target, row].
# It must not wait for the device.
PerRowMetric = Callable[[Array, Array, Device], Array]


class Mean:
    """An evaluator of a per-row metric's weighted mean, over the targets and all ranks' rows.

    Unlike other evaluators it also comes in steps, so that a round needs only one wait.
    """

    def __init__(self, metric: PerRowMetric, data: EvalData, n_sums: int = 1) -> None:
        self._metric, self._data = metric, data
        self._total_weight = data.info.total_weight(data.collective)
        self._sums = QueuedSums(n_sums, data.info.n_global_rows, data.device, data.collective)

    def __call__(self, predicted: Array) -> float:
        self.queue(predicted)
        self.fetch()
        self._data.device.wait()
        return self.read()

    def queue(self, predicted: Array) -> None:
        """Queue the work on the device. This can be recorded."""
        info = self._data.info
        values = self._to_sum(self._metric(info.target, predicted, self._data.device))
        self._sums.queue(values if info.weight is None else values * info.weight)

    def fetch(self) -> None:
        """Queue the result's copy to the host. This cannot."""
        self._sums.fetch()

    def read(self) -> float:
        """The value, once the device has been waited for."""
        return self._sums.read()[0] / (self._total_weight * len(self._data.info.target))

    def _to_sum(self, values: Array) -> Array:
        return values if len(values) == 1 else reduce(self._data.device.xp.add, values)[None]


class RootMeanSquaredError(Mean):
    """Several targets give the mean of their RMSEs, as in scikit-learn."""

    def __init__(self, data: EvalData) -> None:
        super().__init__(SquaredErrorLoss().loss, data, n_sums=len(data.info.target))

    def read(self) -> float:
        totals = self._sums.read()
        return math.fsum(math.sqrt(one / self._total_weight) for one in totals) / len(totals)

    def _to_sum(self, values: Array) -> Array:
        return values


def is_correct(target: Array, predicted: Array, device: Device) -> Array:
    return (_predicted_class(predicted) == target).astype(np.float64)


def is_wrong(target: Array, predicted: Array, device: Device) -> Array:
    return (_predicted_class(predicted) != target).astype(np.float64)


def _predicted_class(probabilities: Array) -> Array:
    return probabilities > 0.5 if len(probabilities) == 1 else probabilities.argmax(axis=0)
