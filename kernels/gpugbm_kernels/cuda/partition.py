"""Moves rows to their nodes' children, and finally to their leaves. See `partition`.

A warp takes a *tile* at a time: up to `tile_size` consecutive places of one node's segment. The
tiles of all nodes are numbered by `spans` (see `cuda/growth.py`), and the warps stride over them.
"""

import numpy as np

from gpugbm_kernels.binary_search import lower_bound
from gpugbm_kernels.cuda.growth import WORK_BEFORE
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


@device_function
def _find_tile(spans: Array, n_spans: int, tile: int) -> tuple[int, int]:
    """The span that a tile belongs to, and the tile's number within it."""
    span = lower_bound(spans[:, WORK_BEFORE], 0, n_spans, tile + 1) - 1
    return span, tile - spans[span, WORK_BEFORE]


@kernel
def partition(
    bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, spans: Array, tile_size: int
) -> None:
    """Partition this step's splits: writes `rows.order` and the children's `rows.segments`.

    A warp counts its tile's left rows, and reserves room in each child with one atomic add to the
    inner end of its segment. If the parent's is 10:20, and a tile has three left rows of four:

        left child  10:10 -> 10:13        right child  20:20 -> 19:20

    Tiles land in whatever order they come. Only integers are summed over rows, so that never shows.
    """
    n_splits, segments = buffers.state[0].n_splits, rows.segments[0]
    my_rows = cuda.local.array(MAX_ROWS_PER_LANE, np.uint32)
    for tile in range(cuda.grid(1) >> 5, spans[n_splits, WORK_BEFORE], cuda.gridsize(1) >> 5):
        split, tile_in_node = _find_tile(spans, n_splits, tile)
        node_id = buffers.splits[split]
        left, rule = buffers.nodes[node_id].left, rule_of(buffers, node_id)
        start = segments[node_id, 0] + tile_in_node * tile_size
        size = min(tile_size, segments[node_id, 1] - start)
        source = rows.order[order_buffer_of(buffers.nodes[node_id])][start:]
        target = rows.order[order_buffer_of(buffers.nodes[left])]

        # A lane's k-th row is the tile's row k * 32 + lane, and bit k of `left_bits` is its side.
        # Loops of a constant length unroll, so `my_rows` stays in registers and its loads overlap.
        left_bits = 0
        n_mine = (size - cuda.laneid + WARP_SIZE - 1) >> 5
        for k in range(MAX_ROWS_PER_LANE):
            my_rows[k] = source[np.uint32(k * WARP_SIZE + cuda.laneid)] if k < n_mine else 0
        if is_numeric_byte(rule):
            column = bins.by_column[rule.byte_column]
            for k in range(MAX_ROWS_PER_LANE):
                if k < n_mine:
                    left_bits |= byte_goes_left(rule, column[my_rows[k]]) << k
        else:
            for k in range(n_mine):
                left_bits |= goes_left(bins, rule, source[k * WARP_SIZE + cuda.laneid]) << k
        n_left = prefix_sum(cuda.popc(left_bits))[1]
        to_left = to_right = 0
        if cuda.laneid == 0:
            to_left = cuda.atomic.add(segments, (left, 1), n_left)
            to_right = cuda.atomic.add(segments, (left + 1, 0), n_left - size) + n_left - size
        to_left = cuda.shfl_sync(FULL_MASK, to_left, 0)
        to_right = cuda.shfl_sync(FULL_MASK, to_right, 0)

        for k in range(MAX_ROWS_PER_LANE):
            is_left = (left_bits >> k) & 1 == 1
            n_left_below, n_left = prefix_count(is_left)
            if k < n_mine:
                place = to_left + n_left_below if is_left else to_right + cuda.laneid - n_left_below
                target[np.uint32(place)] = my_rows[k]
            to_left += n_left
            to_right += WARP_SIZE - n_left


@kernel
def reach_leaves(
    bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, spans: Array, tile_size: int
) -> None:
    """Finish the tree: update `rows.scores` or write `rows.leaves`, and add to `buffers.counts`."""
    state, nodes, segments = buffers.state[0], buffers.nodes, rows.segments[0]
    scores, is_training = rows.scores[score_index(rows, state)], rows.is_training[state.fold]
    for tile in range(cuda.grid(1) >> 5, spans[state.n_nodes, WORK_BEFORE], cuda.gridsize(1) >> 5):
        node_id, tile_in_node = _find_tile(spans, state.n_nodes, tile)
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
