"""Exact TreeSHAP, in one depth-first pass over each tree.

Take a leaf, and a column that its path splits on. As in Lundberg's TreeSHAP, the column has

    z, its zero fraction   the fraction of the cover that follows the path at those splits
    o, its one fraction    1 if the row follows the path at all of those splits, else 0

With f(t) = z * (1 - t) + o * t, the leaf adds this to the column's Shapley value:

    value * integral from 0 to 1 of (product of f over the path's columns) * (o - z) / f

The integrand is a polynomial, so Gauss-Legendre quadrature is exact with half as many points as the
path has columns. At each point, the product is built on the way down, and summed over the leaves on
the way up. Each edge then adds to its column that sum times the change that the edge made to
(o - z) / f. If a path splits on a column again, these changes telescope to the right factor.

The interaction value of two columns is half of the same integral, with both columns' (o - z) / f.
So each edge also adds, for each edge above it, half its sum times both edges' changes. That takes
the same pass and the same points, and touches only the pairs of columns that share a path.

The order in which nodes are visited does not depend on the row, so many rows go along together, one
in each *lane*: of a CPU's vector units, or of a GPU's warps, which then never diverge.
"""

from types import ModuleType
from typing import NamedTuple

from numba import uint64

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import fma, inlined
from gpugbm_kernels.predict import Nodes, column_of, is_leaf, left_of, step


class Paths(NamedTuple):
    """What TreeSHAP needs besides `predict.Nodes`. A node also stands for the edge into it."""

    parent: Array  # uint64 [node]
    cover_fraction: Array  # float64 [node]: its cover over its parent's
    zero_fraction: Array  # float64 [node]: that of the edge's column, with this edge included
    # Of the nearest edge above that splits on the same column. If there is none, the root stands in
    # for it, with both fractions 1.
    earlier_zero_fraction: Array  # float64 [node]
    earlier_depth: Array  # uint64 [node]
    points: Array  # float64 [point]: the points of several quadrature rules, end to end
    weights: Array  # float64 [point]: their weights
    trees: Array  # uint64 [tree, 3]: its root, its rule's first point, and its number of points


class Stack(NamedTuple):
    """Scratch: each lane's state at every depth of the current path."""

    one_fraction: Array  # uint8 [depth, lane]: that of the column of the edge at this depth
    product: Array  # float64 [depth, point, lane]: the product of f, times the point's weight
    total: Array  # float64 [depth, point, lane]: product * value, summed over the leaves below
    change: Array  # float64 [depth, point, lane]: the edge's to (o - z) / f; only for interactions


class LaneRange(NamedTuple):
    """The lanes of a stack that one thread owns. Lane `i` has row `i + row_offset`. All uint64."""

    start: int
    stop: int
    row_offset: int


@inlined
def _follow(
    nodes: Nodes,
    paths: Paths,
    node: int,
    depth: int,
    rows: Array,
    lanes: LaneRange,
    one_fraction: Array,
) -> None:
    """Set each lane's one fraction for the edge into `node`. A left child must come first."""
    parent, earlier = paths.parent[node], paths.earlier_depth[node]
    if node == left_of(nodes, parent):
        for lane in range(lanes.start, lanes.stop):
            value = rows[lane + lanes.row_offset, column_of(nodes, parent)]
            one_fraction[depth, lane] = one_fraction[earlier, lane] & (
                step(nodes, parent, value) == node
            )
    else:
        for lane in range(lanes.start, lanes.stop):
            # This depth still holds the left sibling's result, so the row need not be read.
            one_fraction[depth, lane] ^= one_fraction[earlier, lane]


@inlined
def entering_changes(paths: Paths, node: int, t: float) -> tuple[float, float]:
    """The factor on the product at the point `t`: if a row follows this edge, or departs here."""
    zero_fraction = paths.zero_fraction[node]
    before = fma(paths.earlier_zero_fraction[node], 1.0 - t, t)
    return fma(zero_fraction, 1.0 - t, t) / before, zero_fraction * (1.0 - t) / before


@inlined
def leaving_changes(paths: Paths, node: int, t: float) -> tuple[float, float]:
    """What this edge adds to (o - z) / f at the point `t`, in the same two cases."""
    zero_fraction, earlier = paths.zero_fraction[node], paths.earlier_zero_fraction[node]
    before = (1.0 - earlier) / fma(earlier, 1.0 - t, t)
    if_follows = (1.0 - zero_fraction) / fma(zero_fraction, 1.0 - t, t) - before
    return if_follows, -1.0 / (1.0 - t) - before


@inlined
def enter(
    paths: Paths, node: int, depth: int, value: float, points: Array, lanes: LaneRange, stack: Stack
) -> None:
    """Go down the edge into `node`: replace its column's f in the product, and start its total.

    Each lane's row follows this edge, departs from the path here, or departed at an earlier split
    on this column. The three factors are worked out once, and each lane only picks one.
    """
    cover_fraction = paths.cover_fraction[node]
    earlier = paths.earlier_depth[node]
    for point in range(len(points)):
        if_follows, if_departs = entering_changes(paths, node, points[point])
        for lane in range(lanes.start, lanes.stop):
            change = if_departs if stack.one_fraction[earlier, lane] else cover_fraction
            change = if_follows if stack.one_fraction[depth, lane] else change
            product = stack.product[depth - uint64(1), point, lane] * change
            stack.product[depth, point, lane] = product
            # A GPU could fuse a plain product into the sum that it later joins; a CPU would not.
            stack.total[depth, point, lane] = fma(product, value, 0.0)


