"""The trees as a table of nodes."""

from typing import TYPE_CHECKING

import numpy as np

from gpugbm.model.model import Model
from gpugbm.model.tree import LEAF, Tree

if TYPE_CHECKING:
    import pandas


def trees_to_dataframe(model: Model) -> "pandas.DataFrame":
    """A row for each node of each tree. `Booster.trees_to_dataframe` documents the columns."""
    import pandas as pd

    def joined(name: str, dtype: type) -> np.ndarray:
        return np.concatenate([np.empty(0, dtype), *(getattr(tree, name) for tree in model.trees)])

    sizes = np.array([len(tree.feature) for tree in model.trees], np.int64)
    roots, tree_of_node = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    column, left = joined("feature", np.int64), joined("left", np.int64)
    leaves, names = column == LEAF, model.schema.names
    threshold = np.where(leaves, np.nan, joined("threshold", np.float64))
    categories = np.full(len(column), None)
    threshold[np.isin(column, list(model.schema.categories))] = np.nan
    as_sets = model.with_orders_as_sets()
    for tree, root in zip(as_sets.trees, roots, strict=True):
        for node, codes in tree.categories.items():
            values = as_sets.schema.categories[column[root + node]]
            categories[root + node] = tuple(values[code] for code in codes)
    return pd.DataFrame(
        {
            "tree": tree_of_node,
            "round": tree_of_node // model.n_outputs,
            "output": tree_of_node % model.n_outputs,
            "node": np.arange(len(column)) - roots[tree_of_node],
            "depth": np.concatenate([np.empty(0, np.int64), *map(_depths, model.trees)]),
            "feature": pd.arrays.IntegerArray(column, leaves)
            if names is None
            else pd.Series(np.array([*names, None], object)[column], dtype=object),
            "threshold": threshold,
            "categories": categories,
            "missing_left": pd.arrays.BooleanArray(joined("missing_left", bool), leaves),
            "left": pd.arrays.IntegerArray(left, leaves),
            "right": pd.arrays.IntegerArray(left + 1, leaves),
            "gain": np.where(leaves, np.nan, joined("gain", np.float64)),
            "count": joined("count", np.int64),
            "cover": joined("cover", np.float64),
            "value": joined("value", np.float64),
        }
    )


def _depths(tree: Tree) -> np.ndarray:
    depths = np.zeros(len(tree.left), np.int64)
    for node in np.flatnonzero(tree.feature != LEAF):
        depths[tree.left[node] : tree.left[node] + 2] = depths[node] + 1
    return depths
