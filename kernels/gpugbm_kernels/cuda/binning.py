"""Finds the bins of values on a GPU. `Device` documents the arguments."""

from typing import Any, NamedTuple

import cupy as cp
import numpy as np
from numba import uint32, uint64

from gpugbm_kernels.binary_search import bin_of
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.cuda.tiles import TILE_COLUMNS, TILE_ROWS, TILE_SHAPE, cell_to_load
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import int64
from gpugbm_kernels.layout import BYTE_BINS, GROUP_WIDTH, BinnedMatrix

_TILE_BINS = TILE_COLUMNS * BYTE_BINS
_BYTES_SHAPE = TILE_ROWS, GROUP_WIDTH + 4  # The padding gives each row of a warp another bank.


class _Edges(NamedTuple):
    """Where a feature's edges are in shared memory. For `bin_of`, it stands for the feature."""

    offset: int
    n_bins: int


@kernel
def _bin_block(
    block: Array,
    features: Array,
    byte_features: Array,
    edges: Array,
    bins: BinnedMatrix,
    first: int,
) -> None:
    """A thread block bins `TILE_ROWS` rows of one group, with a thread for each row.

    It loads the values and the edges of a few features at a time into shared memory, and collects
    the bytes there too. So all of its accesses to global memory are consecutive.
    """
    values = cuda.shared.array(TILE_SHAPE, np.float64)
    tile_edges = cuda.shared.array(_TILE_BINS, np.float64)
    tile_bytes = cuda.shared.array(_BYTES_SHAPE, np.uint8)
    down, group = divmod(cuda.blockIdx.x, len(bins.by_row))
    first_row, width, mine = down * TILE_ROWS, bins.by_row.shape[2], uint32(cuda.threadIdx.x)
    source, first_column = block[first_row : first_row + TILE_ROWS], group * width
    for column in range(GROUP_WIDTH):
        tile_bytes[mine, column] = 0
    n_features = 0
    for record in bins.columns[first_column : first_column + width]:
        n_features += record.n_features
    of_group = byte_features[bins.columns[first_column].first :][:n_features]

    for start in range(0, n_features, TILE_COLUMNS):
        of_tile = of_group[start : start + TILE_COLUMNS]
        for turn in range(TILE_COLUMNS):
            row, column = cell_to_load(block, turn)
            if row < len(source) and column < len(of_tile):
                values[column, row] = source[row, uint32(of_tile[column])]
        for column in range(uint32(len(of_tile))):
            feature = features[uint32(of_tile[column])]
            if mine < feature.n_bins:  # There is a thread for each of a byte's bins.
                tile_edges[column * BYTE_BINS + mine] = edges[uint64(feature.offset + mine)]
        cuda.syncthreads()
        for column in range(uint32(len(of_tile) if mine < len(source) else 0)):
            feature = features[uint32(of_tile[column])]
            place: Any = _Edges(int64(column) * BYTE_BINS, feature.n_bins)
            found = bin_of(place, tile_edges, values[column, mine])
            tile_bytes[mine, uint32(feature.byte_column - first_column)] |= found << feature.shift
        cuda.syncthreads()

    cuda.syncthreads()
    by_column = bins.by_column[first_column : first_column + width, first + first_row :]
    for column in range(uint32(len(by_column) if mine < len(source) else 0)):
        by_column[column, mine] = tile_bytes[mine, column]
    by_row, column = bins.by_row[group, first + first_row :], uint32(mine % width)
    for row in range(mine // width, len(source), TILE_ROWS // width):
        by_row[uint32(row), column] = tile_bytes[uint32(row), column]


def bin_block(
    block: Array,
    features: Array,
    byte_features: Array,
    edges: Array,
    bins: BinnedMatrix,
    first: int,
) -> None:
    blocks = grid_for(len(block)) * len(bins.by_row)
    launch(_bin_block, blocks, TILE_ROWS, block, features, byte_features, edges, bins, first)


@kernel
def _bin_values(values: Array, indices: Array, features: Array, edges: Array, out: Array) -> None:
    """A thread writes one value's bin to `out`."""
    i = cuda.grid(1)
    if i < len(values):
        out[i] = bin_of(features[indices[i]], edges, values[i])


def bin_values(values: Array, indices: Array, features: Array, edges: Array) -> Array:
    out = cp.empty(len(values), np.int32)
    launch(_bin_values, grid_for(len(values)), BLOCK_DIM, values, indices, features, edges, out)
    return out
