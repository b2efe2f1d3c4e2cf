"""Metrics that are a weighted mean over rows. Most rows' values come from an objective's `loss`."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from gpugbm.data.exact_sums import QueuedSums
from gpugbm.metrics.base import EvalData
from gpugbm_kernels.device import Array, Device

# Takes the targets and the predictions, and returns float64 [line, row]: usually a line for each
# target, or for each level of several quantiles. It must not wait for the device.
PerRowMetric = Callable[[Array, Array, Device], Array]

# A model may predict -1 or less in some round. That must count as a large error and not as NaN.
_LEAST_LOGGED_PREDICTION = -1.0 + 1e-6


class Mean:
    """An evaluator of a per-row metric's weighted mean, over its lines and all ranks' rows.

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
        values = self._metric(info.target, predicted, self._data.device)
        self._n_lines, values = len(values), self._to_sum(values)
        self._sums.queue(values if info.weight is None else values * info.weight)

    def fetch(self) -> None:
        """Queue the result's copy to the host. Unlike `queue`, this cannot be recorded."""
        self._sums.fetch()

    def read(self) -> float:
        """The value, once the device has been waited for."""
        return self._sums.read()[0] / (self._total_weight * self._n_lines)

    def _to_sum(self, values: Array) -> Array:
        return values if len(values) == 1 else reduce(self._data.device.xp.add, values)[None]


class RootMean(Mean):
    """The root of a mean. Several targets give the mean of their roots, as in scikit-learn."""

    def __init__(self, metric: PerRowMetric, data: EvalData) -> None:
        super().__init__(metric, data, n_sums=len(data.info.target))

    def read(self) -> float:
        totals = self._sums.read()
        return math.fsum(math.sqrt(one / self._total_weight) for one in totals) / len(totals)

    def _to_sum(self, values: Array) -> Array:
        return values


def relative_error(target: Array, predicted: Array, device: Device) -> Array:
    return abs((predicted - target) / target)


def check_nonzero(target: Array) -> None:
    if bool((target == 0).any()):
        raise ValueError(
            "It divides by the target, but y holds 0. Give such rows the weight 0, or use 'mae'."
        )


def squared_log_error(target: Array, predicted: Array, device: Device) -> Array:
    predicted = device.xp.maximum(predicted, _LEAST_LOGGED_PREDICTION)
    error = _log1p(predicted, device) - _log1p(target, device)
    error *= error
    return error


def check_above_minus_one(target: Array) -> None:
    if target.size and (least := float(target.min())) <= -1:
        raise ValueError(f"It takes log(1 + y), so targets must be above -1; y holds {least}.")


def _log1p(values: Array, device: Device) -> Array:
    """log(1 + values). The second term restores what the sum rounds away from a tiny value."""
    rounded = 1.0 + values
    return device.log(rounded) + (values - (rounded - 1.0)) / rounded


def is_correct(target: Array, predicted: Array, device: Device) -> Array:
    return _is_right(target, predicted, device).astype(np.float64)


def is_wrong(target: Array, predicted: Array, device: Device) -> Array:
    return (~_is_right(target, predicted, device)).astype(np.float64)


def _is_right(target: Array, probabilities: Array, device: Device) -> Array:
    """bool [1, row]. A row with several labels is right only if all are, as in scikit-learn."""
    if len(probabilities) > len(target):  # There is one for each class.
        return probabilities.argmax(axis=0) == target
    return reduce(device.xp.logical_and, (probabilities > 0.5) == target)[None]
