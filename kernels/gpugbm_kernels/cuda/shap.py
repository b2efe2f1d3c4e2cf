"""TreeSHAP on a GPU (see `shap`), with a thread for each lane of one shared stack.

The lane is the stack's last axis, so neighbouring threads touch neighbouring memory.

A CPU's thread divides once for hundreds of rows. Here each thread has one row, and a division takes
dozens of instructions. So the threads of a warp take a quadrature point each, and then share their
results. All of them must therefore go through the trees, if need be with an empty range of lanes.
"""

from typing import Any

import cupy as cp
from numba import uint32, uint64

from gpugbm_kernels import shap
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch, replaces
from gpugbm_kernels.cuda.warp import FULL_MASK
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import fma, inlined, int64
from gpugbm_kernels.predict import Nodes
from gpugbm_kernels.shap import LaneRange, Paths, Stack, explain, new_stack
from gpugbm_kernels.warp import WARP_SIZE

_STACK_CELLS = 1 << 23  # 230,000 lanes at depth 8 in 128 MB, or 192 MB with interactions
# A row follows an edge, departs from the path there, or departed at an earlier split on the column.
# The change for a point and a case is number 3 * point + case. A warp works out 32 of them at once.
_N_CASES = 3


@inlined
def _case_of_row(paths: Paths, node: int, depth: int, lanes: LaneRange, stack: Stack) -> int:
    if lanes.start == lanes.stop:
        return 0
    followed = stack.one_fraction[paths.earlier_depth[node], lanes.start]
    return 2 - int64(followed) - int64(stack.one_fraction[depth, lanes.start])


@inlined
def _own_change(
    changes_at: Any, if_departed: float, paths: Paths, node: int, points: Array, first: int
) -> float:
    """The change number `first` + this thread's lane, if there is one."""
    point, case = divmod(uint32(first + cuda.laneid), uint32(_N_CASES))
    if_follows, if_departs = changes_at(paths, node, points[uint64(min(point, len(points) - 1))])
    return if_follows if case == 0 else (if_departs if case == 1 else if_departed)


@inlined
def _first_cell(stack: Stack, depth: int, lanes: LaneRange) -> tuple[int, int, int]:
    """The flat index of `[depth, 0, lane]` in the stack, and the steps between depths and points.

    Stepping through it takes far fewer instructions than indexing three axes for each access.
    """
    _, n_points, n_lanes = stack.product.shape
    return int64(depth) * n_points * n_lanes + int64(lanes.start), n_points * n_lanes, n_lanes


@replaces(shap.enter)
def _enter(
    paths: Paths, node: int, depth: int, value: float, points: Array, lanes: LaneRange, stack: Stack
) -> None:
    case = _case_of_row(paths, node, depth, lanes, stack)
    cell, per_depth, per_point = _first_cell(stack, depth, lanes)
    products, totals = stack.product.flat, stack.total.flat
    number, source, own = 0, WARP_SIZE, 0.0
    while number < _N_CASES * len(points):
        if source > WARP_SIZE - _N_CASES:
            if_departed, source = paths.cover_fraction[node], 0
            own = _own_change(shap.entering_changes, if_departed, paths, node, points, number)
        change = cuda.shfl_sync(FULL_MASK, own, source + case)
        if lanes.start < lanes.stop:
            products[cell] = product = products[cell - per_depth] * change
            totals[cell] = fma(product, value, 0.0)
        cell, number, source = cell + per_point, number + _N_CASES, source + _N_CASES


@replaces(shap.leave)
def _leave(
    paths: Paths,
    node: int,
    depth: int,
    points: Array,
    lanes: LaneRange,
    stack: Stack,
    column_values: Array,
) -> None:
    case = _case_of_row(paths, node, depth, lanes, stack)
    cell, per_depth, per_point = _first_cell(stack, depth, lanes)
    has_row, row = lanes.start < lanes.stop, lanes.start + lanes.row_offset
    shap_value, totals = column_values[row] if has_row else 0.0, stack.total.flat
    number, source, own = 0, WARP_SIZE, 0.0
    while number < _N_CASES * len(points):
        if source > WARP_SIZE - _N_CASES:
            own, source = _own_change(shap.leaving_changes, 0.0, paths, node, points, number), 0
        change = cuda.shfl_sync(FULL_MASK, own, source + case)
        if has_row:
            shap_value = fma(totals[cell], change, shap_value)
            totals[cell - per_depth] += totals[cell]
        cell, number, source = cell + per_point, number + _N_CASES, source + _N_CASES
    if has_row:
        column_values[row] = shap_value


@kernel
def _explain(
    nodes: Nodes, paths: Paths, rows: Array, stack: Stack, pair_slots: Array, shap_values: Array
) -> None:
    """A thread adds to `shap_values` for the rows lane, lane + n_lanes and so on."""
    lane, n_lanes = cuda.grid(1), stack.one_fraction.shape[1]
    for first in range(0, len(rows), n_lanes):
        n_rows = min(n_lanes, len(rows) - first)
        if lane - cuda.laneid < n_rows:
            lanes = LaneRange(uint64(lane), uint64(lane + (lane < n_rows)), uint64(first))
            explain(nodes, paths, rows, lanes, stack, pair_slots, shap_values)


def add_shap_values(
    nodes: Nodes,
    paths: Paths,
    stack_shape: tuple[int, int],
    rows: Array,
    pair_slots: Array,
    shap_values: Array,
) -> None:
    stack = new_stack(cp, stack_shape, len(rows), _STACK_CELLS, for_pairs=len(pair_slots) > 0)
    n_lanes = stack.one_fraction.shape[1]
    launch(
        _explain, grid_for(n_lanes), BLOCK_DIM, nodes, paths, rows, stack, pair_slots, shap_values
    )
