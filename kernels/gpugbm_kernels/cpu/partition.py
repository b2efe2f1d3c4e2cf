"""Rows into their nodes' children, one shard at a time."""

import numpy as np

from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.cpu.machine import fetch_add, pointer, prefetch
from gpugbm_kernels.intrinsics import int64, shared
from gpugbm_kernels.layout import LOOKAHEAD, NONE, Bins, Books, Rows
from gpugbm_kernels.routing import (
    Rule,
    goes_left,
    holds_rows,
    is_low,
    is_plain,
    leaf_above,
    line_of,
    rule_of,
)


@subroutine
def _divide(bins: Bins, rule: Rule, source: np.ndarray, target: np.ndarray) -> int:
    """Left rows fill `target` from its start and right ones from its end; returns where they meet.

    Each row is written to both ends, and only one end moves on, as a branch would be a coin toss:

        source 3 5 8 9, of which 5 and 9 go left
        target 3 . . 3  ->  5 . 5 3  ->  5 8 8 3  ->  5 9 8 3
    """
    rows, out, n_left = pointer(source), pointer(target), 0
    if is_plain(rule):
        column = pointer(bins.by_column[rule.column])
        for at in range(len(source)):
            prefetch(column, int64(rows[at + LOOKAHEAD]))
            row = rows[at]
            out[n_left] = out[len(source) - 1 - at + n_left] = row
            n_left += is_low(rule, int64(column[row]))
    else:
        for at in range(len(source)):
            row = rows[at]
            out[n_left] = out[len(source) - 1 - at + n_left] = row
            n_left += goes_left(bins, rule, int64(row))
    return n_left


@shared
def partition(bins: Bins, rows: Rows, books: Books, shard: int) -> None:
    segments = rows.segments[shard]
    for split in range(books.state[0].n_splits):
        index = books.splits[split]
        node = books.nodes[index]
        if node.build == NONE:
            continue
        start, stop = segments[index, 0], segments[index, 1]
        source = rows.order[line_of(node)][start:stop]
        target = rows.order[line_of(books.nodes[node.left])][start:stop]
        middle = start + _divide(bins, rule_of(books, index), source, target)
        segments[node.left, 0], segments[node.left, 1] = start, middle
        segments[node.left + 1, 0], segments[node.left + 1, 1] = middle, stop


@subroutine
def _settle(
    bins: Bins,
    rule: Rule,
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
    if left != right and is_plain(rule) and not len(leaves):
        column = pointer(bins.by_column[rule.column])
        for at in range(len(order)):
            prefetch(column, int64(rows[at + LOOKAHEAD]))
            prefetch(totals, int64(rows[at + LOOKAHEAD]))
            went_left = is_low(rule, int64(column[rows[at]]))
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


@shared
def reach_leaves(bins: Bins, rows: Rows, books: Books, shard: int) -> None:
    state, nodes, segments = books.state[0], books.nodes, rows.segments[shard]
    scores, counts = rows.scores[state.output], pointer(books.counts)
    for index in range(state.n_nodes):
        if not holds_rows(nodes, index):
            continue
        left = right = leaf_above(books, index)
        if left == NONE:
            left, right = nodes[index].left + 0, nodes[index].left + 1
        order = rows.order[line_of(nodes[index])][segments[index, 0] : segments[index, 1]]
        n_left = _settle(
            bins, rule_of(books, index), order, nodes, left, right, scores, rows.leaves
        )
        fetch_add(counts, left, n_left)
        fetch_add(counts, right, len(order) - n_left)
