"""The table for a container whose columns must be matched by name, or converted to floats.

Categories become the schema's codes, and values that it does not know become NaN. While it reads,
the table collects signs that the data differs from the training data.
"""

from collections.abc import Iterator

import numpy as np

from gpugbm.data.adapters import Adapter, SparseAdapter
from gpugbm.data.arrays import FLOAT32, FLOAT64, array_module, as_floats
from gpugbm.data.blocks import ALL, bounded
from gpugbm.data.categories import explain_look_alikes
from gpugbm.data.columns.base import KIND_WORDS, Column, empty_column
from gpugbm.data.error_messages import column_label, error_context
from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import Mismatch, Table
from gpugbm.data.tables.sparse import sparse_table_of_columns
from gpugbm_kernels.device import Array

# Unseen categories are reported only in this many rows or more, as fewer may well share a new one.
_LARGE_BATCH = 100
_NEARLY_ALL, _COMMON = 0.9, 0.05  # as shares of a column's values


class EncodedTable(Table):
    """Converts each block when it is read: numbers in bulk, and other columns one at a time."""

    def __init__(self, adapter: Adapter, schema: Schema) -> None:
        self._adapter, self._schema = adapter, schema
        self._codes = schema.codes
        self._positions = schema.match_columns(adapter)
        # For each categorical column and each block read so far: how many of its values are not
        # among the categories, and how many values it has.
        self._unseen: dict[int, list[tuple[int, int]]] = {column: [] for column in self._codes}
        self._with_look_alikes: set[int] = set()
        sizes = adapter.float_sizes[self._positions]
        self._in_bulk = sizes > 0
        self._in_bulk[[*self._codes, *schema.time_columns]] = False
        self._columns = {
            column: self._open(column, schema) for column in np.flatnonzero(~self._in_bulk).tolist()
        }
        needs_float64 = (sizes[self._in_bulk] > FLOAT32.itemsize).any() or any(
            values.dtype == FLOAT64 and values.kind != "empty" and column not in self._codes
            for column, values in self._columns.items()
        )
        self.dtype = FLOAT64 if needs_float64 else FLOAT32
        self.n_rows, self.n_columns, self.on_gpu = adapter.n_rows, schema.n_features, adapter.on_gpu
        self.is_stored = adapter.is_stored

    def _open(self, column: int, schema: Schema) -> Column:
        """Open a column, and check its kind against the schema's.

        A column without values fits any kind. One that had no values in training has no splits, so
        whatever it holds now is accepted.
        """
        n_rows, expected = self._adapter.n_rows, schema.kind(column)
        with error_context(self._label(column)):
            values = self._adapter.column(int(self._positions[column]))
            if values.kind == expected or (values.kind, expected) == ("number", "empty"):
                return values
            if expected != "empty" and values.has_any_value(n_rows):
                raise TypeError(
                    f"It holds {KIND_WORDS[values.kind]}, but held {KIND_WORDS[expected]} in the "
                    "training data."
                )
        return empty_column(n_rows)

    def dense(self, rows: slice, columns: slice) -> Array:
        rows, columns = bounded(rows, self.n_rows), bounded(columns, self.n_columns)
        in_bulk, positions = self._in_bulk[columns], self._positions[columns]
        if in_bulk.any() and in_bulk.all():
            return self._adapter.read_block(rows, positions, self.dtype)
        xp = array_module(self.on_gpu)
        by_column = xp.empty((len(positions), rows.stop - rows.start), self.dtype)
        if in_bulk.any():
            bulk = np.flatnonzero(in_bulk)
            by_column[bulk] = self._adapter.read_block(rows, positions[bulk], self.dtype).T
        for at in np.flatnonzero(~in_bulk).tolist():
            with error_context(self._label(columns.start + at)):
                by_column[at] = xp.asarray(self._read(columns.start + at, rows))
        return by_column.T

    def to_sparse(self) -> Table:
        """Copy the nonzero values into a sparse table. This is for a frame that is mostly zeros."""
        rows, values = [], []
        for column, position in enumerate(self._positions.tolist()):
            entries = None if column in self._codes else self._adapter.entries(position)
            if entries is None or self._columns[column].kind == "empty":
                cells = self.dense(ALL, slice(column, column + 1))[:, 0]
                entries = np.flatnonzero(cells), cells[cells != 0]
            rows.append(entries[0])
            values.append(entries[1])
        table = sparse_table_of_columns(rows, values, self.n_rows, self.dtype)
        table.base = self
        return table

    def mismatches(self) -> Iterator[Mismatch]:
        if text := self._schema.explain_displaced(self._adapter, self._positions):
            yield Mismatch(None, text)
        for column, has_zone in self._schema.inputs.has_zone.items() if self._schema.inputs else ():
            if (not has_zone) in self._columns[column].zones:
                yield Mismatch(column, _explain_zones(self._label(column), has_zone))
        for column, counts in self._unseen.items() if self.n_rows >= _LARGE_BATCH else ():
            n_unseen, n_values = np.sum(counts, axis=0) if counts else (0, 0)
            if n_unseen >= max(_NEARLY_ALL * n_values, _LARGE_BATCH / 2):
                yield Mismatch(column, _explain_unseen(self._label(column)))
            elif column in self._with_look_alikes:
                yield Mismatch(column, explain_look_alikes(self._label(column)))

    def _label(self, column: int) -> str:
        return column_label(self._schema.names or self._adapter.names, column)

    def _read(self, column: int, rows: slice) -> Array:
        """Some rows of one column as floats. This also counts the values that are no category."""
        values = self._columns[column]
        if column not in self._codes:
            return as_floats(values.numbers(rows), self.dtype)
        factorized, code_of = values.factorize(rows), self._codes[column]
        levels = factorized.levels.tolist()
        was_rounded = factorized.levels.dtype == object or isinstance(self._adapter, SparseAdapter)
        if self._schema.inputs is None and values.kind == "number" and was_rounded:
            # Release 0.1.0 rounded long ids, so its models know them as floats.
            levels = [level if level in code_of else float(level) for level in levels]
        codes = np.array([code_of.get(level, np.nan) for level in levels], np.float64)
        n_unseen, n_values = 0, rows.stop - rows.start
        if self.n_rows >= _LARGE_BATCH and (is_unseen := np.isnan(codes)).any():
            counts = factorized.counts()
            n_unseen, n_values = counts[is_unseen].sum(), counts.sum()
            # A few strays are normal, so only a value that is common in the block is looked into.
            common = factorized.levels[is_unseen & (counts > _COMMON * n_values)].tolist()
            if common and self._schema.find_look_alike(column, common) is not None:
                self._with_look_alikes.add(column)
        self._unseen[column].append((n_unseen, n_values))
        return factorized.map_levels(codes)


def _explain_zones(label: str, had_zone: bool) -> str:
    now, before = ("without", "with") if had_zone else ("with", "without")
    return (
        f"The {label} holds times {now} a time zone, but the training data has them {before} one. "
        "Times without a zone are taken as UTC, so they are shifted if they are local. Use "
        "tz_localize to make them alike."
    )


def _explain_unseen(label: str) -> str:
    return (
        f"Nearly all values of the {label} are categories that training did not see, so they count "
        "as missing. Give it the dtype and spelling that it had in training (float32 holds other "
        "fractions than float64), or train on it as numbers if it is an amount or a year."
    )
