"""Rows into their nodes' children. A warp takes a strip of one node's rows at a time."""

import numpy as np

from gpugbm_kernels.binary_search import lower_bound
from gpugbm_kernels.cuda.growth import BEFORE
from gpugbm_kernels.cuda.jit import cuda, device_function, kernel
from gpugbm_kernels.cuda.launch_shapes import ALL_LANES, MOST_ROWS_PER_LANE, WARP
from gpugbm_kernels.cuda.warp import prefix_count, prefix_sum
from gpugbm_kernels.device import Array
from gpugbm_kernels.layout import NONE, BinnedMatrix, RowBuffers, TreeBuffers
from gpugbm_kernels.partition import (
    byte_goes_left,
    final_leaf_of,
    goes_left,
    is_numeric_byte,
    order_buffer_of,
    rule_of,
)


@device_function
def _find_strip(spans: Array, n_lines: int, number: int) -> tuple[int, int]:
    """The line of `spans` that a strip belongs to, and its number within that line."""
    line = lower_bound(spans[:, BEFORE], 0, n_lines, number + 1) - 1
    return line, number - spans[line, BEFORE]


@kernel
def partition(
    bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, spans: Array, strip: int
) -> None:
    """Left rows fill the segment from its start, and right ones from its end.

    Strips take their places in whatever order they come. Only integers are summed over rows, so
    their order never shows.
    """
    n_splits, segments = buffers.state[0].n_splits, rows.segments[0]
    mine = cuda.local.array(MOST_ROWS_PER_LANE, np.uint32)
    for number in range(cuda.grid(1) >> 5, spans[n_splits, BEFORE], cuda.gridsize(1) >> 5):
        split, nth = _find_strip(spans, n_splits, number)
        index = buffers.splits[split]
        left, rule = buffers.nodes[index].left, rule_of(buffers, index)
        start = segments[index, 0] + nth * strip
        size = min(strip, segments[index, 1] - start)
        source = rows.order[order_buffer_of(buffers.nodes[index])][start:]
        target = rows.order[order_buffer_of(buffers.nodes[left])]

        # Loops of a constant length unroll, so `mine` stays in registers and its loads overlap.
        sides, n_mine = 0, (size - cuda.laneid + WARP - 1) >> 5  # `sides` has a bit for each row
        for k in range(MOST_ROWS_PER_LANE):
            mine[k] = source[np.uint32(k * WARP + cuda.laneid)] if k < n_mine else 0
        if is_numeric_byte(rule):
            column = bins.by_column[rule.column]
            for k in range(MOST_ROWS_PER_LANE):
                if k < n_mine:
                    sides |= byte_goes_left(rule, column[mine[k]]) << k
        else:
            for k in range(n_mine):
                sides |= goes_left(bins, rule, source[k * WARP + cuda.laneid]) << k
        n_left = prefix_sum(cuda.popc(sides))[1]
        to_left = to_right = 0
        if cuda.laneid == 0:
            to_left = cuda.atomic.add(segments, (left, 1), n_left)
            to_right = cuda.atomic.add(segments, (left + 1, 0), n_left - size) + n_left - size
        to_left = cuda.shfl_sync(ALL_LANES, to_left, 0)
        to_right = cuda.shfl_sync(ALL_LANES, to_right, 0)

        for k in range(MOST_ROWS_PER_LANE):
            is_left = (sides >> k) & 1 == 1
            lower, n_left = prefix_count(is_left)
            if k < n_mine:
                place = to_left + lower if is_left else to_right + cuda.laneid - lower
                target[np.uint32(place)] = mine[k]
            to_left += n_left
            to_right += WARP - n_left


@kernel
def reach_leaves(
    bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, spans: Array, strip: int
) -> None:
    state, nodes, segments = buffers.state[0], buffers.nodes, rows.segments[0]
    scores = rows.scores[state.output]
    for number in range(cuda.grid(1) >> 5, spans[state.n_nodes, BEFORE], cuda.gridsize(1) >> 5):
        index, nth = _find_strip(spans, state.n_nodes, number)
        left = right = final_leaf_of(buffers, index)
        if left == NONE:
            left, right = nodes[index].left + 0, nodes[index].left + 1
        rule, values = rule_of(buffers, index), (nodes[left].value, nodes[right].value)
        start = segments[index, 0] + nth * strip
        size = min(strip, segments[index, 1] - start)
        source, n_left = rows.order[order_buffer_of(nodes[index])][start:], 0
        for at in range(cuda.laneid, size, WARP):
            row = source[at]
            went_left = left == right or goes_left(bins, rule, row)
            if len(rows.leaves):
                rows.leaves[row] = left if went_left else right
            else:  # nobody else adds to this row: the atomic only saves waiting for a load
                cuda.atomic.add(scores, row, values[0] if went_left else values[1])
            n_left += went_left
        n_left = prefix_sum(n_left)[1]
        if cuda.laneid == 0:
            cuda.atomic.add(buffers.counts, left, n_left)
            cuda.atomic.add(buffers.counts, right, size - n_left)
