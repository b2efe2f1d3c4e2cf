"""Sums of gradients and hessians by bin.

A thread adds into a small table whose cells hold both sums, 32 bits each, so that a cell costs one
scalar add and the table stays near the core. Before a sum could overflow, the table spills into a
wide one.
"""

from typing import Any, NamedTuple

import numpy as np

from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.cpu.machine import (
    advance,
    fetch_add,
    load,
    nearest_integer,
    pointer,
    prefetch,
    yield_core,
)
from gpugbm_kernels.intrinsics import int64, shared
from gpugbm_kernels.layout import (
    BYTE_BINS,
    GROUP_WIDTH,
    LOOKAHEAD,
    N_EXPONENTS,
    Bins,
    Books,
    Rows,
)
from gpugbm_kernels.lookup import lower_bound
from gpugbm_kernels.nodes import count_rows
from gpugbm_kernels.routing import line_of

# A cache line more than the bins need, or all first bins would fight over a few cache sets.
STRIDE = BYTE_BINS + 8
_NARROW_LIMIT = 1 << 31
_OUTLIER = 1 << 24  # a value that would cause spills too often goes straight to the wide table
_LEAST_ROWS = 4096  # for a thread's share of a node; fewer do not pay for merging its table


class Tables(NamedTuple):
    """A thread's scratch. All zero between tasks."""

    narrow: np.ndarray  # int64 [GROUP_WIDTH * STRIDE]
    wide: np.ndarray  # int64 [GROUP_WIDTH * STRIDE * 2]


def make_tables() -> Tables:
    size = GROUP_WIDTH * STRIDE
    return Tables(np.zeros(size, np.int64), np.zeros(2 * size, np.int64))


@subroutine
def count_exponents(pairs: np.ndarray, tables: Tables, exponents: np.ndarray) -> None:
    """Runs of one exponent are the rule, so neighbouring rows count in separate copies."""
    words, copies = pointer(pairs.view(np.uint32)), pointer(tables.narrow)
    for at in range(2 * len(pairs)):
        copies[(at & 7) * STRIDE + ((int64(words[at]) >> 23) & 0xFF)] += 1
    for side in range(2):
        for exponent in range(N_EXPONENTS):
            count = 0
            for copy in range(side, 8, 2):
                count += copies[copy * STRIDE + exponent]
                copies[copy * STRIDE + exponent] = 0
            if count:
                fetch_add(pointer(exponents), side * N_EXPONENTS + exponent, count)


@shared
def _integers(pairs: Any, row: int, scales: tuple[np.float32, np.float32]) -> tuple[int, int]:
    """A row in fixed point. A positive hessian never becomes zero."""
    hessian = pairs[2 * row + 1]
    rounded = nearest_integer(hessian * scales[1])
    return nearest_integer(pairs[2 * row] * scales[0]), rounded + ((rounded == 0) & (hessian > 0))


@shared
def _drain(narrow: Any, n_bins: int, wide: Any, keep: int) -> None:
    """Move packed sums to pairs of int64, whose old values are masked with `keep`."""
    for bin_ in range(n_bins):
        hessian = int64(np.int32(narrow[bin_]))
        wide[2 * bin_] = (wide[2 * bin_] & keep) + ((narrow[bin_] - hessian) >> 32)
        wide[2 * bin_ + 1] = (wide[2 * bin_ + 1] & keep) + hessian
        narrow[bin_] = 0


@subroutine
def _add_rows(
    group: np.ndarray,
    n_columns: int,
    order: np.ndarray,
    pairs: np.ndarray,
    scales: tuple[np.float32, np.float32],
    tables: Tables,
    filled: int,
) -> tuple[int, bool]:
    """`filled` bounds the narrow sums. Returns it anew, and whether the wide ones were used."""
    cells, width, rows, floats = pointer(group), group.shape[1], pointer(order), pointer(pairs)
    narrow, wide, spilled = pointer(tables.narrow), pointer(tables.wide), False
    for at in range(len(order)):
        coming = int64(rows[at + LOOKAHEAD])
        prefetch(cells, coming * width)
        prefetch(floats, 2 * coming)
        row = int64(rows[at])
        bins = advance(cells, row * width)
        gradient, hessian = _integers(floats, row, scales)
        size = abs(gradient) | abs(hessian)
        if filled + size >= _NARROW_LIMIT:
            spilled = True
            if size >= _OUTLIER:
                for column in range(n_columns):
                    wide[2 * (column * STRIDE + bins[column])] += gradient
                    wide[2 * (column * STRIDE + bins[column]) + 1] += hessian
                continue
            _drain(narrow, n_columns * STRIDE, wide, -1)
            filled = 0
        filled += size
        packed = (gradient << 32) + hessian
        # Unrolled whole, each column's table is at a constant offset.
        for quad in range(0, GROUP_WIDTH, 4):
            if quad + 4 > n_columns:
                break
            narrow[quad * STRIDE + bins[quad]] += packed
            narrow[(quad + 1) * STRIDE + bins[quad + 1]] += packed
            narrow[(quad + 2) * STRIDE + bins[quad + 2]] += packed
            narrow[(quad + 3) * STRIDE + bins[quad + 3]] += packed
        for extra in range(3):
            column = (n_columns & ~3) + extra
            if column < n_columns:
                narrow[column * STRIDE + bins[column]] += packed
    return filled, spilled


