"""Columns of any library behind one interface, as numbers or as factors."""

from typing import Any

import narwhals as nw

from gpugbm.data.columns.arrow import arrow_column
from gpugbm.data.columns.base import Column
from gpugbm.data.columns.cudf import cudf_column
from gpugbm.data.columns.pandas import pandas_column
from gpugbm.data.columns.polars import polars_column
from gpugbm.data.cudf_interop import is_cudf


def open_series(values: Any) -> Column | None:
    """The column in a frame library's one-dimensional container; None for anything else."""
    pd, pa = nw.dependencies.get_pandas(), nw.dependencies.get_pyarrow()
    if pd and isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return pandas_column(values)
    if pa and isinstance(values, pa.Array | pa.ChunkedArray):
        return arrow_column(values)
    if is_cudf(values) and values.ndim == 1:
        return cudf_column(values if hasattr(values, "iloc") else values.to_series())
    series = nw.from_native(values, series_only=True, pass_through=True)
    return polars_column(series) if isinstance(series, nw.Series) else None
