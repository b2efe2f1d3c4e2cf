"""TreeSHAP on the CPU (see `shap`): each thread has its own stack, and a range of the rows."""

import numpy as np
from numba import uint64

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.predict import read_only
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.predict import Nodes
from gpugbm_kernels.shap import LaneRange, Paths, Stack, explain, new_stack

_LANES = 256  # enough rows to amortise the work on an edge that is the same for all of them
_STACK_CELLS = 1 << 20  # 16 MB for each thread, or 24 MB with interactions
_MIN_ROWS_PER_THREAD = 16


@kernel
def _explain(
    nodes: Nodes,
    paths: Paths,
    rows: np.ndarray,
    start: int,
    stop: int,
    stack: Stack,
    pair_slots: np.ndarray,
    shap_values: np.ndarray,
) -> None:
    """Add to `shap_values` for the rows `start` to `stop`, as many at a time as there are lanes."""
    n_lanes = stack.one_fraction.shape[1]
    for first in range(start, stop, n_lanes):
        lanes = LaneRange(uint64(0), uint64(min(n_lanes, stop - first)), uint64(first))
        explain(nodes, paths, rows, lanes, stack, pair_slots, shap_values)


def add_shap_values(
    threads: Threads,
    nodes: Nodes,
    paths: Paths,
    stack_shape: tuple[int, int],
    rows: np.ndarray,
    pair_slots: np.ndarray,
    shap_values: np.ndarray,
) -> None:
    rows, for_pairs = read_only(rows), len(pair_slots) > 0

    def explain_range(start: int, stop: int) -> None:
        stack = new_stack(
            np, stack_shape, min(_LANES, stop - start), _STACK_CELLS, for_pairs=for_pairs
        )
        _explain(nodes, paths, rows, start, stop, stack, pair_slots, shap_values)

    threads.map_ranges(explain_range, len(rows), _MIN_ROWS_PER_THREAD)
