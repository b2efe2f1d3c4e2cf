"""Rows down packed trees.

One row's walk is a chain of loads, each waiting for the last. So several rows take a tree in
lockstep, without branches, and the core overlaps their loads. A whole batch of rows takes one tree
before the next, so that both stay in the cache.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.intrinsics import inlined
from gpugbm_kernels.predict import (
    Forest,
    Nodes,
    SparseRows,
    column_of,
    descend,
    numeric_step,
    plain_step,
    step,
)

_LANES = 8  # rows in lockstep; x86 has the registers for no more
_BATCH_CELLS = 1 << 15
_MOST_BATCH = 512
_LEAST_WALKS_PER_THREAD = 1 << 15  # fewer take less time than starting a thread
_NO_SCORES = np.empty((0, 0), np.float64)
_NO_LEAVES = np.empty((0, 0), np.int32)


@intrinsic
def _lanes(typing: Any) -> Any:
    """A uint64 for each lane, on the stack, from where the compiler lifts them into registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = context.get_value_type(types.UniTuple(types.uint64, _LANES))
        return cgutils.gep_inbounds(builder, cgutils.alloca_once(builder, room), 0, 0)

    return types.CPointer(types.uint64)(), emit


@inlined
def _sweep(
    take_step: Callable[[Nodes, int, float], int],
    nodes: Nodes,
    root: int,
    n_steps: int,
    batch: np.ndarray,
    at: np.ndarray,
) -> None:
    """Set `at` to where each row is after some steps. A last, odd few stay at the root."""
    lanes = _lanes()
    n_even = len(batch) - len(batch) % _LANES
    for first in range(0, n_even, _LANES):
        for lane in range(_LANES):
            lanes[lane] = root
        for _ in range(n_steps):
            for lane in range(_LANES):
                node = lanes[lane]
                value = batch[uint64(first + lane), column_of(nodes, node)]
                lanes[lane] = take_step(nodes, node, value)
        for lane in range(_LANES):
            at[uint64(first + lane)] = lanes[lane]
    for row in range(n_even, len(batch)):
        at[row] = root


@inlined
def _has_gaps(batch: np.ndarray) -> bool:
    """Reading in order, this also draws the batch into the cache faster than a walk would."""
    found = False
    for cell in range(batch.size):
        found |= batch.flat[cell] != batch.flat[cell]
    return found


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
    nodes = forest.nodes
    for start in range(0, len(rows), len(at)):
        batch = rows[start : start + len(at)]
        size, offset = uint64(len(batch)), uint64(first + start)
        # Looking for gaps pays only if the trees read about every cache line of a row.
        gaps = batch.shape[1] > 64 * len(forest.roots) or _has_gaps(batch)
        for tree, root in enumerate(forest.roots):
            if forest.has_categories[tree]:
                _sweep(step, nodes, root, forest.lockstep_depths[tree], batch, at)
            elif gaps:
                _sweep(numeric_step, nodes, root, forest.lockstep_depths[tree], batch, at)
            else:
                _sweep(plain_step, nodes, root, forest.lockstep_depths[tree], batch, at)
            if len(scores):
                output = uint64(tree % len(scores))
                for row in range(size):
                    scores[output, offset + row] += nodes.values[
                        descend(nodes, at[row], batch, row)
                    ]
            else:
                for row in range(size):
                    leaves[tree, offset + row] = descend(nodes, at[row], batch, row) - root


@kernel
def _scatter(
    rows: SparseRows, start: int, compact_index: np.ndarray, erase: bool, out: np.ndarray
) -> None:
    """Write the entries of the rows from `start` on to their slots in `out`, or erase them."""
    for row in range(len(out)):
        for entry in range(rows.indptr[start + row], rows.indptr[start + row + 1]):
            column = uint64(rows.indices[uint64(entry)])
            if column < len(compact_index):
                out[row, uint64(compact_index[column])] = 0 if erase else rows.values[uint64(entry)]


def read_only(array: np.ndarray) -> np.ndarray:
    """Numba would compile again for each layout, and for writable arrays."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _batch_size(n_columns: int) -> int:
    return min(-(-_BATCH_CELLS // (n_columns * _LANES)) * _LANES, _MOST_BATCH)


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
        sparse = SparseRows(*map(read_only, rows))

        def walk_sparse(start: int, stop: int) -> None:
            at = np.empty(min(_batch_size(len(forest.columns)), stop - start), np.uint64)
            dense = np.zeros((len(at), len(forest.columns)), sparse.values.dtype)
            for row in range(start, stop, len(at)):
                batch = dense[: stop - row]
                _scatter(sparse, row, forest.compact_index, False, batch)
                _walk(forest, read_only(batch), at, scores, leaves, first + row)
                _scatter(sparse, row, forest.compact_index, True, batch)

        threads.map_ranges(walk_sparse, len(rows.indptr) - 1, least)
        return

    def walk_dense(start: int, stop: int) -> None:
        at = np.empty(_batch_size(rows.shape[1]), np.uint64)
        _walk(forest, read_only(rows[start:stop]), at, scores, leaves, first + start)

    threads.map_ranges(walk_dense, len(rows), least)


def add_leaf_values(
    threads: Threads, forest: Forest, rows: np.ndarray | SparseRows, scores: np.ndarray, first: int
) -> None:
    _spread(threads, forest, rows, scores, _NO_LEAVES, first)


def find_leaves(
    threads: Threads, forest: Forest, rows: np.ndarray | SparseRows, leaves: np.ndarray
) -> None:
    _spread(threads, forest, rows, _NO_SCORES, leaves, 0)
