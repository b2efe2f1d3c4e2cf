"""Moves rows to their nodes' children, and finally to their leaves. See `partition`.

A warp takes a *tile* at a time: up to `tile_size` consecutive places of one node's segment. The
tiles of all nodes are numbered by `spans` (see `cuda/growth.py`), and the warps stride over them.
"""

import numpy as np

from gpugbm_kernels.binary_search import lower_bound
from gpugbm_kernels.cuda.growth import WORK_BEFORE, count_spans, locate_span
from gpugbm_kernels.cuda.jit import cuda, device_function, kernel
from gpugbm_kernels.cuda.launch_shapes import MAX_ROWS_PER_LANE
from gpugbm_kernels.cuda.warp import FULL_MASK, prefix_count, prefix_sum
from gpugbm_kernels.device import Array
from gpugbm_kernels.layout import NONE, BinnedMatrix, RowBuffers, TreeBuffers
from gpugbm_kernels.partition import (
    byte_goes_left,
    final_leaf_of,
    goes_left,
    is_numeric_byte,
    order_buffer_of,
    rule_of,
    score_index,
)
from gpugbm_kernels.warp import WARP_SIZE

_ALL_BUT_SIGNS = 0x7FFFFFFF_7FFFFFFF  # of two float32 in an int64


@device_function
def _find_tile(buffers: TreeBuffers, spans: Array, n_spans: int, tile: int) -> tuple[int, int, int]:
    """The listed node that a tile belongs to, its row slice, and its number within that segment."""
    span = lower_bound(spans[:, WORK_BEFORE], 0, n_spans, tile + 1) - 1
    listed, row_slice = locate_span(buffers, span)
    return listed, row_slice, tile - spans[span, WORK_BEFORE]


@device_function
def _count_my_rows(size: int) -> int:
    """How many of a tile's rows this lane has. Its k-th is the tile's row k * 32 + lane."""
    return (size - cuda.laneid + WARP_SIZE - 1) >> 5


@device_function
def _write_tile(
    my_rows: Array, left_bits: int, size: int, segments: Array, left: int, right: int, target: Array
) -> None:
    """Write a tile's rows to `segments[left]` and `segments[right]` of `target`. Warp-wide.

    Bit k of `left_bits` is the side of `my_rows[k]`. The warp counts its left rows, and reserves
    room in each segment with one atomic add to its inner end. If the two will share 10:20, and a
    tile has three left rows of four:

        left  10:10 -> 10:13        right  20:20 -> 19:20

    Tiles land in whatever order they come. Only integers are summed over rows, so that never shows.
    """
    n_left, n_mine = prefix_sum(cuda.popc(left_bits))[1], _count_my_rows(size)
    to_left = to_right = 0
    if cuda.laneid == 0:
        to_left = cuda.atomic.add(segments, (left, 1), n_left)
        to_right = cuda.atomic.add(segments, (right, 0), n_left - size) + n_left - size
    to_left = cuda.shfl_sync(FULL_MASK, to_left, 0)
    to_right = cuda.shfl_sync(FULL_MASK, to_right, 0)
    for k in range(MAX_ROWS_PER_LANE):
        if k * WARP_SIZE >= size:
            break
        is_left = (left_bits >> k) & 1 == 1
        n_left_below, n_left = prefix_count(is_left)
        if k < n_mine:
            place = to_left + n_left_below if is_left else to_right + cuda.laneid - n_left_below
            target[np.uint32(place)] = my_rows[k]
        to_left += n_left
        to_right += WARP_SIZE - n_left


@kernel
def separate_idle_rows(
    rows: RowBuffers, buffers: TreeBuffers, words: Array, tile_size: int
) -> None:
    """List the root's rows with the idle ones last, as its segment of the second row slice.

    `words` is `rows.gradients` as int64 [output, row], so that one load gets a pair. Or it is the
    `unit_pairs`, which serve all outputs.
    """
    pairs, segments = words[min(buffers.state[0].output, len(words) - 1)], rows.segments
    my_rows = cuda.local.array(MAX_ROWS_PER_LANE, np.uint32)
    stride = (cuda.gridsize(1) >> 5) * tile_size
    for start in range((cuda.grid(1) >> 5) * tile_size, len(pairs), stride):
        size, left_bits = min(tile_size, len(pairs) - start), 0
        mine, n_mine = pairs[start + cuda.laneid :], _count_my_rows(size)
        for k in range(MAX_ROWS_PER_LANE):
            my_rows[k] = start + k * WARP_SIZE + cuda.laneid
            if k < n_mine:
                left_bits |= (mine[np.uint64(k * WARP_SIZE)] & _ALL_BUT_SIGNS != 0) << k
        _write_tile(my_rows, left_bits, size, segments[:, 0], 0, 1, rows.order[0])


