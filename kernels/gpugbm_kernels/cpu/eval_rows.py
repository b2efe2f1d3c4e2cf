"""Adds the tree that was just grown to an eval set's raw scores. See `eval_rows`, and `Device`."""

import numpy as np

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.eval_rows import BRANCH, EvalRows, child_of, value_of, write_branch
from gpugbm_kernels.layout import NONE

_TILE = 256  # rows: few enough that they stay in the cache from one level to the next
_LEAST_ROWS = 1 << 13  # Fewer take less time than waking a thread does.


@kernel
def _write_branches(
    states: np.ndarray,
    nodes: np.ndarray,
    features: np.ndarray,
    edges: np.ndarray,
    branches: np.ndarray,
) -> None:
    for node_id in range(states[0].n_nodes):
        write_branch(states[0], nodes[node_id], features, edges, branches[node_id])


def list_branches(
    states: np.ndarray, nodes: np.ndarray, features: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    branches = np.empty(len(nodes), BRANCH)
    _write_branches(states, nodes, features, edges, branches)
    return branches


@kernel
def _add(
    states: np.ndarray,
    branches: np.ndarray,
    category_sets: np.ndarray,
    rows: EvalRows,
    all_scores: np.ndarray,
    scratch: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Take a tile of rows down a level at a time, so that their loads overlap.

    `scratch`, uint32 [2, _TILE], has each row's node, and lists the rows that are not at a leaf.
    Every row is written to that list, and its end moves on only for those, which needs no branch.
    """
    scores = all_scores[states[0].fold, states[0].output][rows.first :]
    node_of, pending = scratch[0], scratch[1]
    for first in range(start, stop, _TILE):
        size = np.uint32(min(_TILE, stop - first))
        for i in range(size):
            node_of[i], pending[i] = 0, i
        n_pending = 0 if branches[0].left == NONE else np.int64(size)
        while n_pending:
            n_tried, n_pending = np.uint32(n_pending), 0
            for place in range(n_tried):
                i = pending[place]
                value = value_of(rows, first + i, branches[node_of[i]].feature)
                child = np.uint32(child_of(branches, category_sets, node_of[i], value))
                node_of[i], pending[np.uint32(n_pending)] = child, i
                n_pending += branches[child].left != NONE
        for i in range(size):
            scores[np.uint64(first + i)] += branches[node_of[i]].value


def add_grown_tree(
    threads: Threads,
    states: np.ndarray,
    branches: np.ndarray,
    category_sets: np.ndarray,
    rows: EvalRows,
    scores: np.ndarray,
) -> None:
    def add(start: int, stop: int) -> None:
        scratch = np.empty((2, _TILE), np.uint32)
        _add(states, branches, category_sets, rows, scores, scratch, start, stop)

    threads.map_ranges(add, rows.n_rows, _LEAST_ROWS)
