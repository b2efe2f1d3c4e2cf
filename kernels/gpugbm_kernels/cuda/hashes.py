"""A hash for each row, by which equal data and equal rows are recognised. See `Device`.

In both kernels, a thread updates one row's hash.
"""

from numba import uint64

from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.sampling import mix_words


@kernel
def _mix_row_hashes(hashes: Array, words: Array) -> None:
    row = cuda.grid(1)
    if row < len(hashes):
        hashes[row] = mix_words(hashes[row], words[row])


def mix_row_hashes(hashes: Array, words: Array) -> None:
    launch(_mix_row_hashes, grid_for(len(hashes)), BLOCK_DIM, hashes, words)


@kernel
def _add_byte_hashes(hashes: Array, by_column: Array, byte_hashes: Array) -> None:
    row = cuda.grid(1)
    if row < len(hashes):
        total = uint64(hashes[row])  # the compiler may assume that a signed sum never overflows
        for column in range(len(by_column)):
            total += uint64(byte_hashes[column, by_column[column, row]])
        hashes[row] = total


def add_byte_hashes(hashes: Array, by_column: Array, byte_hashes: Array) -> None:
    launch(_add_byte_hashes, grid_for(len(hashes)), BLOCK_DIM, hashes, by_column, byte_hashes)
