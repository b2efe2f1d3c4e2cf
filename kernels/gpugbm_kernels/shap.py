"""Exact TreeSHAP, in one pass over each tree.

Take a leaf and a column on its path. Let `zero_fraction` be the share of the training cover that
follows the path at that column's splits, `on` be 1 if the row follows it there, else 0, and

    f(t) = reach * (1 - t) + on * t

The leaf adds this to the column's Shapley value:

    value * integral from 0 to 1 of (product of f over the path's columns) * (on - reach) / f

The integrand is a polynomial, so Gauss-Legendre quadrature on half as many points as the path has
columns is exact. At each point the product is built on the way down, and summed over the leaves on
the way up. Each edge then credits its column with that sum times the change that the edge made to
(on - reach) / f, which telescopes to the right factor when a path splits a column again.

The order of the visits does not depend on the row. So a CPU takes many rows, called lanes, along at
once in its vector units, and a GPU's threads take one lane each and never diverge.
"""

from types import ModuleType
from typing import NamedTuple

from numba import uint64

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import fma, inlined
from gpugbm_kernels.predict import Nodes, column_of, is_leaf, left_of, step


class Paths(NamedTuple):
    """What TreeSHAP needs beside a dense forest. A node stands for the edge that leads to it."""

    parent: Array  # uint64 [n_nodes]
    cover_fraction: Array  # float64 [n_nodes]; of the parent's cover
    zero_fraction: Array  # float64 [n_nodes]; the product of the shares on this column so far
    # The nearest edge above on the same column, or else the root, whose reach is 1:
    earlier_zero_fraction: Array  # float64 [n_nodes]
    earlier_depth: Array  # uint64 [n_nodes]
    points: Array  # float64; quadrature rules, end to end
    weights: Array  # float64; likewise
    trees: Array  # uint64 [n_trees, 3]; the root, and the rule's first point and number of points


class Stack(NamedTuple):
    """Scratch: each lane's state at every depth of the current path."""

    on: Array  # uint8 [n_depths, n_lanes]
    product: Array  # float64 [n_depths, n_points, n_lanes]; times the point's weight
    total: Array  # float64 [n_depths, n_points, n_lanes]; over the leaves below, times their values


class Lanes(NamedTuple):
    """Lanes `start` to `stop` of the stack hold the rows from `start + shift` on. All uint64."""

    start: int
    stop: int
    shift: int


@inlined
def _follow(
    nodes: Nodes, paths: Paths, node: int, depth: int, rows: Array, lanes: Lanes, on: Array
) -> None:
    parent, earlier = paths.parent[node], paths.earlier_depth[node]
    if node == left_of(nodes, parent):
        for lane in range(lanes.start, lanes.stop):
            value = rows[lane + lanes.shift, column_of(nodes, parent)]
            on[depth, lane] = on[earlier, lane] & (step(nodes, parent, value) == node)
    else:
        for lane in range(lanes.start, lanes.stop):
            on[depth, lane] ^= on[earlier, lane]  # those that did not go left


@inlined
def _enter(
    paths: Paths, node: int, depth: int, value: float, points: Array, lanes: Lanes, stack: Stack
) -> None:
    cover_fraction, zero_fraction, earlier = (
        paths.cover_fraction[node],
        paths.zero_fraction[node],
        paths.earlier_depth[node],
    )
    for point in range(len(points)):
        t = points[point]
        before = fma(paths.earlier_zero_fraction[node], 1.0 - t, t)
        stays, strays = fma(zero_fraction, 1.0 - t, t) / before, zero_fraction * (1.0 - t) / before
        for lane in range(lanes.start, lanes.stop):
            change = strays if stack.on[earlier, lane] else cover_fraction
            change = stays if stack.on[depth, lane] else change
            product = stack.product[depth - uint64(1), point, lane] * change
            stack.product[depth, point, lane] = product
            # A plain product could be fused into the sum that it later joins.
            stack.total[depth, point, lane] = fma(product, value, 0.0)


@inlined
def _leave(
    paths: Paths, node: int, depth: int, points: Array, lanes: Lanes, stack: Stack, credit: Array
) -> None:
    zero_fraction, earlier_zero_fraction = (
        paths.zero_fraction[node],
        paths.earlier_zero_fraction[node],
    )
    earlier = paths.earlier_depth[node]
    for point in range(len(points)):
        t = points[point]
        before = (1.0 - earlier_zero_fraction) / fma(earlier_zero_fraction, 1.0 - t, t)
        stays, strays = (
            (1.0 - zero_fraction) / fma(zero_fraction, 1.0 - t, t) - before,
            -1.0 / (1.0 - t) - before,
        )
        for lane in range(lanes.start, lanes.stop):
            change = strays if stack.on[earlier, lane] else 0.0
            change = stays if stack.on[depth, lane] else change
            total = stack.total[depth, point, lane]
            credit[lane + lanes.shift] = fma(total, change, credit[lane + lanes.shift])
            stack.total[depth - uint64(1), point, lane] += total


@inlined
def explain(
    nodes: Nodes, paths: Paths, rows: Array, lanes: Lanes, stack: Stack, shap_values: Array
) -> None:
    """Add the lanes' Shapley values to `shap_values[output, column, row]`, tree by tree."""
    one = uint64(1)
    for tree in range(len(paths.trees)):
        root, first_point = paths.trees[tree, 0], paths.trees[tree, 1]
        if is_leaf(nodes, root):
            continue
        points = paths.points[first_point : first_point + paths.trees[tree, 2]]
        for point in range(len(points)):
            for lane in range(lanes.start, lanes.stop):
                stack.on[0, lane] = 1
                stack.product[0, point, lane] = paths.weights[first_point + uint64(point)]
                stack.total[0, point, lane] = 0.0

        node, depth = left_of(nodes, root), one
        while depth:
            _follow(nodes, paths, node, depth, rows, lanes, stack.on)
            value = nodes.values[node] if is_leaf(nodes, node) else 0.0
            _enter(paths, node, depth, value, points, lanes, stack)
            if not is_leaf(nodes, node):
                node, depth = left_of(nodes, node), depth + one
                continue
            while depth:  # up to the first right child that is still to be visited
                parent = paths.parent[node]
                credit = shap_values[tree % len(shap_values), column_of(nodes, parent)]
                _leave(paths, node, depth, points, lanes, stack, credit)
                if node == left_of(nodes, parent):
                    node += one
                    break
                node, depth = parent, depth - one


def new_stack(xp: ModuleType, shape: tuple[int, int], n_lanes: int, most_cells: int) -> Stack:
    """Room for a `shape` of (depths, points), with as many of the lanes as fit."""
    n_depths, n_points = shape
    n_lanes = max(1, min(n_lanes, most_cells // (n_depths * n_points)))
    return Stack(
        xp.empty((n_depths, n_lanes), xp.uint8),
        xp.empty((n_depths, n_points, n_lanes)),
        xp.empty((n_depths, n_points, n_lanes)),
    )
