"""One trained tree."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

LEAF = -1
# The arrays of a `Tree`, in the order of a model file and of `fill_tree_arrays`.
NODE_DTYPES: dict[str, type[np.generic]] = {
    "feature": np.int32,
    "threshold": np.float64,
    "missing_left": np.bool_,
    "left": np.int32,
    "value": np.float64,
    "gain": np.float64,
    "count": np.int64,
    "cover": np.float64,
}


@dataclass(frozen=True, eq=False)
class Tree:
    """Arrays with an entry for each node, in breadth-first order.

    The root is node 0, and the children of split number k, counted from 0, are the nodes 2k + 1 and
    2k + 2. For example, if only the root and its right child are splits:

        node      0     1     2     3     4
        feature   7     LEAF  4     LEAF  LEAF
        left      1     LEAF  3     LEAF  LEAF

    A number goes left if it is below the threshold, a category if it is listed, and a missing value
    if `missing_left` says so. A split of the missing values from all others has the threshold -inf.
    An ordered category is a number here: its code.
    """

    feature: np.ndarray  # int32; LEAF at a leaf
    threshold: np.ndarray  # float64; 0 at a leaf or a categorical split
    missing_left: np.ndarray  # bool
    left: np.ndarray  # int32; the left child, with the right one after it; LEAF at a leaf
    value: np.ndarray  # float64; what the node would add as a leaf, learning rate included
    gain: np.ndarray  # float64; 0 at a leaf
    count: np.ndarray  # int64; the training rows that reached the node
    cover: np.ndarray  # float64; the sum of their hessians
    # For each categorical split, the ascending int32 codes that go left.
    categories: dict[int, np.ndarray] = field(default_factory=dict)


def count_codes_below(threshold: float, n_codes: int) -> int:
    """How many of an ordered column's categories a split sends left: 2 if its threshold is 1.5."""
    return math.ceil(min(max(threshold, 0), n_codes))


def thresholds_by_feature(trees: Iterable[Tree]) -> dict[int, set[float]]:
    """The features that the trees split on, ascending, each with its distinct thresholds."""
    thresholds = defaultdict(set)
    for tree in trees:
        splits = tree.feature != LEAF
        for feature, threshold in zip(
            tree.feature[splits].tolist(), tree.threshold[splits].tolist(), strict=True
        ):
            thresholds[feature].add(threshold)
    return dict(sorted(thresholds.items()))
