"""Values into bins."""

import numpy as np

from gpugbm_kernels.cpu.jit import any_layout, kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.intrinsics import int64
from gpugbm_kernels.layout import NONE, Bins
from gpugbm_kernels.lookup import bin_of, narrow
from gpugbm_kernels.sampling import fold

_TILE = 128  # rows, whose cache lines last until the next column needs them
_LEAST_ROWS = 1 << 15


@any_layout
@kernel
def _bin_block(
    block: np.ndarray,
    features: np.ndarray,
    edges: np.ndarray,
    bins: Bins,
    first: int,
    values: np.ndarray,
    found: np.ndarray,
) -> None:
    """`lookup.bin_of` for a tile of rows in lockstep, so that no load waits for the last."""
    width = bins.by_row.shape[2]
    for start in range(0, len(block), _TILE):
        tile = block[start : start + _TILE]
        size = np.uint64(len(tile))
        for column in range(len(bins.by_column)):
            index = bins.columns[column].feature
            if index == NONE:
                continue
            lows, n_bins = edges[features[index].offset :], int64(features[index].n_bins)
            for row in range(size):
                values[row], found[row] = tile[row, np.uint64(index)], 0
            n_left = n_bins
            while n_left > 1:
                for row in range(size):
                    found[row] = narrow(lows, found[row], n_left >> 1, values[row])
                n_left -= n_left >> 1
            down = bins.by_column[column][first + start :]
            across = bins.by_row[column // width, first + start :, column % width]
            for row in range(size):
                down[row] = across[row] = n_bins if np.isnan(values[row]) else found[row]


def bin_block(
    block: np.ndarray, features: np.ndarray, edges: np.ndarray, bins: Bins, first: int
) -> None:
    _bin_block(block, features, edges, bins, first, np.empty(_TILE), np.empty(_TILE, np.int64))


@kernel
def _bin_values(
    values: np.ndarray,
    indices: np.ndarray,
    features: np.ndarray,
    edges: np.ndarray,
    out: np.ndarray,
) -> None:
    for at in range(len(values)):
        out[at] = bin_of(features[indices[at]], edges, values[at])


def bin_values(
    values: np.ndarray, indices: np.ndarray, features: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    out = np.empty(len(values), np.int32)
    _bin_values(values, indices, features, edges, out)
    return out


@any_layout
@kernel
def _fold_rows(words: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        hashes[row] = fold(hashes[row], words[row])


def fold_rows(threads: Threads, hashes: np.ndarray, words: np.ndarray) -> None:
    def fold_range(start: int, stop: int) -> None:
        _fold_rows(words[start:stop], hashes[start:stop])

    threads.map_ranges(fold_range, len(hashes), _LEAST_ROWS)
