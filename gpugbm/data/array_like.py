"""Turns lists and other array-likes into arrays, where `np.asarray` alone would do harm."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from gpugbm.data.arrays import EXACT_INTEGERS, array_module
from gpugbm.data.cudf_interop import unwrap
from gpugbm_kernels.device import Array, is_on_gpu


def as_array(values: Any) -> Array:
    """A NumPy, masked or CuPy array of the values, which shares their memory if it can."""
    values = unwrap(values)
    if isinstance(values, np.ma.MaskedArray) and np.ma.getmask(values) is not np.ma.nomask:
        return np.ma.array(np.asarray(values.data), mask=values.mask)  # it may hold a matrix
    if is_on_gpu(values):
        return array_module(on_gpu=True).asarray(values)
    refuse_lazy(values)
    if not isinstance(values, Sequence) or isinstance(values, str | bytes | memoryview):
        return np.asarray(values)
    # NumPy would pad all values to the longest text, and turn numbers and NaNs into text too.
    types = _types_in(values)
    if any(issubclass(one, str | bytes) for one in types):
        return np.asarray(values, object)
    array = np.asarray(values)
    was_widened = array.dtype.kind == "f" and any(issubclass(one, Integral) for one in types)
    if was_widened and np.isfinite(array[abs(array) >= EXACT_INTEGERS]).any():
        return np.asarray(values, object)  # floats beside long ids would merge them
    return array


def _types_in(values: Sequence[Any]) -> set[type]:
    """The types of the values in a list, or in a list of rows."""
    types = set(map(type, values))
    if any(issubclass(one, Sequence | np.ndarray) for one in types - {str, bytes}):
        for row in values:
            if isinstance(row, np.ndarray) and row.dtype != object:
                types.add(row.dtype.type)
            elif isinstance(row, Sequence | np.ndarray) and not isinstance(row, str | bytes):
                types.update(map(type, row))
    return types


def is_dask_collection(values: Any) -> bool:
    """Whether it is a Dask array, frame or series, told without importing Dask."""
    return _is_from_dask(values) and hasattr(type(values), "npartitions")


def _is_from_dask(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("dask", "dask_cudf", "distributed")


def refuse_lazy(values: Any) -> None:
    """Raise for Dask's objects, which NumPy would silently compute and gather, however large."""
    first = values[0] if isinstance(values, list | tuple) and values else values
    if not _is_from_dask(first):
        return
    name = type(first).__name__
    if is_dask_collection(values):
        raise TypeError(
            f"A Dask {name.lower()} is lazy. Use a Dask estimator, or compute it first."
        )
    raise TypeError(
        f"Dask's {name} objects must be made into one array or frame, for a Dask estimator. See "
        "from_delayed and concatenate in dask.array, or from_delayed and concat in dask.dataframe."
    )