@inlined
def _change_of_lane(
    stack: Stack, depth: int, earlier: int, lane: int, changes: tuple[float, float]
) -> float:
    """The one of `leaving_changes` that applies to a lane's row; 0 if that departed earlier."""
    change = changes[1] if stack.one_fraction[earlier, lane] else 0.0
    return changes[0] if stack.one_fraction[depth, lane] else change


@inlined
def leave(
    paths: Paths,
    node: int,
    depth: int,
    points: Array,
    lanes: LaneRange,
    stack: Stack,
    column_values: Array,
) -> None:
    """Go back up the edge into `node`: add its term to `column_values`, and pass its total up.

    `column_values`, float64 [row], holds the Shapley values of the column that the edge splits on.
    """
    earlier = paths.earlier_depth[node]
    for point in range(len(points)):
        changes = leaving_changes(paths, node, points[point])
        for lane in range(lanes.start, lanes.stop):
            change = _change_of_lane(stack, depth, earlier, lane, changes)
            total = stack.total[depth, point, lane]
            row = lane + lanes.row_offset
            column_values[row] = fma(total, change, column_values[row])
            stack.total[depth - uint64(1), point, lane] += total


@inlined
def _keep_changes(
    paths: Paths, node: int, depth: int, points: Array, lanes: LaneRange, stack: Stack
) -> None:
    """Put the changes of the edge into `node` on the stack, for the edges below it to pair with."""
    earlier = paths.earlier_depth[node]
    for point in range(len(points)):
        changes = leaving_changes(paths, node, points[point])
        for lane in range(lanes.start, lanes.stop):
            stack.change[depth, point, lane] = _change_of_lane(stack, depth, earlier, lane, changes)


@inlined
def _add_interactions(
    nodes: Nodes,
    paths: Paths,
    node: int,
    depth: int,
    n_points: int,
    lanes: LaneRange,
    stack: Stack,
    pair_slots: Array,
    values: Array,
) -> None:
    """Pair the edge into `node`, whose total is complete, with each edge above it.

    `values`, float64 [slot, row], is one output's part of `shap_values`.
    """
    for point in range(n_points):  # No edge below is left to read this depth's changes.
        for lane in range(lanes.start, lanes.stop):
            stack.change[depth, point, lane] *= 0.5 * stack.total[depth, point, lane]
    split, above = paths.parent[node], depth - uint64(1)
    column = column_of(nodes, split)
    while above:
        split = paths.parent[split]
        if column_of(nodes, split) != column:
            pair = values[pair_slots[column, column_of(nodes, split)]]
            for point in range(n_points):
                lower, upper = stack.change[depth, point], stack.change[above, point]
                for lane in range(lanes.start, lanes.stop):
                    row = lane + lanes.row_offset
                    pair[row] = fma(lower[lane], upper[lane], pair[row])
        above -= uint64(1)


@inlined
def explain(
    nodes: Nodes,
    paths: Paths,
    rows: Array,
    lanes: LaneRange,
    stack: Stack,
    pair_slots: Array,
    shap_values: Array,
) -> None:
    """Add the Shapley values of the lanes' rows to `shap_values`, tree by tree.

    The arrays are those of `Device.add_shap_values`. Only the given lanes of the stack and their
    rows of `shap_values` are written.
    """
    one = uint64(1)
    for tree in range(len(paths.trees)):
        root, first_point = paths.trees[tree, 0], paths.trees[tree, 1]
        if is_leaf(nodes, root):
            continue
        values = shap_values[tree % len(shap_values)]
        points = paths.points[first_point : first_point + paths.trees[tree, 2]]
        for point in range(len(points)):
            for lane in range(lanes.start, lanes.stop):
                stack.one_fraction[0, lane] = 1
                stack.product[0, point, lane] = paths.weights[first_point + uint64(point)]
                stack.total[0, point, lane] = 0.0

        node, depth = left_of(nodes, root), one
        while depth:
            _follow(nodes, paths, node, depth, rows, lanes, stack.one_fraction)
            value = nodes.values[node] if is_leaf(nodes, node) else 0.0
            enter(paths, node, depth, value, points, lanes, stack)
            if len(pair_slots):
                _keep_changes(paths, node, depth, points, lanes, stack)
            if not is_leaf(nodes, node):
                node, depth = left_of(nodes, node), depth + one
                continue
            while depth:  # up to the first right child that is still to be visited
                parent = paths.parent[node]
                leave(paths, node, depth, points, lanes, stack, values[column_of(nodes, parent)])
                if len(pair_slots):
                    _add_interactions(
                        nodes, paths, node, depth, len(points), lanes, stack, pair_slots, values
                    )
                if node == left_of(nodes, parent):
                    node += one
                    break
                node, depth = parent, depth - one


def new_stack(
    xp: ModuleType, shape: tuple[int, int], n_lanes: int, max_cells: int, *, for_pairs: bool
) -> Stack:
    """Allocate for a `shape` of (depths, points), with fewer lanes if `max_cells` demands it."""
    n_depths, n_points = shape
    n_lanes = max(1, min(n_lanes, max_cells // (n_depths * n_points)))
    return Stack(
        xp.empty((n_depths, n_lanes), xp.uint8),
        xp.empty((n_depths, n_points, n_lanes)),
        xp.empty((n_depths, n_points, n_lanes)),
        xp.empty((n_depths if for_pairs else 1, n_points, n_lanes)),
    )
