"""Columns that NumPy or CuPy holds."""

from typing import Any

import numpy as np

from gpugbm.data.columns.base import Column, FactorColumn, ValueColumn, complex_data, unusable
from gpugbm.data.columns.objects import factorize_text, object_column
from gpugbm.data.floats import REAL, array_module
from gpugbm_kernels.device import Array, is_on_gpu


def as_array(values: Any) -> Array:
    """A plain or masked array of either device, sharing memory where there is any to share."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.getmask(values) is not np.ma.nomask:
        return np.ma.array(np.asarray(values.data), mask=values.mask)  # it may hold a matrix
    if is_on_gpu(values):
        return array_module(on_gpu=True).asarray(values)
    refuse_lazy(values)
    array = np.asarray(values)
    if array.dtype.kind in "US" and not isinstance(values, np.ndarray):
        return np.asarray(values, object)  # or the numbers and NaNs of a list would become text
    return array


def refuse_lazy(values: Any) -> None:
    """NumPy would gather a Dask collection without a word, however large it is."""
    first = values[0] if isinstance(values, list | tuple) and values else values
    if type(first).__module__.partition(".")[0] not in ("dask", "dask_cudf", "distributed"):
        return
    name = type(first).__name__
    if first is values and hasattr(type(values), "npartitions"):
        raise TypeError(
            f"A Dask {name.lower()} is lazy. Use a Dask estimator, or compute it first."
        )
    raise TypeError(
        f"Dask's {name} objects must be made into one array or frame, for a Dask estimator. See "
        "from_delayed and concatenate in dask.array, or from_delayed and concat in dask.dataframe."
    )


def array_column(values: Array) -> Column:
    kind = values.dtype.kind
    if kind in REAL or kind in "Mm":
        return ValueColumn(values.dtype, values.__getitem__)
    if kind in "UST":
        return FactorColumn("text", lambda rows: factorize_text(values[rows].tolist()))
    if kind == "O":
        if isinstance(values, np.ma.MaskedArray):
            values = np.where(np.ma.getmaskarray(values), np.asarray(None), values.data)
        return object_column(values)
    raise complex_data() if kind == "c" else unusable(values.dtype)
