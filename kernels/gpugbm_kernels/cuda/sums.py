"""The two passes of an exact sum on a GPU. See `sums`, and `Device` for the arguments.

Threads stride over the rows, and each warp then makes one atomic update of the result.
"""

from gpugbm_kernels import warp
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, kernel, launch, stride_grid
from gpugbm_kernels.cuda.warp import prefix_sum
from gpugbm_kernels.device import Array
from gpugbm_kernels.sums import INFINITY_BITS, in_units, magnitude_bits, scales_for


@kernel
def _find_largest(values: Array, largest: Array) -> None:
    for line in range(len(values)):
        top = 0
        for row in range(cuda.grid(1), values.shape[1], cuda.gridsize(1)):
            top = max(top, magnitude_bits(values[line, row]))
        highest = warp.reduce_max(top)
        if cuda.laneid == 0:
            cuda.atomic.max(largest, line, highest)


def find_largest(values: Array, largest: Array) -> None:
    largest.fill(0)
    launch(_find_largest, stride_grid(values.shape[1]), BLOCK_DIM, values, largest)


@kernel
def _sum_in_units(values: Array, largest: Array, bits_per_row: int, totals: Array) -> None:
    for line in range(len(values)):
        scales, coarse_total, fine_total = scales_for(largest[line], bits_per_row), 0, 0
        if largest[line] < INFINITY_BITS:
            for row in range(cuda.grid(1), values.shape[1], cuda.gridsize(1)):
                coarse, fine = in_units(values[line, row], scales)
                coarse_total, fine_total = coarse_total + coarse, fine_total + fine
        coarse_total, fine_total = prefix_sum(coarse_total)[1], prefix_sum(fine_total)[1]
        if cuda.laneid == 0:
            cuda.atomic.add(totals, (line, 0), coarse_total)
            cuda.atomic.add(totals, (line, 1), fine_total)


def sum_in_units(values: Array, largest: Array, bits_per_row: int, totals: Array) -> None:
    totals.fill(0)
    grid = stride_grid(values.shape[1])
    launch(_sum_in_units, grid, BLOCK_DIM, values, largest, bits_per_row, totals)
