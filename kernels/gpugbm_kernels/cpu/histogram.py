"""Sums of gradients and hessians by bin, for byte columns.

A thread adds into a small table whose cells hold both sums, 32 bits each, so that a cell costs one
scalar add and the table stays near the core. Before a sum could overflow, the table spills into a
wide one, to which outliers go directly.
"""

from typing import Any, NamedTuple

import numpy as np

from gpugbm_kernels.binary_search import lower_bound
from gpugbm_kernels.cpu.fixed_point import OUTLIER, Scales, integers
from gpugbm_kernels.cpu.intrinsics import (
    advance,
    atomic_load,
    fetch_add,
    pointer,
    prefetch,
    yield_core,
)
from gpugbm_kernels.cpu.jit import kernel, subroutine
from gpugbm_kernels.fixed_point import USUAL_BITS, repeated_exponent
from gpugbm_kernels.growth import count_rows
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import (
    BYTE_BINS,
    BYTE_BITS,
    GROUP_WIDTH,
    N_EXPONENTS,
    NONE,
    PREFETCH_ROWS,
    BinnedMatrix,
    RowBuffers,
    TreeBuffers,
)
from gpugbm_kernels.partition import order_buffer_of
from gpugbm_kernels.sampling import is_in_tree

QUAD = 4  # the histogram loop can stop after the first or the last of so many columns


class Needed(NamedTuple):
    features: np.ndarray  # bool [feature]
    columns: np.ndarray  # int64 [group, column in group]: those to sum come first, ascending
    n_columns: np.ndarray  # int64 [group]: how many they are


def need_all(bins: BinnedMatrix, buffers: TreeBuffers) -> Needed:
    n_groups, _, width = bins.by_row.shape
    features, columns = np.ones(len(buffers.features), bool), np.empty((n_groups, width), np.int64)
    needed = Needed(features, columns, np.empty(n_groups, np.int64))
    _list_columns(buffers, needed)
    return needed


def follow_sample(buffers: TreeBuffers, needed: Needed) -> None:
    """Narrow what is needed to the sample of the tree that begins."""
    if buffers.settings[0]["features_per_tree"] == len(buffers.features):
        return
    _mark_drawn(buffers.settings, buffers.state, needed.features)
    if len(buffers.categorical):
        needed.features[buffers.noise_features] = True
    _list_columns(buffers, needed)
    # Ranks also sum the bins that nobody writes, and stale ones would outgrow 32 bits on the wire.
    buffers.histograms[: len(buffers.builds)] = 0


@kernel
def _mark_drawn(settings: np.ndarray, states: np.ndarray, drawn: np.ndarray) -> None:
    for feature in range(len(drawn)):
        drawn[feature] = is_in_tree(settings[0], states[0].seed, feature, len(drawn))


def _list_columns(buffers: TreeBuffers, needed: Needed) -> None:
    holders = buffers.features["column"][needed.features]
    is_needed = np.zeros(needed.columns.shape, bool)
    is_needed.flat[holders[holders != NONE]] = True
    is_needed[0, 0] = True  # for the root's totals
    counts = is_needed.sum(axis=1, keepdims=True)
    n_fillers = np.where(counts % QUAD == 1, 0, -counts % QUAD)
    is_summed = is_needed | (np.cumsum(~is_needed, axis=1) <= n_fillers)
    needed.columns[:] = np.argsort(~is_summed, kind="stable")
    needed.n_columns[:] = is_summed.sum(axis=1)


@inlined
def await_turn(turns: Any) -> int:
    """Returns a mask for what the histogram holds, as the first part overwrites it."""
    turn = fetch_add(turns, 0, 1)
    while atomic_load(turns, 1) != turn:
        yield_core()
    return -1 if turn else 0


@inlined
def end_turn(turns: Any, n_parts: int) -> None:
    if fetch_add(turns, 1, 1) == n_parts - 1:
        turns[0] = turns[1] = 0


# A cache line more than the bins need, or all first bins would fight over a few cache sets.
STRIDE = BYTE_BINS + 8
_NARROW_ROWS = (1 << 31 - USUAL_BITS) - 1  # of the usual size, whose sums fit 32 bits
_LOOKAHEAD = 24  # rows; more would push the table out of the nearest cache
LEAST_ROWS = 4096  # for a thread's share of a node; fewer do not pay for merging its table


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
    _merge_exponents(copies, exponents)


@subroutine
def count_repeated_exponents(
    pairs: np.ndarray, repeats: np.ndarray, tables: Tables, exponents: np.ndarray
) -> None:
    """What `count_exponents` would find if each row were divided into its repeats."""
    floats, copies = pointer(pairs), pointer(tables.narrow)
    for at in range(2 * len(repeats)):
        count = repeats[at >> 1]
        copies[(at & 7) * STRIDE + repeated_exponent(floats[at], count)] += count
    _merge_exponents(copies, exponents)


@inlined
def _merge_exponents(copies: Any, exponents: np.ndarray) -> None:
    for side in range(2):
        for exponent in range(N_EXPONENTS):
            count = 0
            for copy in range(side, 8, 2):
                count += copies[copy * STRIDE + exponent]
                copies[copy * STRIDE + exponent] = 0
            if count:
                fetch_add(pointer(exponents), side * N_EXPONENTS + exponent, count)


