"""Prepares trees for the TreeSHAP kernel: all that does not depend on the row."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from gpugbm.model.forest import join_trees
from gpugbm.model.tree import LEAF, Tree
from gpugbm_kernels.shap import Paths


class ShapTables(NamedTuple):
    paths: Paths  # on the host; nodes are numbered as by `forest.pack`
    stack_shape: tuple[int, int]  # the most depths and quadrature points of any tree
    means: np.ndarray  # each tree's mean leaf value, weighted by cover


def tabulate(trees: Sequence[Tree]) -> ShapTables:
    roots, (feature, left, value, cover) = join_trees(trees, "feature", "left", "value", "cover")
    n_nodes = len(feature)
    parent, earlier = np.arange(n_nodes), np.arange(n_nodes)
    depth, n_columns = np.zeros((2, n_nodes), np.int64)  # on the path from the root
    cover_fraction, zero_fraction, share_of_root = np.ones((3, n_nodes))

    level = roots
    while len(splits := level[feature[level] != LEAF]):
        level, above = np.concatenate([left[splits], left[splits] + 1]), np.tile(splits, 2)
        both = np.tile(cover[left[splits]] + cover[left[splits] + 1], 2)
        parent[level], depth[level] = above, depth[above] + 1
        earlier[level] = np.tile(_earlier_edges(splits, feature, parent), 2)
        n_columns[level] = n_columns[above] + (depth[earlier[level]] == 0)
        cover_fraction[level] = np.divide(
            cover[level], both, out=np.full(len(level), 0.5), where=both > 0
        )
        zero_fraction[level] = zero_fraction[earlier[level]] * cover_fraction[level]
        share_of_root[level] = share_of_root[above] * cover_fraction[level]

    n_points = np.maximum((np.maximum.reduceat(n_columns, roots) + 1) // 2, 1)
    sizes, rule = np.unique(n_points, return_inverse=True)
    points, weights = np.hstack([gauss_legendre(size) for size in sizes.tolist()])
    first_points = (np.cumsum(sizes) - sizes)[rule]
    weighted = np.where(feature == LEAF, share_of_root * value, 0.0)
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
        stack_shape=(int(depth.max()) + 1, int(sizes[-1])),
        means=np.array([math.fsum(terms) for terms in np.split(weighted, roots[1:])]),
    )


def _earlier_edges(splits: np.ndarray, feature: np.ndarray, parent: np.ndarray) -> np.ndarray:
    """Up from each split, the first node whose parent splits the same column, or else the root."""
    found, searching = splits.copy(), np.arange(len(splits))
    while len(searching):
        above = parent[found[searching]]
        goes_on = (above != found[searching]) & (feature[above] != feature[splits[searching]])
        searching = searching[goes_on]
        found[searching] = above[goes_on]
    return found


@cache
def gauss_legendre(n_points: int) -> np.ndarray:
    """Points and weights on [0, 1], as two rows.

    NumPy's last bits depend on the machine's LAPACK. So its roots are rounded, then refined by
    Newton's method in plain arithmetic.
    """
    x = np.polynomial.legendre.leggauss(n_points)[0].round(10)
    for _ in range(3):
        lower, polynomial = np.ones(n_points), x
        for degree in range(2, n_points + 1):
            lower, polynomial = (
                polynomial,
                ((2 * degree - 1) * x * polynomial - (degree - 1) * lower) / degree,
            )
        slope = n_points * (lower - x * polynomial) / (1 - x * x)
        x = x - polynomial / slope
    return np.array([(1 + x) / 2, 1 / ((1 - x * x) * slope * slope)])
