"""Adds the tree that was just grown to an eval set's raw scores. See `eval_rows`, and `Device`."""

import numpy as np

from gpugbm_kernels.cpu.intrinsics import pointer
from gpugbm_kernels.cpu.jit import kernel, subroutine
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.eval_rows import (
    BRANCH,
    EvalRows,
    child_of,
    is_split,
    numeric_child_of,
    value_of,
    write_branch,
)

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
        write_branch(states[0], nodes, node_id, features, edges, branches)


def list_branches(
    states: np.ndarray, nodes: np.ndarray, features: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    branches = np.empty(len(nodes), BRANCH)
    _write_branches(states, nodes, features, edges, branches)
    return branches


@subroutine
def _step_all(
    branches: np.ndarray,
    category_sets: np.ndarray,
    rows: EvalRows,
    first: int,
    pending: np.ndarray,
    nodes: np.ndarray,
) -> None:
    """Take the rows `first + pending` a step from their `nodes`."""
    if len(rows.indptr) or category_sets.size:
        for place in range(np.uint64(len(pending))):
            node_id = nodes[place]
            if is_split(branches, node_id):  # which saves a sparse row's search
                value = value_of(rows, first + pending[place], branches[node_id].feature)
                nodes[place] = child_of(branches, category_sets, node_id, value)
        return
    cells = pointer(rows.values[first * rows.n_columns :])
    for place in range(np.uint64(len(pending))):
        branch = branches[nodes[place]]
        value = cells[pending[place] * rows.n_columns + branch.feature]
        nodes[place] = numeric_child_of(branch, value)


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

    `scratch`, uint32 [3, _TILE], lists the rows that are still on their way and their nodes, and
    has each row's leaf. Taking finished rows off the list costs about as much as a step, so it
    starts only at the depth where half of each earlier tile's rows had finished.
    """
    scores = all_scores[states[0].fold, states[0].output][rows.first :]
    pending, nodes, leaves = scratch[0], scratch[1], scratch[2]
    lockstep_depth = 0
    for first in range(start, stop, _TILE):
        size = np.uint64(min(_TILE, stop - first))
        for i in range(size):
            pending[i], nodes[i] = i, 0
        n_pending, depth = size, 0
        while n_pending:
            _step_all(branches, category_sets, rows, first, pending[:n_pending], nodes)
            depth += 1
            if depth < lockstep_depth:
                continue
            n_tried, n_pending = n_pending, np.uint64(0)
            for place in range(n_tried):
                row, node_id = pending[place], nodes[place]
                pending[n_pending], nodes[n_pending], leaves[row] = row, node_id, node_id
                n_pending += np.uint64(is_split(branches, node_id))
            if n_pending > _TILE // 2:
                lockstep_depth = depth + 1
        for i in range(size):
            scores[np.uint64(first) + i] += branches[leaves[i]].value


def add_grown_tree(
    threads: Threads,
    states: np.ndarray,
    branches: np.ndarray,
    category_sets: np.ndarray,
    rows: EvalRows,
    scores: np.ndarray,
) -> None:
    def add(start: int, stop: int) -> None:
        scratch = np.empty((3, _TILE), np.uint32)
        _add(states, branches, category_sets, rows, scores, scratch, start, stop)

    threads.map_ranges(add, rows.n_rows, _LEAST_ROWS)