@inlined
def _drain(narrow: Any, n_bins: int, wide: Any, keep: int) -> None:
    """Move packed sums to pairs of int64, whose old values are masked with `keep`."""
    for bin_ in range(n_bins):
        hessian = int64(np.int32(narrow[bin_]))
        wide[2 * bin_] = (wide[2 * bin_] & keep) + ((narrow[bin_] - hessian) >> 32)
        wide[2 * bin_ + 1] = (wide[2 * bin_ + 1] & keep) + hessian
        narrow[bin_] = 0


@inlined
def _add_cells(
    narrow: Any, bins: Any, chosen: Any, n_columns: int, has_gaps: bool, value: int
) -> None:
    """Unrolled whole, so that tables lie at constant offsets; without gaps, bins do too."""
    for quad in range(0, GROUP_WIDTH, QUAD):
        if quad >= n_columns:
            break
        for at in range(quad, quad + QUAD):
            narrow[at * STRIDE + bins[chosen[at] if has_gaps else at]] += value
            if at == quad and at + 1 == n_columns:
                return


@subroutine
def _add_rows(
    group: np.ndarray,
    chosen: np.ndarray,
    order: np.ndarray,
    packed: np.ndarray,
    table: np.ndarray,
    start: int,
) -> int:
    """Add `order[start:]` up to the first outlier, and return where that is."""
    cells, width, rows, values = pointer(group), group.shape[1], pointer(order), pointer(packed)
    narrow, n_columns = pointer(table), len(chosen)
    has_gaps = chosen[n_columns - 1] != n_columns - 1
    for at in range(start, len(order)):
        coming = int64(rows[at + _LOOKAHEAD])
        prefetch(cells, coming * width)
        prefetch(values, coming)
        bins, value = advance(cells, int64(rows[at]) * width), values[rows[at]]
        if value == OUTLIER:
            return at
        if value == 0:  # as for all rows that are not drawn
            continue
        if has_gaps:  # as a constant, it costs the cells nothing
            _add_cells(narrow, bins, pointer(chosen), n_columns, True, value)
        else:
            _add_cells(narrow, bins, pointer(chosen), n_columns, False, value)
    return len(order)


@subroutine
def _add_segment(
    group: np.ndarray,
    chosen: np.ndarray,
    order: np.ndarray,
    pairs: np.ndarray,
    scales: Scales,
    packed: np.ndarray,
    tables: Tables,
    room: int,
) -> tuple[int, bool]:
    """The narrow table has `room` for rows. Returns it anew, and if the wide one was used."""
    wide, spilled, at = pointer(tables.wide), False, 0
    while at < len(order):
        if room == 0:
            _drain(pointer(tables.narrow), len(chosen) * STRIDE, wide, -1)
            room, spilled = _NARROW_ROWS, True
        stop = min(at + room, len(order))
        reached = _add_rows(group, chosen, order[:stop], packed, tables.narrow, at)
        room, at = room - (reached - at), reached
        if at < stop:
            gradient, hessian = integers(pointer(pairs), int64(order[at]), scales)
            bins = pointer(group[order[at]])
            for index in range(len(chosen)):
                cell = advance(wide, 2 * (index * STRIDE + bins[chosen[index]]))
                cell[0], cell[1] = cell[0] + gradient, cell[1] + hessian
            at, spilled = at + 1, True
    return room, spilled


@inlined
def _take_apart(wide: Any, column: np.record, sums: Any, keep: int) -> None:
    """From the sums for each value of a shared byte to those for each of its fields.

    The top field's values are blocks of the table. Summing each gives that field's bins, and
    adding them onto the first leaves the table of the other fields:

        byte 00 01 10 11          top field  0: a + b    1: c + d
        sum   a  b  c  d          remains    0: a + c    1: b + d
    """
    for field in range(column.n_features - 1, -1, -1):
        n_words = 2 << (field * column.bits)
        for value in range(1 << column.bits):
            block, gradient, hessian = advance(wide, value * n_words), 0, 0
            for at in range(0, n_words, 2):
                gradient, hessian = gradient + block[at], hessian + block[at + 1]
            bin_ = advance(sums, 2 * ((field << column.bits) + value))
            bin_[0], bin_[1] = (bin_[0] & keep) + gradient, (bin_[1] & keep) + hessian
            for at in range(n_words if value else 0):
                wide[at], block[at] = wide[at] + block[at], 0
    wide[0] = wide[1] = 0


@subroutine
def _merge(
    tables: Tables,
    spilled: bool,
    columns: np.ndarray,
    chosen: np.ndarray,
    histogram: np.ndarray,
    keep: int,
) -> None:
    for index in range(len(chosen)):
        column, narrow = columns[chosen[index]], advance(pointer(tables.narrow), index * STRIDE)
        wide = advance(pointer(tables.wide), 2 * index * STRIDE)
        sums = advance(pointer(histogram), 2 * column.offset)
        if column.size == 0:  # padding, whose bytes are all zero
            narrow[0] = wide[0] = wide[1] = 0
            continue
        if column.bits < BYTE_BITS:
            _drain(narrow, 1 << (column.bits * column.n_features), wide, -1)
            _take_apart(wide, column, sums, keep)
            continue
        _drain(narrow, int64(column.size), sums, keep)
        if spilled:
            for at in range(2 * column.size):
                sums[at] += wide[at]
                wide[at] = 0


