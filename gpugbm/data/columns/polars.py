"""Columns of Polars and of other libraries that narwhals reads."""

from typing import Any

import narwhals as nw
import numpy as np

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
from gpugbm.data.columns.objects import factorize_text, object_column

Series = nw.Series[Any]

NUMBER_DTYPES: dict[type, np.dtype] = {
    nw.Boolean: np.dtype(bool),
    **{
        getattr(nw, f"{family}{bits}"): np.dtype(f"{family.lower()}{bits}")
        for family in ("Int", "UInt", "Float")
        for bits in (8, 16, 32, 64)
        if hasattr(nw, f"{family}{bits}")
    },
}
# Below this many rows, a Python loop is quicker than starting the library's hash table.
_FEW_ROWS = 1024


def polars_column(series: Series) -> Column:
    series = series.alias("values")  # Polars takes a name such as "^a.*$" for a pattern
    family = type(series.dtype)
    if family in NUMBER_DTYPES:
        return ValueColumn(NUMBER_DTYPES[family], lambda rows: _numbers(series[rows]))
    if family in (nw.Datetime, nw.Date, nw.Duration):
        times = np.dtype("m8[s]" if family is nw.Duration else "M8[s]")
        has_zone = bool(getattr(series.dtype, "time_zone", None))
        return ValueColumn(times, lambda rows: series[rows].to_numpy(), has_zone=has_zone)
    if family in (nw.Decimal, nw.Int128, nw.UInt128):
        # A direct cast can miss the nearest float. Parsing the digits does not.
        return DecimalColumn(
            lambda rows: series[rows].cast(nw.String).cast(nw.Float64).to_numpy(),
            lambda rows: _factorize(series[rows].cast(nw.String)),
        )
    if family in (nw.String, nw.Categorical, nw.Enum):
        column = FactorizedColumn("text", lambda rows: _factorize(series[rows]))
        if isinstance(enum := series.dtype, nw.Enum):
            column.read_orders = lambda: [list(enum.categories)]
        return column
    if family in (nw.Binary, nw.Time, nw.Object):
        return object_column(np.fromiter(series.to_list(), object, len(series)))
    if series.null_count() == len(series):
        return empty_column(len(series))
    raise unusable_type_error(series.to_native().dtype)


def _numbers(block: Series) -> np.ndarray:
    if not block.null_count():
        return block.to_numpy()
    filled = block.fill_null(False if block.dtype == nw.Boolean else 0)
    return np.ma.array(filled.to_numpy(), mask=block.is_null().to_numpy())


def _factorize(block: Series) -> Factorized:
    if len(block) <= _FEW_ROWS:
        return factorize_text(block.to_list())
    block = block.cast(nw.String)
    levels = block.unique().drop_nulls().to_list()
    codes = block.replace_strict(
        levels, list(range(len(levels))), default=MISSING, return_dtype=nw.Int64
    )
    return Factorized(codes.to_numpy(), np.array(levels, object))
