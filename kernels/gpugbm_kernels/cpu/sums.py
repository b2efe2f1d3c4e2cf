"""The two passes of an exact sum on the CPU. See `sums`, and `Device` for the arguments."""

import numpy as np

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.sums import INFINITY_BITS, in_units, magnitude_bits, scales_for


@kernel
def find_largest(values: np.ndarray, largest: np.ndarray) -> None:
    for line in range(len(values)):
        top = 0
        for row in range(np.uint64(values.shape[1])):
            top = max(top, magnitude_bits(values[line, row]))
        largest[line] = top


@kernel
def sum_in_units(
    values: np.ndarray, largest: np.ndarray, bits_per_row: int, totals: np.ndarray
) -> None:
    for line in range(len(values)):
        scales, coarse_total, fine_total = scales_for(largest[line], bits_per_row), 0, 0
        if largest[line] < INFINITY_BITS:
            for row in range(np.uint64(values.shape[1])):
                coarse, fine = in_units(values[line, row], scales)
                coarse_total, fine_total = coarse_total + coarse, fine_total + fine
        totals[line, 0], totals[line, 1] = coarse_total, fine_total
