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


IDENTITY = Link("identity", _identity)
LOG = Link("exp", _exp)
LOGIT = Link("logistic", _sigmoid)
MULTINOMIAL_LOGIT = Link("softmax", _softmax)
LINKS = {link.name: link for link in (IDENTITY, LOG, LOGIT, MULTINOMIAL_LOGIT)}


def safe_log(values: np.ndarray) -> np.ndarray:
    """The log of host values, finite at zero, and unlike NumPy's the same on every processor."""
    return elementwise.log(np.maximum(values, 1e-300))