@inlined
def add_group(
    bins: BinnedMatrix,
    rows: RowBuffers,
    buffers: TreeBuffers,
    build: int,
    group: int,
    chosen: np.ndarray,
    part: int,
    packed: np.ndarray,
    tables: Tables,
    turns: Any,
) -> None:
    """Sum one part of a build's rows over the `chosen` byte columns of a group.

    A large node has a part for each shard.
    """
    state, index, n_slices = buffers.state[0], buffers.builds[build].node, len(rows.segments)
    n_parts = max(1, min(n_slices, count_rows(rows.segments, index) // LEAST_ROWS))
    if part >= n_parts or not len(chosen):
        return
    columns = bins.columns[group * bins.by_row.shape[2] :]
    line, pairs = rows.order[order_buffer_of(buffers.nodes[index])], rows.gradients[state.output]
    scales = state.gradient_scale, state.hessian_scale
    room, spilled = int64(_NARROW_ROWS), False
    for row_slice in range(part, n_slices, n_parts):
        order = line[rows.segments[row_slice, index, 0] : rows.segments[row_slice, index, 1]]
        room, wide = _add_segment(
            bins.by_row[group], chosen, order, pairs, scales, packed, tables, room
        )
        spilled |= wide
    _merge(tables, spilled, columns, chosen, buffers.histograms[build], await_turn(turns))
    end_turn(turns, n_parts)


_MOST_OWN_BINS = 1 << 16  # a megabyte, which stays near the core


def make_entry_table(features: np.ndarray) -> np.ndarray:
    """A thread's own sums, all zero between tasks; empty if the bins are too many."""
    n_bins = features["size"][features["column"] == NONE].sum()
    return np.zeros((n_bins if n_bins <= _MOST_OWN_BINS else 0, 2), np.int64)


@subroutine
def _add_row_entries(
    bins: BinnedMatrix,
    order: np.ndarray,
    pairs: np.ndarray,
    scales: Scales,
    sums: np.ndarray,
    first: int,
) -> None:
    """`sums` holds a stretch of bins that starts at `first`."""
    places, starts, rows = pointer(bins.entries), pointer(bins.entry_starts), pointer(order)
    floats, words, stop = pointer(pairs), advance(pointer(sums), -2 * first), first + len(sums)
    for at in range(len(order)):
        prefetch(starts, int64(rows[at + PREFETCH_ROWS]))
        prefetch(floats, 2 * int64(rows[at + PREFETCH_ROWS]))
        prefetch(places, starts[rows[at + PREFETCH_ROWS // 2]])
        row = int64(rows[at])
        gradient, hessian = integers(floats, row, scales)
        if gradient == 0 and hessian == 0:
            continue
        entry, end = starts[row], starts[row + 1]
        if entry < end and places[entry] < first:
            entry = lower_bound(places, entry, end, first)
        while entry < end and places[entry] < stop:
            words[2 * int64(places[entry])] += gradient
            words[2 * int64(places[entry]) + 1] += hessian
            entry += 1


@inlined
def add_entries(
    bins: BinnedMatrix,
    rows: RowBuffers,
    buffers: TreeBuffers,
    build: int,
    part: int,
    n_parts: int,
    table: np.ndarray,
    turns: Any,
) -> None:
    """Do one part of a build."""
    state, index, n_slices = buffers.state[0], buffers.builds[build].node, len(rows.segments)
    histogram, last = buffers.histograms[build], bins.columns[len(bins.by_column) - 1]
    first = last.offset + last.size
    if len(table):
        n_rows = count_rows(rows.segments, index)
        n_parts = max(1, min(n_parts, n_slices, n_rows // LEAST_ROWS))
        if part >= n_parts:
            return
        sums, row_slices = table, range(part, n_slices, n_parts)
    else:
        n_bins = len(histogram) - first
        first, stop = first + n_bins * part // n_parts, first + n_bins * (part + 1) // n_parts
        sums, row_slices = histogram[first:stop], range(0, n_slices, 1)
        for at in range(sums.size):
            pointer(sums)[at] = 0
    line, pairs = rows.order[order_buffer_of(buffers.nodes[index])], rows.gradients[state.output]
    scales = state.gradient_scale, state.hessian_scale
    for row_slice in row_slices:
        order = line[rows.segments[row_slice, index, 0] : rows.segments[row_slice, index, 1]]
        _add_row_entries(bins, order, pairs, scales, sums, first)
    if len(table):
        keep, own, total = await_turn(turns), pointer(table), pointer(histogram[first:])
        for at in range(table.size):
            total[at], own[at] = (total[at] & keep) + own[at], 0
        end_turn(turns, n_parts)
