"""Packs trees for the prediction kernels, and feeds them a table block by block."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from gpugbm.limits import check_limit
from gpugbm.model.tree import LEAF, Tree
from gpugbm_kernels import predict
from gpugbm_kernels.device import Device
from gpugbm_kernels.predict import Forest, Nodes

Arrays = TypeVar("Arrays", bound=tuple)

# Rows step in lockstep until only this share of them is still above a leaf.
_STRAGGLERS = 0.15


def join_trees(trees: Sequence[Tree], *names: str) -> tuple[np.ndarray, list[np.ndarray]]:
    """The roots and some node arrays of trees laid end to end. `left` then counts over them all."""
    sizes = np.array([len(tree.feature) for tree in trees], np.int64)
    check_limit(int(sizes.sum()), predict.MAX_NODES, "nodes", "Grow fewer or smaller trees.")
    roots = np.cumsum(sizes) - sizes
    arrays = {name: np.concatenate([getattr(tree, name) for tree in trees]) for name in names}
    arrays["left"] = arrays["left"] + np.repeat(roots, sizes)
    return roots, list(arrays.values())


def pack(trees: Sequence[Tree], *, sparse: bool) -> Forest:
    """One or more trees in the kernels' layout, on the host."""
    roots, (feature, threshold, missing_left, left, value) = join_trees(
        trees, "feature", "threshold", "missing_left", "left", "value"
    )
    splits = feature != LEAF
    compact_index = columns = np.empty(0, np.int32)
    if sparse:
        columns = np.unique(np.append(feature, np.int32(LEAF)))
        compact_index = np.zeros(columns[-1] + 1, np.int32)
        compact_index[columns[1:]] = np.arange(1, len(columns))
        feature = np.searchsorted(columns, feature)

    children = np.where(splits, left, np.arange(len(left)))
    thresholds = np.where(splits, threshold, np.nan)
    descriptors = (
        children << predict.CHILD_SHIFT
        | (splits & ~missing_left).astype(np.int64) << predict.MISSING_RIGHT_BIT
        | np.maximum(feature, 0)
    )
    return Forest(
        nodes=Nodes(
            thresholds, descriptors, value, _pack_categories(trees, roots, thresholds, descriptors)
        ),
        roots=roots.astype(np.uint64),
        lockstep_depths=np.array([_lockstep_depth(tree) for tree in trees], np.int64),
        has_categories=np.array([bool(tree.categories) for tree in trees]),
        compact_index=compact_index,
        columns=columns,
    )


def _pack_categories(
    trees: Sequence[Tree], roots: np.ndarray, thresholds: np.ndarray, descriptors: np.ndarray
) -> np.ndarray:
    """The bit sets of the categorical splits. Also fills in their thresholds and descriptors."""
    sets, n_words = [np.zeros(1, np.int64)], 1
    for tree, root in zip(trees, roots, strict=True):
        for node, codes in tree.categories.items():
            listed = np.zeros((codes.max(initial=0) // 64 + 1) * 64, bool)
            listed[codes] = True
            thresholds.view(np.int64)[root + node] = n_words << 32 | len(listed)
            descriptors[root + node] |= 1 << predict.CATEGORICAL_BIT
            sets.append(np.packbits(listed, bitorder="little").view("<i8"))
            n_words += len(sets[-1])
    return np.concatenate(sets)


def _lockstep_depth(tree: Tree) -> int:
    """The depth that all but a few of the training rows stayed within."""
    splits = tree.feature != LEAF
    splits_before = np.cumsum(splits)
    rows_before = np.cumsum(tree.count * splits)
    depth, last, rows_above = 0, 0, 0  # `last` is the last node at that depth
    while rows_before[last] - rows_above > _STRAGGLERS * tree.count[0]:
        depth, last, rows_above = depth + 1, 2 * splits_before[last], rows_before[last]
    return depth


def select_trees(forest: Forest, trees: slice) -> Forest:
    return forest._replace(
        roots=forest.roots[trees],
        lockstep_depths=forest.lockstep_depths[trees],
        has_categories=forest.has_categories[trees],
    )


def to_device(arrays: Arrays, device: Device) -> Arrays:
    """A named tuple of arrays, or of such tuples, on the device."""
    return type(arrays)(
        *(
            to_device(item, device) if isinstance(item, tuple) else device.asarray(item)
            for item in arrays
        )
    )
