"""Finding values in sorted runs: for cuts, bins and entries."""

import numpy as np

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import float32_bits, float64_bits, inlined, int64, select


@inlined
def lower_bound(values: Array, start: int, stop: int, wanted: int) -> int:
    """The first place in `values[start:stop]` that is not below `wanted`."""
    while start < stop:
        middle = (start + stop) >> 1
        if values[middle] < wanted:
            start = middle + 1
        else:
            stop = middle
    return start


@inlined
def list_distinct(keys: Array, start: int, stop: int, found: Array) -> None:
    """Write the first distinct keys of a sorted run to `found`, as many as fit."""
    for index in range(len(found)):
        if start == stop:
            break
        found[index] = keys[start]
        if keys[start] == keys[stop - 1]:  # also keeps the largest key from overflowing below
            break
        start = lower_bound(keys, start, stop, keys[start] + 1)


@inlined
def sort_key(value: float, key_bytes: int) -> int:
    """An integer that sorts as the value does. Both zeros are 0, and NaN is the largest key."""
    if key_bytes == 4:
        bits, largest = int64(float32_bits(np.float32(value))), 2**31 - 1
    else:
        bits, largest = float64_bits(np.float64(value)), 2**63 - 1
    sign = bits >> 63  # a branch on it would be a coin toss
    return largest if value != value else ((bits & largest) ^ sign) - sign


@inlined
def narrow(edges: Array, bin_: int, step: int, value: float) -> int:
    """One step of the search for a value's bin. `edges` holds the lowest value of each."""
    return select(edges[np.uint64(bin_ + step)] <= value, bin_ + step, bin_)


@inlined
def bin_of(feature: np.record, edges: Array, value: float) -> int:
    bin_, n_left = feature.offset, int64(feature.n_bins)
    while n_left > 1:
        bin_ = narrow(edges, bin_, n_left >> 1, value)
        n_left -= n_left >> 1
    return feature.n_bins if value != value else bin_ - feature.offset
