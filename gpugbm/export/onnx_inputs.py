"""An ONNX model's inputs, and the operators that turn them into the matrix that its trees read.

ONNX has no null but NaN, and no times. So numbers, booleans and times are all float64, and only
categories that float64 cannot tell apart have other types: text, and long integer ids. For those,
any value that is no category is missing, just as an unseen one is.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import Any

import numpy as np

from gpugbm.data.arrays import EXACT_INTEGERS, FLOAT64
from gpugbm.data.error_messages import column_label
from gpugbm.data.schema import Category, Schema
from gpugbm.export.onnx_graph import TEXT, Graph, is_utf8
from gpugbm.export.onnx_trees import FIRST_MEMBER

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)
# What callers pass for missing text. In Python, ONNX Runtime applies `str` to whatever it is given.
_SPELLINGS_OF_MISSING = ("", "None", "nan", "<NA>")


class InputColumns:
    """An input of [row, 1] for each column, or else the one float64 matrix "X".

    They are a matrix if `matrix` asks for it, or if they have no names and float64 holds them all.
    """

    def __init__(self, graph: Graph, schema: Schema, matrix: bool) -> None:
        self._graph, self._schema = graph, schema
        self._dtypes = {column: _choose_dtype(schema, column) for column in schema.codes}
        others = [column for column, dtype in self._dtypes.items() if dtype != FLOAT64]
        if matrix and others:
            raise ValueError(
                "A float64 matrix cannot hold the categories of the "
                f"{column_label(schema.names, others[0])}, which are text or long integers. Leave "
                "out matrix=True, for an input for each column."
            )
        self._is_matrix = matrix or not (schema.names or others)
        if self._is_matrix:
            self._names = [graph.add_input(graph.new_name("X"), FLOAT64, schema.n_features)]
            return
        self._names = []
        for column, name in enumerate(schema.names or [""] * schema.n_features):
            if not (name and is_utf8(name)):  # To ONNX, the empty name is an absent input.
                name = graph.new_name(f"x{column}")
            self._names.append(graph.add_input(name, self._dtypes.get(column, FLOAT64), 1))

    def encode(self, columns: np.ndarray) -> tuple[str, np.ndarray]:
        """A float64 matrix of these columns, and the order in which it has them."""
        has_codes = np.isin(columns, list(self._dtypes))
        plain, coded = columns[~has_codes], columns[has_codes]
        parts = self._select(plain.tolist()) + list(map(self._look_up, coded.tolist()))
        return self._graph.apply("Concat", *parts, axis=1), np.concatenate([plain, coded])

    def max_bytes(self) -> int:
        """A bound on the size in a file of the inputs, their operators and their metadata."""
        schema = self._schema
        # A letter takes up to 4 bytes. A name is there twice as it is, and twice as JSON, with 12.
        names = 32 * sum(map(len, schema.names or ()))
        keys = (value for codes in schema.codes.values() for value in codes)
        tables = sum(16 + 4 * len(str(value)) for value in keys)
        return 160 * len(self._described) + 400 * len(schema.codes) + names + tables

    def describe(self) -> Iterator[dict[str, Any]]:
        """The metadata's entries."""
        schema = self._schema
        for column in self._described:
            yield {
                "index": column,
                "name": schema.names[column] if schema.names else None,
                "input": self._names[0 if self._is_matrix else column],
                "kind": schema.kind(column),
                "missing": self._missing_value(column),
            }

    def warnings(self, columns: np.ndarray) -> Iterator[str]:
        """For those of these columns in which a missing value could be taken for a category."""
        schema = self._schema
        for column in sorted(schema.text_columns.intersection(columns.tolist())):
            if taken := [text for text in _SPELLINGS_OF_MISSING if text in schema.codes[column]]:
                yield (
                    f"ONNX has no null for text, and the {column_label(schema.names, column)} has "
                    f"the categories {taken}, which a missing value may be turned into. Give the "
                    f"exported model {self._missing_value(column)!r} for a missing value there."
                )

    @property
    def _described(self) -> Sequence[int]:
        """The columns that the metadata lists. An array's plain numbers may be millions."""
        schema = self._schema
        if schema.names or not self._is_matrix:
            return range(schema.n_features)
        return sorted({*schema.codes, *schema.kinds})

    def _select(self, columns: list[int]) -> list[str]:
        """Values that hold these columns, if they are laid side by side."""
        if not (self._is_matrix and columns):
            return [self._names[column] for column in columns]
        indices = self._graph.constant(columns, _INT64)
        return [self._graph.apply("Gather", self._names[0], indices, axis=1)]

    def _look_up(self, column: int) -> str:
        """A categorical column as the numbers that its splits compare; NaN if it is no category."""
        (values,) = self._select([column])
        code_of, spellings = (
            self._schema.codes[column],
            self._schema.short_spellings.get(column, {}),
        )
        code_of = code_of | {short: code_of[exact] for short, exact in spellings.items()}
        keys = np.array(list(code_of), self._dtypes[column])
        if keys.dtype == _UINT64:  # ONNX Runtime looks up no such keys. The cast keeps all bits.
            values, keys = self._graph.apply("Cast", values, to=_INT64), keys.view(_INT64)
        first = 0 if column in self._schema.orders else FIRST_MEMBER
        return self._graph.apply(
            "LabelEncoder",
            values,
            keys_tensor=keys,
            values_tensor=first + np.array(list(code_of.values()), FLOAT64),
            default_tensor=np.array([np.nan]),
        )

    def _missing_value(self, column: int) -> Category | None:
        """A value of the input's type that is no category; None if NaN is one."""
        dtype = self._dtypes.get(column, FLOAT64)
        if dtype == FLOAT64:
            return None
        texts = chain([""], ("<missing>" + "_" * length for length in count()))
        candidates: Iterator[Category] = texts if dtype == TEXT else count()
        return next(value for value in candidates if value not in self._schema.codes[column])


def _choose_dtype(schema: Schema, column: int) -> np.dtype:
    """The type of a categorical column's input."""
    values: Any = schema.categories_of(column)
    label = column_label(schema.names, column)
    if column in schema.text_columns:
        if broken := [value for value in values if not is_utf8(value)]:
            raise ValueError(
                f"ONNX holds text as UTF-8, which cannot express the category {broken[0]!r} of the "
                f"{label}. Train on text that was decoded without surrogates."
            )
        return TEXT
    are_floats = all(float(value) == value for value in values)
    # Release 0.1.0 rounded some long ids to floats, and its models expect them to be rounded.
    if are_floats and (max(map(abs, values)) < EXACT_INTEGERS or schema.inputs is None):
        return FLOAT64
    if all(isinstance(value, int) for value in values):
        for dtype in (_INT64, _UINT64):
            if np.iinfo(dtype).min <= min(values) and max(values) <= np.iinfo(dtype).max:
                return dtype
    if are_floats:
        return FLOAT64
    raise ValueError(
        f"No number type of ONNX holds all the categories of the {label}, which run from "
        f"{min(values)} to {max(values)}. Train on them as text."
    )
