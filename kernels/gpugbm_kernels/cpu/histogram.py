"""Builds histograms on the CPU: the sums of a node's gradients and hessians in each bin.

A build is divided into *parts*, which threads sum independently and then merge under a lock.

Byte columns (`add_group`) are summed one group at a time, into a thread's own `LocalHistogram`. Its
narrow table holds both sums of a bin in one word (see `cpu/fixed_point.py`), so a row costs one add
for each column and the table stays in a near cache. Before a sum could overflow, the narrow table
is emptied into a wide one. Outliers go there directly, and where they are frequent, all rows do. A
node of very few rows skips both tables.

The other features are summed by `cpu/fine_columns.py` and `cpu/entries.py`.

In the loops below, `order` is a segment of `RowBuffers.order`, `group` is one group of
`BinnedMatrix.by_row`, and `pairs` and `packed` are those of a `Build`. Prefetching reads past a
segment's end, which is why `RowBuffers.order` is padded.
"""

from typing import Any, NamedTuple

import numpy as np

from gpugbm_kernels.cpu.fixed_point import OUTLIER, Scales, quantise
from gpugbm_kernels.cpu.intrinsics import (
    add_at,
    advance,
    atomic_load,
    fetch_add,
    pointer,
    prefetch,
    yield_core,
)
from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.fixed_point import USUAL_BITS
from gpugbm_kernels.growth import count_rows
from gpugbm_kernels.intrinsics import inlined, int64, select
from gpugbm_kernels.layout import (
    BYTE_BINS,
    BYTE_BITS,
    GROUP_WIDTH,
    BinnedMatrix,
    RowBuffers,
    TreeBuffers,
)
from gpugbm_kernels.partition import order_buffer_of

QUAD = 4  # the unrolled loop over columns can stop only after 4 * k or 4 * k + 1 of them
# Words from one column's table to the next. It is a cache line more than the bins need, as with a
# power of two the same bin of all columns would compete for a few cache sets.
LOCAL_STRIDE = BYTE_BINS + 8
_NARROW_ROWS = (1 << 31 - USUAL_BITS) - 1  # the most packed rows whose sums fit 32 bits
_NEAR_PREFETCH_ROWS = 24  # any farther ahead would push the narrow table out of the nearest cache
# Switching between the narrow and the wide table costs mispredicted branches. So the wide one is
# left only after this many consecutive rows that are no outliers.
_USUAL_RUN = 6
_FEW_ROWS = 64  # so few are added to a histogram sooner than a thread's table is merged into it
MIN_PART_ROWS = 4096  # a part with fewer rows does not pay for merging its table


class Build(NamedTuple):
    """What is summed into one half of a build's histogram: its gradients, or its row counts."""

    order: np.ndarray  # the buffer of `RowBuffers.order` that has the node's rows
    segments: np.ndarray  # int32 [row slice, 2]: where they start and stop in it
    n_rows: int
    pairs: np.ndarray  # float32 [row, 2]: one output's `RowBuffers.gradients`, or the `unit_pairs`
    scales: Scales
    packed: np.ndarray  # int64 [row]: the same as words
    histogram: np.ndarray  # int64 [bin, 2]


@inlined
def addends_of(rows: RowBuffers, state: np.record, half: int) -> tuple[np.ndarray, Scales]:
    """The `pairs` and `scales` of a `Build`."""
    if half:
        return rows.unit_pairs[0], (np.float32(1), np.float32(1))
    return rows.gradients[state.output], (state.gradient_scale, state.hessian_scale)


@inlined
def describe_build(rows: RowBuffers, buffers: TreeBuffers, packed: np.ndarray, index: int) -> Build:
    """`packed` is int64 [half, row], and `index` counts the halves of all builds."""
    build, half = divmod(index, len(packed))
    node_id, n_bins = buffers.builds[build].node, buffers.settings[0].n_bins
    pairs, scales = addends_of(rows, buffers.state[0], half)
    return Build(
        rows.order[order_buffer_of(buffers.nodes[node_id])],
        rows.segments[:, node_id],
        count_rows(rows.segments, node_id),
        pairs,
        scales,
        packed[half],
        buffers.histograms[build][half * n_bins : (half + 1) * n_bins],
    )


