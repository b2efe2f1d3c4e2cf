"""Refits a grown tree's leaves on a GPU. See `refit`, and `Device` for the arguments."""

import cupy as cp

from gpugbm_kernels import refit
from gpugbm_kernels.binary_search import sort_key
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.warp import WARP_SIZE


@kernel
def _write_residuals(
    states: Array,
    nodes: Array,
    leaves: Array,
    target: Array,
    scores: Array,
    rows: Array,
    keys: Array,
    groups: Array,
) -> None:
    i, output = cuda.grid(1), states[0].output
    if i < len(keys):
        row = rows[i] if len(rows) else i
        keys[i] = sort_key(target[min(output, len(target) - 1), row] - scores[output, row], 8)
        groups[i] = refit.group_of(nodes, leaves[row])


def write_residuals(
    states: Array,
    nodes: Array,
    leaves: Array,
    target: Array,
    scores: Array,
    rows: Array,
    keys: Array,
    groups: Array,
) -> None:
    arguments = states, nodes, leaves, target, scores, rows, keys, groups
    launch(_write_residuals, grid_for(len(keys)), BLOCK_DIM, *arguments)


@kernel
def _set_values(
    states: Array, nodes: Array, features: Array, quantiles: Array, max_step: float, scratch: Array
) -> None:
    refit.set_values(states[0], nodes, features, quantiles, max_step, scratch)


@kernel
def _add_values(states: Array, nodes: Array, leaves: Array, scores: Array) -> None:
    row = cuda.grid(1)
    if row < len(leaves):
        scores[states[0].output, row] += nodes[leaves[row]].value


def refit_leaves(
    states: Array,
    nodes: Array,
    features: Array,
    quantiles: Array,
    max_step: float,
    leaves: Array,
    scores: Array,
) -> None:
    scratch = cp.empty((refit.SCRATCH_PER_NODE, len(nodes)))
    launch(_set_values, 1, WARP_SIZE, states, nodes, features, quantiles, max_step, scratch)
    launch(_add_values, grid_for(len(leaves)), BLOCK_DIM, states, nodes, leaves, scores)
