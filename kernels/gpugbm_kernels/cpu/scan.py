"""Predicts a batch on the CPU by a *scan*: every split is applied to every row of a tile.

That is far more comparisons than walks make. But they compare bytes that lie side by side, so a
vector instruction makes 16 to 64 of them, and none waits for a load. The loops are plain, and the
compiler vectorises them for the processor at hand. There are two stages.

First the tile's values become *byte columns*, on which every split is one and the same test: a row
goes left if `byte & mask > limit`, as int8.

    a numeric byte      counts how many of up to 127 of the column's thresholds lie above the value,
                        or is -1 if that is missing. With the thresholds in falling order, a split's
                        limit is its threshold's position. The mask 127 sends missing values left,
                        and the mask -1 sends them right.
    a categorical byte  has a bit for each of up to 7 splits on the column, which is set if the row
                        goes left. A split's mask is its bit, and its limit is 0.

Then each tree's splits are applied, parents first, to a byte for each row: the *label* of the node
that the row is at. The root has the label 0, a left child has its parent's, and the right child of
split k has k + 1. So split k only relabels the rows that are at its node and go right:

    split 0            0             A row that goes right and then left has the label 0 at first,
                     /   \\           and 1 after split 0. Split 1 is for the label 0, so passes it
    splits 1, 2     0     1          by. Split 2 is for the label 1, and leaves the row with it.
                   / \\   / \\
    leaves        0   2 1   3

A byte has labels for 255 splits. In a larger tree only the top levels are scanned, and rows walk
the rest of the way, by the same tests.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int8, int32, uint8, uint32

from gpugbm_kernels.cpu.intrinsics import advance, pointer, prefetch
from gpugbm_kernels.cpu.jit import kernel, subroutine
from gpugbm_kernels.cpu.walk import stack_array
from gpugbm_kernels.intrinsics import inlined, int64

TILE_ROWS = 256  # On AVX2 their labels fill half of the vector registers.
MAX_SPLITS, THRESHOLDS_PER_BYTE, SETS_PER_BYTE = 255, 127, 7
THRESHOLDS_PER_PASS = 4  # over a tile's values
# Columns. A processor does not foresee reads that go down the columns of wide rows.
_AHEAD = 32

# `start:stop` is its part of `thresholds` or, if it is categorical, of `lookup`.
BYTE_COLUMN = np.dtype(
    [("column", "u8"), ("start", "u8"), ("stop", "u8"), ("is_categorical", "?")], align=True
)
# A leaf is its own left child, and its test sends every row left.
NODE = np.dtype(
    [("byte_column", "u4"), ("left", "u4"), ("mask", "i1"), ("limit", "i1"), ("label", "u1")],
    align=True,
)
# `n_steps` is how many steps after the scan take most rows to a leaf, or 0 if none has to walk.
TREE = np.dtype([(name, "i8") for name in ("first_split", "n_splits", "first_exit", "n_steps")])


class ScanForest(NamedTuple):
    """Trees in the form that a scan reads. The CPU's `add_leaf_values` takes it for a `Forest`."""

    trees: np.ndarray  # TREE [tree]
    nodes: np.ndarray  # NODE [node], numbered as in `predict.Nodes`
    values: np.ndarray  # float64 [node]
    splits: np.ndarray  # NODE [split]: those of the nodes that are scanned
    exits: np.ndarray  # uint32: for each tree and label, the node of the rows that end with it
    byte_columns: np.ndarray  # BYTE_COLUMN [byte column]
    thresholds: np.ndarray  # float64; each byte column's are padded with -inf to whole passes
    thresholds32: np.ndarray  # rounded up to float32, which divides float32 values in the same way
    # int8: a column's byte for each code, then for any other value, and last for a missing one.
    lookup: np.ndarray
    compact_index: np.ndarray  # These two are as in `predict.Forest`.
    columns: np.ndarray


_new_tile = stack_array(TILE_ROWS)


