"""Values into bins."""

import numpy as np

from gpugbm_kernels.binary_search import narrow
from gpugbm_kernels.cpu.intrinsics import pointer
from gpugbm_kernels.cpu.jit import any_layout, kernel, subroutine
from gpugbm_kernels.intrinsics import int64
from gpugbm_kernels.layout import BinnedMatrix

_TILE = 128  # rows, whose cache lines last until the next column needs them


@subroutine
def _search(
    lows: np.ndarray, n_bins: int, values: np.ndarray, found: np.ndarray, size: int
) -> None:
    """`binary_search.bin_of` for four values in lockstep, so that no load waits for the last."""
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
    byte_features: np.ndarray,
    edges: np.ndarray,
    bins: BinnedMatrix,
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
            for index in byte_features[bins.columns[column].first :][
                : bins.columns[column].n_features
            ]:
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
    byte_features: np.ndarray,
    edges: np.ndarray,
    bins: BinnedMatrix,
    first: int,
) -> None:
    scratch = np.empty(_TILE), np.empty(_TILE, np.int64)
    _bin_block(block, features, byte_features, edges, bins, first, *scratch)


@kernel
def _bin_values(
    values: np.ndarray,
    indices: np.ndarray,
    features: np.ndarray,
    edges: np.ndarray,
    out: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """`binary_search.bin_of` for a tile of values in lockstep.

    A sparse row's features lie far apart, so most steps miss the cache. Their waits overlap.
    """
    found, n_left = pointer(scratch[0]), pointer(scratch[1])
    for start in range(0, len(values), _TILE):
        tile, owners, most = values[start : start + _TILE], indices[start:], 0
        for at in range(len(tile)):
            found[at], n_left[at] = features[owners[at]].offset, features[owners[at]].n_bins
            most = max(most, n_left[at])
        while most > 1:
            for at in range(len(tile)):
                found[at] = narrow(edges, found[at], n_left[at] >> 1, tile[at])
                n_left[at] -= n_left[at] >> 1
            most -= most >> 1
        for at in range(len(tile)):
            feature = features[owners[at]]
            out[start + at] = feature.n_bins if np.isnan(tile[at]) else found[at] - feature.offset


def bin_values(
    values: np.ndarray, indices: np.ndarray, features: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    out = np.empty(len(values), np.int32)
    _bin_values(values, indices, features, edges, out, np.empty((2, _TILE), np.int64))
    return out
