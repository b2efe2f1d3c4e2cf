"""Rows into their nodes' children, one shard at a time."""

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
def _divide(bins: BinnedMatrix, rule: SplitRule, source: np.ndarray, target: np.ndarray) -> int:
    """Left rows fill `target` from its start and right ones from its end; returns where they meet.

    Each row is written to both ends, and only one end moves on, as a branch would be a coin toss:

        source 3 5 8 9, of which 5 and 9 go left
        target 3 . . 3  ->  5 . 5 3  ->  5 8 8 3  ->  5 9 8 3
    """
    rows, out, n_left = pointer(source), pointer(target), 0
    if is_numeric_byte(rule):
        column = pointer(bins.by_column[rule.column])
        for at in range(len(source)):
            prefetch(column, int64(rows[at + PREFETCH_ROWS]))
            row = rows[at]
            out[n_left] = out[len(source) - 1 - at + n_left] = row
            n_left += byte_goes_left(rule, int64(column[row]))
    else:
        for at in range(len(source)):
            row = rows[at]
            out[n_left] = out[len(source) - 1 - at + n_left] = row
            n_left += goes_left(bins, rule, int64(row))
    return n_left


@inlined
def partition(bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, row_slice: int) -> None:
    segments = rows.segments[row_slice]
    for split in range(buffers.state[0].n_splits):
        index = buffers.splits[split]
        node = buffers.nodes[index]
        if node.first_build == NONE:
            continue
        start, stop = segments[index, 0], segments[index, 1]
        source = rows.order[order_buffer_of(node)][start:stop]
        target = rows.order[order_buffer_of(buffers.nodes[node.left])][start:stop]
        middle = start + _divide(bins, rule_of(buffers, index), source, target)
        segments[node.left, 0], segments[node.left, 1] = start, middle
        segments[node.left + 1, 0], segments[node.left + 1, 1] = middle, stop


@subroutine
def _settle(
    bins: BinnedMatrix,
    rule: SplitRule,
    order: np.ndarray,
    nodes: np.ndarray,
    left: int,
    right: int,
    scores: np.ndarray,
    leaves: np.ndarray,
) -> int:
    """Send rows to one of two leaves, which may be the same; returns how many went left."""
    rows, totals, n_left = pointer(order), pointer(scores), 0
    values = nodes[right].value, nodes[left].value
    if left != right and is_numeric_byte(rule) and not len(leaves):
        column = pointer(bins.by_column[rule.column])
        for at in range(len(order)):
            prefetch(column, int64(rows[at + PREFETCH_ROWS]))
            prefetch(totals, int64(rows[at + PREFETCH_ROWS]))
            went_left = byte_goes_left(rule, int64(column[rows[at]]))
            totals[rows[at]] += nodes[np.uint32(right - went_left)].value
            n_left += went_left
        return n_left
    for at in range(len(order)):
        row = int64(rows[at])
        went_left = left == right or goes_left(bins, rule, row)
        if len(leaves):
            leaves[row] = left if went_left else right
        else:
            totals[row] += values[1] if went_left else values[0]
        n_left += went_left
    return n_left


@inlined
def reach_leaves(
    bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, row_slice: int
) -> None:
    state, nodes, segments = buffers.state[0], buffers.nodes, rows.segments[row_slice]
    scores, counts = rows.scores[state.output], pointer(buffers.counts)
    for index in range(state.n_nodes):
        if not holds_rows(nodes, index):
            continue
        left = right = final_leaf_of(buffers, index)
        if left == NONE:
            left, right = nodes[index].left + 0, nodes[index].left + 1
        order = rows.order[order_buffer_of(nodes[index])][segments[index, 0] : segments[index, 1]]
        n_left = _settle(
            bins, rule_of(buffers, index), order, nodes, left, right, scores, rows.leaves
        )
        fetch_add(counts, left, n_left)
        fetch_add(counts, right, len(order) - n_left)