@kernel
def partition(
    bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, spans: Array, tile_size: int
) -> None:
    """Partition this step's splits: writes `rows.order` and the children's `rows.segments`."""
    n_spans = count_spans(buffers, buffers.state[0].n_splits)
    my_rows = cuda.local.array(MAX_ROWS_PER_LANE, np.uint32)
    for tile in range(cuda.grid(1) >> 5, spans[n_spans, WORK_BEFORE], cuda.gridsize(1) >> 5):
        split, row_slice, tile_in_node = _find_tile(buffers, spans, n_spans, tile)
        node_id, segments = buffers.splits[split], rows.segments[row_slice]
        left, rule = buffers.nodes[node_id].left, rule_of(buffers, node_id)
        start = segments[node_id, 0] + tile_in_node * tile_size
        size = min(tile_size, segments[node_id, 1] - start)
        source = rows.order[order_buffer_of(buffers.nodes[node_id])][start:]
        target = rows.order[order_buffer_of(buffers.nodes[left])]

        # Loops of a constant length unroll, so `my_rows` stays in registers and its loads overlap.
        left_bits, n_mine = 0, _count_my_rows(size)
        for k in range(MAX_ROWS_PER_LANE):
            my_rows[k] = source[np.uint64(k * WARP_SIZE + cuda.laneid)] if k < n_mine else 0
        if is_numeric_byte(rule):
            column = bins.by_column[rule.byte_column]
            for k in range(MAX_ROWS_PER_LANE):
                if k < n_mine:
                    left_bits |= byte_goes_left(rule, column[my_rows[k]]) << k
        else:
            for k in range(n_mine):
                left_bits |= goes_left(bins, rule, source[k * WARP_SIZE + cuda.laneid]) << k
        _write_tile(my_rows, left_bits, size, segments, left, left + 1, target)


@kernel
def reach_leaves(
    bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, spans: Array, tile_size: int
) -> None:
    """Finish the tree: update `rows.scores` or write `rows.leaves`, and add to `buffers.counts`."""
    state, nodes = buffers.state[0], buffers.nodes
    n_spans = count_spans(buffers, state.n_nodes)
    scores, is_training = rows.scores[score_index(rows, state)], rows.is_training[state.fold]
    for tile in range(cuda.grid(1) >> 5, spans[n_spans, WORK_BEFORE], cuda.gridsize(1) >> 5):
        node_id, row_slice, tile_in_node = _find_tile(buffers, spans, n_spans, tile)
        segments = rows.segments[row_slice]
        left = right = final_leaf_of(buffers, node_id)
        if left == NONE:
            left, right = nodes[node_id].left + 0, nodes[node_id].left + 1
        rule, values = rule_of(buffers, node_id), (nodes[left].value, nodes[right].value)
        start = segments[node_id, 0] + tile_in_node * tile_size
        size = min(tile_size, segments[node_id, 1] - start)
        source, n_left, n_rows = rows.order[order_buffer_of(nodes[node_id])][start:], 0, 0
        for i in range(cuda.laneid, size, WARP_SIZE):
            row = source[i]
            went_left = left == right or goes_left(bins, rule, row)
            if len(rows.leaves):
                rows.leaves[row] = left if went_left else right
            else:  # only this thread adds to the row, but an atomic need not wait for a load
                cuda.atomic.add(scores, row, values[0] if went_left else values[1])
            if not len(is_training) or is_training[row]:
                n_left, n_rows = n_left + went_left, n_rows + 1
        n_left, n_rows = prefix_sum(n_left)[1], prefix_sum(n_rows)[1]
        if cuda.laneid == 0:
            cuda.atomic.add(buffers.counts, left, n_left)
            cuda.atomic.add(buffers.counts, right, n_rows - n_left)
