"""Arrays of either device as floats, with one result on both."""

from types import ModuleType

import numpy as np

from gpugbm_kernels.device import Array, is_on_gpu

FLOAT32: np.dtype = np.dtype(np.float32)
FLOAT64: np.dtype = np.dtype(np.float64)
REAL = "biuf"  # as `dtype.kind`
NAT = -(2**63)  # the ticks of a missing time
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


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


def seconds(times: Array) -> Array:
    """datetime64 (counted from 1970) or timedelta64 as float64 seconds, and NaT as NaN."""
    unit, _ = np.datetime_data(times.dtype)
    unit = "ns" if unit in ("ps", "fs", "as") else unit if unit in TICKS_PER_SECOND else "s"
    dtype = np.dtype(f"{times.dtype.kind}8[{unit}]")
    ticks = (times if times.dtype == dtype else times.astype(dtype)).view(np.int64)
    counted = seconds_of_ticks(ticks, TICKS_PER_SECOND[unit])
    return module_of(ticks).where(ticks == NAT, np.nan, counted)


def seconds_of_ticks(ticks: Array, per_second: int) -> Array:
    """The fraction is split off as an integer, so that every unit gives an instant one float."""
    whole, fraction = divmod(ticks, per_second)
    return whole + fraction / per_second
