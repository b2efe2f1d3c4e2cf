"""The exponents that gradients and hessians would have if each row were its `Rows.repeats`."""

import numpy as np

from gpugbm_kernels.cuda.jit import BLOCK, cuda, kernel
from gpugbm_kernels.fixed_point import repeated_exponent
from gpugbm_kernels.layout import N_EXPONENTS, Books, Rows


@kernel
def count_repeated_exponents(rows: Rows, books: Books) -> None:
    counts = cuda.shared.array((2, N_EXPONENTS), np.int64)
    for exponent in range(cuda.threadIdx.x, N_EXPONENTS, BLOCK):
        counts[0, exponent] = counts[1, exponent] = 0
    cuda.syncthreads()
    pairs = rows.gradients[books.state[0].output]
    for row in range(cuda.grid(1), len(rows.repeats), cuda.gridsize(1)):
        repeats = rows.repeats[row]
        for side in range(2):
            exponent = repeated_exponent(pairs[row, side], repeats)
            cuda.atomic.add(counts, (side, exponent), repeats)
    cuda.syncthreads()
    for exponent in range(cuda.threadIdx.x, N_EXPONENTS, BLOCK):
        for side in range(2):
            if counts[side, exponent]:
                cuda.atomic.add(books.exponents, (2 + side, exponent), counts[side, exponent])
