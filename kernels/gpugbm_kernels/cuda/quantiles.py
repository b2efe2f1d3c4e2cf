"""Sorted runs of keys, from which cuts are read. See `Device`.

A *run* is the keys of one column. Many runs lie end to end in one array. In each
kernel, a thread writes one key, one search's result, or one run's distinct keys.
"""

import cupy as cp
import numpy as np

from gpugbm_kernels import binary_search
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.device import Array

_LONG_RUN = 1 << 14  # keys in the average run, from which a sort for each beats sorting them all


@kernel
def _write_sort_keys(block: Array, keys: Array) -> None:
    column, row = divmod(cuda.grid(1), len(block))
    if column < len(keys):
        keys[column, row] = binary_search.sort_key(block[row, column], keys.itemsize)


def write_sort_keys(block: Array, keys: Array) -> None:
    if block.size:
        launch(_write_sort_keys, grid_for(block.size), BLOCK_DIM, block, keys)


def sort_runs(keys: Array, starts: np.ndarray, weights: Array | None) -> None:
    if not len(keys):
        return
    if len(keys) >= _LONG_RUN * (len(starts) - 1):
        for run in map(slice, starts[:-1], starts[1:]):
            if weights is not None:
                weights[run] = cp.cumsum(weights[run][keys[run].argsort()])
            keys[run].sort()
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