@subroutine
def _encode(
    tile: Any,
    strides: tuple[int, int],
    n_rows: int,
    byte_columns: np.ndarray,
    thresholds: Any,
    lookup: Any,
    zero: np.integer,
    tile_bytes: Any,
) -> None:
    """Fill `tile_bytes`, int8 [byte column, TILE_ROWS], from `tile`, [row, column].

    Both are pointers, as are `thresholds` and `lookup`. `zero` is an integer as wide as the values,
    so that a vector holds as many counts as values.
    """
    values, counts, positions = _new_tile(tile[0]), _new_tile(zero), _new_tile(int32(0))
    for row in range(TILE_ROWS):
        values[row] = 0
    for at in range(len(byte_columns)):
        one, out = byte_columns[at], advance(tile_bytes, at * TILE_ROWS)
        last = byte_columns[max(at - 1, 0)]
        if at == 0 or one.column != last.column or one.is_categorical != last.is_categorical:
            column = advance(tile, int64(one.column) * strides[1])
            for row in range(n_rows):
                values[row] = column[row * strides[0]]
                prefetch(column, row * strides[0] + _AHEAD * strides[1])
            if one.is_categorical:
                n_codes = int32(one.stop - one.start) - 2
                for row in range(n_rows):
                    value = values[row]
                    is_code = (value >= 0) & (value < n_codes)
                    positions[row] = int32(value if is_code else n_codes) + (value != value)
        if one.is_categorical:
            for row in range(n_rows):
                out[row] = advance(lookup, one.start)[positions[row]]
            continue
        for row in range(TILE_ROWS):
            counts[row] = -int32(values[row] != values[row])
        for first in range(one.start, one.stop, THRESHOLDS_PER_PASS):
            for row in range(TILE_ROWS):
                for offset in range(THRESHOLDS_PER_PASS):
                    counts[row] += values[row] < advance(thresholds, first)[offset]
        for row in range(TILE_ROWS):
            out[row] = counts[row]


@subroutine
def _label_rows(splits: np.ndarray, tile_bytes: Any, out: Any) -> None:
    """Apply one tree's splits to a tile, and write each row's label to `out`."""
    labels = _new_tile(uint8(0))
    for row in range(TILE_ROWS):
        labels[row] = 0
    for at in range(len(splits)):
        split = splits[at]
        column = advance(tile_bytes, split.byte_column * TILE_ROWS)
        mask, limit, label, right = split.mask, split.limit, split.label, uint8(at + 1)
        for row in range(TILE_ROWS):
            goes_right = int8(column[row] & mask) <= limit
            labels[row] = right if (labels[row] == label) & goes_right else labels[row]
    for row in range(TILE_ROWS):
        out[row] = labels[row]


@inlined
def _step(node: Any, tile_bytes: Any, row: int) -> int:
    byte = tile_bytes[node.byte_column * TILE_ROWS + row]
    return node.left + (int8(byte & node.mask) <= node.limit)


@subroutine
def _walk_on(nodes: np.ndarray, n_steps: int, tile_bytes: Any, n_rows: int, node_ids: Any) -> None:
    """Take each row from its node in `node_ids` to a leaf: in lockstep, and the last few alone."""
    for _ in range(n_steps):
        for row in range(n_rows):
            node_ids[row] = _step(nodes[node_ids[row]], tile_bytes, row)
    for row in range(n_rows):
        while nodes[node_ids[row]].left != node_ids[row]:
            node_ids[row] = _step(nodes[node_ids[row]], tile_bytes, row)


@kernel
def _scan(
    origin: np.ndarray,
    strides: tuple[int, int],
    n_all_rows: int,
    forest: ScanForest,
    thresholds: np.ndarray,
    zero: np.integer,
    scratch: np.ndarray,
    scores: np.ndarray,
    first: int,
) -> None:
    """`origin` holds the rows' first value, from which `strides`, in values, lead to the others.

    Given a matrix, Numba would compile this again for each order of its axes.
    """
    labels, node_ids = _new_tile(uint8(0)), _new_tile(uint32(0))
    values, tile_bytes = forest.values, pointer(scratch)
    for start in range(0, n_all_rows, TILE_ROWS):
        tile = advance(pointer(origin), start * strides[0])
        n_rows = min(TILE_ROWS, n_all_rows - start)
        tables = forest.byte_columns, pointer(thresholds), pointer(forest.lookup)
        _encode(tile, strides, n_rows, *tables, zero, tile_bytes)
        for at in range(len(forest.trees)):
            tree, out = forest.trees[at], scores[at % len(scores), first + start :]
            _label_rows(forest.splits[tree.first_split :][: tree.n_splits], tile_bytes, labels)
            exits = advance(pointer(forest.exits), tree.first_exit)
            if tree.n_steps:
                for row in range(n_rows):
                    node_ids[row] = exits[labels[row]]
                _walk_on(forest.nodes, tree.n_steps, tile_bytes, n_rows, node_ids)
                for row in range(n_rows):
                    out[row] += values[node_ids[row]]
            else:
                for row in range(n_rows):
                    out[row] += values[exits[labels[row]]]


def scan_tiles(forest: ScanForest, rows: np.ndarray, scores: np.ndarray, first: int) -> None:
    """Add to `scores`, from row `first` on. `rows` is dense and aligned, with any strides."""
    is_narrow = rows.dtype == np.float32
    thresholds = forest.thresholds32 if is_narrow else forest.thresholds
    zero = np.int32(0) if is_narrow else np.int64(0)
    origin = rows[:1, 0]
    origin.flags.writeable = False
    strides = rows.strides[0] // rows.itemsize, rows.strides[1] // rows.itemsize
    scratch = np.zeros(len(forest.byte_columns) * TILE_ROWS, np.int8)
    _scan(origin, strides, len(rows), forest, thresholds, zero, scratch, scores, first)
