"""Prepares packed trees for the CPU's scan, and decides when that is quicker than walking them.

`gpugbm_kernels/cpu/scan.py` explains the algorithm, and its words *byte column* and *label*.
"""

import platform

import numpy as np

from gpugbm_kernels import predict
from gpugbm_kernels.cpu import scan
from gpugbm_kernels.cpu.scan import ScanForest
from gpugbm_kernels.predict import Forest, Nodes

# Of a tree that is too large to scan whole. One more level would take longer than a walk's step.
_SCANNED_LEVELS = 7
LEAST_ROWS = 128  # Fewer leave most of a tile empty, and do not repay making the tables.
_MOST_SPARSE_COLUMNS = 1 << 13  # With these, a tile of sparse rows takes 16 MB when it is dense.
_BYTES_PER_VECTOR = 32 if platform.machine().lower() in ("x86_64", "amd64") else 16


def quicker_form(
    forest: Forest, tables: ScanForest, trees: slice, n_rows: int, itemsize: int
) -> Forest | ScanForest:
    """Some trees, in the form that should take less time for so many rows of such floats.

    `forest` has only these trees, and `tables` all of the model's. A scan encodes a row for all of
    them, so it loses for a few trees of a large model, or on very wide data. The factors are
    nanoseconds for each row, as measured with AVX2. Either choice gives the same bits.
    """
    chosen = tables.trees[trees]
    n_steps = forest.lockstep_depths @ np.where(forest.has_categories, 3.0, 1.2)
    walking = n_rows * (n_steps + 0.5 * len(chosen))
    by_tile = 0.007 * itemsize * len(tables.thresholds) + 0.014 * chosen["n_splits"].sum()
    by_tile *= 32 / _BYTES_PER_VECTOR
    by_row = 0.8 * len(tables.byte_columns) + 0.6 * len(chosen) + 1.4 * chosen["n_steps"].sum()
    scanning = (n_rows + -n_rows % scan.TILE_ROWS) * by_tile + n_rows * by_row
    pays = scanning < walking and len(tables.columns) <= _MOST_SPARSE_COLUMNS
    return tables._replace(trees=chosen) if pays else forest


