"""Refits a grown tree's leaves on the CPU. See `refit`, and `Device` for the arguments."""

import numpy as np

from gpugbm_kernels import refit
from gpugbm_kernels.binary_search import sort_key
from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.threads import Threads

_LEAST_ROWS = 1 << 16  # Fewer take less time than waking a thread does.


@kernel
def _write_residuals(
    states: np.ndarray,
    nodes: np.ndarray,
    leaves: np.ndarray,
    targets: np.ndarray,
    all_scores: np.ndarray,
    rows: np.ndarray,
    keys: np.ndarray,
    groups: np.ndarray,
    group_of_node: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for node_id in range(states[0].n_nodes):
        group_of_node[node_id] = refit.group_of(nodes, node_id)
    output = states[0].output
    target, scores = targets[min(output, len(targets) - 1)], all_scores[output]
    for i in range(np.uint32(start), np.uint32(stop)):
        row = np.uint32(rows[i] if len(rows) else i)
        keys[i] = sort_key(target[row] - scores[row], 8)
        groups[i] = group_of_node[np.uint32(leaves[row])]


def write_residuals(
    threads: Threads,
    states: np.ndarray,
    nodes: np.ndarray,
    leaves: np.ndarray,
    target: np.ndarray,
    scores: np.ndarray,
    rows: np.ndarray,
    keys: np.ndarray,
    groups: np.ndarray,
) -> None:
    def write(start: int, stop: int) -> None:
        table = np.empty(len(nodes), np.int32)
        _write_residuals(
            states, nodes, leaves, target, scores, rows, keys, groups, table, start, stop
        )

    threads.map_ranges(write, len(keys), _LEAST_ROWS)


@kernel
def _set_values(
    states: np.ndarray,
    nodes: np.ndarray,
    features: np.ndarray,
    quantiles: np.ndarray,
    max_step: float,
    scratch: np.ndarray,
) -> None:
    refit.set_values(states[0], nodes, features, quantiles, max_step, scratch)


@kernel
def _add_values(
    states: np.ndarray,
    nodes: np.ndarray,
    leaves: np.ndarray,
    all_scores: np.ndarray,
    start: int,
    stop: int,
) -> None:
    scores = all_scores[states[0].output]
    for row in range(np.uint32(start), np.uint32(stop)):
        scores[row] += nodes[np.uint32(leaves[row])].value


def refit_leaves(
    threads: Threads,
    states: np.ndarray,
    nodes: np.ndarray,
    features: np.ndarray,
    quantiles: np.ndarray,
    max_step: float,
    leaves: np.ndarray,
    scores: np.ndarray,
) -> None:
    def add(start: int, stop: int) -> None:
        _add_values(states, nodes, leaves, scores, start, stop)

    scratch = np.empty((refit.SCRATCH_PER_NODE, len(nodes)))
    _set_values(states, nodes, features, quantiles, max_step, scratch)
    threads.map_ranges(add, len(leaves), _LEAST_ROWS)
