"""How often each code occurs, on either device."""

import numpy as np

from gpugbm.data.floats import module_of
from gpugbm_kernels.device import Array, to_host

# CuPy counts with CUB, which gives every block of threads a whole table of its own.
_MOST_GPU_CODES = 1 << 12


def count_codes(codes: Array, n_codes: int) -> np.ndarray:
    if n_codes > _MOST_GPU_CODES or not len(codes):  # CuPy refuses an empty array
        codes = to_host(codes)
    return to_host(module_of(codes).bincount(codes, minlength=n_codes))
