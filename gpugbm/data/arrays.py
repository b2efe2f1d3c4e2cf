"""Array operations that work on both NumPy and CuPy, and give the same result on both."""

from types import ModuleType

import numpy as np

from gpugbm_kernels.device import Array, is_on_gpu, to_host

FLOAT32: np.dtype = np.dtype(np.float32)
FLOAT64: np.dtype = np.dtype(np.float64)
REAL = "biuf"  # the values of `dtype.kind` for booleans, integers and floats

EXACT_INTEGERS = 2**53  # from here on, a float64 skips whole numbers
# CuPy's `bincount` uses CUB, which gives every block of threads a whole table of counts. With more
# codes than this, `count_codes` sorts instead.
_MOST_GPU_CODES = 1 << 12


def array_module(on_gpu: bool) -> ModuleType:
    """NumPy or CuPy. CuPy is imported only when it is needed."""
    if not on_gpu:
        return np
    import cupy

    return cupy


def module_of(array: Array) -> ModuleType:
    return array_module(is_on_gpu(array))


def on_one_device(arrays: list[Array]) -> list[Array]:
    """The arrays, all moved to the GPU if any of them is there."""
    xp = array_module(any(map(is_on_gpu, arrays)))
    return [xp.asarray(array) for array in arrays]


def concatenate_rows(arrays: list[Array], empty: np.ndarray) -> Array:
    """Join arrays of either device along their last axis. If there are none, return `empty`."""
    if len(arrays) <= 1:
        return arrays[0] if arrays else empty
    arrays = on_one_device(arrays)
    return module_of(arrays[0]).concatenate(arrays, axis=-1)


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
    """float32 as float64. CuPy's cast flushes denormals to zero, so they are rebuilt from bits."""
    cupy = module_of(array)
    bits = array.view(np.int32)
    magnitude = bits & 0x7FFFFFFF
    denormal = magnitude * cupy.where(bits < 0, -(2.0**-149), 2.0**-149)
    return cupy.where(magnitude < 2**23, denormal, array.astype(FLOAT64))


def apply_mask(values: Array, row_mask: np.ndarray | None) -> Array:
    """The rows that a boolean host array marks, or all rows if there is no mask."""
    return values if row_mask is None else values[module_of(values).asarray(row_mask)]


def count_codes(codes: Array, n_codes: int) -> np.ndarray:
    """How often each of the integers 0 to `n_codes - 1` occurs: int64 [code], on the host."""
    if not len(codes):  # which CuPy refuses
        return np.zeros(n_codes, np.int64)
    xp = module_of(codes)
    if is_on_gpu(codes) and n_codes > _MOST_GPU_CODES:
        return np.diff(to_host(xp.searchsorted(xp.sort(codes), xp.arange(n_codes + 1))))
    return to_host(xp.bincount(codes, minlength=n_codes))


def expand_indptr(indptr: Array, n_entries: int) -> Array:
    """The row of each entry of a CSR matrix, or the column for CSC: indptr 0 2 2 3 gives 0 0 2."""
    if not is_on_gpu(indptr):
        return np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
    cupy = module_of(indptr)
    return cupy.searchsorted(indptr, cupy.arange(n_entries), "right") - 1
