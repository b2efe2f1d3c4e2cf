"""What a model knows of its columns, and how it finds them again in later data.

The schema is inferred once from the training data (see `infer_schema.py`) and stored in the model.
Eval sets and the data to predict are read under it.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from gpugbm.checks import require
from gpugbm.data.error_messages import listed
from gpugbm.limits import MAX_CATEGORIES, MAX_COLUMNS

# What a column's values are. An "empty" column has none, and so fits any other kind.
Kind: TypeAlias = Literal["number", "text", "datetime", "timedelta", "empty"]
# A whole number is always an int, so that 3 and 3.0 are one category.
Category: TypeAlias = str | int | float


@dataclass(frozen=True)
class Inputs:
    """How the training data was passed. It only serves to check later data, and decides no tree."""

    is_frame: bool = False  # if so, even pandas' default labels 0, 1, 2, ... count as labels
    has_margin: bool = False
    has_zone: dict[int, bool] = field(default_factory=dict)  # for each column of datetimes


@dataclass(frozen=True)
class ColumnInfo:
    """One column, as `Booster.columns` shows it. It is no tuple, so that it may gain fields."""

    name: str | None
    kind: Kind
    categories: tuple[Category, ...] | None
    ordered: bool


class Header(Protocol):
    """What a container says of its columns. Any `Adapter` is one."""

    n_columns: int
    names: tuple[str, ...] | None
    is_frame: bool


@dataclass(frozen=True)
class Schema:
    """The columns of the training data, the same on every rank."""

    n_features: int
    names: tuple[str, ...] | None = None
    # A categorical column's values, ascending. A value's code is its position.
    categories: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    # The kinds of the columns that held times or no values. They only serve to check input.
    kinds: dict[int, Kind] = field(default_factory=dict)
    inputs: Inputs | None = field(default=None, compare=False, repr=False)  # None in release 0.1.0
    # An ordered column's values, from the lowest to the highest. Here too a value's code is its
    # position, but bins and trees take these codes for numbers. No such column is in `categories`.
    orders: dict[int, tuple[Any, ...]] = field(default_factory=dict)

    def kind(self, column: int) -> Kind:
        values = self.categories_of(column)
        return "text" if values and isinstance(values[0], str) else self.kinds.get(column, "number")

    def categories_of(self, column: int) -> tuple[Category, ...] | None:
        """The values that a column's codes stand for, ordered or not; None if it has no codes."""
        return self.categories.get(column) or self.orders.get(column)

    @cached_property
    def columns(self) -> tuple[ColumnInfo, ...]:
        return tuple(
            ColumnInfo(name, self.kind(column), self.categories_of(column), column in self.orders)
            for column, name in enumerate(self.names or [None] * self.n_features)
        )

    @cached_property
    def positions(self) -> dict[str, int]:
        """The position of each name."""
        return {name: position for position, name in enumerate(self.names or ())}

    @cached_property
    def is_numeric(self) -> bool:
        """Whether there are no categories and no times, so that a matrix can be read as it is."""
        return not self.codes and self.has_only_numbers

    @cached_property
    def has_only_numbers(self) -> bool:
        """Whether no column holds text or times. Some of the numbers may be categories."""
        return not self.text_columns and not self.time_columns

    @cached_property
    def time_columns(self) -> frozenset[int]:
        return frozenset(column for column, kind in self.kinds.items() if kind != "empty")

    @cached_property
    def text_columns(self) -> frozenset[int]:
        return frozenset(column for column in self.codes if self.kind(column) == "text")

    @cached_property
    def codes(self) -> dict[int, dict[Category, int]]:
        """For each categorical column, ordered or not, the code of each value."""
        return {
            column: {value: code for code, value in enumerate(values)}
            for column, values in (self.categories | self.orders).items()
        }

    @cached_property
    def short_spellings(self) -> dict[int, dict[float, float]]:
        """For columns with categories of float32, those by their decimals: 0.1 for 0.100000001...

        JSON has only the decimals, and no dtype by which a sender could say what they stand for.
        """
        spellings: dict[int, dict[float, float]] = {}
        for column, code_of in self.codes.items():
            fractions = (one for one in code_of if isinstance(one, float) and abs(one) < 2**24)
            for value in (one for one in fractions if one == float(np.float32(one))):
                if (short := float(str(np.float32(value)))) not in code_of:
                    spellings.setdefault(column, {})[short] = value
        return spellings

    def match_columns(self, header: Header) -> np.ndarray:
        """The position of each of the schema's columns in a container: int64 [feature].

        Columns are matched by label if both sides have labels, and the container may then have
        others besides. Otherwise they are matched by position.
        """
        ours, theirs = self.names, header.names
        if (ours is None) != (theirs is None) and self._is_frame and header.is_frame:
            # One frame has pandas' default labels 0, 1, 2, ... They are matched as labels if that
            # finds every column, and otherwise positions decide.
            numbered = _as_numbered(ours, self.n_features), _as_numbered(theirs, header.n_columns)
            if set(numbered[0]) <= set(numbered[1]):
                ours, theirs = numbered
        if ours is None or theirs is None or ours == theirs:
            self.check_width(header.n_columns)
            return np.arange(self.n_features)
        position_of = {name: position for position, name in enumerate(theirs)}
        if absent := [name for name in ours if name not in position_of]:
            raise ValueError(f"X lacks columns of the training data: {listed(absent)}.")
        if len(position_of) < header.n_columns:
            wanted = set(ours)
            check_unique(tuple(name for name in theirs if name in wanted))
        return np.array([position_of[name] for name in ours])

    def explain_displaced(self, header: Header, positions: np.ndarray) -> str | None:
        """A warning if integer labels were matched by position, but suggest another order."""
        if (self.names is None) == (header.names is None) or not header.is_frame:
            return None
        if header.n_columns != self.n_features or (positions != np.arange(len(positions))).any():
            return None  # they were matched by label
        ours, theirs = (_as_numbered(names, len(positions)) for names in (self.names, header.names))
        shared = set(ours) & set(theirs)
        displaced = any(
            one in shared and one != other for one, other in zip(ours, theirs, strict=True)
        )
        # A model of an array has no labels, so only a shuffle of all positions is suspect.
        if not displaced or not (self.names or self._is_frame or len(shared) == len(ours)):
            return None
        return (
            f"X's columns are matched by position, but their labels are {listed(theirs)}, where "
            f"the training data's were {listed(ours)}. Put them in the training order, and pass "
            "X.to_numpy() or give them the same labels."
        )

    def check_width(self, n_columns: int) -> None:
        if n_columns != self.n_features:
            raise ValueError(
                f"X has {n_columns} features, but gpugbm is expecting {self.n_features} features "
                "as input."
            )

    @property
    def _is_frame(self) -> bool:
        return self.inputs is not None and self.inputs.is_frame

    def find_look_alike(self, column: int, values: Iterable[Category]) -> Category | None:
        """One of these unknown values that equals a category but for case, padding or dtype."""
        if column not in self._loose_categories:
            self._loose_categories[column] = frozenset(map(_loosely, self.codes[column]))
        known = self._loose_categories[column]
        # An integer has not been rounded, so it is new however near it is to a category.
        inexact = (value for value in values if not isinstance(value, int))
        return next((value for value in inexact if _loosely(value) in known), None)

    @cached_property
    def _loose_categories(self) -> dict[int, frozenset[Category]]:
        """A cache for `find_look_alike`, which fills it one column at a time."""
        return {}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle only the fields, and not the cached properties."""
        return type(self), tuple(getattr(self, one.name) for one in fields(self))

    def check(self) -> None:
        """Raise ValueError unless a fit could have made it. This is for one that was loaded."""
        require(
            type(self.n_features) is int and 0 < self.n_features <= MAX_COLUMNS,
            "the number of columns is out of range",
        )
        if self.names is not None:
            require(all(isinstance(name, str) for name in self.names), "a name is not text")
            require(
                len(set(self.names)) == len(self.names) == self.n_features,
                "the columns do not have one name each",
            )
        for column in (*self.categories, *self.orders, *self.kinds):
            require(type(column) is int and 0 <= column < self.n_features, "no such column")
        for kind in self.kinds.values():
            require(kind in ("datetime", "timedelta", "empty"), "a column's kind is unknown")
        for values in (*self.categories.values(), *self.orders.values()):
            require(0 < len(values) <= MAX_CATEGORIES, "the number of categories is out of range")
            types = set(map(type, values))
            require(types == {str} or types <= {int, float}, "categories are of a wrong type")
            distinct = {value for value in values if value == value}
            require(len(distinct) == len(values), "a category is repeated or NaN")
        for values in self.categories.values():
            require(all(low < high for low, high in pairwise(values)), "categories are not sorted")


def check_unique(names: tuple[str, ...]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"X has more than one column named {listed(repeated)}.")


def _as_numbered(names: tuple[str, ...] | None, n_columns: int) -> tuple[str, ...]:
    """The labels, spelled for comparison with the default ones: to pandas, 1.0 is 1."""
    return tuple(str(name).removesuffix(".0") for name in names or range(n_columns))


def _loosely(value: Category) -> Category:
    """A form of the value that survives a change of case or padding, or a cast to float32."""
    if isinstance(value, str):
        return value.strip().casefold()
    return float(value) if abs(value) >= 2**24 else float(np.float32(value))
