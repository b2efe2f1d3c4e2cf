"""Trees as the attributes of ONNX's TreeEnsemble operator, whose "true" branch is our left one.

The operator numbers the splits and the leaves apart, each over all trees. A split of categories
lists those that go left, and these lists lie end to end with a NaN after each.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugbm.limits import MAX_CATEGORIES
from gpugbm.model.forest import join_trees
from gpugbm.model.model import Model
from gpugbm.model.tree import LEAF, Tree

_BRANCH_LT, _BRANCH_MEMBER = 1, 6  # the operator's numbers for these two kinds of split

# Every list also has this number, which is no code. ONNX Runtime cannot read an empty list, and it
# rewrites one of only small numbers. That takes version 1.24 a time exponential in the tree's
# depth, and merges subtrees that differ only in where they send missing values.
_NO_CODE = MAX_CATEGORIES

# A split and a leaf take two float64, four numbers of up to 6 bytes, three flags of 2, and a mode.
_MAX_BYTES_PER_SPLIT = 47


def trees_with_splits(model: Model) -> list[Tree]:
    """The trees that predictions use. The operator needs a tree, and a split in each."""
    trees = [tree if len(tree.value) > 1 else _stump(tree.value[0]) for tree in model.used_trees]
    return trees or [_stump(0.0)] * model.n_outputs


def split_columns(trees: Sequence[Tree]) -> np.ndarray:
    """The columns that the trees read, ascending."""
    return np.setdiff1d(np.concatenate([tree.feature for tree in trees]), [LEAF])


def max_bytes(trees: Sequence[Tree]) -> int:
    """A bound on the size of the attributes in a file, found without making them."""
    n_leaves = sum(len(tree.value) // 2 + 1 for tree in trees)
    n_members = sum(len(codes) + 2 for tree in trees for codes in tree.categories.values())
    return _MAX_BYTES_PER_SPLIT * n_leaves + 8 * n_members


def ensemble_attributes(
    trees: Sequence[Tree], n_outputs: int, columns: np.ndarray
) -> dict[str, Any]:
    """`columns` says which of the model's columns the operator's input has, in its order."""
    roots, (feature, threshold, missing_left, left, value) = join_trees(
        trees, "feature", "threshold", "missing_left", "left", "value"
    )
    is_leaf = feature == LEAF
    is_split = ~is_leaf
    number = np.where(is_leaf, np.cumsum(is_leaf), np.cumsum(is_split)) - 1
    output = np.repeat(np.arange(len(trees)) % n_outputs, np.diff(roots, append=len(feature)))
    position = np.zeros(columns.max() + 1, np.int64)
    position[columns] = np.arange(len(columns))

    is_set = np.zeros(len(feature), bool)
    members: list[Any] = []
    for tree, root in zip(trees, roots, strict=True):
        for node, codes in sorted(tree.categories.items()):
            is_set[root + node] = True
            members += [codes, [_NO_CODE, np.nan]]

    left = left[is_split]
    attributes = {
        "n_targets": n_outputs,
        "tree_roots": number[roots].tolist(),
        "nodes_featureids": position[feature[is_split]].tolist(),
        "nodes_modes": np.where(is_set, _BRANCH_MEMBER, _BRANCH_LT)[is_split].astype(np.uint8),
        "nodes_splits": threshold[is_split],
        "nodes_missing_value_tracks_true": _flags(missing_left[is_split]),
        "nodes_truenodeids": number[left].tolist(),
        "nodes_trueleafs": _flags(is_leaf[left]),
        "nodes_falsenodeids": number[left + 1].tolist(),
        "nodes_falseleafs": _flags(is_leaf[left + 1]),
        "leaf_targetids": output[is_leaf].tolist(),
        "leaf_weights": value[is_leaf],
    }
    return attributes | ({"membership_values": np.concatenate(members)} if members else {})


def _flags(values: np.ndarray) -> list[int]:
    return values.astype(np.uint8).tolist()


def _stump(value: float) -> Tree:
    """A split of the first column, both of whose leaves have this value."""
    zeros = np.zeros(3)
    return Tree(
        feature=np.array([0, LEAF, LEAF], np.int32),
        threshold=zeros,
        missing_left=zeros.astype(bool),
        left=np.array([1, LEAF, LEAF], np.int32),
        value=np.full(3, value),
        gain=zeros,
        count=zeros.astype(np.int64),
        cover=zeros,
    )
