"""The interface of a single column, and the classes that each library's columns are made of.

A library's module supplies only a function `fetch`, which returns a slice of rows in a form that
one of these classes understands. So nothing is converted until it is read.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from gpugbm.data.arrays import (
    EXACT_INTEGERS,
    FLOAT64,
    as_floats,
    count_codes,
    float_dtype,
    module_of,
)
from gpugbm.data.blocks import BLOCK_CELLS, growing_slices
from gpugbm.data.columns.times import to_seconds
from gpugbm.data.schema import Kind
from gpugbm_kernels.device import Array, to_host

MISSING = -1  # the code of a missing value
# How messages name each kind.
KIND_WORDS: dict[Kind, str] = {
    "number": "numbers",
    "text": "text",
    "datetime": "dates or datetimes",
    "timedelta": "durations",
    "empty": "no values",
}


class Factorized(NamedTuple):
    """Values as codes into a list of levels, as from `pandas.factorize`.

        values  b  a  NaN  b        codes  0  1  -1  0        levels  b  a

    Unlike there, a level may be unused or listed twice.
    """

    codes: Array  # integers [row], on the values' device
    levels: np.ndarray  # on the host; dtype object holds text, or numbers too long for a dtype

    def counts(self) -> np.ndarray:
        """How many rows have each level: int64 [level], on the host."""
        shifted = module_of(self.codes).add(self.codes, 1, dtype=np.int64)
        return count_codes(shifted, len(self.levels) + 1)[1:]

    def map_levels(self, by_level: Any, missing: float = np.nan, dtype: Any = FLOAT64) -> Array:
        """For each row, `by_level[code]`, or `missing`. The result is on the codes' device."""
        # `missing` comes last, where the code -1 finds it.
        lookup = np.append(np.asarray(by_level, dtype), np.asarray(missing, dtype))
        return module_of(self.codes).asarray(lookup).take(self.codes)

    def look_up(self, mapping: Mapping[Any, float], default: float) -> Array:
        """For each row, the float64 that its value maps to, or the default if it has none."""
        by_level = [mapping.get(key, default) for key in as_scalars(self.levels)]
        return self.map_levels(by_level, default)


def as_scalars(labels: np.ndarray) -> list[Any]:
    """The levels as dict keys. Times stay NumPy's, as `tolist` would turn some into integers."""
    return list(labels) if labels.dtype.kind in "Mm" else labels.tolist()


class Column(ABC):
    """A column of text or of numbers. Times are read as numbers, in seconds."""

    kind: Kind
    dtype = FLOAT64  # of the array that `numbers` returns
    is_categorical = False  # whether its dtype says so, as pandas' "category" does
    # For datetimes, this holds True if some of them have a time zone, and False if some have none.
    zones: frozenset[bool] = frozenset()
    # Whether its text was made from bytes, UUIDs or intervals, which do not compare equal to it.
    is_stringified = False
    # If its dtype orders its categories, this lists them from the lowest up, used or not. There is
    # a list for each of Arrow's chunks, as each has a dictionary of its own.
    read_orders: Callable[[], list[list[Any]]] | None = None

    @abstractmethod
    def numbers(self, rows: slice) -> Array:
        """Some rows as floats, with NaN for missing values. A column of text has no numbers."""

    @abstractmethod
    def factorize(self, rows: slice) -> Factorized:
        """Some rows as codes and levels. Two calls need not give a value the same code."""

    def to_list(self) -> list[Any]:
        """All values that are not missing, as `factorize` spells them."""
        codes, levels = self.factorize(slice(None))
        return levels[to_host(codes[codes != MISSING])].tolist()

    def has_value(self, rows: slice) -> np.ndarray:
        """Which of these rows are not missing: bool [row], on the host."""
        return to_host(self.factorize(rows).codes != MISSING)

    def has_any_value(self, n_rows: int, row_mask: np.ndarray | None = None) -> bool:
        """Whether any row, or any row that the mask marks, is not missing."""
        for rows in growing_slices(n_rows, BLOCK_CELLS):
            has_value = self.has_value(rows)
            if (has_value if row_mask is None else has_value[row_mask[rows]]).any():
                return True
        return False