@inlined
def segment_of(build: Build, row_slice: int) -> slice:
    """Where in `build.order` the node's rows of one row slice are."""
    return slice(int64(build.segments[row_slice, 0]), int64(build.segments[row_slice, 1]))


class LocalHistogram(NamedTuple):
    """A thread's own sums for one group. They are all zero between tasks.

    Both tables have the cell `i * LOCAL_STRIDE + byte` for a byte of the `i`th active column.
    """

    narrow: np.ndarray  # int64 [GROUP_WIDTH * LOCAL_STRIDE]: packed words
    wide: np.ndarray  # int64 [GROUP_WIDTH * LOCAL_STRIDE * 2]: gradient and hessian


def make_local_histogram() -> LocalHistogram:
    size = GROUP_WIDTH * LOCAL_STRIDE
    return LocalHistogram(np.zeros(size, np.int64), np.zeros(2 * size, np.int64))


@inlined
def _unpack_sums(narrow: Any, n_bins: int, wide: Any, keep_mask: int) -> None:
    """Move `n_bins` packed sums from `narrow` to the int64 pairs at `wide`, leaving zeros behind.

    A `keep_mask` of -1 adds to what `wide` holds, and 0 overwrites it.
    """
    for bin_ in range(n_bins):
        hessian = int64(np.int32(narrow[bin_]))
        wide[2 * bin_] = (wide[2 * bin_] & keep_mask) + ((narrow[bin_] - hessian) >> 32)
        wide[2 * bin_ + 1] = (wide[2 * bin_ + 1] & keep_mask) + hessian
        narrow[bin_] = 0


@inlined
def _add_cells(
    table: Any, row_bytes: Any, active_columns: Any, n_columns: int, has_gaps: bool, value: Any
) -> None:
    """Add one row's packed word, or its pair of integers, to its cell in each active column.

    The loops have constant bounds and are unrolled completely, so each column's table is at a
    constant offset. So is each byte, unless the list of active columns `has_gaps`.
    """
    for quad in range(0, GROUP_WIDTH, QUAD):
        if quad >= n_columns:
            break
        for i in range(quad, quad + QUAD):
            add_at(table, i * LOCAL_STRIDE + row_bytes[active_columns[i] if has_gaps else i], value)
            if i == quad and i + 1 == n_columns:
                return


@subroutine
def _add_rows(
    group: np.ndarray,
    active_columns: np.ndarray,
    order: np.ndarray,
    packed: np.ndarray,
    table: np.ndarray,
    start: int,
) -> int:
    """Add the rows `order[start:]` to the narrow `table`, stopping at the first outlier.

    Returns the index in `order` at which it stopped. This is the hottest loop of a fit.
    """
    group_bytes = pointer(group)
    width = group.shape[1]
    rows = pointer(order)
    words = pointer(packed)
    narrow, n_columns = pointer(table), len(active_columns)
    has_gaps = active_columns[n_columns - 1] != n_columns - 1
    for i in range(start, len(order)):
        later_row = int64(rows[i + _NEAR_PREFETCH_ROWS])
        prefetch(group_bytes, later_row * width)
        prefetch(words, later_row)
        row_bytes, word = advance(group_bytes, int64(rows[i]) * width), words[rows[i]]
        if word == OUTLIER:
            return i
        if has_gaps:  # passed as a constant, so that each branch gets a loop without the test
            _add_cells(narrow, row_bytes, pointer(active_columns), n_columns, True, word)
        else:
            _add_cells(narrow, row_bytes, pointer(active_columns), n_columns, False, word)
    return len(order)


