"""A source read under a schema: columns matched by name, and categories by value."""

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
from gpugbm.data.tables.sparse import from_columns
from gpugbm_kernels.device import Array

_LARGE_BATCH = 100  # rows; fewer may well be all of one new category
_NEARLY_ALL, _COMMON = 0.9, 0.05


class EncodedTable(Table):
    def __init__(self, adapter: Adapter, schema: Schema) -> None:
        self._adapter, self._schema = adapter, schema
        self._codes = schema.codes
        self._positions = schema.match_columns(adapter)
        # For each block that was read: its values that are no category, and all its values.
        self._unseen: dict[int, list[tuple[int, int]]] = {column: [] for column in self._codes}
        self._respelled: set[int] = set()
        sizes = adapter.float_sizes[self._positions]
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
        self.n_rows, self.n_columns, self.on_gpu = adapter.n_rows, schema.n_features, adapter.on_gpu

    def _open(self, column: int, schema: Schema) -> Column:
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
        is_plain, positions = self._is_plain[columns], self._positions[columns]
        if is_plain.any() and is_plain.all():
            return self._adapter.numbers(rows, positions, self.dtype)
        xp = array_module(self.on_gpu)
        by_column = xp.empty((len(positions), rows.stop - rows.start), self.dtype)
        if is_plain.any():
            plain = np.flatnonzero(is_plain)
            by_column[plain] = self._adapter.numbers(rows, positions[plain], self.dtype).T
        for place in np.flatnonzero(~is_plain).tolist():
            by_column[place] = xp.asarray(self._read(columns.start + place, rows))
        return by_column.T

    def sparse(self) -> Table:
        """The same values as entries, of a source whose columns are mostly stored so."""
        rows, values = [], []
        for column, position in enumerate(self._positions.tolist()):
            entries = None if column in self._codes else self._adapter.entries(position)
            if entries is None or self._columns[column].kind == "empty":
                cells = self.dense(ALL, slice(column, column + 1))[:, 0]
                entries = np.flatnonzero(cells), cells[cells != 0]
            rows.append(entries[0])
            values.append(entries[1])
        table = from_columns(rows, values, self.n_rows, self.dtype)
        table.origin = self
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
            elif column in self._respelled:
                yield Mismatch(column, explain_look_alikes(self._label(column)))

    def _label(self, column: int) -> str:
        return column_label(self._schema.names or self._adapter.names, column)

    def _read(self, column: int, rows: slice) -> Array:
        values = self._columns[column]
        if column not in self._codes:
            return as_floats(values.numbers(rows), self.dtype)
        factors, code_of = values.factors(rows), self._codes[column]
        levels = factors.levels.tolist()
        was_rounded = factors.levels.dtype == object or isinstance(self._adapter, SparseAdapter)
        if self._schema.inputs is None and values.kind == "number" and was_rounded:
            # Release 0.1.0 rounded long ids, so its models know them as floats.
            levels = [level if level in code_of else float(level) for level in levels]
        codes = np.array([code_of.get(level, np.nan) for level in levels], np.float64)
        tally = 0, rows.stop - rows.start
        if self.n_rows >= _LARGE_BATCH and (is_unseen := np.isnan(codes)).any():
            counts = factors.counts()
            tally = counts[is_unseen].sum(), counts.sum()
            # A few strays are normal, so only a value that is common in the block is looked into.
            common = factors.levels[is_unseen & (counts > _COMMON * tally[1])].tolist()
            if common and self._schema.find_look_alike(column, common) is not None:
                self._respelled.add(column)
        self._unseen[column].append(tally)
        return factors.translate(codes)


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
