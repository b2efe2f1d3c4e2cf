"""Columns that Arrow holds, for PyArrow, pandas or cuDF."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpugbm.data.arrays import REAL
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
from gpugbm.data.columns.objects import factorize_text

Fetch = Callable[[slice], Any]  # returns a slice of rows as a ChunkedArray


def arrow_column(array: Any) -> Column:
    """The column of an Array or a ChunkedArray."""
    import pyarrow as pa

    array = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    is_categorical = pa.types.is_dictionary(array.type)
    values, fetch = _decoding(array.type, array.__getitem__)
    if (dtype := numpy_dtype(values)) is not None:
        column: Column = ValueColumn(
            dtype,
            lambda rows: _values(fetch(rows), dtype),
            has_zone=bool(getattr(values, "tz", "")),
        )
    elif array.null_count == len(array):
        column = empty_column(len(array))
    else:
        column = _converted_column(values, fetch)
    column.is_categorical = is_categorical
    if is_categorical and array.type.ordered:
        column.read_orders = lambda: [
            arrow_column(chunk.dictionary).to_list() for chunk in array.chunks
        ]
    return column


def _decoding(arrow_type: Any, fetch: Fetch) -> tuple[Any, Fetch]:
    """Undo a dictionary, run-end or view encoding: return the values' type, and a fetch for it."""
    import pyarrow as pa
    import pyarrow.compute as pc

    # Arrow has few kernels for views, which is how Polars hands over its text.
    without_views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    if pa.types.is_dictionary(arrow_type):
        values = without_views.get(arrow_type.value_type, arrow_type.value_type)
        return values, _casting(
            _casting(fetch, pa.dictionary(arrow_type.index_type, values)), values
        )
    if pa.types.is_run_end_encoded(arrow_type):
        return _decoding(arrow_type.value_type, lambda rows: pc.run_end_decode(fetch(rows)))
    if arrow_type in list(without_views):
        return without_views[arrow_type], _casting(fetch, without_views[arrow_type])
    return arrow_type, fetch


@cache
def numpy_dtype(arrow_type: Any) -> np.dtype | None:
    """NumPy's dtype for an Arrow type of numbers or times, or None if there is no such dtype."""
    import pyarrow as pa

    if pa.types.is_null(arrow_type) or pa.types.is_time(arrow_type):
        return None
    if not pa.types.is_primitive(arrow_type):
        return None
    dtype = pa.chunked_array([], arrow_type).to_numpy().dtype
    return dtype if dtype.kind in REAL + "Mm" else None


def _values(block: Any, dtype: np.dtype) -> np.ndarray:
    """A block as a NumPy array. Nulls become NaN or NaT, or are masked if the dtype has neither."""
    if dtype.kind in "fMm" or not block.null_count:
        return block.to_numpy()
    filled = block.fill_null(dtype.type(0).item())
    return np.ma.array(filled.to_numpy(), mask=block.is_null().to_numpy())


def _converted_column(values: Any, fetch: Fetch) -> Column:
    """The column of a type that NumPy lacks: text, bytes, UUIDs, decimals or times of day."""
    import pyarrow as pa

    is_binary = values in (pa.binary(), pa.large_binary())
    if is_binary or values in (pa.string(), pa.large_string()):
        return FactorizedColumn(
            "text", lambda rows: _factorize(fetch(rows)), is_stringified=is_binary
        )
    if (
        pa.types.is_fixed_size_binary(values)
        or getattr(values, "extension_name", "") == "arrow.uuid"
    ):
        return FactorizedColumn(
            "text", lambda rows: factorize_text(fetch(rows).to_pylist()), is_stringified=True
        )
    if pa.types.is_decimal(values):
        # A direct cast can miss the nearest float. Parsing the digits does not.
        digits = _casting(fetch, pa.string())
        parsed = _casting(digits, pa.float64())
        return DecimalColumn(
            lambda rows: parsed(rows).to_numpy(), lambda rows: _factorize(digits(rows))
        )
    if pa.types.is_time(values):
        ticks = _casting(_casting(fetch, pa.time64("ns")), pa.int64())
        durations = _casting(ticks, pa.duration("ns"))
        return ValueColumn(np.dtype("m8[ns]"), lambda rows: durations(rows).to_numpy())
    raise unusable_type_error(values)


def _casting(fetch: Fetch, arrow_type: Any) -> Fetch:
    return lambda rows: fetch(rows).cast(arrow_type)


def _factorize(block: Any) -> Factorized:
    # Encoding first gives all chunks one dictionary, and joins indices rather than text.
    encoded = block.dictionary_encode()
    if not len(encoded):
        return factorize_text([])
    indices = [chunk.indices.fill_null(MISSING).to_numpy() for chunk in encoded.chunks]
    levels = encoded.chunks[-1].dictionary.to_numpy(zero_copy_only=False)
    if len(levels) and isinstance(levels[0], bytes):
        levels = factorize_text(levels.tolist()).levels
    return Factorized(np.concatenate(indices), levels)
