"""Arrays of either device as floats, with one result on both."""

from types import ModuleType

import numpy as np

from gpugbm_kernels.device import Array, is_on_gpu, to_host

FLOAT32: np.dtype = np.dtype(np.float32)
FLOAT64: np.dtype = np.dtype(np.float64)
REAL = "biuf"  # as `dtype.kind`

EXACT_INTEGERS = 2**53  # from here on, a float64 skips whole numbers
# CuPy counts with CUB, which gives every block of threads a whole table of its own.
_MOST_GPU_CODES = 1 << 12


def array_module(on_gpu: bool) -> ModuleType:
    if not on_gpu:
        return np
    import cupy

    return cupy


def module_of(array: Array) -> ModuleType:
    return array_module(is_on_gpu(array))


def on_one_device(arrays: list[Array]) -> list[Array]:
    """The GPU if any of them is there."""
    xp = array_module(any(map(is_on_gpu, arrays)))
    return [xp.asarray(array) for array in arrays]


def float_dtype(dtype: np.dtype) -> np.dtype:
    """float32 if it holds every value of a real dtype exactly, else float64."""
    return FLOAT32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else FLOAT64


def as_floats(array: Array, dtype: np.dtype = FLOAT64) -> Array:
    """A real array as `dtype`, with NaN where it is masked. Copies only if it has to."""
    if isinstance(array, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(array), np.nan, as_floats(array.data, dtype))
    if not is_on_gpu(array):
        # Kernels need aligned memory, which a field of a packed record array is not.
        return array.astype(dtype, copy=not array.flags.aligned)
    if array.dtype == FLOAT32 and dtype == FLOAT64:
        return _widen_on_gpu(array)
    return array.astype(dtype, copy=False)


def _widen_on_gpu(array: Array) -> Array:
    """CuPy's own conversion flushes denormals to zero, so rebuild them from their bits."""
    cupy = module_of(array)
    bits = array.view(np.int32)
    magnitude = bits & 0x7FFFFFFF
    denormal = magnitude * cupy.where(bits < 0, -(2.0**-149), 2.0**-149)
    return cupy.where(magnitude < 2**23, denormal, array.astype(FLOAT64))


def apply_mask(values: Array, row_mask: np.ndarray | None) -> Array:
    return values if row_mask is None else values[module_of(values).asarray(row_mask)]


def count_codes(codes: Array, n_codes: int) -> np.ndarray:
    if not len(codes):  # which CuPy refuses
        return np.zeros(n_codes, np.int64)
    xp = module_of(codes)
    if is_on_gpu(codes) and n_codes > _MOST_GPU_CODES:
        return np.diff(to_host(xp.searchsorted(xp.sort(codes), xp.arange(n_codes + 1))))
    return to_host(xp.bincount(codes, minlength=n_codes))


def expand_indptr(starts: Array, n_entries: int) -> Array:
    """Which compressed row or column each entry is in: the starts 0 2 2 3 give 0 0 2."""
    if not is_on_gpu(starts):
        return np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    cupy = module_of(starts)
    return cupy.searchsorted(starts, cupy.arange(n_entries), "right") - 1
