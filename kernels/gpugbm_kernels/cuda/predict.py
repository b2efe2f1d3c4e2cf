"""Rows down packed trees: a thread for each row and output."""

from typing import Any

import cupy as cp
from numba import uint64

from gpugbm_kernels.cuda.jit import BLOCK, blocks_for, cuda, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import shared
from gpugbm_kernels.predict import Forest, SparseRows, column_of, descend, is_leaf, step


@shared
def _entry(rows: SparseRows, row: int, column: int) -> float:
    low, end = rows.indptr[row], rows.indptr[row + 1]
    high = end
    while low < high:
        middle = low + ((high - low) >> 1)
        if rows.indices[middle] < column:
            low = middle + 1
        else:
            high = middle
    return rows.values[low] if low < end and rows.indices[low] == column else 0.0


@shared
def _record(forest: Forest, tree: int, leaf: int, row: int, total: float, leaves: Array) -> float:
    if leaves.size:
        leaves[row, tree] = leaf - uint64(forest.roots[tree])
    return total + forest.values[leaf]


@kernel
def _walk_dense(
    forest: Forest, rows: Array, n_rows: int, n_outputs: int, scores: Array, leaves: Array
) -> None:
    output, row = divmod(cuda.grid(1), n_rows)
    if output < n_outputs:
        total = scores[output, row] if scores.size else 0.0
        for tree in range(output, len(forest.roots), n_outputs):
            root = uint64(forest.roots[tree])
            leaf = descend(forest.nodes, forest.category_sets, root, rows, uint64(row))
            total = _record(forest, tree, leaf, row, total, leaves)
        if scores.size:
            scores[output, row] = total


@kernel
def _walk_sparse(
    forest: Forest, rows: SparseRows, n_rows: int, n_outputs: int, scores: Array, leaves: Array
) -> None:
    output, row = divmod(cuda.grid(1), n_rows)
    if output < n_outputs:
        total = scores[output, row] if scores.size else 0.0
        for tree in range(output, len(forest.roots), n_outputs):
            node = uint64(forest.roots[tree])
            while not is_leaf(forest.nodes, node):
                value = _entry(rows, row, forest.columns[column_of(forest.nodes, node)])
                node = step(forest.nodes, forest.category_sets, node, value)
            total = _record(forest, tree, node, row, total, leaves)
        if scores.size:
            scores[output, row] = total


def _walk(forest: Forest, rows: Any, n_outputs: int, scores: Array, leaves: Array) -> None:
    sparse = isinstance(rows, SparseRows)
    n_rows = len(rows.indptr) - 1 if sparse else len(rows)
    walk = _walk_sparse if sparse else _walk_dense
    grid = blocks_for(n_rows * n_outputs)
    launch(walk, grid, BLOCK, forest, rows, n_rows, n_outputs, scores, leaves)


def add_leaf_values(forest: Forest, rows: Array | SparseRows, scores: Array, first: int) -> None:
    _walk(forest, rows, len(scores), scores[:, first:], cp.empty((0, 0), cp.int32))


def find_leaves(forest: Forest, rows: Array | SparseRows, leaves: Array) -> None:
    _walk(forest, rows, 1, cp.empty((0, 0), cp.float64), leaves)
