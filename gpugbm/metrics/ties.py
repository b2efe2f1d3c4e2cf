"""Finds the runs of equal values in a sorted array, on either device.

For the values [9, 8, 8, 1]:

    changes = differs_from_previous(values)   [True, False, True]
    tie_bounds(xp, changes)                   [0, 1, 3, 4]
    prefix_sums(xp, changes)                  [0, 1, 1, 2], which is each value's run
"""

from types import ModuleType

import numpy as np

from gpugbm_kernels.device import Array


def differs_from_previous(values: Array) -> Array:
    return values[1:] != values[:-1]


def tie_bounds(xp: ModuleType, changes: Array) -> Array:
    """Where each run of equal values starts, and where the last ends."""
    edge = xp.ones(1, bool)
    return xp.flatnonzero(xp.concatenate([edge, changes, edge]))


def prefix_sums(xp: ModuleType, counts: Array) -> Array:
    """The sums of the first 0, 1, 2, ... counts, as int64. There is one more than of counts."""
    return xp.concatenate([xp.zeros(1, np.int64), counts.cumsum(dtype=np.int64)])
