"""Adds the tree that was just grown to an eval set's raw scores. See `eval_rows`, and `Device`."""

import cupy as cp

from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.eval_rows import BRANCH, EvalRows, child_of, is_split, value_of, write_branch


@kernel
def _write_branches(
    states: Array, nodes: Array, features: Array, edges: Array, branches: Array
) -> None:
    node_id = cuda.grid(1)
    if node_id < states[0].n_nodes:
        write_branch(states[0], nodes, node_id, features, edges, branches)


def list_branches(states: Array, nodes: Array, features: Array, edges: Array) -> Array:
    branches, grid = cp.empty(len(nodes), BRANCH), grid_for(len(nodes))
    launch(_write_branches, grid, BLOCK_DIM, states, nodes, features, edges, branches)
    return branches


@kernel
def _add_grown_tree(
    states: Array, branches: Array, category_sets: Array, rows: EvalRows, scores: Array
) -> None:
    row, node_id = cuda.grid(1), 0
    if row < rows.n_rows:
        while is_split(branches, node_id):
            value = value_of(rows, row, branches[node_id].feature)
            node_id = child_of(branches, category_sets, node_id, value)
        scores[states[0].fold, states[0].output, rows.first + row] += branches[node_id].value


def add_grown_tree(
    states: Array, branches: Array, category_sets: Array, rows: EvalRows, scores: Array
) -> None:
    grid = grid_for(rows.n_rows)
    launch(_add_grown_tree, grid, BLOCK_DIM, states, branches, category_sets, rows, scores)
