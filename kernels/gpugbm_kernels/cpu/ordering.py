"""Puts a finished tree's nodes in order. This runs on the host, whichever device grew the tree."""

import numpy as np

from gpugbm_kernels.cpu.jit import kernel


@kernel
def _order(
    nodes: np.ndarray, counts: np.ndarray, last_pass: int, numbers: np.ndarray, totals: np.ndarray
) -> int:
    numbers[0], size, at = 0, 1, 0
    while at < size:
        node = nodes[numbers[at]]
        if node.kept_in == last_pass:
            numbers[size], numbers[size + 1] = node.left, node.left + 1
            size += 2
        at += 1
    children = size
    for at in range(size - 1, -1, -1):
        if nodes[numbers[at]].kept_in == last_pass:
            children -= 2
            totals[at] = totals[children] + totals[children + 1]
        else:
            totals[at] = counts[numbers[at]]
    return size


def order_nodes(
    nodes: np.ndarray, counts: np.ndarray, n_nodes: int, last_pass: int
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the kept nodes, breadth first, and the rows below each."""
    numbers, totals = np.empty((2, n_nodes), np.int64)
    size = _order(nodes, counts, last_pass, numbers, totals)
    return numbers[:size], totals[:size].copy()
