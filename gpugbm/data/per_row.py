"""Reads and checks the arguments that have a value for each row, such as y and the weights.

All of this concerns one partition, and needs no other rank. Unlike X, these values are copied.
"""

import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import narwhals as nw
import numpy as np

from gpugbm.data.adapters import Adapter, copy_columns, open_columns
from gpugbm.data.arrays import EXACT_INTEGERS, apply_mask, as_floats, module_of, on_one_device
from gpugbm.data.blocks import ALL
from gpugbm.data.categories import canonical
from gpugbm.data.columns.base import KIND_WORDS, MISSING, Factorized
from gpugbm.data.cudf_interop import is_cudf, on_default_stream, to_pandas, unwrap
from gpugbm.data.error_messages import HOW_TO_BOUND, error_context
from gpugbm.data.meta_info import TargetKind
from gpugbm.data.schema import Category
from gpugbm.limits import MAX_CLASSES, check_limit
from gpugbm_kernels.device import Array, to_host


@dataclass
class RowValues:
    """One partition's per-row arguments, read and checked, without its rows of weight zero.

    The arrays are as in `MetaInfo`, and one that was not given is None.
    """

    n_rows: int
    widths: dict[str, int] = field(default_factory=dict)  # each given argument's number of columns
    row_mask: np.ndarray | None = None  # bool [X's row]: which rows are kept; None if all are
    target: Array = None
    weight: Array = None
    base_margin: Array = None
    qid: Array = None
    groups: np.ndarray | None = None
    folds: np.ndarray | None = None
    # A classifier's y of one column has these in place of `target`, as the codes depend on all
    # partitions' labels.
    labels: Factorized | None = None
    labels_in_use: np.ndarray = field(default_factory=lambda: np.empty(0))  # the levels that occur
    are_labels_stringified: bool = False  # see `Column.is_stringified`
    # If no task was known, y is not read. This then has a copy of it and of any groups, by name.
    copies: dict[str, Any] = field(default_factory=dict)
    has_text: bool = False  # whether that y holds text


def read_row_values(
    X: Any, n_rows: int, given: Mapping[str, Any], kind: TargetKind | None, class_weight: Any
) -> RowValues:
    """Read `fit`'s per-row arguments, which `given` holds by name, for an X of `n_rows`."""
    arguments = {}
    for name, values in given.items():
        # If there are no rows, an argument's dtype and shape mean nothing, so it is ignored.
        if values is not None and (n_rows or not isinstance(values, Sized) or len(values)):
            arguments[name] = _Argument(name, values, n_rows)
            check_same_order(X, name, values)
    read = RowValues(n_rows, {name: len(one.columns) for name, one in arguments.items()})
    if not arguments:
        return read

    # The weights come first, since a row of weight zero may hold anything in the other arguments.
    y = arguments["y"]
    weight = _read_weight(arguments["sample_weight"]) if "sample_weight" in arguments else None
    labels = _read_labels(y, kind)
    if labels is not None and isinstance(class_weight, Mapping):
        # A missing label gets the weight one, so that its row stays and is refused below.
        by_class = labels.look_up(class_weight, 1.0)
        weight = by_class if weight is None else np.multiply(*on_one_device([weight, by_class]))
        y.refuse_rows(weight == np.inf, None, "has a class weight that makes the weight overflow")
    if weight is not None:
        read.row_mask = None if weight.all() else to_host(weight != 0)
        read.weight = apply_mask(weight, read.row_mask)
        read.n_rows = len(read.weight)

    if kind is None:
        if not y.columns:
            raise ValueError("y has no columns.")
        read.has_text = y.columns[0].kind == "text"
        copied = arguments.keys() & {"y", "groups"}
        read.copies = {name: copy_columns(arguments[name].given) for name in copied}
    else:
        _add_target(read, y, kind, labels)
    if "base_margin" in arguments:
        read.base_margin = arguments["base_margin"].finite_numbers(read.row_mask)
    if "qid" in arguments:
        read.qid = _read_ids(arguments["qid"], read.row_mask)
    if "groups" in arguments:
        read.groups = to_host(_read_ids(arguments["groups"], read.row_mask))
    if "folds" in arguments:
        read.folds = _read_folds(arguments["folds"], read.row_mask)
    return read


