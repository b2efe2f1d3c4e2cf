"""Spreads a batch's prediction over threads and tiles. `Device` documents the arguments.

The trees are applied by `walk.py` or, if they come as a `ScanForest`, by `scan.py`.
"""

from collections.abc import Callable

import numpy as np
from numba import uint64

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.scan import TILE_ROWS, ScanForest, scan_tiles
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.cpu.walk import LANES, walk_tiles
from gpugbm_kernels.predict import Forest, SparseRows

_TILE_CELLS = 1 << 15  # about how many values of X a tile holds
_MAX_TILE_ROWS = 512
_MIN_WALKS_PER_THREAD = 1 << 15  # fewer take less time than starting a thread
_NO_SCORES = np.empty((0, 0), np.float64)
_NO_LEAVES = np.empty((0, 0), np.int32)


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
    return min(-(-_TILE_CELLS // (n_columns * LANES)) * LANES, _MAX_TILE_ROWS)


def _map_dense(
    threads: Threads,
    function: Callable[[np.ndarray, int], None],
    forest: Forest | ScanForest,
    rows: np.ndarray | SparseRows,
) -> None:
    """Call `function(dense_rows, first_row)` for all rows, giving each thread a range of them.

    Sparse rows are made dense a tile at a time.
    """
    if isinstance(forest, ScanForest):
        least = max(_MIN_WALKS_PER_THREAD // len(forest.trees), TILE_ROWS)
    else:
        least = _MIN_WALKS_PER_THREAD // len(forest.roots) + 1
    if not isinstance(rows, SparseRows):
        threads.map_ranges(lambda start, stop: function(rows[start:stop], start), len(rows), least)
        return
    sparse, n_columns = SparseRows(*map(read_only, rows)), len(forest.columns)
    tile_rows = TILE_ROWS if isinstance(forest, ScanForest) else _tile_rows(n_columns)

    def map_tiles(start: int, stop: int) -> None:
        dense = np.zeros((min(tile_rows, stop - start), n_columns), sparse.values.dtype)
        for row in range(start, stop, tile_rows):
            tile = dense[: stop - row]
            _scatter(sparse, row, forest.compact_index, False, tile)
            function(tile, row)
            _scatter(sparse, row, forest.compact_index, True, tile)

    threads.map_ranges(map_tiles, len(rows.indptr) - 1, least)


def _walk(
    forest: Forest, rows: np.ndarray, scores: np.ndarray, leaves: np.ndarray, first: int
) -> None:
    node_ids = np.empty(_tile_rows(rows.shape[1]), np.uint64)
    walk_tiles(forest, read_only(rows), node_ids, scores, leaves, first)


def add_leaf_values(
    threads: Threads,
    forest: Forest | ScanForest,
    rows: np.ndarray | SparseRows,
    scores: np.ndarray,
    first: int,
) -> None:
    def add(dense: np.ndarray, start: int) -> None:
        if isinstance(forest, ScanForest):
            scan_tiles(forest, dense, scores, first + start)
        else:
            _walk(forest, dense, scores, _NO_LEAVES, first + start)

    _map_dense(threads, add, forest, rows)


def find_leaves(
    threads: Threads, forest: Forest, rows: np.ndarray | SparseRows, leaves: np.ndarray
) -> None:
    def find(dense: np.ndarray, start: int) -> None:
        _walk(forest, dense, _NO_SCORES, leaves, start)

    _map_dense(threads, find, forest, rows)
