"""Metrics that are a mean over rows, defined as in scikit-learn.

Each array operation rounds once, so the two devices agree.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gpugbm.metrics.sample import Sample, Scorer
from gpugbm_kernels.device import Array, Device

Loss = Callable[[Device, Array, Array], Array]  # of the target and the prediction

_EPSILON = float(np.finfo(np.float64).eps)
_TINY = float(np.finfo(np.float64).tiny)


def mean_of(loss: Loss, sample: Sample) -> Scorer:
    return lambda predicted: sample.mean(loss(sample.device, sample.target, predicted))


def root_mean_squared_error(sample: Sample) -> Scorer:
    """With several targets, the mean of each one's."""

    def score(predicted: Array) -> float:
        squares = squared_error(sample.device, sample.target, predicted)
        return math.fsum(math.sqrt(sample.mean(row[None])) for row in squares) / len(squares)

    return score


def squared_error(device: Device, target: Array, predicted: Array) -> Array:
    error = predicted - target
    error *= error
    return error


def absolute_error(device: Device, target: Array, predicted: Array) -> Array:
    return abs(predicted - target)


def pinball(quantile: float, device: Device, target: Array, predicted: Array) -> Array:
    excess = target - predicted
    return device.xp.maximum(quantile * excess, (quantile - 1.0) * excess)


def huber(delta: float, device: Device, target: Array, predicted: Array) -> Array:
    error = abs(predicted - target)
    within = device.xp.minimum(error, delta)
    return within * (error - 0.5 * within)


def tweedie_deviance(power: float, device: Device, target: Array, predicted: Array) -> Array:
    """Poisson's at a power of 1, and gamma's at 2."""
    log_target = device.log(device.xp.maximum(target, _TINY))  # a zero only ever multiplies it
    log_predicted = device.log(predicted)
    if power == 1:
        return 2.0 * (target * (log_target - log_predicted) - target + predicted)
    if power == 2:
        return 2.0 * (log_predicted - log_target + target / predicted - 1.0)
    one, two = 1.0 - power, 2.0 - power
    best = target * device.exp(one * log_target) / (one * two)
    return 2.0 * (best + device.exp(one * log_predicted) * (predicted / two - target / one))


def log_loss(device: Device, target: Array, predicted: Array) -> Array:
    xp = device.xp
    if len(predicted) == 1:
        of_label = abs(predicted - (1.0 - target))
    else:
        of_label = predicted[target.astype(np.intp), xp.arange(target.size)]
    return -device.log(xp.clip(of_label, _EPSILON, 1.0 - _EPSILON))


def _is_predicted(wanted: bool, device: Device, target: Array, predicted: Array) -> Array:
    label = predicted > 0.5 if len(predicted) == 1 else predicted.argmax(axis=0)
    return ((label == target) == wanted).astype(np.float64)


is_right = partial(_is_predicted, True)
is_wrong = partial(_is_predicted, False)