def read_target(y: Any, row_mask: np.ndarray | None, kind: TargetKind) -> RowValues:
    """Read the y that `read_row_values` has only copied, now that the task is known."""
    argument = _Argument("y", y, None)
    n_rows = argument.n_rows if row_mask is None else int(row_mask.sum())
    read = RowValues(n_rows, row_mask=row_mask)
    _add_target(read, argument, kind, _read_labels(argument, kind))
    if read.labels is not None:  # A Dataset keeps the codes, so they get the narrowest dtype.
        codes, levels = read.labels
        read.labels = Factorized(codes.astype(np.min_scalar_type(len(levels))), levels)
    return read


def identify_values(y: Any, row_mask: np.ndarray | None) -> np.ndarray:
    """Numbers that change if the kept rows of y do, whatever it holds: int64 [column, row]."""
    by_column = []
    for column in _Argument("y", y, None).columns:
        if column.kind == "text":
            numbers = _as_ids(column.factorize(ALL))
        else:
            numbers = as_floats(column.numbers(ALL))
        by_column.append(apply_mask(to_host(numbers), row_mask).view(np.int64))
    return np.stack(by_column)


def read_column(name: Literal["groups", "folds"], values: Any) -> np.ndarray:
    """Read one of these arguments from memory, without its X: int64 [row]."""
    read = _read_folds if name == "folds" else _read_ids
    return to_host(read(_Argument(name, values, None), None))


def read_margin(base_margin: Any, X: Any, n_rows: int, n_outputs: int) -> Array:
    """The base margin of a prediction, as float64 [output, row]."""
    check_same_order(X, "base_margin", base_margin)
    margin = _Argument("base_margin", base_margin, n_rows).finite_numbers(None)
    if len(margin) != n_outputs:
        raise ValueError(
            f"base_margin needs a column for each of the model's {n_outputs} outputs, "
            f"but has {len(margin)}."
        )
    return margin


class _Argument:
    """One per-row argument, checked against the length of X if that is given. Errors name it.

    A `row_mask` is as in `RowValues`. Rows that it leaves out are neither checked nor returned.
    """

    def __init__(self, name: str, values: Any, n_rows: int | None) -> None:
        self.name = name
        self.given = unwrap(values)
        with error_context(name):
            self.n_rows, self.columns, self._is_matrix = open_columns(self.given)
        if n_rows is not None and self.n_rows != n_rows:
            raise ValueError(f"X has {n_rows:,} rows, but {name} has {self.n_rows:,}.")

    def require_one_column(self) -> Self:
        if len(self.columns) != 1:
            raise ValueError(
                f"{self.name} should be a 1d array, but has {len(self.columns)} columns."
            )
        if self._is_matrix and self.name == "y":
            from sklearn.exceptions import DataConversionWarning

            message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
            warnings.warn(message, DataConversionWarning, stacklevel=2)
        return self

    def numbers(self) -> Iterator[Array]:
        """Each column's values in all rows, as float64 that may share memory with the user's."""
        if not self.columns:
            raise ValueError(f"{self.name} has no columns.")
        for column in self.columns:
            if column.kind not in ("number", "empty"):
                raise TypeError(f"{self.name} must hold numbers, not {KIND_WORDS[column.kind]}.")
            yield as_floats(column.numbers(ALL))

    def finite_numbers(self, row_mask: np.ndarray | None) -> Array:
        """A new float64 array [column, row]. Raises if a value is missing or infinite."""
        by_column = []
        for numbers in self.numbers():
            bad = ~module_of(numbers).isfinite(numbers)
            self.refuse_rows(bad, row_mask, "is missing, NaN or infinite")
            by_column.append(apply_mask(numbers, row_mask))
        return module_of(by_column[0]).stack(by_column)

    def factorize(self) -> Factorized:
        return self.columns[0].factorize(ALL)

    def refuse_missing(self, factorized: Factorized, row_mask: np.ndarray | None) -> Factorized:
        """Raise if a kept row has no value. Returns the kept rows."""
        self.refuse_rows(factorized.codes == MISSING, row_mask, "is missing or NaN")
        return Factorized(apply_mask(factorized.codes, row_mask), factorized.levels)

    def refuse_rows(self, bad: Array, row_mask: np.ndarray | None, complaint: str) -> None:
        """Raise if `bad` marks a kept row. The message numbers the rows as the user does."""
        if apply_mask(bad, row_mask).any():
            rows = np.flatnonzero(to_host(bad) if row_mask is None else to_host(bad) & row_mask)
            others = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
            raise ValueError(f"{self.name} {complaint} at row {rows[0]:,}{others}.")