@subroutine
def _add_wide_rows(
    group: np.ndarray,
    active_columns: np.ndarray,
    order: np.ndarray,
    pairs: Any,
    scales: Scales,
    wide: Any,
    start: int,
) -> int:
    """As `_add_rows`, to the `wide` table. It stops where outliers have become rare."""
    group_bytes, width, rows = pointer(group), group.shape[1], pointer(order)
    columns, n_usual = pointer(active_columns), 0
    for i in range(start, len(order)):
        if n_usual == _USUAL_RUN:
            return i
        later_row = int64(rows[i + _NEAR_PREFETCH_ROWS])
        prefetch(group_bytes, later_row * width)
        prefetch(pairs, 2 * later_row)
        pair = quantise(pairs, int64(rows[i]), scales)
        row_bytes = advance(group_bytes, int64(rows[i]) * width)
        _add_cells(wide, row_bytes, columns, len(active_columns), True, pair)
        n_usual = select(max(abs(pair[0]), abs(pair[1])) <= 1 << USUAL_BITS, n_usual + 1, 0)
    return len(order)


@subroutine
def _add_segment(
    group: np.ndarray,
    active_columns: np.ndarray,
    order: np.ndarray,
    pairs: np.ndarray,
    scales: Scales,
    packed: np.ndarray,
    local: LocalHistogram,
    room: int,
) -> tuple[int, bool]:
    """Add all rows of a segment to `local`, whose narrow table can take `room` more rows.

    Returns the room that is left, and whether the wide table was used.
    """
    wide, spilled, i = pointer(local.wide), False, 0
    while i < len(order):
        if room == 0:
            _unpack_sums(pointer(local.narrow), len(active_columns) * LOCAL_STRIDE, wide, -1)
            room, spilled = _NARROW_ROWS, True
        stop = min(i + room, len(order))
        reached = _add_rows(group, active_columns, order[:stop], packed, local.narrow, i)
        room, i = room - (reached - i), reached
        if i < stop:
            i = _add_wide_rows(group, active_columns, order, pointer(pairs), scales, wide, i)
            spilled = True
    return room, spilled


@inlined
def _separate_fields(wide: Any, column: np.record, sums: Any, keep_mask: int) -> None:
    """Turn the sums for each value of a byte that several features share into each feature's bins.

    In `wide`, the bytes with one value of the top field form a section. A section's total is a bin
    of that field, and the sections added together are the table of the remaining fields. For two
    fields of one bit:

        byte 00 01 10 11          top field  0: a + b    1: c + d
        sum   a  b  c  d          remaining  0: a + c    1: b + d

    The bins go to `sums` as in `_unpack_sums`, and `wide` is left zero.
    """
    for field in range(column.n_features - 1, -1, -1):
        n_words = 2 << (field * column.bits)
        for value in range(1 << column.bits):
            section, gradient, hessian = advance(wide, value * n_words), 0, 0
            for word in range(0, n_words, 2):
                gradient, hessian = gradient + section[word], hessian + section[word + 1]
            bin_ = advance(sums, 2 * ((field << column.bits) + value))
            bin_[0], bin_[1] = (bin_[0] & keep_mask) + gradient, (bin_[1] & keep_mask) + hessian
            for word in range(n_words if value else 0):
                wide[word], section[word] = wide[word] + section[word], 0
    wide[0] = wide[1] = 0


@subroutine
def _merge(
    local: LocalHistogram,
    spilled: bool,
    columns: np.ndarray,
    active_columns: np.ndarray,
    histogram: np.ndarray,
    keep_mask: int,
) -> None:
    """Move a thread's sums for one group into `histogram`, and leave `local` zero."""
    for i in range(len(active_columns)):
        column, narrow = (
            columns[active_columns[i]],
            advance(pointer(local.narrow), i * LOCAL_STRIDE),
        )
        wide = advance(pointer(local.wide), 2 * i * LOCAL_STRIDE)
        sums = advance(pointer(histogram), 2 * column.offset)
        if column.size == 0:  # a padding column, whose bytes are all zero
            narrow[0] = wide[0] = wide[1] = 0
            continue
        if column.bits < BYTE_BITS:
            _unpack_sums(narrow, 1 << (column.bits * column.n_features), wide, -1)
            _separate_fields(wide, column, sums, keep_mask)
            continue
        _unpack_sums(narrow, int64(column.size), sums, keep_mask)
        if spilled:
            for word in range(2 * column.size):
                sums[word] += wide[word]
                wide[word] = 0


