"""Columns that Polars, Arrow or cuDF holds, read through narwhals."""

from collections.abc import Callable
from typing import Any

import narwhals as nw
import numpy as np

from gpugbm.data.columns.base import (
    MISSING,
    Column,
    FactorColumn,
    Factors,
    ValueColumn,
    empty_column,
    unusable,
)
from gpugbm.data.columns.objects import factorize_text, object_column

Series = nw.Series[Any]
Fetch = Callable[[slice], Series]

NUMBER_DTYPES: dict[type, np.dtype] = {
    nw.Boolean: np.dtype(bool),
    **{
        getattr(nw, f"{family}{bits}"): np.dtype(f"{family.lower()}{bits}")
        for family in ("Int", "UInt", "Float")
        for bits in (8, 16, 32, 64)
        if hasattr(nw, f"{family}{bits}")
    },
}
# Below this many rows, a Python loop is quicker than starting a library's hash table.
FEW_ROWS = 1024


def series_column(series: Series) -> Column:
    if series.implementation.is_pyarrow():
        return arrow_column(series.to_native())
    column = _column(series.dtype, len(series), series.__getitem__)
    column.is_categorical = series.dtype in (nw.Categorical, nw.Enum)
    return column


def arrow_column(array: Any) -> Column:
    """Encoded and rare types are cast to plain ones, a slice at a time."""
    import pyarrow as pa

    array = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    is_categorical = pa.types.is_dictionary(array.type)
    plain = array.type.value_type if is_categorical else array.type
    casts = [plain] if is_categorical else []
    if pa.types.is_decimal(plain):
        casts += [pa.string(), pa.float64()]
    elif rare := {
        pa.string_view(): pa.large_string(),
        pa.large_binary(): pa.binary(),
        pa.binary_view(): pa.binary(),
        pa.float16(): pa.float32(),
        pa.date64(): pa.timestamp("ms"),
    }.get(plain):
        casts.append(rare)

    def fetch(rows: slice) -> Series:
        block = array[rows]
        for cast in casts:
            block = block.cast(cast)
        return nw.from_native(block, series_only=True)

    column = _column(fetch(slice(0, 0)).dtype, len(array), fetch, array.type)
    column.is_categorical = is_categorical
    return column


def _column(dtype: Any, n_rows: int, fetch: Fetch, native_dtype: object = None) -> Column:
    family = type(dtype)
    if family in NUMBER_DTYPES:
        return ValueColumn(NUMBER_DTYPES[family], lambda rows: _numbers(fetch(rows)))
    if family in (nw.Datetime, nw.Date, nw.Duration):
        times = np.dtype("m8[s]" if family is nw.Duration else "M8[s]")
        return ValueColumn(times, lambda rows: fetch(rows).to_numpy())
    if family in (nw.Decimal, nw.Int128, nw.UInt128):
        # Only parsing the digits gives the nearest float in every library.
        return ValueColumn(
            np.dtype(float), lambda rows: fetch(rows).cast(nw.String).cast(nw.Float64).to_numpy()
        )
    if family is nw.String:
        return FactorColumn("text", lambda rows: _factorize(fetch(rows)))
    if family in (nw.Categorical, nw.Enum):
        return FactorColumn("text", lambda rows: _factorize(fetch(rows).cast(nw.String)))
    whole = fetch(slice(None))
    if family in (nw.Binary, nw.Time, nw.Object):
        return object_column(np.fromiter(whole.to_list(), object, n_rows))
    if whole.null_count() == n_rows:
        return empty_column(n_rows)
    raise unusable(native_dtype or whole.to_native().dtype)


def _numbers(block: Series) -> np.ndarray:
    if not block.null_count():
        return block.to_numpy()
    filled = block.fill_null(False if block.dtype == nw.Boolean else 0)
    return np.ma.array(filled.to_numpy(), mask=block.is_null().to_numpy())


def _factorize(block: Series) -> Factors:
    if len(block) <= FEW_ROWS:
        return factorize_text(block.to_list())
    if block.implementation.is_polars():
        levels = block.to_native().unique().drop_nulls()
        codes = block.to_native().replace_strict(levels, np.arange(len(levels)), default=MISSING)
        return Factors(codes.to_numpy().astype(np.int64), np.array(levels.to_list(), object))
    encoded = block.to_arrow().dictionary_encode()
    return Factors(
        encoded.indices.fill_null(MISSING).to_numpy(),
        encoded.dictionary.to_numpy(zero_copy_only=False),
    )
