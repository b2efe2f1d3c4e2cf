"""Moves rows to their nodes' children, and finally to their leaves. See `partition`.

A task takes one row slice through all nodes. Slices have separate segments and rows, so the leaves'
counts are all that several threads write.
"""

import numpy as np

from gpugbm_kernels.cpu.intrinsics import fetch_add, pointer, prefetch
from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import NONE, PREFETCH_ROWS, BinnedMatrix, RowBuffers, TreeBuffers
from gpugbm_kernels.partition import (
    SplitRule,
    byte_goes_left,
    final_leaf_of,
    goes_left,
    holds_rows,
    is_numeric_byte,
    order_buffer_of,
    rule_of,
)


@subroutine
def _partition_segment(
    bins: BinnedMatrix, rule: SplitRule, source: np.ndarray, target: np.ndarray
) -> int:
    """Copy left rows to the start of `target` and right rows to its end; return where they meet.

    A branch on a row's side would be unpredictable. So each row is written to the next free place
    at both ends, and only the end that it belongs to moves on:

        source 3 5 8 9, of which 5 and 9 go left
        target 3 . . 3  ->  5 . 5 3  ->  5 8 8 3  ->  5 9 8 3
    """
    rows, out, n_left = pointer(source), pointer(target), 0
    if is_numeric_byte(rule):
        column = pointer(bins.by_column[rule.byte_column])
        for i in range(len(source)):
            prefetch(column, int64(rows[i + PREFETCH_ROWS]))
            row = rows[i]
            out[n_left] = out[len(source) - 1 - i + n_left] = row
            n_left += byte_goes_left(rule, int64(column[row]))
    else:
        for i in range(len(source)):
            row = rows[i]
            out[n_left] = out[len(source) - 1 - i + n_left] = row
            n_left += goes_left(bins, rule, int64(row))
    return n_left


@inlined
def partition(bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, row_slice: int) -> None:
    """Partition one row slice for this step's splits: writes `rows.order` and `rows.segments`."""
    segments = rows.segments[row_slice]
    for split in range(buffers.state[0].n_splits):
        node_id = buffers.splits[split]
        node = buffers.nodes[node_id]
        if node.first_build == NONE:
            continue
        start, stop = segments[node_id, 0], segments[node_id, 1]
        source = rows.order[order_buffer_of(node)][start:stop]
        target = rows.order[order_buffer_of(buffers.nodes[node.left])][start:stop]
        middle = start + _partition_segment(bins, rule_of(buffers, node_id), source, target)
        segments[node.left, 0], segments[node.left, 1] = start, middle
        segments[node.left + 1, 0], segments[node.left + 1, 1] = middle, stop


@subroutine
def _send_to_leaves(
    bins: BinnedMatrix,
    rule: SplitRule,
    order: np.ndarray,
    nodes: np.ndarray,
    left: int,
    right: int,
    scores: np.ndarray,
    leaves: np.ndarray,
) -> int:
    """Send a segment's rows to the leaves `left` and `right`, and return how many went left.

    The two are the same if the rows' node is not split. A row's leaf is written to `leaves`, or if
    that is empty, the leaf's value is added to `scores`: float64 [row].
    """
    rows, raw_scores, n_left = pointer(order), pointer(scores), 0
    values = nodes[right].value, nodes[left].value
    # The common case has a loop without branches, in which the left leaf is `right - 1`.
    if left != right and is_numeric_byte(rule) and not len(leaves):
        column = pointer(bins.by_column[rule.byte_column])
        for i in range(len(order)):
            prefetch(column, int64(rows[i + PREFETCH_ROWS]))
            prefetch(raw_scores, int64(rows[i + PREFETCH_ROWS]))
            went_left = byte_goes_left(rule, int64(column[rows[i]]))
            raw_scores[rows[i]] += nodes[np.uint32(right - went_left)].value
            n_left += went_left
        return n_left
    for i in range(len(order)):
        row = int64(rows[i])
        went_left = left == right or goes_left(bins, rule, row)
        if len(leaves):
            leaves[row] = left if went_left else right
        else:
            raw_scores[row] += values[1] if went_left else values[0]
        n_left += went_left
    return n_left


@inlined
def reach_leaves(
    bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, row_slice: int
) -> None:
    """Finish the tree for one row slice: update its scores or leaves, and `buffers.counts`."""
    state, nodes, segments = buffers.state[0], buffers.nodes, rows.segments[row_slice]
    scores, counts = rows.scores[state.output], pointer(buffers.counts)
    for node_id in range(state.n_nodes):
        if not holds_rows(nodes, node_id):
            continue
        left = right = final_leaf_of(buffers, node_id)
        if left == NONE:
            left, right = nodes[node_id].left + 0, nodes[node_id].left + 1
        order_buffer = rows.order[order_buffer_of(nodes[node_id])]
        order = order_buffer[segments[node_id, 0] : segments[node_id, 1]]
        n_left = _send_to_leaves(
            bins, rule_of(buffers, node_id), order, nodes, left, right, scores, rows.leaves
        )
        fetch_add(counts, left, n_left)
        fetch_add(counts, right, len(order) - n_left)
