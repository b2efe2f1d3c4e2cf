"""Moves rows to their nodes' children, and finally to their leaves. See `partition`.

A task takes one row slice through all nodes. Slices have separate segments and rows, so the leaves'
counts are all that several threads write.

A row without gradients is *idle*: it adds nothing to a histogram, but needs its leaf. Skipping many
such rows one by one would cost a mispredicted branch each, at every level. So they get segments of
their own, which are partitioned like the others, and which no histogram reads.
"""

from typing import Any

import numpy as np

from gpugbm_kernels.cpu.intrinsics import advance, fetch_add, pointer, prefetch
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
    score_index,
)


@subroutine
def separate_idle_rows(packed: np.ndarray, first: int, order: np.ndarray) -> int:
    """List a row slice in `order`, with its idle rows last, and return how many are not idle.

    `packed` has the words of its rows, from the row `first` on. As in `_partition_segment`, each
    row is written at both ends.
    """
    words, out, n_summed = pointer(packed), pointer(order), 0
    for i in range(len(order)):
        out[n_summed] = out[len(order) - 1 - i + n_summed] = first + i
        n_summed += words[i] != 0
    return n_summed


@inlined
def _prefetch_bins(bins: BinnedMatrix, rule: SplitRule, later_rows: Any) -> None:
    """Start loading what `goes_left` will read for the rows that come after `later_rows[0]`."""
    far_row = int64(later_rows[PREFETCH_ROWS])
    if rule.byte_column != NONE:
        prefetch(pointer(bins.by_column), rule.byte_column * bins.by_column.shape[1] + far_row)
    elif rule.fine_column != NONE:
        prefetch(pointer(bins.fine), far_row * bins.fine.shape[1] + rule.fine_column)
    else:
        starts = pointer(bins.entry_starts)
        prefetch(starts, far_row)
        prefetch(pointer(bins.entries), starts[later_rows[PREFETCH_ROWS // 2]])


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
            _prefetch_bins(bins, rule, advance(rows, i))
            row = rows[i]
            out[n_left] = out[len(source) - 1 - i + n_left] = row
            n_left += goes_left(bins, rule, int64(row))
    return n_left


@inlined
def partition(
    bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, segments: np.ndarray
) -> None:
    """Partition one row slice's `segments`, int32 [node, 2], for this step's splits."""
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
    is_counted: np.ndarray,
) -> tuple[int, int]:
    """Send a segment's rows to the leaves `left` and `right`, and return how many went to each.

    The two are the same if the rows' node is not split. A row's leaf is written to `leaves`, or if
    that is empty, the leaf's value is added to `scores`: float64 [row]. Only the rows that
    `is_counted` marks are counted, or all if it is empty.
    """
    rows, raw_scores, n_left, n_rows = pointer(order), pointer(scores), 0, 0
    marks, row_leaves = pointer(is_counted), pointer(leaves)
    is_split, is_plain = left != right, is_numeric_byte(rule)
    column = advance(pointer(bins.by_column), rule.byte_column * bins.by_column.shape[1])
    # No branch here depends on the row. If there are two leaves, the left is `right - 1`.
    for i in range(len(order)):
        row, later_row, went_left = int64(rows[i]), int64(rows[i + PREFETCH_ROWS]), False
        if is_split and is_plain:
            prefetch(column, later_row)
            went_left = byte_goes_left(rule, int64(column[row]))
        elif is_split:
            _prefetch_bins(bins, rule, advance(rows, i))
            went_left = goes_left(bins, rule, row)
        if len(leaves):
            prefetch(row_leaves, later_row)
            row_leaves[row] = right - went_left
        else:
            prefetch(raw_scores, later_row)
            raw_scores[row] += nodes[np.uint32(right - went_left)].value
        count = int64(marks[row]) if len(is_counted) else 1
        n_left, n_rows = n_left + (went_left & count), n_rows + count
    return n_left, n_rows - n_left


@inlined
def reach_leaves(
    bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, segments: np.ndarray, are_idle: bool
) -> None:
    """Finish the tree for one row slice's `segments`: update scores or leaves, and the counts."""
    state, nodes = buffers.state[0], buffers.nodes
    scores, counts = rows.scores[score_index(rows, state)], pointer(buffers.counts)
    # A row that has a gradient is a training row, so only idle rows need to be looked up.
    is_counted = rows.is_training[state.fold][: len(scores) * are_idle]
    for node_id in range(state.n_nodes):
        if not holds_rows(nodes, node_id):
            continue
        left = right = final_leaf_of(buffers, node_id)
        if left == NONE:
            left, right = nodes[node_id].left + 0, nodes[node_id].left + 1
        order_buffer = rows.order[order_buffer_of(nodes[node_id])]
        order = order_buffer[segments[node_id, 0] : segments[node_id, 1]]
        rule = rule_of(buffers, node_id)
        n_left, n_right = _send_to_leaves(
            bins, rule, order, nodes, left, right, scores, rows.leaves, is_counted
        )
        fetch_add(counts, left, n_left)
        fetch_add(counts, right, n_right)
