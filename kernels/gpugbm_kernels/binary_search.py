"""Binary searches, and the sort keys that they search among.

Cuts are read from sorted runs of keys, a value's bin is searched among its feature's edges, and a
sparse row is searched for a feature's entry.
"""

import numpy as np

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import float32_bits, float64_bits, inlined, int64, select


@inlined
def lower_bound(values: Array, start: int, stop: int, wanted: int) -> int:
    """The first index in the sorted `values[start:stop]` whose value is >= `wanted`, or `stop`."""
    while start < stop:
        middle = (start + stop) >> 1
        if values[middle] < wanted:
            start = middle + 1
        else:
            stop = middle
    return start


@inlined
def list_distinct(keys: Array, start: int, stop: int, found: Array) -> None:
    """Write the smallest distinct keys of the sorted `keys[start:stop]`, as many as fit `found`."""
    for index in range(len(found)):
        if start == stop:
            break
        found[index] = keys[start]
        if keys[start] == keys[stop - 1]:  # so the + 1 below never overflows the largest key
            break
        start = lower_bound(keys, start, stop, keys[start] + 1)


@inlined
def sort_key(value: float, key_bytes: int) -> int:
    """An integer of `key_bytes` that sorts as the value does, with NaN last.

    It is the bits of the value's magnitude, negated if the value is negative. So both zeros are 0.
    """
    if key_bytes == 4:
        bits, largest = int64(float32_bits(np.float32(value))), 2**31 - 1
    else:
        bits, largest = float64_bits(np.float64(value)), 2**63 - 1
    sign = bits >> 63  # 0 or -1, which negates below without an unpredictable branch
    return largest if value != value else ((bits & largest) ^ sign) - sign


@inlined
def bisect_step(edges: Array, bin_: int, step: int, value: float) -> int:
    """Move `step` bins up if `value` reaches that bin, whose lowest value `edges` holds."""
    return select(edges[np.uint64(bin_ + step)] <= value, bin_ + step, bin_)


@inlined
def bin_of(feature: np.record, edges: Array, value: float) -> int:
    """A value's bin within a `layout.FEATURE`. NaN gets the bin of missing values.

    The number of steps does not depend on the value, so searches can run in lockstep. For the value
    5 and the edges -inf, 1, 4, 9, 16:

        bin 0, 5 candidates: edges[0 + 2] = 4 is reached
        bin 2, 3 candidates: edges[2 + 1] = 9 is not
        bin 2, 2 candidates: edges[2 + 1] = 9 is not, which leaves only bin 2
    """
    bin_, n_candidates = feature.offset, int64(feature.n_bins)
    while n_candidates > 1:
        bin_ = bisect_step(edges, bin_, n_candidates >> 1, value)
        n_candidates -= n_candidates >> 1
    return feature.n_bins if value != value else bin_ - feature.offset
