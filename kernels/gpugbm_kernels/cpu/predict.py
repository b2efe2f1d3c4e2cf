"""Rows down packed trees.

One row's walk is a chain of loads, each waiting for the last. So a batch of rows takes each tree in
lockstep, without branches: the core overlaps their loads, and the tree stays in its cache.
"""

import numpy as np
from numba import uint64

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.predict import Forest, SparseRows, column_of, descend, numeric_step, step

_BATCH_CELLS = 1 << 16  # a batch should stay in the L2 cache
_LEAST_BATCH, _MOST_BATCH = 16, 256
_LEAST_WALKS_PER_THREAD = 1 << 15  # fewer take less time than starting a thread
_NO_SCORES = np.empty((0, 0), np.float64)
_NO_LEAVES = np.empty((0, 0), np.int32)


@kernel
def _walk(
    forest: Forest,
    rows: np.ndarray,
    at: np.ndarray,
    scores: np.ndarray,
    leaves: np.ndarray,
    first: int,
) -> None:
    """Fill `scores` or `leaves`, whichever is not empty, from row `first` on. `at` is scratch."""
    nodes, sets = forest.nodes, forest.category_sets
    for start in range(0, len(rows), len(at)):
        batch = rows[start : start + len(at)]
        size, offset = uint64(len(batch)), uint64(first + start)
        for tree, root in enumerate(forest.roots):
            for row in range(size):
                at[row] = root
            for _ in range(forest.sweeps[tree]):
                if forest.has_categories[tree]:
                    for row in range(size):
                        at[row] = step(nodes, sets, at[row], batch[row, column_of(nodes, at[row])])
                else:
                    for row in range(size):
                        at[row] = numeric_step(
                            nodes, at[row], batch[row, column_of(nodes, at[row])]
                        )
            if len(scores):
                output = uint64(tree % len(scores))
                for row in range(size):
                    leaf = descend(nodes, sets, at[row], batch, row)
                    scores[output, offset + row] += forest.values[leaf]
            else:
                for row in range(size):
                    leaves[offset + row, tree] = descend(nodes, sets, at[row], batch, row) - root


@kernel
def _scatter(rows: SparseRows, start: int, slots: np.ndarray, erase: bool, out: np.ndarray) -> None:
    """Write the entries of the rows from `start` on to their slots in `out`, or erase them."""
    for row in range(len(out)):
        for entry in range(rows.indptr[start + row], rows.indptr[start + row + 1]):
            column = uint64(rows.indices[uint64(entry)])
            if column < len(slots):
                out[row, uint64(slots[column])] = 0 if erase else rows.values[uint64(entry)]


def _read_only(array: np.ndarray) -> np.ndarray:
    """Numba would compile again for each layout, and for writable arrays."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _batch_size(n_columns: int) -> int:
    return min(max(_BATCH_CELLS // n_columns, _LEAST_BATCH), _MOST_BATCH)


def _spread(
    threads: Threads,
    forest: Forest,
    rows: np.ndarray | SparseRows,
    scores: np.ndarray,
    leaves: np.ndarray,
    first: int,
) -> None:
    least = _LEAST_WALKS_PER_THREAD // len(forest.roots) + 1
    if isinstance(rows, SparseRows):
        sparse = SparseRows(*map(_read_only, rows))

        def walk_sparse(start: int, stop: int) -> None:
            at = np.empty(min(_MOST_BATCH, stop - start), np.uint32)
            dense = np.zeros((len(at), len(forest.columns)), sparse.values.dtype)
            for row in range(start, stop, len(at)):
                batch = dense[: stop - row]
                _scatter(sparse, row, forest.slots, False, batch)
                _walk(forest, _read_only(batch), at, scores, leaves, first + row)
                _scatter(sparse, row, forest.slots, True, batch)

        threads.map_ranges(walk_sparse, len(rows.indptr) - 1, least)
        return

    def walk_dense(start: int, stop: int) -> None:
        at = np.empty(_batch_size(rows.shape[1]), np.uint32)
        _walk(forest, _read_only(rows[start:stop]), at, scores, leaves, first + start)

    threads.map_ranges(walk_dense, len(rows), least)


def add_leaf_values(
    threads: Threads, forest: Forest, rows: np.ndarray | SparseRows, scores: np.ndarray, first: int
) -> None:
    _spread(threads, forest, rows, scores, _NO_LEAVES, first)


def find_leaves(
    threads: Threads, forest: Forest, rows: np.ndarray | SparseRows, leaves: np.ndarray
) -> None:
    _spread(threads, forest, rows, _NO_SCORES, leaves, 0)
