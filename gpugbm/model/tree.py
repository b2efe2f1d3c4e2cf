"""One trained tree."""

from dataclasses import dataclass, field

import numpy as np

LEAF = -1


@dataclass(frozen=True, eq=False)
class Tree:
    """Arrays with an entry per node, in breadth-first order.

    A number goes left if it is below the threshold, a category if it is listed, and a missing value
    if `missing_left` says so. A split that sets missing values apart has the threshold -inf.
    """

    feature: np.ndarray  # int32; LEAF at a leaf
    threshold: np.ndarray  # float64; 0 at a leaf or a categorical split
    missing_left: np.ndarray  # bool
    left: np.ndarray  # int32; the right child follows it; LEAF at a leaf
    value: np.ndarray  # float64; what the node would add as a leaf, learning rate included
    gain: np.ndarray  # float64; 0 at a leaf
    count: np.ndarray  # int64; training rows
    cover: np.ndarray  # float64; the sum of their hessians
    # For each categorical split, the ascending int32 codes that go left.
    categories: dict[int, np.ndarray] = field(default_factory=dict)