def _add_target(read: RowValues, y: _Argument, kind: TargetKind, labels: Factorized | None) -> None:
    """Fill in the kept rows' targets or, for a classifier, their share of `labels`."""
    if labels is not None:
        read.labels = y.refuse_missing(labels, read.row_mask)
        read.labels_in_use = _labels_in_use(read.labels)
        read.are_labels_stringified = y.columns[0].is_stringified
    elif kind == "classification":
        read.target = _read_indicators(y, read.row_mask)
    elif kind == "bounds":
        read.target = _read_bounds(y, read.row_mask)
    else:
        y = y.require_one_column() if kind == "ranking" else y
        read.target = y.finite_numbers(read.row_mask)


def _read_bounds(y: _Argument, row_mask: np.ndarray | None) -> Array:
    """A lower and an upper bound on each row's time. Only the upper one may be infinite."""
    try:
        if len(y.columns) != 2:
            raise ValueError(f"y has {len(y.columns)} column(s).")
        lower, upper = on_one_device(list(y.numbers()))
        for bad, complaint in (
            ((lower != lower) | (upper != upper), "is missing or NaN"),
            ((lower < 0) | (lower == np.inf), "has a negative or infinite lower bound"),
            (upper < lower, "has an upper bound below its lower bound"),
            (upper == 0, "has an event at time zero"),
        ):
            y.refuse_rows(bad, row_mask, complaint)
    except ValueError as error:
        raise ValueError(f"{error} {HOW_TO_BOUND}") from None
    return module_of(lower).stack([apply_mask(bound, row_mask) for bound in (lower, upper)])


def _read_indicators(y: _Argument, row_mask: np.ndarray | None) -> Array:
    """A classifier's y that has a column for each label."""
    check_class_count(len(y.columns))
    expected = "With several columns, a classifier's y says by 0 and 1 which labels each row has"
    if kinds := {column.kind for column in y.columns} - {"number", "empty"}:
        raise TypeError(f"{expected}, but it holds {KIND_WORDS[min(kinds)]}.")
    target = y.finite_numbers(row_mask)
    if len(others := target[(target != 0) & (target != 1)]):
        raise ValueError(
            f"{expected}, but it holds {float(others[0]):g}. For shares, use a regressor with "
            "objective='cross_entropy'; for other classes, fit a classifier to each column."
        )
    return target


