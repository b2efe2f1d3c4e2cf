"""TreeSHAP on a GPU (see `shap`), with a thread for each lane of one shared stack.

The lane is the stack's last axis, so neighbouring threads touch neighbouring memory.
"""

import cupy as cp
from numba import uint64

from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.predict import Nodes
from gpugbm_kernels.shap import LaneRange, Paths, Stack, explain, new_stack

_STACK_CELLS = 1 << 23  # 128 MB, or 230,000 lanes at depth 8


@kernel
def _explain(nodes: Nodes, paths: Paths, rows: Array, stack: Stack, shap_values: Array) -> None:
    """A thread adds to `shap_values` for the rows lane, lane + n_lanes and so on."""
    lane, n_lanes = cuda.grid(1), stack.one_fraction.shape[1]
    if lane < n_lanes:
        for row in range(lane, len(rows), n_lanes):
            lanes = LaneRange(uint64(lane), uint64(lane + 1), uint64(row - lane))
            explain(nodes, paths, rows, lanes, stack, shap_values)


def add_shap_values(
    nodes: Nodes, paths: Paths, stack_shape: tuple[int, int], rows: Array, shap_values: Array
) -> None:
    stack = new_stack(cp, stack_shape, len(rows), _STACK_CELLS)
    n_lanes = stack.one_fraction.shape[1]
    launch(_explain, grid_for(n_lanes), BLOCK_DIM, nodes, paths, rows, stack, shap_values)
