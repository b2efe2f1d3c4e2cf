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

FIRST_MEMBER = 1  # what stands for code 0, as ONNX's reference evaluator ends a list at a zero

# Every list also has this number, which no row has. ONNX Runtime cannot read an empty list, and it
# rewrites one of only small numbers. That takes version 1.24 a time exponential in the tree's
# depth, and merges subtrees that differ only in where they send missing values.
_NO_CATEGORY = FIRST_MEMBER + MAX_CATEGORIES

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
    splits = _splits_depth_first(roots, left, is_leaf)
    number = np.cumsum(is_leaf) - 1  # each node's, among the leaves or among the splits
    number[splits] = np.arange(len(splits))
    output = np.repeat(np.arange(len(trees)) % n_outputs, np.diff(roots, append=len(feature)))
    order = np.argsort(columns)
    positions = order[np.searchsorted(columns, feature[splits], sorter=order)]

    sets = {
        number[root + node]: codes
        for tree, root in zip(trees, roots, strict=True)
        for node, codes in tree.categories.items()
    }
    modes = np.full(len(splits), _BRANCH_LT, np.uint8)
    modes[list(sets)] = _BRANCH_MEMBER
    members: list[Any] = []
    for split in sorted(sets):
        members += [sets[split] + FIRST_MEMBER, [_NO_CATEGORY, np.nan]]

    left = left[splits]
    attributes = {
        "n_targets": n_outputs,
        "tree_roots": number[roots].tolist(),
        "nodes_featureids": positions.tolist(),
        "nodes_modes": modes,
        "nodes_splits": threshold[splits],
        "nodes_missing_value_tracks_true": _flags(missing_left[splits]),
        "nodes_truenodeids": number[left].tolist(),
        "nodes_trueleafs": _flags(is_leaf[left]),
        "nodes_falsenodeids": number[left + 1].tolist(),
        "nodes_falseleafs": _flags(is_leaf[left + 1]),
        "leaf_targetids": output[is_leaf].tolist(),
        "leaf_weights": value[is_leaf],
    }
    return attributes | ({"membership_values": np.concatenate(members)} if members else {})


def _splits_depth_first(roots: np.ndarray, left: np.ndarray, is_leaf: np.ndarray) -> np.ndarray:
    """Any order is valid, but ONNX's reference evaluator reads the lists in this one."""
    children, splits, stack = np.where(is_leaf, LEAF, left).tolist(), [], roots[::-1].tolist()
    while stack:
        node = stack.pop()
        if (child := children[node]) != LEAF:
            splits.append(node)
            stack += [child + 1, child]
    return np.array(splits)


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
