"""Metrics that are a weighted mean over rows. Most rows' values come from an objective's `loss`."""

import math
from collections.abc import Callable

import numpy as np

from gpugbm.metrics.base import EvalData, Evaluator
from gpugbm.objectives.squared_error import SquaredErrorLoss
from gpugbm_kernels.device import Array, Device

# Takes the targets and the predictions, and returns a value for each row: float64 [target, row].
PerRowMetric = Callable[[Array, Array, Device], Array]


def mean_of(metric: PerRowMetric, data: EvalData) -> Evaluator:
    """An evaluator of the weighted mean of a per-row metric, over all ranks' rows."""
    return lambda predicted: data.mean(metric(data.info.target, predicted, data.device))


def root_mean_squared_error(data: EvalData) -> Evaluator:
    """An evaluator of the RMSE. Several targets give the mean of theirs, as in scikit-learn."""

    def evaluate(predicted: Array) -> float:
        squares = SquaredErrorLoss().loss(data.info.target, predicted, data.device)
        return math.fsum(math.sqrt(data.mean(one[None])) for one in squares) / len(squares)

    return evaluate


def is_correct(target: Array, predicted: Array, device: Device) -> Array:
    return (_predicted_class(predicted) == target).astype(np.float64)


def is_wrong(target: Array, predicted: Array, device: Device) -> Array:
    return (_predicted_class(predicted) != target).astype(np.float64)


def _predicted_class(probabilities: Array) -> Array:
    return probabilities > 0.5 if len(probabilities) == 1 else probabilities.argmax(axis=0)
