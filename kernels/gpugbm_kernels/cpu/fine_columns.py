"""Sums the fine columns into a histogram, on the CPU, one band of bins at a time.

`cpu/histogram.py` explains parts, their lock, and the names of the arguments. These columns have
too many bins to empty a narrow table as often as it needs, so their sums are 64-bit throughout.
"""

from typing import Any

import numpy as np

from gpugbm_kernels.binary_search import lower_bound
from gpugbm_kernels.cpu.fixed_point import Scales, quantise
from gpugbm_kernels.cpu.histogram import MIN_PART_ROWS, Build, clear, merge_pairs, segment_of
from gpugbm_kernels.cpu.intrinsics import add_at, advance, pointer, prefetch
from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import PREFETCH_ROWS, BinnedMatrix

BAND_BINS = 1 << 15  # half a megabyte of sums; more than any column has, so none is divided


@subroutine
def _add_rows(
    bins: BinnedMatrix,
    active_columns: np.ndarray,
    order: np.ndarray,
    pairs: np.ndarray,
    scales: Scales,
    words: Any,
) -> None:
    """`words` points to where the histogram's bin 0 would be."""
    cells, width, rows, floats = (
        pointer(bins.fine),
        bins.fine.shape[1],
        pointer(order),
        pointer(pairs),
    )
    columns, n_columns = pointer(active_columns), len(active_columns)
    for i in range(len(order)):
        later_row, row = int64(rows[i + PREFETCH_ROWS // 2]), int64(rows[i])
        prefetch(cells, later_row * width + columns[0])
        prefetch(cells, later_row * width + columns[n_columns - 1])
        prefetch(floats, 2 * later_row)
        pair, row_cells = quantise(floats, row, scales), advance(cells, row * width)
        for k in range(n_columns):
            offset = bins.fine_columns[np.uint64(columns[k])].offset
            add_at(words, offset + int64(row_cells[columns[k]]), pair)


@inlined
def add_band(
    bins: BinnedMatrix,
    build: Build,
    band: np.record,
    all_active: np.ndarray,
    part: int,
    n_parts: int,
    local_sums: np.ndarray,
    lock: Any,
) -> None:
    """Sum one part of a build over those of a band's columns that are listed in `all_active`.

    A lone part sums straight into the histogram. Others use `local_sums`, which is zero between
    tasks, and so each must have many rows for a bin.
    """
    first = lower_bound(all_active, 0, len(all_active), band.first_column)
    active = all_active[first : lower_bound(all_active, first, len(all_active), band.stop_column)]
    n_slices, total = len(build.segments), build.histogram[band.offset : band.offset + band.size]
    part_rows = max(MIN_PART_ROWS, 2 * band.size // max(len(active), 1))
    n_parts = max(1, min(n_parts, n_slices, build.n_rows // part_rows))
    if part >= n_parts or not len(active):
        return
    if n_parts == 1:
        clear(total)
    words = advance(pointer(total if n_parts == 1 else local_sums), -2 * band.offset)
    for row_slice in range(part, n_slices, n_parts):
        _add_rows(
            bins,
            active,
            build.order[segment_of(build, row_slice)],
            build.pairs,
            build.scales,
            words,
        )
    if n_parts > 1:
        merge_pairs(pointer(local_sums), total, lock, n_parts)
