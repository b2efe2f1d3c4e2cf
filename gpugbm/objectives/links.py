"""Link functions: how a model's raw scores relate to its predictions on the target's scale."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpugbm_kernels.cpu import elementwise
from gpugbm_kernels.device import Array, Device


class Link(NamedTuple):
    name: str  # as model files and fingerprints spell it
    # Turns raw scores into predictions, both float64 [output, row], with the same bits on both
    # devices.
    inverse: Callable[[Array, Device], Array]


def _identity(scores: Array, device: Device) -> Array:
    return scores


def _exp(scores: Array, device: Device) -> Array:
    return device.exp(scores)


def _sigmoid(scores: Array, device: Device) -> Array:
    return 1.0 / (1.0 + device.exp(-scores))


def _softmax(scores: Array, device: Device) -> Array:
    odds = device.exp(scores - scores.max(axis=0))
    # The classes are added one by one, since `sum` would add in an order of the device's choosing.
    odds /= reduce(device.xp.add, odds).copy()
    return odds


def _sort(scores: Array, device: Device) -> Array:
    """Put each row's outputs in ascending order, by an odd-even transposition sort.

    CuPy's `sort` waits for the device, so a CUDA graph could not record it.
    """
    where, result = device.xp.where, scores.copy()
    for step in range(len(result)):
        low, high = result[step % 2 : -1 : 2], result[step % 2 + 1 :: 2]
        is_crossed = low > high
        low[...], high[...] = where(is_crossed, high, low), where(is_crossed, low, high)
    return result


IDENTITY = Link("identity", _identity)
LOG = Link("exp", _exp)
LOGIT = Link("logistic", _sigmoid)
MULTINOMIAL_LOGIT = Link("softmax", _softmax)
SORTED = Link("sorted", _sort)
LINKS = {link.name: link for link in (IDENTITY, LOG, LOGIT, MULTINOMIAL_LOGIT, SORTED)}


def safe_log(values: np.ndarray) -> np.ndarray:
    """The log of host values, finite at zero, and unlike NumPy's the same on every processor."""
    return elementwise.log(np.maximum(values, 1e-300))
