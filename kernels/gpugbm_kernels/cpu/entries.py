"""Sums the features that are stored as entries into a histogram, on the CPU.

`cpu/histogram.py` explains parts, their lock, and the names of the arguments.
"""

from typing import Any

import numpy as np

from gpugbm_kernels.binary_search import lower_bound
from gpugbm_kernels.cpu.fixed_point import Scales, quantise
from gpugbm_kernels.cpu.histogram import MIN_PART_ROWS, Build, clear, merge_pairs, segment_of
from gpugbm_kernels.cpu.intrinsics import add_at, advance, pointer, prefetch
from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import PREFETCH_ROWS, BinnedMatrix, with_entries

_MAX_LOCAL_ENTRY_BINS = 1 << 16  # a megabyte of sums, which stays in a core's cache


def make_entry_sums(features: np.ndarray) -> np.ndarray:
    """A thread's own int64 [bin, 2] for `add_entries`, or an empty array if there are too many."""
    n_bins = features["size"][with_entries(features)].sum()
    return np.zeros((n_bins if n_bins <= _MAX_LOCAL_ENTRY_BINS else 0, 2), np.int64)


@subroutine
def _add_row_entries(
    bins: BinnedMatrix,
    order: np.ndarray,
    pairs: np.ndarray,
    scales: Scales,
    sums: np.ndarray,
    first: int,
) -> None:
    """Add those of the rows' entries that fall in `sums`, which holds the bins from `first` on."""
    entries, starts, rows = pointer(bins.entries), pointer(bins.entry_starts), pointer(order)
    floats, words, stop = pointer(pairs), advance(pointer(sums), -2 * first), first + len(sums)
    for i in range(len(order)):
        prefetch(starts, int64(rows[i + PREFETCH_ROWS]))
        prefetch(floats, 2 * int64(rows[i + PREFETCH_ROWS]))
        prefetch(entries, starts[rows[i + PREFETCH_ROWS // 2]])
        row = int64(rows[i])
        pair, entry, end = quantise(floats, row, scales), starts[row], starts[row + 1]
        if pair[0] == 0 and pair[1] == 0:
            continue
        if entry < end and entries[entry] < first:
            entry = lower_bound(entries, entry, end, first)
        while entry < end and entries[entry] < stop:
            add_at(words, int64(entries[entry]), pair)
            entry += 1


@inlined
def _first_entry_bin(bins: BinnedMatrix) -> int:
    if len(bins.fine_columns):
        return bins.fine_columns[-1].offset + bins.fine_columns[-1].size
    last = bins.columns[len(bins.by_column) - 1]
    return last.offset + last.size


@inlined
def add_entries(
    bins: BinnedMatrix, build: Build, part: int, n_parts: int, local_sums: np.ndarray, lock: Any
) -> None:
    """Sum one part of a build's entries.

    If they have few bins, a part is a share of the rows: it is summed in `local_sums`, which is
    zero between tasks, and then merged. Otherwise `local_sums` is empty and a part is a share of
    the bins: it reads all rows and sums straight into the histogram, with no need for the lock. So
    does a lone part.
    """
    n_slices, histogram, first = len(build.segments), build.histogram, _first_entry_bin(bins)
    if len(local_sums):
        n_parts = max(1, min(n_parts, n_slices, build.n_rows // MIN_PART_ROWS))
    if part >= n_parts:
        return
    merges = len(local_sums) > 0 and n_parts > 1
    if merges:
        sums, row_slices = local_sums, range(part, n_slices, n_parts)
    else:
        n_bins = len(histogram) - first
        first, stop = first + n_bins * part // n_parts, first + n_bins * (part + 1) // n_parts
        sums, row_slices = histogram[first:stop], range(0, n_slices, 1)
        clear(sums)
    for row_slice in row_slices:
        _add_row_entries(
            bins, build.order[segment_of(build, row_slice)], build.pairs, build.scales, sums, first
        )
    if merges:
        merge_pairs(pointer(local_sums), histogram[first:], lock, n_parts)
