"""One exact weighted quantile for each group of keys, over all ranks, by radix selection.

`gpugbm_kernels/selection.py` explains the method. For many quantiles of the same keys it pays to
sort them instead, as `quantiles.py` does.
"""

import numpy as np

from gpugbm.collective import Collective
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.selection import LEVEL_UNITS, LOWEST

_KEY_BITS = 64
# Wider digits take fewer passes, but each pass clears, reduces and scans a cell for every digit of
# every group. So the table has at most a cell for every few of a rank's keys, unless it is so small
# that the calls cost more.
_KEYS_PER_CELL, _LEAST_CELLS = 8, 1 << 13
_LEAST_DIGIT_BITS, _MOST_DIGIT_BITS = 2, 11


def select_quantiles(
    keys: Array,
    groups: Array,
    n_groups: int,
    weights: Array | None,
    level: float,
    n_global_keys: int,
    device: Device,
    collective: Collective,
) -> Array:
    """Each group's least key with a share `level` of the group's weight at or below it.

    It overwrites `keys` and `groups`, which are int64 and int32 [key]. `weights` is None or comes
    from `integer_weights`. `n_global_keys` may be rough, but must be the same on all ranks, which
    must call this together.

    Returns int64 [group] on the device, without waiting for it. A group that has no keys on any
    rank gets the key of NaN.
    """
    xp = device.xp
    n_cells = max(_LEAST_CELLS, n_global_keys // (collective.size * _KEYS_PER_CELL))
    bits = min(max((n_cells // n_groups).bit_length() - 1, _LEAST_DIGIT_BITS), _MOST_DIGIT_BITS)
    counts = xp.empty((n_groups, 1 << bits), np.int64)
    intervals = xp.zeros((2, n_groups), np.int64)
    intervals[LOWEST].fill(-(2 ** (_KEY_BITS - 1)))
    key_weights = xp.empty(0, np.int64) if weights is None else weights.copy()
    units = round(level * LEVEL_UNITS)
    # If the digits do not divide the key, the last one overlaps the one before, which does no harm.
    for shift in (*range(_KEY_BITS - bits, 0, -bits), 0):
        n_kept = device.sum_by_digit(keys, groups, key_weights, intervals, shift, counts)
        keys, groups, key_weights = keys[:n_kept], groups[:n_kept], key_weights[:n_kept]
        device.choose_digits(collective.allreduce(counts), units, shift, intervals)
    return intervals[LOWEST]
