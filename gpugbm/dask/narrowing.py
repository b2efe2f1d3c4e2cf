"""Sends int64 cells as int32, which nearly all cells of a histogram fit.

cells    5   -2   2**32 + 7
lows     5   -2   7              each cell's low 32 bits, signed
rests    (2, 2**32)              where a cell differs from its low, and by how much
"""

import numpy as np

from gpugbm_kernels.cpu.jit import kernel

_BLOCK = 64  # cells that are narrowed by vector instructions before any is looked at alone


@kernel
def narrow(cells: np.ndarray, lows: np.ndarray, rests: np.ndarray) -> int:
    """Fill `lows` and the first rows of `rests`. Return how many, or -1 if there are too few."""
    n_rests = 0
    for start in range(0, len(cells), _BLOCK):
        block, block_lows = cells[start : start + _BLOCK], lows[start : start + _BLOCK]
        differing = 0
        for i in range(len(block)):
            low = np.int32(block[i])
            block_lows[i] = low
            differing |= block[i] ^ np.int64(low)
        if differing:
            for i in range(len(block)):
                if block[i] != block_lows[i]:
                    if n_rests == len(rests):
                        return -1
                    rests[n_rests, 0] = start + i
                    rests[n_rests, 1] = block[i] - block_lows[i]
                    n_rests += 1
    return n_rests


@kernel
def widen(lows: np.ndarray, rests: np.ndarray, cells: np.ndarray, add: bool) -> None:
    """Add what was narrowed to `cells`, or overwrite them with it."""
    if add:
        for i in range(len(cells)):
            cells[i] += lows[i]
    else:
        for i in range(len(cells)):
            cells[i] = lows[i]
    for i in range(len(rests)):
        cells[rests[i, 0]] += rests[i, 1]
