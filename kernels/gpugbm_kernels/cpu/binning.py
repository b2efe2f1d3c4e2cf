"""Finds the bins of values on the CPU. `Device` documents the arguments.

Each step of a binary search waits for a load, so several searches run in lockstep and their waits
overlap. Callers spread blocks over the threads.
"""

import numpy as np

from gpugbm_kernels.binary_search import bisect_step
from gpugbm_kernels.cpu.intrinsics import pointer
from gpugbm_kernels.cpu.jit import any_layout, kernel, subroutine
from gpugbm_kernels.intrinsics import int64
from gpugbm_kernels.layout import BinnedMatrix

_TILE = 128  # rows: few enough that their cache lines last until the next column needs them


@subroutine
def _search(
    edges: np.ndarray, n_bins: int, values: np.ndarray, found: np.ndarray, size: int
) -> None:
    """Write the bins of `values[:size]` to `found`, as `binary_search.bin_of` would but for NaN.

    It takes four values at a time, so both arrays must have room for `size` rounded up to that.
    """
    source, target = pointer(values), pointer(found)
    for row in range(0, size, 4):
        a = b = c = d = int64(0)
        n_candidates = n_bins
        while n_candidates > 1:
            step = n_candidates >> 1
            a = bisect_step(edges, a, step, source[row])
            b = bisect_step(edges, b, step, source[row + 1])
            c = bisect_step(edges, c, step, source[row + 2])
            d = bisect_step(edges, d, step, source[row + 3])
            n_candidates -= step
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
    """Bin one group for all tiles of rows before the next, so that its edges stay in the cache.

    `values` and `found` are scratch for one feature of one tile.
    """
    width = bins.by_row.shape[2]
    n_tiles = -(-len(block) // _TILE)
    for task in range(len(bins.by_row) * n_tiles):
        group, start = task // n_tiles, task % n_tiles * _TILE
        tile = block[start : start + _TILE]
        size = np.uint64(len(tile))
        for column in range(group * width, min((group + 1) * width, len(bins.by_column))):
            in_column = bins.by_column[column][first + start :]
            in_rows = bins.by_row[group, first + start :, column % width]
            record = bins.columns[column]
            for feature_id in byte_features[record.first :][: record.n_features]:
                feature = features[feature_id]
                n_bins, shift = int64(feature.n_bins), int64(feature.shift)
                for row in range(size):
                    values[row] = tile[row, np.uint64(feature_id)]
                _search(edges[feature.offset :], n_bins, values, found, len(tile))
                for row in range(size):
                    in_column[row] |= (n_bins if np.isnan(values[row]) else found[row]) << shift
            for row in range(size):
                in_rows[row] = in_column[row]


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
    """`binary_search.bin_of` for a tile of values in lockstep. `scratch` is int64 [2, _TILE].

    The values belong to different features, whose edges lie far apart, so most steps miss the
    cache. A search that has finished takes steps of 0 until the longest is done.
    """
    found, n_candidates = pointer(scratch[0]), pointer(scratch[1])
    for start in range(0, len(values), _TILE):
        tile, feature_ids, max_candidates = values[start : start + _TILE], indices[start:], 0
        for i in range(len(tile)):
            feature = features[feature_ids[i]]
            found[i], n_candidates[i] = feature.offset, feature.n_bins
            max_candidates = max(max_candidates, n_candidates[i])
        while max_candidates > 1:
            for i in range(len(tile)):
                found[i] = bisect_step(edges, found[i], n_candidates[i] >> 1, tile[i])
                n_candidates[i] -= n_candidates[i] >> 1
            max_candidates -= max_candidates >> 1
        for i in range(len(tile)):
            feature = features[feature_ids[i]]
            out[start + i] = feature.n_bins if np.isnan(tile[i]) else found[i] - feature.offset


def bin_values(
    values: np.ndarray, indices: np.ndarray, features: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    out = np.empty(len(values), np.int32)
    _bin_values(values, indices, features, edges, out, np.empty((2, _TILE), np.int64))
    return out