@subroutine
def _add_few_rows(
    group: np.ndarray,
    columns: np.ndarray,
    active_columns: np.ndarray,
    order: np.ndarray,
    pairs: Any,
    scales: Scales,
    histogram: Any,
) -> None:
    """Add a segment's rows straight to the `histogram`, a feature at a time within each row."""
    for row in order:
        pair, row_bytes = quantise(pairs, int64(row), scales), pointer(group[row])
        for index in active_columns:
            column, byte = columns[np.uint64(index)], int64(row_bytes[index])
            n_values = 1 << column.bits
            if n_values >= column.size > 0:
                add_at(histogram, column.offset + byte, pair)
                continue
            first = column.offset
            for _ in range(column.n_features):
                add_at(histogram, first + (byte & (n_values - 1)), pair)
                first, byte = first + n_values, byte >> column.bits


@inlined
def acquire_histogram(lock: Any) -> int:
    """Wait for this part's turn to merge its sums, and return the `keep_mask` to merge them with.

    `lock` is a ticket lock: it points at how many parts have arrived, and how many have left. The
    first part overwrites the histogram, which therefore never needs clearing.
    """
    ticket = fetch_add(lock, 0, 1)
    while atomic_load(lock, 1) != ticket:
        yield_core()
    return -1 if ticket else 0


@inlined
def release_histogram(lock: Any, n_parts: int) -> None:
    """Let the next part merge. The last one resets the lock for the next step."""
    if fetch_add(lock, 1, 1) == n_parts - 1:
        lock[0] = lock[1] = 0


@inlined
def merge_pairs(local: Any, total: np.ndarray, lock: Any, n_parts: int) -> None:
    """Move a part's own sums to `total`, int64 [bin, 2], and leave zeros behind."""
    keep_mask, words = acquire_histogram(lock), pointer(total)
    for word in range(total.size):
        words[word], local[word] = (words[word] & keep_mask) + local[word], 0
    release_histogram(lock, n_parts)


@inlined
def clear(sums: np.ndarray) -> None:
    for word in range(sums.size):
        pointer(sums)[word] = 0


@inlined
def add_group(
    bins: BinnedMatrix,
    build: Build,
    group: int,
    active_columns: np.ndarray,
    part: int,
    local: LocalHistogram,
    lock: Any,
) -> None:
    """Sum one part of a build over one group's active columns.

    Of `n` parts, part `p` takes the row slices p, p + n and so on. A large node has a part for each
    row slice. A small one has fewer, and its other tasks return at once.
    """
    n_slices, histogram, scales = len(build.segments), build.histogram, build.scales
    n_parts = max(1, min(n_slices, build.n_rows // MIN_PART_ROWS))
    if part >= n_parts or not len(active_columns):
        return
    columns, group_bytes = bins.columns[group * bins.by_row.shape[2] :], bins.by_row[group]
    if build.n_rows <= _FEW_ROWS:
        sums, floats = pointer(histogram), pointer(build.pairs)
        for index in active_columns:
            words = advance(sums, 2 * columns[index].offset)
            for word in range(2 * columns[index].size):
                words[word] = 0
        for row_slice in range(n_slices):
            order = build.order[segment_of(build, row_slice)]
            _add_few_rows(group_bytes, columns, active_columns, order, floats, scales, sums)
        return
    room, spilled = int64(_NARROW_ROWS), False
    for row_slice in range(part, n_slices, n_parts):
        order = build.order[segment_of(build, row_slice)]
        room, used_wide = _add_segment(
            group_bytes, active_columns, order, build.pairs, scales, build.packed, local, room
        )
        spilled |= used_wide
    _merge(local, spilled, columns, active_columns, histogram, acquire_histogram(lock))
    release_histogram(lock, n_parts)
