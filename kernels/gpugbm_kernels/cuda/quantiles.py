"""Sorted runs of keys, from which cuts are read. See `Device`.

A *run* is the keys of one column. Many runs lie end to end in one array.
"""

import cupy as cp
import numpy as np
from numba import uint32

from gpugbm_kernels import binary_search
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.cuda.tiles import TILE_COLUMNS, TILE_ROWS, TILE_SHAPE, cell_to_load
from gpugbm_kernels.device import LONG_RUN, Array


@kernel
def _write_sort_keys(block: Array, keys: Array) -> None:
    """A thread block takes a tile, and writes a column of it at a time."""
    tile = cuda.shared.array(TILE_SHAPE, np.int64)
    down, across = divmod(cuda.blockIdx.x, -(-len(keys) // TILE_COLUMNS))
    rows, columns = down * TILE_ROWS, across * TILE_COLUMNS
    source, target = block[rows:, columns:], keys[columns:, rows:]
    for turn in range(TILE_COLUMNS):
        row, column = cell_to_load(block, turn)
        if row < len(source) and column < len(target):
            tile[column, row] = binary_search.sort_key(source[row, column], keys.itemsize)
    cuda.syncthreads()
    row = uint32(cuda.threadIdx.x)
    for column in range(TILE_COLUMNS):
        if row < len(source) and column < len(target):
            target[column, row] = tile[column, row]


def write_sort_keys(block: Array, keys: Array) -> None:
    if block.size:
        n_tiles = grid_for(len(block)) * -(-len(keys) // TILE_COLUMNS)
        launch(_write_sort_keys, n_tiles, TILE_ROWS, block, keys)


def sort_runs(keys: Array, starts: np.ndarray, weights: Array | None) -> None:
    if not len(keys):
        return
    if len(keys) >= LONG_RUN * (len(starts) - 1):
        for run in map(slice, starts[:-1], starts[1:]):
            if weights is None:
                keys[run].sort()
            else:
                order = keys[run].argsort()
                keys[run], weights[run] = keys[run][order], cp.cumsum(weights[run][order])
        return
    # Sort all keys at once, and then by run. CuPy's sorts are stable, so each run stays in order.
    bounds = cp.asarray(starts)
    runs = cp.searchsorted(bounds, cp.arange(len(keys)), "right") - 1
    order = keys.argsort()
    order = order[runs[order].argsort()]
    keys[...] = keys[order]
    if weights is not None:
        # One running total, less its value at each run's start. It may wrap around, but the
        # differences are still right.
        sorted_weights = weights[order]
        totals = cp.cumsum(sorted_weights)
        weights[...] = totals - (totals - sorted_weights)[bounds[runs]]


@kernel
def _search(values: Array, starts: Array, runs: Array, wanted: Array, places: Array) -> None:
    index = cuda.grid(1)
    if index < len(runs):
        run = runs[index]
        places[index] = binary_search.lower_bound(
            values, starts[run], starts[run + 1], wanted[index]
        )


def search_runs(values: Array, starts: Array, runs: Array, wanted: Array) -> Array:
    places = cp.empty(len(runs), np.int64)
    launch(_search, grid_for(len(runs)), BLOCK_DIM, values, starts, runs, wanted, places)
    return places


@kernel
def _list_distinct(keys: Array, starts: Array, found: Array) -> None:
    run = cuda.grid(1)
    if run < len(found):
        binary_search.list_distinct(keys, starts[run], starts[run + 1], found[run])


def list_distinct(keys: Array, starts: Array, found: Array) -> None:
    launch(_list_distinct, grid_for(len(found)), BLOCK_DIM, keys, starts, found)
