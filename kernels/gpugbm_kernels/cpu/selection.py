"""The passes of radix selection on the CPU. See `selection`, and `Device` for the arguments."""

import numpy as np

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.intrinsics import int64
from gpugbm_kernels.selection import LOWEST, WANTED, digit_of, mark_empty, narrow, wanted_weight

_LEAST_KEYS = 1 << 16  # Fewer take less time than waking a thread does.


@kernel
def _count(
    keys: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    intervals: np.ndarray,
    shift: int,
    counts: np.ndarray,
) -> int:
    """Also move the keys that are still inside their intervals to the front, and count those.

    A branch on that would be unpredictable, so a key outside adds zero, and is then overwritten.
    """
    counts[:] = 0
    lowest, last_digit, n_kept = intervals[LOWEST], np.uint64(counts.shape[1] - 1), np.uint64(0)
    for i in range(np.uint64(len(keys))):
        key, group, weight = keys[i], np.uint32(groups[i]), 1
        keys[n_kept], groups[n_kept] = key, group
        if len(weights):
            weights[n_kept] = weight = weights[i]
        digit = digit_of(key, lowest[group], shift)
        counts[group, digit & last_digit] += weight * (digit <= last_digit)
        n_kept += np.uint64(digit <= last_digit)
    return int64(n_kept)


def sum_by_digit(
    threads: Threads,
    keys: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    intervals: np.ndarray,
    shift: int,
    counts: np.ndarray,
) -> int:
    least = max(_LEAST_KEYS, counts.size)  # Each thread has a table to clear, and to be added.
    if len(keys) < 2 * least:
        return _count(keys, groups, weights, intervals, shift, counts)

    def count(start: int, stop: int) -> tuple[slice, np.ndarray]:
        own, share = np.empty_like(counts) if start else counts, slice(start, stop)
        n_kept = _count(keys[share], groups[share], weights[share], intervals, shift, own)
        return slice(start, start + n_kept), own

    (first, _), *others = threads.map_ranges(count, len(keys), least)
    end = first.stop
    for kept, own in others:
        counts += own
        start, end = end, end + kept.stop - kept.start
        if start != kept.start:
            for array in (keys, groups, weights):
                array[start:end] = array[kept]
    return end


@kernel
def choose_digits(counts: np.ndarray, level: int, shift: int, intervals: np.ndarray) -> None:
    for group in range(len(counts)):
        wanted = intervals[WANTED, group]
        if not wanted:
            total = 0
            for weight in counts[group]:
                total += weight
            if not total:
                mark_empty(intervals, group)
                continue
            wanted = wanted_weight(total, level)
        narrow(counts[group], 0, wanted, shift, intervals, group)
