"""Copies some of the histograms' bins to and from the buffer that ranks exchange.

A thread takes one word of a share's list for all builds, so a warp's accesses are consecutive
within each feature.
"""

from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.device import Array


@kernel
def _pack(histograms: Array, positions: Array, packed: Array) -> None:
    word, share = cuda.grid(1), cuda.blockIdx.y
    i, side = word >> 1, word & 1
    if i < packed.shape[2]:
        position = positions[share, i]
        for build in range(len(histograms)):
            packed[share, build, i, side] = histograms[build, position, side]


@kernel
def _unpack(share: Array, positions: Array, histograms: Array) -> None:
    word = cuda.grid(1)
    i, side = word >> 1, word & 1
    if i < share.shape[1] and (i == 0 or positions[i]):  # Only the padding repeats position 0.
        position = positions[i]
        for build in range(len(histograms)):
            histograms[build, position, side] = share[build, i, side]


def pack_bins(histograms: Array, positions: Array, packed: Array) -> None:
    grid = grid_for(2 * packed.shape[2]), len(packed)
    launch(_pack, grid, BLOCK_DIM, histograms, positions, packed)


def unpack_bins(share: Array, positions: Array, histograms: Array) -> None:
    launch(_unpack, grid_for(2 * share.shape[1]), BLOCK_DIM, share, positions, histograms)
