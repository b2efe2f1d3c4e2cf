"""From codes to their counts and back, on either device."""

import numpy as np

from gpugbm.data.floats import module_of
from gpugbm_kernels.device import Array, is_on_gpu, to_host

# CuPy counts with CUB, which gives every block of threads a whole table of its own.
_MOST_GPU_CODES = 1 << 12


def count_codes(codes: Array, n_codes: int) -> np.ndarray:
    if not len(codes):  # which CuPy refuses
        return np.zeros(n_codes, np.int64)
    xp = module_of(codes)
    if is_on_gpu(codes) and n_codes > _MOST_GPU_CODES:
        return np.diff(to_host(xp.searchsorted(xp.sort(codes), xp.arange(n_codes + 1))))
    return to_host(xp.bincount(codes, minlength=n_codes))


def line_of_entries(starts: Array, n_entries: int) -> Array:
    """Which compressed row or column each entry is in: the starts 0 2 2 3 give 0 0 2."""
    if not is_on_gpu(starts):
        return np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    cupy = module_of(starts)
    return cupy.searchsorted(starts, cupy.arange(n_entries), "right") - 1
