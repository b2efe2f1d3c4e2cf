"""Finds the bins of values on a GPU. `Device` documents the arguments."""

import cupy as cp
import numpy as np

from gpugbm_kernels.binary_search import bin_of
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.layout import BinnedMatrix


@kernel
def _bin_block(
    block: Array,
    features: Array,
    byte_features: Array,
    edges: Array,
    bins: BinnedMatrix,
    first: int,
) -> None:
    """A thread writes one row's bytes of one group, to both `bins.by_row` and `bins.by_column`.

    Neighbouring threads have neighbouring rows, so a warp searches one feature's edges at a time.
    """
    group, row = divmod(cuda.grid(1), len(block))
    width = bins.by_row.shape[2]
    for column in range(group * width, min((group + 1) * width, len(bins.by_column))):
        byte = 0
        record = bins.columns[column]
        for feature_id in byte_features[record.first :][: record.n_features]:
            feature = features[feature_id]
            byte |= bin_of(feature, edges, block[row, feature_id]) << feature.shift
        bins.by_row[group, first + row, column - group * width] = byte
        bins.by_column[column, first + row] = byte


def bin_block(
    block: Array,
    features: Array,
    byte_features: Array,
    edges: Array,
    bins: BinnedMatrix,
    first: int,
) -> None:
    blocks = grid_for(len(block) * len(bins.by_row))
    launch(_bin_block, blocks, BLOCK_DIM, block, features, byte_features, edges, bins, first)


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
