"""Radix selection: finds a weighted quantile of each group of keys, without sorting them.

Each group has an interval that holds its quantile, and at first all int64. A pass divides it into
equal parts, which a *digit* numbers, and sums the weight of the group's keys in each. The part in
which the wanted weight is reached is the next interval. With keys from -8 to 7, digits of 2 bits,
and the keys -7 1 2 2 3 of which the fourth is wanted:

    shift   lowest   wanted   weight by digit   digit
    2       -8       4        1 0 4 0           2
    0        0       3        0 1 2 1           2       so the key is 0 + 2

The weights are integers, so ranks can add up theirs in between. The number of passes is fixed, so a
GPU needs no word from the host.
"""

from numba import uint64

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import float64_from_bits, inlined, int64

LEVEL_UNITS = 10**12  # A level is a whole number of the parts into which this divides 1.
_ROOT = 10**6  # the square root of that
LOWEST, WANTED = range(2)  # the rows of `intervals`; see `Device.choose_digits`
_NAN_KEY = 2**63 - 1


@inlined
def digit_of(key: int, lowest: int, shift: int) -> int:
    """It is unsigned, so a key outside the interval, on either side, has too large a digit."""
    return (uint64(key) - uint64(lowest)) >> uint64(shift)


@inlined
def wanted_weight(total: int, level: int) -> int:
    """ceil(total * level / LEVEL_UNITS), but at least 1, in steps that all fit an int64.

    It is exact, so that equal weights give what no weights give.
    """
    whole, rest = total // LEVEL_UNITS, total % LEVEL_UNITS
    by_high_half, by_low_half = rest * (level // _ROOT), rest * (level % _ROOT)
    fraction = by_high_half % _ROOT * _ROOT + by_low_half
    rounded_up = (fraction + LEVEL_UNITS - 1) // LEVEL_UNITS
    return max(1, whole * level + by_high_half // _ROOT + rounded_up)


@inlined
def narrow(
    weights: Array, digit: int, wanted: int, shift: int, intervals: Array, group: int
) -> None:
    """Narrow a group's interval to the part where the `weights` from `digit` on reach `wanted`."""
    # The bound matters only for what an aborted allreduce has left; see `split/proposals.py`.
    while digit + 1 < len(weights) and weights[digit] < wanted:
        wanted -= weights[digit]
        digit += 1
    lowest = uint64(intervals[LOWEST, group]) + (uint64(digit) << uint64(shift))
    intervals[LOWEST, group], intervals[WANTED, group] = int64(lowest), wanted


@inlined
def mark_empty(intervals: Array, group: int) -> None:
    intervals[LOWEST, group] = _NAN_KEY


@inlined
def value_of_key(key: int) -> float:
    """The inverse of `binary_search.sort_key`, for 8 bytes."""
    magnitude = float64_from_bits(abs(key))
    return -magnitude if key < 0 else magnitude
