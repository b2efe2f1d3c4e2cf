"""Hashes of rows, for the digest of the data."""

from numba import uint64

from gpugbm_kernels.cuda.jit import BLOCK, blocks_for, cuda, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.sampling import fold


@kernel
def _fold_rows(hashes: Array, words: Array) -> None:
    row = cuda.grid(1)
    if row < len(hashes):
        hashes[row] = fold(hashes[row], words[row])


def fold_rows(hashes: Array, words: Array) -> None:
    launch(_fold_rows, blocks_for(len(hashes)), BLOCK, hashes, words)


@kernel
def _add_codes(hashes: Array, by_column: Array, codes: Array) -> None:
    row = cuda.grid(1)
    if row < len(hashes):
        total = uint64(hashes[row])  # which may overflow, unlike a signed one
        for column in range(len(by_column)):
            total += uint64(codes[column, by_column[column, row]])
        hashes[row] = total


def add_codes(hashes: Array, by_column: Array, codes: Array) -> None:
    launch(_add_codes, blocks_for(len(hashes)), BLOCK, hashes, by_column, codes)
