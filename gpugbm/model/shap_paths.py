"""Prepares trees for the TreeSHAP kernel, by working out all that does not depend on the row.

`gpugbm_kernels/shap.py` explains the algorithm. As there, a node also stands for the edge into it,
and an edge's column is the one that its parent splits on. Each edge has:

    cover_fraction   its share of the cover of itself and its sibling
    earlier          the nearest edge above it that has the same column, or else the root
    zero_fraction    the product of the cover fractions of its column's edges, down to this one
    n_columns        the number of distinct columns on the path down to it

For example, along a path that splits on the columns A, B and A again:

    node   column   cover_fraction   earlier   zero_fraction   n_columns
    0      (root)   1                0         1               0
    1      A        0.5              0         0.5             1
    3      B        0.4              0         0.4             2
    5      A        0.25             1         0.125           2
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from gpugbm.model.forest import join_trees
from gpugbm.model.tree import LEAF, Tree
from gpugbm_kernels.shap import Paths


class ShapTables(NamedTuple):
    """What explaining a row needs besides the packed forest."""

    paths: Paths  # on the host, with the nodes numbered as `forest.pack` numbers them
    stack_shape: tuple[int, int]  # the most levels, and the most quadrature points, of any tree
    means: np.ndarray  # float64 [tree]: the mean leaf value by cover, which goes into the bias


class Pairs(NamedTuple):
    """The pairs of columns that share a path in some tree. No other pair has an interaction.

    A row's values lie in *slots*: one for each column, one for the bias, and one for each pair.
    """

    slots: np.ndarray  # uint32 [column, column]: a pair's slot, in both orders; 0 if it has none
    # Each pair in both orders, sorted: int64 [2 * pair] each.
    columns: np.ndarray
    partners: np.ndarray


def tabulate(trees: Sequence[Tree]) -> ShapTables:
    """Make the tables for one or more trees. It goes down all of them at once, level by level."""
    roots, (feature, left, value, cover) = join_trees(trees, "feature", "left", "value", "cover")
    n_nodes = len(feature)
    parent, earlier = np.arange(n_nodes), np.arange(n_nodes)
    depth, n_columns = np.zeros((2, n_nodes), np.int64)
    cover_fraction, zero_fraction, fraction_of_root = np.ones((3, n_nodes))

    nodes = roots
    while len(splits := nodes[feature[nodes] != LEAF]):
        # The next level: all left children, then all right ones. `np.tile` lines up with that.
        nodes, parents = np.concatenate([left[splits], left[splits] + 1]), np.tile(splits, 2)
        pair_cover = np.tile(cover[left[splits]] + cover[left[splits] + 1], 2)
        parent[nodes], depth[nodes] = parents, depth[parents] + 1
        earlier[nodes] = np.tile(_earlier_edges(splits, feature, parent), 2)
        n_columns[nodes] = n_columns[parents] + (depth[earlier[nodes]] == 0)
        cover_fraction[nodes] = np.divide(
            cover[nodes], pair_cover, out=np.full(len(nodes), 0.5), where=pair_cover > 0
        )
        zero_fraction[nodes] = zero_fraction[earlier[nodes]] * cover_fraction[nodes]
        fraction_of_root[nodes] = fraction_of_root[parents] * cover_fraction[nodes]

    # A tree needs half as many quadrature points as its paths have columns at most. Trees that need
    # equally many share a rule. If three trees need 3, 1 and 3, the rules of 1 and of 3 points lie
    # end to end, and `first_points` is [1, 0, 1].
    n_points = np.maximum((np.maximum.reduceat(n_columns, roots) + 1) // 2, 1)
    rule_sizes, rule_of_tree = np.unique(n_points, return_inverse=True)
    points, weights = np.hstack([gauss_legendre(size) for size in rule_sizes.tolist()])
    first_points = (np.cumsum(rule_sizes) - rule_sizes)[rule_of_tree]
    weighted = np.where(feature == LEAF, fraction_of_root * value, 0.0)
    return ShapTables(
        paths=Paths(
            parent=parent.astype(np.uint64),
            cover_fraction=cover_fraction,
            zero_fraction=zero_fraction,
            earlier_zero_fraction=zero_fraction[earlier],
            earlier_depth=depth[earlier].astype(np.uint64),
            points=points,
            weights=weights,
            trees=np.column_stack([roots, first_points, n_points]).astype(np.uint64),
        ),
        stack_shape=(int(depth.max()) + 1, int(rule_sizes[-1])),
        means=np.array([math.fsum(terms) for terms in np.split(weighted, roots[1:])]),
    )


def find_pairs(trees: Sequence[Tree], paths: Paths, n_features: int) -> Pairs:
    """Go up from all splits at once, and note the columns that each one meets."""
    feature = np.concatenate([tree.feature for tree in trees])
    parent = paths.parent.view(np.int64)
    meets = np.zeros((n_features, n_features), bool)
    nodes = np.flatnonzero(feature != LEAF)
    columns = feature[nodes]
    while (has_parent := parent[nodes] != nodes).any():
        nodes, columns = parent[nodes[has_parent]], columns[has_parent]
        meets[columns, feature[nodes]] = meets[feature[nodes], columns] = True
    np.fill_diagonal(meets, False)
    columns, partners = np.nonzero(meets)
    low, high = columns[columns < partners], partners[columns < partners]
    slots = np.zeros(meets.shape, np.uint32)
    slots[low, high] = slots[high, low] = n_features + 1 + np.arange(len(low))
    return Pairs(slots, columns, partners)


def _earlier_edges(splits: np.ndarray, feature: np.ndarray, parent: np.ndarray) -> np.ndarray:
    """For each node in `splits`, the `earlier` of its two children.

    That is the first node on the way up, starting with the split itself, whose parent splits on the
    same column. If there is none it is the root, which is its own parent.
    """
    found, searching = splits.copy(), np.arange(len(splits))
    while len(searching):
        parents = parent[found[searching]]
        goes_on = (parents != found[searching]) & (feature[parents] != feature[splits[searching]])
        searching = searching[goes_on]
        found[searching] = parents[goes_on]
    return found


@cache
def gauss_legendre(n_points: int) -> np.ndarray:
    """The Gauss-Legendre rule on [0, 1], as float64 [2, point]: the points, then the weights.

    The last bits of NumPy's rule depend on the machine's LAPACK, and SHAP values must not. So its
    points are rounded, and then refined by Newton's method in plain arithmetic.
    """
    x = np.polynomial.legendre.leggauss(n_points)[0].round(10)
    for _ in range(3):
        # Bonnet's recursion gives the Legendre polynomial at x, and that of one degree lower.
        lower, polynomial = np.ones(n_points), x
        for degree in range(2, n_points + 1):
            lower, polynomial = (
                polynomial,
                ((2 * degree - 1) * x * polynomial - (degree - 1) * lower) / degree,
            )
        slope = n_points * (lower - x * polynomial) / (1 - x * x)
        x = x - polynomial / slope
    return np.array([(1 + x) / 2, 1 / ((1 - x * x) * slope * slope)])
