"""Values into bins."""

import numpy as np

from gpugbm_kernels.cpu.jit import any_layout, kernel, subroutine
from gpugbm_kernels.cpu.machine import pointer, prefetch
from gpugbm_kernels.intrinsics import int64
from gpugbm_kernels.layout import Bins
from gpugbm_kernels.lookup import bin_of, narrow

_TILE = 128  # rows, whose cache lines last until the next column needs them
_AHEAD = 12


@subroutine
def _search(
    lows: np.ndarray, n_bins: int, values: np.ndarray, found: np.ndarray, size: int
) -> None:
    """`lookup.bin_of` for four values in lockstep, so that no load waits for the last."""
    source, target = pointer(values), pointer(found)
    for row in range(0, size, 4):
        a = b = c = d = int64(0)
        n_left = n_bins
        while n_left > 1:
            step = n_left >> 1
            a, b = narrow(lows, a, step, source[row]), narrow(lows, b, step, source[row + 1])
            c, d = narrow(lows, c, step, source[row + 2]), narrow(lows, d, step, source[row + 3])
            n_left -= step
        target[row], target[row + 1], target[row + 2], target[row + 3] = a, b, c, d


@any_layout
@kernel
def _bin_block(
    block: np.ndarray,
    features: np.ndarray,
    in_bytes: np.ndarray,
    edges: np.ndarray,
    bins: Bins,
    first: int,
    values: np.ndarray,
    found: np.ndarray,
) -> None:
    width = bins.by_row.shape[2]
    n_tiles = -(-len(block) // _TILE)
    for task in range(len(bins.by_row) * n_tiles):  # a group's edges stay in the cache
        group, start = task // n_tiles, task % n_tiles * _TILE
        tile = block[start : start + _TILE]
        size = np.uint64(len(tile))
        for column in range(group * width, min((group + 1) * width, len(bins.by_column))):
            down = bins.by_column[column][first + start :]
            across = bins.by_row[group, first + start :, column % width]
            for index in in_bytes[bins.columns[column].first :][: bins.columns[column].n_features]:
                feature = features[index]
                n_bins, shift = int64(feature.n_bins), int64(feature.shift)
                for row in range(size):
                    values[row] = tile[row, np.uint64(index)]
                _search(edges[feature.offset :], n_bins, values, found, len(tile))
                for row in range(size):
                    down[row] |= (n_bins if np.isnan(values[row]) else found[row]) << shift
            for row in range(size):
                across[row] = down[row]


def bin_block(
    block: np.ndarray,
    features: np.ndarray,
    in_bytes: np.ndarray,
    edges: np.ndarray,
    bins: Bins,
    first: int,
) -> None:
    scratch = np.empty(_TILE), np.empty(_TILE, np.int64)
    _bin_block(block, features, in_bytes, edges, bins, first, *scratch)


@kernel
def _bin_values(
    values: np.ndarray,
    indices: np.ndarray,
    features: np.ndarray,
    edges: np.ndarray,
    out: np.ndarray,
) -> None:
    last = len(values) - 1
    for at in range(len(values)):  # a sparse row's features lie far apart in both tables
        prefetch(pointer(features), int64(indices[min(at + 2 * _AHEAD, last)]))
        prefetch(pointer(edges), features[indices[min(at + _AHEAD, last)]].offset + 4)
        out[at] = bin_of(features[indices[at]], edges, values[at])


def bin_values(
    values: np.ndarray, indices: np.ndarray, features: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    out = np.empty(len(values), np.int32)
    _bin_values(values, indices, features, edges, out)
    return out
