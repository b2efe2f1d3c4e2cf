"""TreeSHAP, on a run of rows at a time."""

import numpy as np
from numba import uint64

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.predict import read_only
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.predict import Nodes
from gpugbm_kernels.shap import Lanes, Paths, Stack, explain, new_stack

_LANES = 256  # enough to hide the work on an edge that is the same for all rows
_STACK_CELLS = 1 << 20
_LEAST_ROWS_PER_THREAD = 16


@kernel
def _explain(
    nodes: Nodes,
    paths: Paths,
    rows: np.ndarray,
    start: int,
    stop: int,
    stack: Stack,
    shap_values: np.ndarray,
) -> None:
    n_lanes = stack.on.shape[1]
    for first in range(start, stop, n_lanes):
        lanes = Lanes(uint64(0), uint64(min(n_lanes, stop - first)), uint64(first))
        explain(nodes, paths, rows, lanes, stack, shap_values)


def add_shap_values(
    threads: Threads,
    nodes: Nodes,
    paths: Paths,
    stack_shape: tuple[int, int],
    rows: np.ndarray,
    shap_values: np.ndarray,
) -> None:
    rows = read_only(rows)

    def explain_range(start: int, stop: int) -> None:
        stack = new_stack(np, stack_shape, min(_LANES, stop - start), _STACK_CELLS)
        _explain(nodes, paths, rows, start, stop, stack, shap_values)

    threads.map_ranges(explain_range, len(rows), _LEAST_ROWS_PER_THREAD)