def _read_labels(y: _Argument, kind: TargetKind | None) -> Factorized | None:
    """A classifier's y, unless it has several columns.

    Times keep their own type, as predictions must compare equal to them.
    """
    if kind != "classification" or len(y.columns) > 1:
        return None
    codes, levels = y.require_one_column().factorize()
    if y.columns[0].kind in ("datetime", "timedelta"):
        # The levels are seconds by now, so each is replaced with the value of a row that has it.
        by_row = to_host(codes)
        row_of_level = np.full(len(levels) + 1, np.argmax(by_row))  # an unused level gets any time
        row_of_level[by_row] = np.arange(len(by_row))
        levels = to_host(to_pandas(y.given)).reshape(-1)[row_of_level[:-1]]
        if levels.dtype == object and all(isinstance(level, np.generic) for level in levels):
            levels = np.array(list(levels))  # as objects, NumPy's times would be stored as integers
    elif y.columns[0].kind == "number" and levels.dtype == object:
        levels = np.array(levels.tolist())  # long ids are integers, if 64 bits hold them
    return Factorized(codes, levels)


def _labels_in_use(labels: Factorized) -> np.ndarray:
    """The levels that occur in some row, after a check that they can be classes."""
    used = labels.levels[labels.counts() > 0]
    if used.dtype.kind == "f":
        if np.isinf(used).any():
            raise ValueError("y holds an infinite value.")
        if len(fractions := used[used != np.floor(used)]):
            raise ValueError(
                f"Unknown label type: continuous. y holds {fractions[0]}, but a classifier needs "
                "whole numbers, booleans or text. Use a regressor for a continuous target."
            )
    check_class_count(len(used))
    return used


def check_class_count(n_classes: int) -> None:
    check_limit(n_classes, MAX_CLASSES, "classes", "Is y the target of a regression?")


def _read_weight(values: _Argument) -> Array:
    [weight] = values.require_one_column().finite_numbers(None)
    values.refuse_rows(weight < 0, None, "is negative")
    return weight


def _read_folds(values: _Argument, row_mask: np.ndarray | None) -> np.ndarray:
    [folds] = to_host(values.require_one_column().finite_numbers(row_mask))
    if len(bad := folds[(folds != np.rint(folds)) | (folds < -1) | (folds >= EXACT_INTEGERS)]):
        raise ValueError(
            f"folds holds {bad[0]:g}, but must hold each row's fold, a whole number from 0 up, or "
            "-1 for a row that is never held out."
        )
    return folds.astype(np.int64)


def _read_ids(values: _Argument, row_mask: np.ndarray | None) -> Array:
    return _as_ids(values.refuse_missing(values.require_one_column().factorize(), row_mask))


def _as_ids(factorized: Factorized) -> Array:
    """Query or group ids as int64 [row]: whole numbers as they are, and others as 64-bit hashes.

    So all ranks give a query the same number without having to exchange their ids.
    """
    if factorized.levels.dtype.kind in "biu":
        return factorized.map_levels(factorized.levels.astype(np.int64), 0, np.int64)
    numbers = [_query_number(canonical(level)) for level in factorized.levels.tolist()]
    return factorized.map_levels(numbers, 0, np.int64)


def _query_number(query: Category) -> int:
    if isinstance(query, int) and -(2**63) <= query < 2**63:
        return query
    digest = hashlib.blake2b(ascii(query).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def without_columns(X: Any) -> Any:
    """All that `check_same_order` needs of X: a frame with only its index, or None."""
    X = unwrap(X)
    return X.iloc[:, :0].copy() if nw.dependencies.is_pandas_like_dataframe(X) else None


def check_same_order(X: Any, name: str, values: Any) -> None:
    """Raise if a frame or series has X's index in another order.

    Rows are paired by position, but pandas would pair them by label, so the user could mean either.
    """
    X, values = X.without_columns() if isinstance(X, Adapter) else unwrap(X), unwrap(values)
    indexed = (nw.dependencies.is_pandas_like_dataframe, nw.dependencies.is_pandas_like_series)
    if not all(any(is_one(item) for is_one in indexed) for item in (X, values)):
        return
    if is_cudf(X) and is_cudf(values):
        with on_default_stream():
            if X.index.equals(values.index):  # the usual case, which needs no copy to the host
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
