"""Sorted runs of keys, from which cuts are read. See `Device`.

A *run* is the keys of one column. Many runs lie end to end in one array.
"""

import numpy as np

from gpugbm_kernels import binary_search
from gpugbm_kernels.cpu.jit import any_layout, kernel
from gpugbm_kernels.cpu.threads import Threads

_TILE = 128  # rows: few enough that their cache lines last until the next column needs them
_LONG_RUN = 1 << 12  # keys in the average run, above which sorting uses several threads
_MIN_SEARCHES = 1 << 13  # for each thread


@any_layout
@kernel
def write_sort_keys(block: np.ndarray, keys: np.ndarray) -> None:
    for start in range(0, len(block), _TILE):
        for column in range(block.shape[1]):
            for row in range(np.uint32(start), np.uint32(min(start + _TILE, len(block)))):
                keys[column, row] = binary_search.sort_key(block[row, column], keys.itemsize)


def sort_runs(
    threads: Threads, keys: np.ndarray, starts: np.ndarray, weights: np.ndarray | None
) -> None:
    def sort(first: int, last: int) -> None:
        for run in map(slice, starts[first:last], starts[first + 1 : last + 1]):
            if weights is None:
                keys[run].sort()
            else:
                np.cumsum(weights[run][_sort_with_order(keys[run])], out=weights[run])

    # NumPy releases the GIL only while it sorts, so with short runs threads would contend for it.
    n_runs = len(starts) - 1
    threads.map_ranges(sort, n_runs, 1 if len(keys) > _LONG_RUN * n_runs else n_runs + 1)


def _sort_with_order(keys: np.ndarray) -> np.ndarray:
    """Sort the keys in place, and return where each came from."""
    if keys.itemsize == 8 or len(keys) < _LONG_RUN:
        order = keys.argsort()
        keys[:] = keys[order]
        return order
    # NumPy sorts integers several times as fast as indices, so each index goes below its key.
    packed = np.left_shift(keys, 32, dtype=np.int64)
    packed |= np.arange(len(keys), dtype=np.uint32)
    packed.sort()
    np.right_shift(packed, 32, out=keys, casting="unsafe")
    packed &= 0xFFFFFFFF
    return packed


@kernel
def _search(
    values: np.ndarray, starts: np.ndarray, runs: np.ndarray, wanted: np.ndarray, places: np.ndarray
) -> None:
    for index, run in enumerate(runs):
        places[index] = binary_search.lower_bound(
            values, starts[run], starts[run + 1], wanted[index]
        )


def search_runs(
    threads: Threads, values: np.ndarray, starts: np.ndarray, runs: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    places = np.empty(len(runs), np.int64)

    def search(start: int, stop: int) -> None:
        _search(values, starts, runs[start:stop], wanted[start:stop], places[start:stop])

    threads.map_ranges(search, len(runs), _MIN_SEARCHES)
    return places


@kernel
def list_distinct(keys: np.ndarray, starts: np.ndarray, found: np.ndarray) -> None:
    for run in range(len(found)):
        binary_search.list_distinct(keys, starts[run], starts[run + 1], found[run])
