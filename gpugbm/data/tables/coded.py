"""A source read under a schema: columns matched by name, and categories by value."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from gpugbm.data.blame import blaming, column_label, listed
from gpugbm.data.columns.base import KIND_WORDS, Column, empty_column
from gpugbm.data.floats import FLOAT32, FLOAT64, array_module, as_floats
from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import BLOCK_CELLS, Table, bounded
from gpugbm.data.tables.sources import Source
from gpugbm_kernels.device import Array


class CodedTable(Table):
    def __init__(self, source: Source, schema: Schema) -> None:
        self._source = source
        self._codes = schema.codes
        self._positions = match_columns(source, schema.n_features, schema.names)
        sizes = source.float_sizes[self._positions]
        self._is_plain = sizes > 0
        self._is_plain[list(schema.categories)] = False
        self._is_plain[[column for column, kind in schema.kinds.items() if kind != "empty"]] = False
        self._columns = {
            column: self._open(column, schema)
            for column in np.flatnonzero(~self._is_plain).tolist()
        }
        is_wide = (sizes[self._is_plain] > FLOAT32.itemsize).any() or any(
            values.dtype == FLOAT64 and values.kind != "empty" and column not in self._codes
            for column, values in self._columns.items()
        )
        self.dtype = FLOAT64 if is_wide else FLOAT32
        self.n_rows, self.n_columns, self.on_gpu = source.n_rows, schema.n_features, source.on_gpu

    def _open(self, column: int, schema: Schema) -> Column:
        n_rows, expected = self._source.n_rows, schema.kind(column)
        with blaming(column_label(schema.names or self._source.names, column)):
            values = self._source.column(int(self._positions[column]))
            if values.kind == expected or (values.kind, expected) == ("number", "empty"):
                return values
            if expected != "empty" and has_any_value(values, n_rows):
                raise TypeError(
                    f"It holds {KIND_WORDS[values.kind]}, but held {KIND_WORDS[expected]} in the "
                    "training data."
                )
        return empty_column(n_rows)

    def dense(self, rows: slice, columns: slice) -> Array:
        rows, columns = bounded(rows, self.n_rows), bounded(columns, self.n_columns)
        is_plain, positions = self._is_plain[columns], self._positions[columns]
        if is_plain.any() and is_plain.all():
            return self._source.numbers(rows, positions, self.dtype)
        xp = array_module(self.on_gpu)
        by_column = xp.empty((len(positions), rows.stop - rows.start), self.dtype)
        if is_plain.any():
            plain = np.flatnonzero(is_plain)
            by_column[plain] = self._source.numbers(rows, positions[plain], self.dtype).T
        for place in np.flatnonzero(~is_plain).tolist():
            by_column[place] = xp.asarray(self._read(columns.start + place, rows))
        return by_column.T

    def _read(self, column: int, rows: slice) -> Array:
        values = self._columns[column]
        if column in self._codes:
            factors, code_of = values.factors(rows), self._codes[column]
            return factors.translate([code_of.get(one, np.nan) for one in factors.levels.tolist()])
        return as_floats(values.numbers(rows), self.dtype)


def match_columns(source: Source, n_columns: int, names: tuple[str, ...] | None) -> np.ndarray:
    """Where each expected column lies: by name if both sides have names, else by position."""
    if names is None or source.names is None or names == source.names:
        check_width(source.n_columns, n_columns)
        return np.arange(n_columns)
    position_of = {name: position for position, name in enumerate(source.names)}
    if absent := [name for name in names if name not in position_of]:
        raise ValueError(f"X lacks columns of the training data: {listed(absent)}.")
    if len(position_of) < source.n_columns:
        wanted = set(names)
        check_unique(tuple(name for name in source.names if name in wanted))
    return np.array([position_of[name] for name in names])


def check_width(found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"X has {found} features, but gpugbm is expecting {expected} features as input."
        )


def check_unique(names: tuple[str, ...]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"X has more than one column named {listed(repeated)}.")


def has_any_value(column: Column, n_rows: int, present: np.ndarray | None = None) -> bool:
    for rows in growing_spans(n_rows, BLOCK_CELLS):
        has_value = column.has_value(rows)
        if (has_value if present is None else has_value[present[rows]]).any():
            return True
    return False


def growing_spans(n_rows: int, longest: int) -> Iterator[slice]:
    """For a search that nearly always ends in the first few rows."""
    start = 0
    while start < n_rows:
        stop = min(start + max(min(8 * start + 8, longest), 1), n_rows)
        yield slice(start, stop)
        start = stop
