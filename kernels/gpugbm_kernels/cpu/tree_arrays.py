"""Reads a finished tree from the books. This runs on the host, whichever device grew the tree."""

import numpy as np

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.layout import NONE


@kernel
def order_breadth_first(states: np.ndarray, nodes: np.ndarray, numbers: np.ndarray) -> int:
    """List the kept nodes breadth first, which no batching changes, and return how many."""
    numbers[0], size, at = 0, 1, 0
    while at < size:
        node = nodes[numbers[at]]
        if node.kept_in_pass == states[0].n_passes:
            numbers[size], numbers[size + 1] = node.left, node.left + 1
            size += 2
        at += 1
    return size


@kernel
def fill_tree_arrays(
    states: np.ndarray,
    nodes: np.ndarray,
    leaf_counts: np.ndarray,
    features: np.ndarray,
    edges: np.ndarray,
    numbers: np.ndarray,
    out: tuple[np.ndarray, ...],
) -> None:
    """Fill a tree's arrays in the scores' own units, children before their parents."""
    feature, threshold, missing_left, left, value, gain, count, cover = out
    state, child = states[0], len(numbers)
    gradient_scale, hessian_scale = (
        np.float64(state.gradient_scale),
        np.float64(state.hessian_scale),
    )
    for at in range(len(numbers) - 1, -1, -1):
        node = nodes[numbers[at]]
        value[at], cover[at] = node.value, node.hessian / hessian_scale
        if node.kept_in_pass != state.n_passes:
            feature[at] = left[at] = NONE
            threshold[at], missing_left[at], gain[at] = 0.0, False, 0.0
            count[at] = leaf_counts[numbers[at]]
            continue
        child -= 2
        column = features[node.feature]
        feature[at], left[at], missing_left[at] = node.feature, child, node.missing_left != 0
        threshold[at] = 0.0 if column.categorical else edges[column.offset + node.bin]
        gain[at] = node.gain * (hessian_scale / (gradient_scale * gradient_scale))
        count[at] = count[child] + count[child + 1]
