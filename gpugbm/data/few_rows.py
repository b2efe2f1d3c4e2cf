"""Reads one row, or a few, in microseconds: opening a table takes far longer than predicting them.

A reader here takes only input that it is sure to read as `tables/read.py` would, and about which
that would neither raise nor warn. For anything else it returns None, and the caller then opens a
table. So each error message and each warning is still written once.

Containers with several dtypes become lists of Python's own values, in the order of the features,
and `encode_values` turns those into floats. To add such a container, write only the first half.
"""

import datetime as dt
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np

from gpugbm.data.adapters import column_names
from gpugbm.data.arrays import EXACT_INTEGERS, FLOAT64, REAL
from gpugbm.data.columns.times import iso_to_seconds, object_to_seconds
from gpugbm.data.cudf_interop import is_proxy
from gpugbm.data.schema import Schema
from gpugbm_kernels.predict import SparseRows

# Up to here, looking up each row's category is quicker than factorising a column. It must stay
# below the number of rows from which `EncodedTable` warns of unseen categories.
FEW_ROWS = 32
# Beyond these, a table's fixed cost is less than that of copying an array, or of Python's objects.
_FEW_CELLS, _FEW_OBJECTS = 1 << 16, 1 << 8
_NUMBERS = frozenset({float, int, bool, type(None)})
_TIMES: dict[str, set[type]] = {
    "datetime": {dt.datetime, dt.date},
    "timedelta": {dt.timedelta, dt.time},
}
_UNREAD = object()  # stands for a value of a dtype that is not read here


@dataclass
class _Header:
    n_columns: int
    names: tuple[str, ...] | None
    is_frame: bool = True


def read_few_rows(X: Any, schema: Schema) -> np.ndarray | SparseRows | None:
    """X as float64 [row, feature] in C order, or None if it needs a table.

    Sparse rows come as int64 and float64 arrays, whose indices the caller has yet to check.
    """
    kind = type(X)
    if kind is np.ndarray:
        return _read_matrix(X, schema)
    if kind is dict:
        return _read_dicts([X], schema)
    if kind is list and X and type(X[0]) is dict:
        return _read_dicts(X, schema)
    if schema.time_columns:
        return None
    if kind is list:
        return _read_lists(X, schema)
    if (pandas := nw.dependencies.get_pandas()) and kind is pandas.DataFrame and not is_proxy(X):
        return _read_pandas(X, schema, pandas)
    if (polars := nw.dependencies.get_polars()) and kind is polars.DataFrame:
        return _read_polars(X, schema)
    if kind.__module__ == "scipy.sparse._csr" and schema.is_numeric:
        return _read_csr(X, schema)
    return None


def is_plain_real(dtype: np.dtype) -> bool:
    """Whether `tolist` gives Python's own numbers, as it does for all reals but long doubles."""
    return dtype.kind in REAL and dtype.itemsize <= 8


def encode_matrix(X: np.ndarray, schema: Schema, dtype: np.dtype) -> np.ndarray:
    """A float copy of a matrix with codes in place of categories, and NaN for unknown ones."""
    coded = X.astype(dtype, "C")
    for column, code_of in schema.codes.items():
        coded[:, column] = [code_of.get(value, np.nan) for value in X[:, column].tolist()]
    return coded


def encode_values(rows: list[list[Any]], schema: Schema) -> np.ndarray | None:
    """As `encode_matrix`, for rows of Python's values, which it overwrites.

    None and NaN are missing. It returns None for a value of another type than str, float, int or
    bool, or of another kind than its column's.
    """
    # Models of release 0.1.0, which have no `inputs`, know long ids only as floats.
    id_limit = EXACT_INTEGERS if schema.inputs is None else 2**64
    for row in rows:
        for column, code_of in schema.codes.items():
            value = row[column]
            if column in schema.text_columns:
                fits = type(value) is str or (type(value) is float and value != value)
            else:
                fits = type(value) in _NUMBERS and not abs(value or 0) >= id_limit
            if not fits and value is not None:
                return None
            row[column] = code_of.get(value)
        if not _NUMBERS.issuperset(map(type, row)):
            return None
    try:
        return np.array(rows, FLOAT64)
    except OverflowError:
        return None


def respell_fractions(rows: list[list[Any]], schema: Schema) -> None:
    """In rows from JSON, overwrite the decimals of a float32 category with its exact value."""
    for column, exact in schema.short_spellings.items():
        for row in rows:
            if type(value := row[column]) is float:
                row[column] = exact.get(value, value)


def _are_few_objects(n_rows: int, n_columns: int) -> bool:
    return 0 < n_rows <= FEW_ROWS and (n_rows - 1) * n_columns <= _FEW_OBJECTS


def _read_matrix(X: np.ndarray, schema: Schema) -> np.ndarray | None:
    is_few = X.ndim == 2 and 0 < len(X) <= FEW_ROWS and X.size <= _FEW_CELLS
    fits = is_few and X.shape[1] == schema.n_features and is_plain_real(X.dtype)
    return encode_matrix(X, schema, FLOAT64) if fits and schema.has_only_numbers else None


def _read_lists(X: list[Any], schema: Schema) -> np.ndarray | None:
    if not _are_few_objects(len(X), schema.n_features):
        return None
    rows = [list(row) for row in X if type(row) in (list, tuple) and len(row) == schema.n_features]
    return encode_values(rows, schema) if len(rows) == len(X) else None


