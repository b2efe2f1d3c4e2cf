"""Columns that pandas holds. Most are NumPy or Arrow arrays underneath, and are read as such."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpugbm.data.arrays import FLOAT64, REAL
from gpugbm.data.columns.arrow import arrow_column
from gpugbm.data.columns.base import (
    MISSING,
    Column,
    Factorized,
    FactorizedColumn,
    ValueColumn,
    factorize_numbers,
)
from gpugbm.data.columns.numpy import array_column
from gpugbm.data.columns.objects import factorize_text, object_column
from gpugbm_kernels.device import Array


def pandas_column(values: Any) -> Column:
    """The column of a Series, an Index or an extension array."""
    import pandas as pd

    dtype = values.dtype
    if isinstance(dtype, np.dtype) or type(values) is pd.arrays.NumpyExtensionArray:
        return array_column(np.asarray(values))
    array = getattr(values, "array", values)
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        return arrow_column(array.__arrow_array__())
    if isinstance(dtype, pd.CategoricalDtype):
        categories = array.categories
        return categorical_column(
            dtype, array.codes.__getitem__, categories.array.take, pandas_column(categories)
        )
    if isinstance(dtype, pd.DatetimeTZDtype):
        return ValueColumn(
            dtype.base, lambda rows: array[rows].tz_convert(None).to_numpy(), has_zone=True
        )
    if isinstance(dtype, pd.PeriodDtype):
        return ValueColumn(np.dtype("M8[s]"), lambda rows: array[rows].to_timestamp().to_numpy())
    if isinstance(dtype, pd.IntervalDtype):  # what `pandas.cut` gives
        return FactorizedColumn(
            "text", lambda rows: _factorize_intervals(array[rows]), is_stringified=True
        )
    if is_sparse_dtype(dtype):
        return sparse_column(array)
    masked = pd.arrays.IntegerArray | pd.arrays.FloatingArray | pd.arrays.BooleanArray
    if isinstance(array, masked):
        return ValueColumn(dtype.numpy_dtype, lambda rows: _masked(array[rows]))
    return object_column(np.asarray(array, object))


def is_sparse_dtype(dtype: Any) -> bool:
    """Whether it is pandas' sparse dtype, with a real number or NaN in the cells that it skips."""
    import pandas as pd

    if not isinstance(dtype, pd.SparseDtype) or dtype.kind not in REAL:
        return False
    return dtype.fill_value is not pd.NA


def stored_cells(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ascending rows, and the values, of the cells that a sparse array stores."""
    return array.sp_index.to_int_index().indices, array.sp_values


def sparse_column(array: Any) -> Column:
    """The column of a sparse array. pandas' own slicing would pass over all of it each time."""
    (at, stored), n_rows, fill = stored_cells(array), len(array), array.fill_value
    dtype = stored.dtype if fill == fill or stored.dtype.kind == "f" else FLOAT64

    def fetch(rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(n_rows)
        block = np.full(max(stop - start, 0), fill, dtype)
        inside = slice(*at.searchsorted(np.array([start, stop], at.dtype)))
        block[at[inside] - start] = stored[inside]
        return block

    return ValueColumn(dtype, fetch)


def _masked(block: Any) -> np.ndarray:
    """A nullable array as NumPy's, with NaN or a mask for its missing values.

    This avoids `to_numpy`, which swaps the process's warning filters: threads would restore them in
    the wrong order.
    """
    if block.dtype.kind == "f":
        return np.where(block.isna(), np.nan, block._data)
    return np.ma.array(block._data, mask=block.isna())


def _factorize_intervals(block: Any) -> Factorized:
    return factorize_text([_interval_text(one) if one == one else None for one in block])


def _interval_text(interval: Any) -> str:
    """Such as "(0, 5]", even where a missing interval has turned the others' ends into floats."""
    left, right = (str(end).removesuffix(".0") for end in (interval.left, interval.right))
    return f"{'(['[interval.closed_left]}{left}, {right}{')]'[interval.closed_right]}"


def categorical_column(
    dtype: Any, codes: Callable[[slice], Array], take: Callable[[np.ndarray], Any], sample: Column
) -> Column:
    """The column of a pandas or cuDF categorical.

    dtype   the library's categorical dtype
    codes   returns the library's codes for a slice of rows, on either device
    take    returns the categories at some positions, in a pandas container
    sample  enough of the categories to show what kind of values they are
    """

    def fetch(rows: slice) -> Factorized:
        # Only the categories that these rows may use are converted; there can be millions.
        used = factorize_numbers(codes(rows))  # its levels are pandas' codes
        known = used.levels != MISSING
        values = pandas_column(take(used.levels[known])).factorize(slice(None))
        recoded = np.full(len(known), MISSING)
        recoded[known] = values.codes
        return Factorized(used.map_levels(recoded, MISSING, np.int64), values.levels)

    column = FactorizedColumn(sample.kind, fetch, is_stringified=sample.is_stringified)
    column.is_categorical, column.zones = True, sample.zones
    if dtype.ordered:
        column.read_orders = lambda: [
            pandas_column(take(np.arange(len(dtype.categories)))).to_list()
        ]
    return column
