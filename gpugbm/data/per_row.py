"""The values that come with each row of X: targets, weights, margins and query ids."""

import hashlib
import warnings
from typing import Any

import narwhals as nw
import numpy as np

from gpugbm.data.blame import blaming
from gpugbm.data.categories import canonical
from gpugbm.data.columns import open_series
from gpugbm.data.columns.arrays import as_array
from gpugbm.data.columns.base import KIND_WORDS, MISSING, Column, Factors
from gpugbm.data.columns.cudf import is_cudf, to_pandas
from gpugbm.data.default_stream import on_default_stream
from gpugbm.data.floats import as_floats, module_of
from gpugbm.data.proxies import unwrap
from gpugbm.data.schema import Category
from gpugbm.data.tables.base import ALL
from gpugbm.data.tables.sources import ArraySource, open_frame
from gpugbm.data.tables.sparse import is_sparse
from gpugbm_kernels.device import Array, to_host


class PerRow:
    """One argument's columns, checked against the length of X. Errors carry its name."""

    def __init__(self, name: str, values: Any, n_rows: int) -> None:
        self.name = name
        self.given = unwrap(values)
        self._is_matrix = False
        with blaming(name):
            length, self.columns = self._open(self.given)
        if length != n_rows:
            raise ValueError(f"X has {n_rows:,} rows, but {name} has {length:,}.")

    def _open(self, values: Any) -> tuple[int, list[Column]]:
        if is_sparse(values):
            raise TypeError("A sparse matrix cannot be used here. Convert it with toarray().")
        if column := open_series(values):
            return len(values), [column]
        source = open_frame(values)
        if source is None:
            array = as_array(values)
            if array.ndim not in (1, 2):
                raise ValueError(f"Expected a value for each row, but got the shape {array.shape}.")
            self._is_matrix = array.ndim == 2
            source = ArraySource(array if self._is_matrix else array[:, None])
        return source.n_rows, [source.column(position) for position in range(source.n_columns)]

    def require_one_column(self) -> "PerRow":
        if len(self.columns) != 1:
            raise ValueError(
                f"{self.name} should be a 1d array, but has {len(self.columns)} columns."
            )
        if self._is_matrix and self.name == "y":
            from sklearn.exceptions import DataConversionWarning

            message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
            warnings.warn(message, DataConversionWarning, stacklevel=2)
        return self

    def finite_numbers(self, present: np.ndarray | None) -> Array:
        """A new float64 array [n_columns, n_present]."""
        if not self.columns:
            raise ValueError(f"{self.name} has no columns.")
        by_column = []
        for column in self.columns:
            if column.kind not in ("number", "empty"):
                raise TypeError(f"{self.name} must hold numbers, not {KIND_WORDS[column.kind]}.")
            numbers = as_floats(column.numbers(ALL))
            bad = ~module_of(numbers).isfinite(numbers)
            self.refuse(bad, present, "is missing, NaN or infinite")
            by_column.append(keep(numbers, present))
        return module_of(by_column[0]).stack(by_column)

    def factors(self) -> Factors:
        return self.columns[0].factors(ALL)

    def complete(self, factors: Factors, present: np.ndarray | None) -> Factors:
        """The factors of the present rows, none of which may be missing."""
        self.refuse(factors.codes == MISSING, present, "is missing or NaN")
        return Factors(keep(factors.codes, present), factors.levels)

    def refuse(self, bad: Array, present: np.ndarray | None, complaint: str) -> None:
        if keep(bad, present).any():
            rows = np.flatnonzero(to_host(bad) if present is None else to_host(bad) & present)
            others = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
            raise ValueError(f"{self.name} {complaint} at row {rows[0]:,}{others}.")


def keep(values: Array, present: np.ndarray | None) -> Array:
    return values if present is None else values[module_of(values).asarray(present)]


def read_weight(values: PerRow) -> Array:
    [weight] = values.require_one_column().finite_numbers(None)
    values.refuse(weight < 0, None, "is negative")
    return weight


def read_qid(values: PerRow, present: np.ndarray | None) -> Array:
    """Whole numbers as they are, and other ids as 64-bit hashes, so no rank need ask another."""
    factors = values.complete(values.require_one_column().factors(), present)
    if factors.levels.dtype.kind in "biu":
        return factors.translate(factors.levels.astype(np.int64), 0, np.int64)
    numbers = [_query_number(canonical(level)) for level in factors.levels.tolist()]
    return factors.translate(numbers, 0, np.int64)


def _query_number(query: Category) -> int:
    if isinstance(query, int) and -(2**63) <= query < 2**63:
        return query
    digest = hashlib.blake2b(ascii(query).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def check_same_order(X: Any, name: str, values: Any) -> None:
    """Rows are paired by position. An index that would pair them otherwise is ambiguous."""
    X, values = unwrap(X), unwrap(values)
    indexed = (nw.dependencies.is_pandas_like_dataframe, nw.dependencies.is_pandas_like_series)
    if not all(any(is_one(item) for is_one in indexed) for item in (X, values)):
        return
    if is_cudf(X) and is_cudf(values):
        with on_default_stream():
            if X.index.equals(values.index):  # as usual, and neither has left the GPU
                return
    ours, theirs = to_pandas(X.index), to_pandas(values.index)
    if ours.equals(theirs) or ours.nlevels != theirs.nlevels:
        return
    same_labels = theirs.isin(ours).all() and ours.isin(theirs).all()
    if same_labels and (ours.to_numpy() != theirs.to_numpy()).any():
        raise ValueError(
            f"The index of {name} has the labels of X's index in another order. Pass "
            f"{name}.loc[X.index] to pair rows by label, or {name}.to_numpy() to pair them by "
            "position."
        )
