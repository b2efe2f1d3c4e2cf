"""Walks rows down packed trees (see `predict`) on the CPU. `Device` documents the arguments.

One row's walk is a chain of loads, each of which waits for the last. So several rows go down a tree
in lockstep, without branches, and the core overlaps their loads. A whole *tile* of rows goes down
one tree before the next, so that both stay in the cache.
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
_TILE_CELLS = 1 << 15  # about how many values of X a tile holds
_MAX_TILE_ROWS = 512
_MIN_WALKS_PER_THREAD = 1 << 15  # fewer take less time than starting a thread
_NO_SCORES = np.empty((0, 0), np.float64)
_NO_LEAVES = np.empty((0, 0), np.int32)


@intrinsic
def _new_lanes(typing: Any) -> Any:
    """A pointer to `_LANES` uint64 on the stack, which the compiler keeps in registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = context.get_value_type(types.UniTuple(types.uint64, _LANES))
        return cgutils.gep_inbounds(builder, cgutils.alloca_once(builder, room), 0, 0)

    return types.CPointer(types.uint64)(), emit


@inlined
def _walk_in_lockstep(
    take_step: Callable[[Nodes, int, float], int],
    nodes: Nodes,
    root: int,
    n_steps: int,
    tile: np.ndarray,
    node_ids: np.ndarray,
) -> None:
    """Take each row of a tile `n_steps` down from `root`, and write its node to `node_ids`.

    Rows after the last full set of `_LANES` stay at the root. `descend` finishes every walk.
    """
    lanes = _new_lanes()
    n_even = len(tile) - len(tile) % _LANES
    for first in range(0, n_even, _LANES):
        for lane in range(_LANES):
            lanes[lane] = root
        for _ in range(n_steps):
            for lane in range(_LANES):
                node = lanes[lane]
                value = tile[uint64(first + lane), column_of(nodes, node)]
                lanes[lane] = take_step(nodes, node, value)
        for lane in range(_LANES):
            node_ids[uint64(first + lane)] = lanes[lane]
    for row in range(n_even, len(tile)):
        node_ids[row] = root


@inlined
def _has_missing(tile: np.ndarray) -> bool:
    """Whether a tile has a NaN. Reading it in order also fills the cache faster than a walk."""
    found = False
    for cell in range(tile.size):
        found |= tile.flat[cell] != tile.flat[cell]
    return found


@kernel
def _walk(
    forest: Forest,
    rows: np.ndarray,
    node_ids: np.ndarray,
    scores: np.ndarray,
    leaves: np.ndarray,
    first: int,
) -> None:
    """Add to `scores` or write to `leaves`, whichever is not empty, from row `first` on.

    `rows` is dense. `node_ids`, uint64 [row], is scratch whose length sets the size of a tile.
    """
    nodes = forest.nodes
    for start in range(0, len(rows), len(node_ids)):
        tile = rows[start : start + len(node_ids)]
        size, offset = uint64(len(tile)), uint64(first + start)
        # Looking for NaN pays only if the trees would read about every cache line of a row anyway.
        may_have_missing = tile.shape[1] > 64 * len(forest.roots) or _has_missing(tile)
        for tree, root in enumerate(forest.roots):
            n_steps = forest.lockstep_depths[tree]
            if forest.has_categories[tree]:
                _walk_in_lockstep(step, nodes, root, n_steps, tile, node_ids)
            elif may_have_missing:
                _walk_in_lockstep(numeric_step, nodes, root, n_steps, tile, node_ids)
            else:
                _walk_in_lockstep(plain_step, nodes, root, n_steps, tile, node_ids)
            if len(scores):
                output = uint64(tree % len(scores))
                for row in range(size):
                    scores[output, offset + row] += nodes.values[
                        descend(nodes, node_ids[row], tile, row)
                    ]
            else:
                for row in range(size):
                    leaves[tree, offset + row] = descend(nodes, node_ids[row], tile, row) - root


@kernel
def _scatter(
    rows: SparseRows, start: int, compact_index: np.ndarray, erase: bool, out: np.ndarray
) -> None:
    """Copy sparse rows, from `start` on, into a zeroed dense tile `out`: [row, compact index].

    With `erase` it zeroes the same cells again, which is quicker than clearing the tile. Columns
    that no tree uses land in column 0, on which no split depends.
    """
    for row in range(len(out)):
        for entry in range(rows.indptr[start + row], rows.indptr[start + row + 1]):
            column = uint64(rows.indices[uint64(entry)])
            if column < len(compact_index):
                out[row, uint64(compact_index[column])] = 0 if erase else rows.values[uint64(entry)]


def read_only(array: np.ndarray) -> np.ndarray:
    """A contiguous, read-only view or copy, so that Numba compiles for one array type only."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _tile_rows(n_columns: int) -> int:
    return min(-(-_TILE_CELLS // (n_columns * _LANES)) * _LANES, _MAX_TILE_ROWS)


def _walk_on_threads(
    threads: Threads,
    forest: Forest,
    rows: np.ndarray | SparseRows,
    scores: np.ndarray,
    leaves: np.ndarray,
    first: int,
) -> None:
    """Give each thread a range of rows. Sparse rows are made dense a tile at a time."""
    least = _MIN_WALKS_PER_THREAD // len(forest.roots) + 1
    if isinstance(rows, SparseRows):
        sparse = SparseRows(*map(read_only, rows))

        def walk_sparse(start: int, stop: int) -> None:
            node_ids = np.empty(min(_tile_rows(len(forest.columns)), stop - start), np.uint64)
            dense = np.zeros((len(node_ids), len(forest.columns)), sparse.values.dtype)
            for row in range(start, stop, len(node_ids)):
                tile = dense[: stop - row]
                _scatter(sparse, row, forest.compact_index, False, tile)
                _walk(forest, read_only(tile), node_ids, scores, leaves, first + row)
                _scatter(sparse, row, forest.compact_index, True, tile)

        threads.map_ranges(walk_sparse, len(rows.indptr) - 1, least)
        return

    def walk_dense(start: int, stop: int) -> None:
        node_ids = np.empty(_tile_rows(rows.shape[1]), np.uint64)
        _walk(forest, read_only(rows[start:stop]), node_ids, scores, leaves, first + start)

    threads.map_ranges(walk_dense, len(rows), least)


def add_leaf_values(
    threads: Threads, forest: Forest, rows: np.ndarray | SparseRows, scores: np.ndarray, first: int
) -> None:
    _walk_on_threads(threads, forest, rows, scores, _NO_LEAVES, first)


def find_leaves(
    threads: Threads, forest: Forest, rows: np.ndarray | SparseRows, leaves: np.ndarray
) -> None:
    _walk_on_threads(threads, forest, rows, _NO_SCORES, leaves, 0)