class ValueColumn(Column):
    """Numbers or times. `fetch` returns a slice as a NumPy, masked or CuPy array."""

    def __init__(
        self, dtype: np.dtype, fetch: Callable[[slice], Array], *, has_zone: bool = False
    ) -> None:
        self.kind = (
            "datetime" if dtype.kind == "M" else "timedelta" if dtype.kind == "m" else "number"
        )
        self.dtype = float_dtype(dtype)
        if self.kind == "datetime":
            self.zones = frozenset([has_zone])
        self.fetch = fetch

    def _values(self, rows: slice) -> Array:
        values = self.fetch(rows)
        if self.kind == "number":
            return values
        if isinstance(values, np.ma.MaskedArray):
            return np.ma.array(to_seconds(values.data), mask=values.mask)
        return to_seconds(values)

    def numbers(self, rows: slice) -> Array:
        return as_floats(self._values(rows), self.dtype)

    def factorize(self, rows: slice) -> Factorized:
        return factorize_numbers(self._values(rows))

    def has_value(self, rows: slice) -> np.ndarray:
        numbers = self.numbers(rows)
        return to_host(numbers == numbers)


class DecimalColumn(ValueColumn):
    """Numbers that may have more digits than a float64 holds. As categories or ids, they keep them.

    `fetch` returns a slice rounded to floats. `exact` returns it factorized, with levels that are
    the exact numbers or their digits as text, and is called only if rounding could merge whole
    numbers.
    """

    def __init__(
        self, fetch: Callable[[slice], Array], exact: Callable[[slice], Factorized]
    ) -> None:
        super().__init__(FLOAT64, fetch)
        self._exact = exact

    def factorize(self, rows: slice) -> Factorized:
        rounded = super().factorize(rows)
        if not (abs(rounded.levels) >= EXACT_INTEGERS).any():
            return rounded
        codes, levels = self._exact(rows)
        return Factorized(codes, np.array(list(map(_whole_or_float, levels.tolist())), object))


def _whole_or_float(number: Any) -> int | float:
    exact = Decimal(number) if isinstance(number, str) else number
    return int(exact) if math.isfinite(exact) and exact == int(exact) else float(exact)


class FactorizedColumn(Column):
    """Text, categories or Python's times. `fetch` returns a slice as codes and levels."""

    def __init__(
        self, kind: Kind, fetch: Callable[[slice], Factorized], *, is_stringified: bool = False
    ) -> None:
        self.kind, self.is_stringified = kind, is_stringified
        self._fetch = fetch

    def numbers(self, rows: slice) -> Array:
        factorized = self._fetch(rows)
        return factorized.map_levels(factorized.levels)

    def factorize(self, rows: slice) -> Factorized:
        return self._fetch(rows)


def empty_column(n_rows: int) -> Column:
    """A column in which every value is missing."""
    codes = np.broadcast_to(MISSING, n_rows)
    return FactorizedColumn("empty", lambda rows: Factorized(codes[rows], np.empty(0)))


def factorize_numbers(values: Array) -> Factorized:
    """The levels keep the values' dtype, so class labels do too, and long integers stay apart."""
    xp = module_of(values)
    level_dtype = FLOAT64 if values.dtype.itemsize > 8 else values.dtype.newbyteorder("=")
    missing = None
    if values.dtype.kind == "f":
        values = as_floats(values)
        missing = xp.isnan(values)
    elif isinstance(values, np.ma.MaskedArray):
        values, missing = values.data, np.ma.getmaskarray(values)
    if missing is not None and missing.any():
        codes = xp.full(len(values), MISSING)
        codes[~missing], levels = _factorize_complete(values[~missing])
    else:
        codes, levels = _factorize_complete(values)
    return Factorized(codes, levels.astype(level_dtype))


def _factorize_complete(values: Array) -> Factorized:
    """Factorize numbers of which none is missing.

    Whole numbers in a range no longer than the array need no sort: the range serves as the levels,
    so 5 7 5 gives the codes 0 2 0 and the levels 5 6 7.
    """
    if not len(values):
        return Factorized(values.astype(np.int64), np.empty(0))
    low, high = values.min().item(), values.max().item()
    if high - low < len(values) and max(-low, high) < EXACT_INTEGERS:
        whole = values.astype(np.int64)
        if values.dtype.kind != "f" or (whole == values).all():
            whole -= int(low)
            return Factorized(whole, np.arange(int(low), int(high) + 1))
    levels, codes = module_of(values).unique(values, return_inverse=True)
    return Factorized(codes, to_host(levels))


def unusable_type_error(what: object) -> TypeError:
    return TypeError(
        f"Values of type {what} cannot be used: each argument must be a string, a number, a "
        "boolean or a time. Convert the column or leave it out."
    )


def complex_data_error() -> ValueError:
    return ValueError("Complex data not supported. Give real and imaginary parts separately.")
