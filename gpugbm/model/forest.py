"""Packs trees into the layout that the prediction kernels read.

A `Tree` has an array for each property of a node. The kernels want all trees' nodes end to end,
with all that a step needs in two 64-bit words. `gpugbm_kernels/predict.py` defines those words.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from gpugbm.limits import check_limit
from gpugbm.model.tree import LEAF, Tree
from gpugbm_kernels import predict
from gpugbm_kernels.device import Device
from gpugbm_kernels.predict import Forest, Nodes

Arrays = TypeVar("Arrays", bound=tuple)

# Rows descend in lockstep until at most this fraction of them has not reached a leaf.
_MAX_UNFINISHED_FRACTION = 0.15


def join_trees(trees: Sequence[Tree], *names: str) -> tuple[np.ndarray, list[np.ndarray]]:
    """Lay trees end to end. Return their roots, int64 [tree], and the named arrays, each [node].

    `names` must include "left", which is renumbered to count over all trees. At a leaf it then
    means nothing. For two trees of 3 and 5 nodes:

        left, tree by tree   [1, -1, -1]  [1, 3, -1, -1, -1]
        roots                [0,           3]
        left, joined         [1,  _,  _,   4, 6,  _,  _,  _]
    """
    sizes = np.array([len(tree.feature) for tree in trees], np.int64)
    check_limit(int(sizes.sum()), predict.MAX_NODES, "nodes", "Grow fewer or smaller trees.")
    roots = np.cumsum(sizes) - sizes
    arrays = {name: np.concatenate([getattr(tree, name) for tree in trees]) for name in names}
    arrays["left"] = arrays["left"] + np.repeat(roots, sizes)
    return roots, list(arrays.values())


def pack(trees: Sequence[Tree], *, sparse: bool) -> Forest:
    """Pack one or more trees, on the host. `sparse` says which kind of rows they will be given."""
    roots, (feature, threshold, missing_left, left, value) = join_trees(
        trees, "feature", "threshold", "missing_left", "left", "value"
    )
    splits = feature != LEAF
    compact_index = columns = np.empty(0, np.int32)
    if sparse:
        # Number the columns that the trees use from 1 up, and give leaves 0. If the splits are on
        # the columns 2 and 7, `columns` is [LEAF, 2, 7] and `compact_index` [0, 0, 1, 0, 0, 0, 0,
        # 2].
        columns = np.unique(np.append(feature, np.int32(LEAF)))
        compact_index = np.zeros(columns[-1] + 1, np.int32)
        compact_index[columns[1:]] = np.arange(1, len(columns))
        feature = np.searchsorted(columns, feature)

    # A leaf is its own left child, and no value is at or above NaN, so a step from it stays there.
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
    """Return the categorical splits' bit sets end to end, as int64 [word]. Word 0 is empty.

    It also marks these splits in `descriptors`, and writes where each one's set lies into the bits
    of its entry in `thresholds`. Say that the first such split sends the codes 1, 3 and 70 left.
    Its set takes the words 1 and 2, which are 0b1010 and 1 << 6. These cover 128 codes, so its
    threshold has the bits 1 << 32 | 128.
    """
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
    """The number of steps after which all but a few of the training rows were at a leaf.

    A CPU moves a group of rows down a tree together, without branches, for this many steps. Then
    the rows that are not yet at a leaf finish one by one. Going to the tree's full depth in
    lockstep would waste steps on all rows for the sake of one deep, rare path.

    Nodes are in breadth-first order, so each depth is a run of nodes, and the rows that go on below
    it are a difference of two running sums. If there are k splits up to the end of one depth, the
    next depth ends at node 2k. For example:

        node              0   |  1     2  |  3     4      (the bars separate depths)
        count             100 |  90    10 |  6     4
        is a split        yes |  no   yes |  no    no
        n_splits_so_far   1   |  1     2  |  2     2
        rows_so_far       100 |  100  110 |  110   110

    Depth 0 ends at node 0, and 100 rows go on. Depth 1 ends at node 2 * 1, and 110 - 100 rows go
    on. That is few enough, so the result is 1.
    """
    splits = tree.feature != LEAF
    n_splits_so_far = np.cumsum(splits)
    rows_so_far = np.cumsum(tree.count * splits)
    depth, last, rows_above = 0, 0, 0  # `last` is the last node at `depth`.
    while rows_so_far[last] - rows_above > _MAX_UNFINISHED_FRACTION * tree.count[0]:
        depth, last, rows_above = depth + 1, 2 * n_splits_so_far[last], rows_so_far[last]
    return depth


def select_trees(forest: Forest, trees: slice) -> Forest:
    """A forest of some of the trees. It shares the nodes of all, so nothing is packed again."""
    return forest._replace(
        roots=forest.roots[trees],
        lockstep_depths=forest.lockstep_depths[trees],
        has_categories=forest.has_categories[trees],
    )


def to_device(arrays: Arrays, device: Device) -> Arrays:
    """Move a named tuple of arrays, or of such tuples, to the device."""
    return type(arrays)(
        *(
            to_device(item, device) if isinstance(item, tuple) else device.asarray(item)
            for item in arrays
        )
    )
