"""Rows as dicts, as a web service gets them from JSON. Only predictions take them.

JSON has no dtypes, so the schema says what to look for: a key for each column, and ISO 8601 text
where training had times. Keys are never matched by position, as JSON gives their order no meaning.
"""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpugbm.data.adapters import Adapter, open_adapter
from gpugbm.data.columns.base import Column
from gpugbm.data.columns.objects import iso_column, object_column
from gpugbm.data.error_messages import listed
from gpugbm.data.few_rows import respell_fractions
from gpugbm.data.schema import Kind, Schema
from gpugbm.data.sparse_matrix import is_sparse


class DictAdapter(Adapter):
    """The values that some dicts have for a schema's columns. Other keys are ignored."""

    is_frame = True

    def __init__(self, rows: Sequence[Any], schema: Schema) -> None:
        self._schema = schema
        self.n_rows, self.n_columns, self.names = len(rows), schema.n_features, schema.names
        self.float_sizes = np.zeros(self.n_columns, np.int8)
        keys = schema.names or tuple(map(str, range(schema.n_features)))
        self._rows = [self._pick(row, keys, at) for at, row in enumerate(rows)]
        respell_fractions(self._rows, schema)

    def column(self, position: int) -> Column:
        values = np.fromiter((row[position] for row in self._rows), object, self.n_rows)
        if self.n_rows == 1 and isinstance(values[0], list | np.ndarray):
            raise TypeError("A dict is one row, with one value for each key. Make columns a frame.")
        try:
            column = object_column(values)
        except TypeError as error:
            kind = self._schema.kind(position)
            odd = next((at for at in range(self.n_rows) if not _fits(values[at : at + 1], kind)), 0)
            raise TypeError(f"{error} Row {odd} has {reprlib.repr(values[odd])}.") from None
        if column.kind == "text" and position in self._schema.time_columns:
            return iso_column(column, self._schema.kind(position))
        return column

    def _pick(self, row: Any, keys: tuple[str, ...], at: int) -> list[Any]:
        if not isinstance(row, Mapping):
            raise TypeError(f"Row {at} of X is a {type(row).__name__}, but row 0 is a dict.")
        if type(row) is not dict or not all(map(row.__contains__, keys)):
            row = {str(key): value for key, value in row.items()}  # as a frame's labels are read
            if absent := [key for key in keys if key not in row]:
                remedy = (
                    "Give None for a missing value."
                    if self.names
                    else "Its columns had no names, so pass each row as a list of its values."
                )
                raise ValueError(
                    f"Row {at} of X lacks columns of the training data: {listed(absent)}. {remedy}"
                )
        return [row[key] for key in keys]


def _fits(value: np.ndarray, kind: Kind) -> bool:
    """Whether an array of one object could be in a column of this kind, as JSON has it."""
    try:
        return object_column(value).kind in ("empty", "number" if kind == "number" else "text")
    except TypeError:
        return False


def open_rows(X: Any, schema: Schema) -> Adapter:
    """As `open_adapter`, but X may also be a dict, or a list of them, even an empty one."""
    if isinstance(X, list | tuple) and (not X or isinstance(X[0], Mapping)):
        return DictAdapter(X, schema)
    if isinstance(X, Mapping) and not is_sparse(X):  # SciPy's format DOK is a dict too.
        return DictAdapter([X], schema)
    return open_adapter(X)
