"""A hash for each row, by which equal data and equal rows are recognised. See `Device`."""

from functools import partial

import numpy as np

from gpugbm_kernels.cpu.intrinsics import pointer
from gpugbm_kernels.cpu.jit import any_layout, kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.sampling import mix_words

_MIN_ROWS = 1 << 15  # for each thread
_TILE = 2048  # rows: few enough that their hashes stay in the cache from one column to the next


@any_layout
@kernel
def _mix_row_hashes(words: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        hashes[row] = mix_words(hashes[row], words[row])


def mix_row_hashes(threads: Threads, hashes: np.ndarray, words: np.ndarray) -> None:
    def fold_range(start: int, stop: int) -> None:
        _mix_row_hashes(words[start:stop], hashes[start:stop])

    threads.map_ranges(fold_range, len(hashes), _MIN_ROWS)


@kernel
def _add_byte_hashes(
    hashes: np.ndarray, by_column: np.ndarray, byte_hashes: np.ndarray, start: int, stop: int
) -> None:
    for first in range(start, stop, _TILE):
        # Unsigned, as the compiler may assume that a signed sum never overflows.
        totals = pointer(hashes[first:].view(np.uint64))
        for column in range(len(by_column)):
            cells, table = pointer(by_column[column][first:]), pointer(byte_hashes[column])
            for row in range(min(_TILE, stop - first)):
                totals[row] += np.uint64(table[cells[row]])


def add_byte_hashes(
    threads: Threads, hashes: np.ndarray, by_column: np.ndarray, byte_hashes: np.ndarray
) -> None:
    threads.map_ranges(
        partial(_add_byte_hashes, hashes, by_column, byte_hashes), len(hashes), _MIN_ROWS
    )
