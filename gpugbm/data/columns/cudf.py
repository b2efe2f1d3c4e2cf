"""Columns that cuDF holds. Their rows stay on the GPU, and only distinct values reach the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpugbm.data.arrays import FLOAT64, REAL
from gpugbm.data.columns.base import (
    MISSING,
    Column,
    DecimalColumn,
    Factorized,
    FactorizedColumn,
    ValueColumn,
    empty_column,
    unusable_type_error,
)
from gpugbm.data.columns.pandas import categorical_column, pandas_column
from gpugbm.data.columns.times import NAT
from gpugbm.data.cudf_interop import adopt, on_default_stream, to_pandas
from gpugbm_kernels.device import Array


def cudf_column(series: Any) -> Column:
    import pandas as pd

    dtype = series.dtype
    if dtype.name == "category":
        return _categorical_column(series)
    if dtype.kind in REAL:
        return _number_column(series)
    if dtype.kind in "Mm":
        return _time_column(series)
    if dtype.name.startswith("decimal"):
        return _decimal_column(series)
    if (is_interval := dtype.name.startswith("interval")) or pd.api.types.is_string_dtype(dtype):
        return FactorizedColumn(
            "text", lambda rows: _factorize(series, rows), is_stringified=is_interval
        )
    if series.null_count == len(series):
        return empty_column(len(series))
    raise unusable_type_error(dtype)


def numpy_dtype_of(dtype: Any) -> Any:
    """cuDF keeps pandas' nullable and Arrow dtypes, though it stores them as it does NumPy's."""
    return getattr(dtype, "numpy_dtype", dtype)


def _fetching(series: Any, dtype: Any, null: Any) -> Callable[[slice], Array]:
    """A function that returns a slice as a CuPy array of `dtype`, with `null` where missing."""

    def fetch(rows: slice) -> Array:
        with on_default_stream():
            block = series.iloc[rows].astype(dtype, copy=False)
            values = block.to_cupy(na_value=null if block.has_nulls else None)
        return adopt(values)

    return fetch


def _number_column(series: Any) -> Column:
    dtype = numpy_dtype_of(series.dtype)
    if series.has_nulls and dtype.kind != "f":  # as floats, long integers would merge
        return FactorizedColumn("number", lambda rows: _factorize(series, rows))
    return ValueColumn(dtype, _fetching(series, dtype, np.nan))


def _time_column(series: Any) -> Column:
    """With or without a zone, cuDF counts ticks from the epoch in UTC."""
    dtype, ticks = numpy_dtype_of(series.dtype).base, _fetching(series, np.int64, NAT)
    zone = getattr(getattr(series.dtype, "pyarrow_dtype", series.dtype), "tz", None)
    return ValueColumn(dtype, lambda rows: ticks(rows).view(dtype), has_zone=zone is not None)


def _decimal_column(series: Any) -> Column:
    """Read as text, as cuDF cannot factorise decimals, and its cast can miss the nearest float."""

    def digits(rows: slice) -> Factorized:
        return _factorize(series, rows, as_text=True)

    def parsed(rows: slice) -> Array:
        factorized = digits(rows)
        return factorized.map_levels(factorized.levels.astype(FLOAT64))

    return DecimalColumn(parsed, digits)


def _categorical_column(series: Any) -> Column:
    with on_default_stream():
        codes, categories = series.cat.codes, series.cat.categories

    def take(positions: np.ndarray) -> Any:
        with on_default_stream():
            return categories.take(positions).to_pandas()

    first_category = pandas_column(take(np.arange(min(len(categories), 1))))
    fetch = _fetching(codes, codes.dtype, MISSING)
    return categorical_column(series.dtype, fetch, take, first_category)


def _factorize(series: Any, rows: slice, as_text: bool = False) -> Factorized:
    with on_default_stream():
        block = series.iloc[rows]
        codes, distinct = (block.astype("str") if as_text else block).factorize()
    # The distinct values are read as a pandas column, which may merge some or find some missing.
    recoded, levels = pandas_column(to_pandas(distinct)).factorize(slice(None))
    codes = Factorized(adopt(codes), levels).map_levels(recoded, MISSING, np.int64)
    return Factorized(codes, levels)
