"""The stage `COUNT_EXPONENTS` on a GPU. The main kernel is in exponents.cu."""

import cupy as cp
import numpy as np

from gpugbm_kernels.cuda.cpp import load_module, read_source
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, kernel, launch
from gpugbm_kernels.fixed_point import repeated_exponent
from gpugbm_kernels.layout import N_EXPONENTS, RowBuffers, TreeBuffers
from gpugbm_kernels.warp import WARP_SIZE

SOURCE = read_source("exponents.cu", N_EXPONENTS=N_EXPONENTS, WARP_SIZE=WARP_SIZE)
_MODULE = load_module(SOURCE)  # CuPy compiles it at its first use on each GPU.


def count_exponents(rows: RowBuffers, buffers: TreeBuffers, grid: int) -> None:
    """Overwrite `buffers.exponents` with the counts for this rank's rows."""
    exponents, n_rows = buffers.exponents, np.int64(rows.scores.shape[1])
    exponents.data.memset_async(0, exponents.nbytes, cp.cuda.get_current_stream())
    arguments = rows.gradients, buffers.state, exponents, n_rows
    _MODULE.get_function("count_exponents")((grid,), (BLOCK_DIM,), arguments)
    if len(rows.repeats):
        launch(count_repeated_exponents, grid, BLOCK_DIM, rows, buffers)


@kernel
def count_repeated_exponents(rows: RowBuffers, buffers: TreeBuffers) -> None:
    """Add to `buffers.exponents[2:]`, counting a row with n repeats as n rows of 1 / n its size.

    Each thread block counts in shared memory, and then adds its counts to the global ones.
    """
    counts = cuda.shared.array((2, N_EXPONENTS), np.int64)
    for exponent in range(cuda.threadIdx.x, N_EXPONENTS, BLOCK_DIM):
        counts[0, exponent] = counts[1, exponent] = 0
    cuda.syncthreads()
    pairs = rows.gradients[buffers.state[0].output]
    for row in range(cuda.grid(1), len(rows.repeats), cuda.gridsize(1)):
        repeats = rows.repeats[row]
        for side in range(2):
            exponent = repeated_exponent(pairs[row, side], repeats)
            cuda.atomic.add(counts, (side, exponent), repeats)
    cuda.syncthreads()
    for exponent in range(cuda.threadIdx.x, N_EXPONENTS, BLOCK_DIM):
        for side in range(2):
            if counts[side, exponent]:
                cuda.atomic.add(buffers.exponents, (2 + side, exponent), counts[side, exponent])