@subroutine
def _merge(
    tables: Tables, spilled: bool, columns: np.ndarray, histogram: np.ndarray, keep: int
) -> None:
    for index in range(len(columns)):
        n_bins, sums = columns[index].size, advance(pointer(histogram), 2 * columns[index].offset)
        _drain(advance(pointer(tables.narrow), index * STRIDE), n_bins, sums, keep)
        if spilled:
            wide = advance(pointer(tables.wide), 2 * index * STRIDE)
            for at in range(2 * n_bins):
                sums[at] += wide[at]
                wide[at] = 0


@shared
def add_group(
    bins: Bins,
    rows: Rows,
    books: Books,
    build: int,
    group: int,
    part: int,
    tables: Tables,
    turns: Any,
) -> None:
    """Sum one part of a build's rows over one group of byte columns.

    A large node has a part for each shard. Their threads take turns at the histogram, and the first
    overwrites it. `turns` counts those that have come and those that have gone.
    """
    state, index, n_shards = books.state[0], books.builds[build].node, len(rows.segments)
    n_parts = max(1, min(n_shards, count_rows(rows.segments, index) // _LEAST_ROWS))
    if part >= n_parts:
        return
    width = bins.by_row.shape[2]
    columns = bins.columns[group * width : min((group + 1) * width, len(bins.by_column))]
    line, pairs = rows.order[line_of(books.nodes[index])], rows.gradients[state.output]
    scales = state.gradient_scale, state.hessian_scale
    filled, spilled = int64(0), False
    for shard in range(part, n_shards, n_parts):
        order = line[rows.segments[shard, index, 0] : rows.segments[shard, index, 1]]
        filled, wide = _add_rows(
            bins.by_row[group], len(columns), order, pairs, scales, tables, filled
        )
        spilled |= wide
    turn = fetch_add(turns, 0, 1)
    while load(turns, 1) != turn:
        yield_core()
    _merge(tables, spilled, columns, books.histograms[build], -1 if turn else 0)
    if fetch_add(turns, 1, 1) == n_parts - 1:
        turns[0] = turns[1] = 0


@subroutine
def _add_entries(
    starts: np.ndarray,
    entries: np.ndarray,
    order: np.ndarray,
    pairs: np.ndarray,
    scales: tuple[np.float32, np.float32],
    histogram: np.ndarray,
    first_bin: int,
    last_bin: int,
) -> None:
    places, sums, rows = pointer(entries), pointer(histogram), pointer(order)
    for at in range(len(order)):
        prefetch(pointer(starts), int64(rows[at + LOOKAHEAD]))
        prefetch(places, starts[rows[at + 4]])
        row = int64(rows[at])
        gradient, hessian = _integers(pointer(pairs), row, scales)
        for entry in range(
            lower_bound(places, starts[row], starts[row + 1], first_bin), starts[row + 1]
        ):
            place = int64(places[entry])
            if place >= last_bin:
                break
            sums[2 * place] += gradient
            sums[2 * place + 1] += hessian


@shared
def add_entries(bins: Bins, rows: Rows, books: Books, build: int, part: int, n_parts: int) -> None:
    """Sum a build's rows over one part of the bins that come after those of the byte columns."""
    state, index, histogram = books.state[0], books.builds[build].node, books.histograms[build]
    last = bins.columns[len(bins.by_column) - 1]
    base = last.offset + last.size
    first_bin = base + (len(histogram) - base) * part // n_parts
    last_bin = base + (len(histogram) - base) * (part + 1) // n_parts
    for at in range(2 * first_bin, 2 * last_bin):
        pointer(histogram)[at] = 0
    line, pairs = rows.order[line_of(books.nodes[index])], rows.gradients[state.output]
    scales = state.gradient_scale, state.hessian_scale
    for shard in range(len(rows.segments)):
        order = line[rows.segments[shard, index, 0] : rows.segments[shard, index, 1]]
        _add_entries(
            bins.entry_starts, bins.entries, order, pairs, scales, histogram, first_bin, last_bin
        )