def _read_dicts(X: list[Any], schema: Schema) -> np.ndarray | None:
    names = schema.names
    if names is None or len(X) > FEW_ROWS:
        return None
    try:
        rows = [[row[name] for name in names] for row in X if type(row) is dict]
    except KeyError:
        return None
    if len(rows) < len(X) or not all(_encode_times(rows, at, schema) for at in schema.time_columns):
        return None
    respell_fractions(rows, schema)
    return encode_values(rows, schema)


def _encode_times(rows: list[list[Any]], column: int, schema: Schema) -> bool:
    """Overwrite a column's times with seconds. Returns False if a table must look at them."""
    kind, types = schema.kind(column), {type(row[column]) for row in rows} - {type(None)}
    if types != {str} and not types <= _TIMES[kind]:
        return False
    had_zone = schema.inputs.has_zone.get(column) if schema.inputs else None
    for row in rows:
        if (time := row[column]) is None:
            continue
        if type(time) is not str:
            row[column], has_zone = object_to_seconds(time), bool(getattr(time, "tzinfo", None))
        else:
            try:
                row[column], has_zone = iso_to_seconds(time, kind)
            except (ValueError, OverflowError):
                return False
        if had_zone not in (None, has_zone):
            return False
    return True


def _read_polars(frame: Any, schema: Schema) -> np.ndarray | None:
    if not _are_few_objects(*frame.shape) or frame.width != schema.n_features:
        return None
    # Polars would raise an error of its own for a time that Python cannot hold.
    kinds: set[Any] = set(map(type, frame.dtypes))
    if any(kind.is_temporal() or kind.is_nested() for kind in kinds):
        return None
    return _encode_by_label(tuple(frame.columns), list(map(list, frame.rows())), schema)


def _read_pandas(frame: Any, schema: Schema, pandas: Any) -> np.ndarray | None:
    """Read the frame's blocks, each of which holds columns of one dtype.

    They are private, but even `frame.dtypes` takes longer than all the rest of a prediction. If a
    release of pandas renames them, this returns None and only a test fails.
    """
    n_rows, index = len(frame), frame.columns
    if not _are_few_objects(n_rows, len(index)):
        return None
    labels = _pandas_labels(index, pandas)
    try:
        blocks = frame._mgr.blocks
        if len(blocks) == 1 and labels == schema.names and _is_matrix(blocks[0]):
            return _read_matrix(blocks[0].values.T, schema)
        rows = [_pandas_row(blocks, at, len(labels), pandas) for at in range(n_rows)]
    except AttributeError:
        return None
    return _encode_by_label(labels, rows, schema)


def _pandas_labels(index: Any, pandas: Any) -> tuple[Any, ...]:
    if type(index) is pandas.Index and type(index.array) is pandas.arrays.ArrowStringArray:
        texts = index.array.__arrow_array__()
        if not texts.null_count:
            return tuple(texts.to_pylist())  # four times as fast as `tolist`
    return tuple(index.tolist())


def _is_matrix(block: Any) -> bool:
    """Whether a block is an array of numbers, [column, row], in the order of the frame."""
    values, positions = block.values, block.mgr_locs
    is_in_order = positions.is_slice_like and positions.as_slice.step == 1
    return type(values) is np.ndarray and values.dtype.kind in REAL and is_in_order


def _pandas_row(blocks: Any, at: int, n_columns: int, pandas: Any) -> list[Any]:
    row = [_UNREAD] * n_columns
    for block in blocks:
        positions, values = block.mgr_locs.as_array.tolist(), block.values
        if type(values) is np.ndarray:  # Times never come as one.
            for position, value in zip(positions, values[:, at].tolist(), strict=True):
                row[position] = value
        else:
            row[positions[0]] = _extension_value(values, at, pandas)
    return row


def _extension_value(array: Any, at: int, pandas: Any) -> Any:
    """One value of a pandas array of text or of categories, and `_UNREAD` for any other array."""
    if type(array) is pandas.Categorical:
        categories, at = array.categories, array._ndarray.item(at)
        # A table refuses categories of mixed kinds, even if these rows have none of them.
        if categories.inferred_type not in ("string", "integer", "floating", "boolean"):
            return _UNREAD
        if at < 0:
            return None
        array = categories.array
    kind = type(array)
    if kind is pandas.arrays.ArrowStringArray:
        return array.__arrow_array__()[at].as_py()
    if kind is pandas.arrays.StringArray or kind is pandas.arrays.NumpyExtensionArray:
        return array._ndarray.item(at)
    return _UNREAD


def _encode_by_label(
    labels: tuple[Any, ...], rows: list[list[Any]], schema: Schema
) -> np.ndarray | None:
    """As `encode_values`, for rows whose values are in the order of a frame's column labels."""
    if labels == schema.names:
        return encode_values(rows, schema)
    header = _Header(len(labels), column_names(list(labels)))
    try:
        positions = schema.match_columns(header)
    except ValueError:
        return None
    if schema.explain_displaced(header, positions):
        return None
    return encode_values([[row[at] for at in positions.tolist()] for row in rows], schema)


def _read_csr(X: Any, schema: Schema) -> SparseRows | None:
    indptr, indices, values = X.indptr, X.indices, X.data
    fits = (
        X.shape == (len(indptr) - 1, schema.n_features)
        and 1 < len(indptr) <= FEW_ROWS + 1
        and indptr.ndim == indices.ndim == values.ndim == 1
        and len(indices) == len(values) <= _FEW_CELLS
        and indptr.dtype.kind == indices.dtype.kind == "i"
        and is_plain_real(values.dtype)
    )
    if not fits:
        return None
    return SparseRows(indptr.astype(np.int64), indices.astype(np.int64), values.astype(FLOAT64))