def tabulate(forest: Forest) -> ScanForest:
    """Make the tables for all trees of a forest on the host, as `forest.pack` returns it."""
    packed, roots = forest.nodes, forest.roots.astype(np.int64)
    left = packed.descriptors >> predict.CHILD_SHIFT
    is_split = left != np.arange(len(left))
    is_categorical = packed.descriptors >> predict.CATEGORICAL_BIT & 1 == 1
    is_numeric = is_split & ~is_categorical
    nodes = np.zeros(len(left), scan.NODE)
    nodes["limit"] = -1
    nodes[is_numeric], numeric, thresholds = _numeric_tests(packed, np.flatnonzero(is_numeric))
    nodes[is_categorical], categorical, lookup = _categorical_tests(
        packed, np.flatnonzero(is_categorical)
    )
    nodes["byte_column"][is_categorical] += len(numeric)
    nodes["left"] = left

    # Within a tree, split k has the children 2k + 1 and 2k + 2. So n splits make 2n + 1 nodes.
    sizes = np.diff(roots, append=len(left))
    is_large = sizes // 2 > scan.MAX_SPLITS
    n_scanned = np.where(is_large, 2**_SCANNED_LEVELS - 1, sizes // 2)
    trees = np.zeros(len(roots), scan.TREE)
    trees["n_splits"], trees["first_split"] = n_scanned, np.cumsum(n_scanned) - n_scanned
    trees["first_exit"] = trees["first_split"] + np.arange(len(roots))
    trees["n_steps"] = is_large * np.maximum(forest.lockstep_depths - _SCANNED_LEVELS, 1)

    tree_of = np.repeat(np.arange(len(roots)), sizes)
    last_reached = (roots + 2 * n_scanned)[tree_of]
    is_scanned = is_split & (left < last_reached)
    nodes["label"] = (_leftward_ancestors(left, is_scanned) - roots[tree_of]) // 2
    ends = np.flatnonzero(~is_scanned & (np.arange(len(left)) <= last_reached))
    exits = np.empty(len(ends), np.uint32)
    exits[trees["first_exit"][tree_of[ends]] + nodes["label"][ends]] = ends
    return ScanForest(
        trees=trees,
        nodes=nodes,
        values=packed.values,
        splits=nodes[is_scanned],
        exits=exits,
        byte_columns=np.concatenate([numeric, categorical], dtype=scan.BYTE_COLUMN),
        thresholds=thresholds,
        thresholds32=_round_up(thresholds),
        lookup=lookup,
        compact_index=forest.compact_index,
        columns=forest.columns,
    )


def _leftward_ancestors(left: np.ndarray, is_scanned: np.ndarray) -> np.ndarray:
    """For each node, the highest from which it is reached by going only left at scanned splits.

    That is a right child or a root, and the node shares its label.
    """
    highest = np.arange(len(left))
    highest[left[is_scanned]] = np.flatnonzero(is_scanned)
    for _ in range(scan.MAX_SPLITS.bit_length()):  # Each pass doubles how far up it has looked.
        highest = highest[highest]
    return highest


def _read_splits(nodes: Nodes, node_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each split's column, and whether it sends missing values left."""
    descriptors = nodes.descriptors[node_ids]
    return descriptors & predict.LOW_HALF, descriptors >> predict.MISSING_RIGHT_BIT & 1 == 0


def _deal(columns: np.ndarray, per_byte: int) -> tuple[np.ndarray, np.ndarray]:
    """Give items, sorted by their columns, a byte column each and a position within it.

    With two for each byte, the columns 4 4 4 9 get the byte columns 0 0 1 2 and positions 0 1 0 0.
    """
    positions = (np.arange(len(columns)) - np.searchsorted(columns, columns)) % per_byte
    return np.cumsum(positions == 0) - 1, positions


def _numeric_tests(nodes: Nodes, node_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """These numeric splits' tests as `NODE` [split], their byte columns, and the thresholds."""
    columns, missing_left = _read_splits(nodes, node_ids)
    # Complex numbers sort by their real parts, and then by their imaginary parts.
    pairs = columns.astype(complex)
    pairs.imag = -nodes.thresholds[node_ids]
    distinct, pair_of = np.unique(pairs, return_inverse=True)
    byte_column, positions = _deal(distinct.real, scan.THRESHOLDS_PER_BYTE)

    splits = np.zeros(len(node_ids), scan.NODE)
    splits["byte_column"], splits["limit"] = byte_column[pair_of], positions[pair_of]
    splits["mask"] = np.where(missing_left, 127, -1)
    sizes = np.bincount(byte_column)
    sizes += -sizes % scan.THRESHOLDS_PER_PASS
    starts = np.cumsum(sizes) - sizes
    thresholds = np.full(sizes.sum(), -np.inf)
    thresholds[starts[byte_column] + positions] = -distinct.imag
    byte_columns = np.zeros(len(starts), scan.BYTE_COLUMN)
    byte_columns["column"] = distinct.real[positions == 0]
    byte_columns["start"], byte_columns["stop"] = starts, starts + sizes
    return splits, byte_columns, thresholds


def _categorical_tests(
    nodes: Nodes, node_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `_numeric_tests`, for categorical splits: with lookup tables in place of thresholds."""
    columns, missing_left = _read_splits(nodes, node_ids)
    set_bits = nodes.thresholds.view(np.int64)[node_ids]
    first_words, n_codes = set_bits >> 32, set_bits & predict.LOW_HALF
    order = np.argsort(columns, kind="stable")
    byte_column, bits = np.empty((2, len(node_ids)), np.int64)
    byte_column[order], bits[order] = _deal(columns[order], scan.SETS_PER_BYTE)
    splits = np.zeros(len(node_ids), scan.NODE)
    splits["byte_column"], splits["mask"] = byte_column, 1 << bits

    # All tables of a column are equally long, so that a value has the same position in each.
    distinct, column_of = np.unique(columns, return_inverse=True)
    most_codes = np.zeros(len(distinct), np.int64)
    np.maximum.at(most_codes, column_of, n_codes)
    firsts = order[bits[order] == 0]
    sizes = most_codes[column_of[firsts]] + 2
    starts, stops = np.cumsum(sizes) - sizes, np.cumsum(sizes)
    byte_columns = np.zeros(len(firsts), scan.BYTE_COLUMN)
    byte_columns["column"], byte_columns["is_categorical"] = columns[firsts], True
    byte_columns["start"], byte_columns["stop"] = starts, stops

    lookup = np.zeros(sizes.sum(), np.uint8)
    np.add.at(lookup, stops[byte_column] - 1, (missing_left << bits).astype(np.uint8))
    set_bytes = nodes.category_sets.astype("<i8", copy=False).view(np.uint8)
    for start, word, count, bit in np.c_[starts[byte_column], first_words, n_codes, bits].tolist():
        listed = np.unpackbits(set_bytes[8 * word :], count=count, bitorder="little")
        lookup[start : start + count] |= listed << bit
    return splits, byte_columns, lookup.view(np.int8)


def _round_up(thresholds: np.ndarray) -> np.ndarray:
    """The least float32 at or above each float64."""
    with np.errstate(over="ignore", under="ignore"):
        nearest = thresholds.astype(np.float32)
        return np.where(nearest < thresholds, np.nextafter(nearest, np.float32(np.inf)), nearest)
