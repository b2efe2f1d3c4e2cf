"""Columns that pandas holds. Most are NumPy or Arrow arrays underneath, and are read as such."""

from typing import Any

import numpy as np

from gpugbm.data.columns.arrays import array_column
from gpugbm.data.columns.arrow import arrow_column
from gpugbm.data.columns.base import (
    MISSING,
    Column,
    FactorColumn,
    Factors,
    ValueColumn,
    factorize_numbers,
)
from gpugbm.data.columns.objects import factorize_text, object_column
from gpugbm.data.floats import FLOAT64, REAL


def pandas_column(values: Any) -> Column:
    """A Series, an Index or an extension array."""
    import pandas as pd

    dtype = values.dtype
    if isinstance(dtype, np.dtype) or type(values) is pd.arrays.NumpyExtensionArray:
        return array_column(np.asarray(values))
    array = getattr(values, "array", values)
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        return arrow_column(array.__arrow_array__())
    if isinstance(dtype, pd.CategoricalDtype):
        return _categorical_column(array)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return ValueColumn(dtype.base, lambda rows: array[rows].tz_convert(None).to_numpy())
    if isinstance(dtype, pd.PeriodDtype):
        return ValueColumn(np.dtype("M8[s]"), lambda rows: array[rows].to_timestamp().to_numpy())
    if isinstance(dtype, pd.IntervalDtype):  # what `pandas.cut` gives
        return FactorColumn("text", lambda rows: _factorize_intervals(array[rows]))
    if isinstance(dtype, pd.SparseDtype) and dtype.kind in REAL:
        return ValueColumn(
            dtype.subtype if dtype.kind == "f" else FLOAT64, lambda rows: np.asarray(array[rows])
        )
    if dtype.kind in REAL and hasattr(dtype, "numpy_dtype"):
        return ValueColumn(dtype.numpy_dtype, lambda rows: _masked(array[rows]))
    return object_column(np.asarray(array, object))


def _masked(block: Any) -> np.ndarray:
    dtype = block.dtype.numpy_dtype
    if dtype.kind == "f":
        return block.to_numpy(dtype, na_value=np.nan)
    return np.ma.array(block.to_numpy(dtype, na_value=dtype.type(0)), mask=block.isna())


def _factorize_intervals(block: Any) -> Factors:
    return factorize_text([_interval_text(one) if one == one else None for one in block])


def _interval_text(interval: Any) -> str:
    """One missing interval turns the others' integer ends into floats, which must not show."""
    left, right = (str(end).removesuffix(".0") for end in (interval.left, interval.right))
    return f"{'(['[interval.closed_left]}{left}, {right}{')]'[interval.closed_right]}"


def _categorical_column(array: Any) -> Column:
    codes, categories = array.codes, array.categories

    def fetch(rows: slice) -> Factors:
        # Only the categories that these rows may use are converted; there can be millions.
        used = factorize_numbers(codes[rows])
        known = used.levels != MISSING
        values = pandas_column(categories.array.take(used.levels[known])).factors(slice(None))
        recoded = np.full(len(known), MISSING)
        recoded[known] = values.codes
        return Factors(recoded.take(used.codes), values.levels)

    column = FactorColumn(pandas_column(categories).kind, fetch)
    column.is_categorical = True
    return column
