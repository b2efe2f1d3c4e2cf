"""Finds the features that a tree needs under `colsample_bytree`, and the byte columns with them.

The histogram kernel takes the same time for a group, however few of its columns are needed. So at
the start of a tree, the needed ones are copied side by side into fewer or narrower groups. They
keep their `COLUMN` records, and so their bins in a histogram. The bins of the others stay zero.
"""

import cupy as cp
import numpy as np

from gpugbm_kernels import lockstep, sampling, warp
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, kernel, launch
from gpugbm_kernels.cuda.memory import memory_if_short
from gpugbm_kernels.device import Array
from gpugbm_kernels.layout import BYTE_BITS, COLUMN, GROUP_WIDTH, NONE, BinnedMatrix, TreeBuffers
from gpugbm_kernels.warp import WARP_SIZE

# Copying a byte moves about as much memory as summing it in two builds, and a row is in some three
# builds of a tree. So the copy pays only if it is at most this much of the whole matrix.
_MOST_SHARE = 2 / 3
_LEAST_DEPTH = 3  # in a shallower tree, a row is in too few builds
_LEAST_WIDTH = 4  # a lane of the histogram kernel loads at least this many bytes


class ColumnSample:
    """What `draw` fills in for each tree:

    is_needed   bool [feature]
    bins        the matrix to build histograms from, whose `by_row` the caller must gather
    sources     int32 [column]: where each column of `bins` comes from; empty if it is no copy
    """

    def __init__(self, bins: BinnedMatrix, buffers: TreeBuffers) -> None:
        settings, n_features = buffers.settings.get()[0], len(buffers.features)
        self._buffers, self._all_columns = buffers, bins.columns
        self._takes_all = settings["features_per_tree"] == n_features
        self._has_needed = cp.empty(len(bins.by_column), np.int32)
        self.is_needed = cp.ones(n_features, bool)
        self.bins, self.sources = bins, cp.empty(0, np.int32)
        if not self._takes_all and (shape := _shape_of_copy(bins, buffers, settings)):
            self.sources = cp.empty(shape[0] * shape[2], np.int32)
            columns = cp.empty(len(self.sources), COLUMN)
            self.bins = bins._replace(by_row=cp.empty(shape, np.uint8), columns=columns)

    def draw(self) -> None:
        if not self._takes_all:
            marks = self.is_needed, self._has_needed
            lists = self._all_columns, self.bins.columns, self.sources
            launch(_draw, 1, BLOCK_DIM, self._buffers, *marks, *lists)


def _shape_of_copy(
    bins: BinnedMatrix, buffers: TreeBuffers, settings: np.void
) -> tuple[int, int, int] | None:
    """That of its `by_row`, or None if a copy would not pay, or would take much of the memory."""
    n_groups, n_rows, width = bins.by_row.shape
    n_noise_features = len(buffers.noise_features) if len(buffers.categorical) else 0
    n_needed = 1 + int(settings["features_per_tree"]) + n_noise_features  # at the most
    new_width = min(GROUP_WIDTH, max(_LEAST_WIDTH, 1 << (n_needed - 1).bit_length()))
    new_groups = -(-n_needed // new_width)
    if (
        new_groups * new_width > _MOST_SHARE * n_groups * width
        or settings["max_depth"] < _LEAST_DEPTH
        or memory_if_short(2 * new_groups * new_width * n_rows) is not None
    ):
        return None
    return new_groups, n_rows, new_width


@kernel
def _draw(
    buffers: TreeBuffers,
    is_needed: Array,
    has_needed: Array,
    all_columns: Array,
    columns: Array,
    sources: Array,
) -> None:
    """One thread block marks the features and their columns, and its first warp lists those."""
    for column in range(cuda.threadIdx.x, len(has_needed), BLOCK_DIM):
        has_needed[column] = column == 0  # `growth.total_root` reads this one
    cuda.syncthreads()
    for feature in range(cuda.threadIdx.x, len(is_needed), BLOCK_DIM):
        is_needed[feature] = sampling.is_needed(buffers, feature)
        if is_needed[feature] and buffers.features[feature].byte_column != NONE:
            cuda.atomic.max(has_needed, buffers.features[feature].byte_column, 1)
    cuda.syncthreads()
    if cuda.threadIdx.x >= WARP_SIZE or not len(sources):
        return
    n_listed = 0
    for column in lockstep.items(len(has_needed)):
        is_listed = column < len(has_needed) and has_needed[column] == 1
        n_before, n_now = lockstep.count(is_listed)
        if is_listed:
            columns[n_listed + n_before], sources[n_listed + n_before] = all_columns[column], column
        n_listed += n_now
    for i in warp.strided(len(columns) - n_listed):
        padding = columns[n_listed + i]
        padding.offset, padding.size, padding.bits, sources[n_listed + i] = 0, 0, BYTE_BITS, 0
