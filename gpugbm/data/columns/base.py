"""One column of values, whatever holds it, read a slice of rows at a time."""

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

MISSING = -1  # as a code; it indexes the entry that `Factors.translate` appends
KIND_WORDS: dict[Kind, str] = {
    "number": "numbers",
    "text": "text",
    "datetime": "dates or datetimes",
    "timedelta": "durations",
    "empty": "no values",
}


class Factors(NamedTuple):
    """Values as positions in a list of levels. A level may be unused, or listed twice.

    values   b  a  -  b        codes   0  1 -1  0        levels   b  a
    """

    codes: Array  # integers, on the values' device
    levels: np.ndarray  # real numbers; or, as objects, strings or numbers that no dtype holds

    def counts(self) -> np.ndarray:
        """How often each level occurs."""
        shifted = module_of(self.codes).add(self.codes, 1, dtype=np.int64)
        return count_codes(shifted, len(self.levels) + 1)[1:]

    def translate(self, by_level: Any, missing: float = np.nan, dtype: Any = FLOAT64) -> Array:
        """For each row, the entry of `by_level` for its level."""
        entries = np.append(np.asarray(by_level, dtype), np.asarray(missing, dtype))
        return module_of(self.codes).asarray(entries).take(self.codes)

    def look_up(self, mapping: Mapping[Any, float], default: float) -> Array:
        """For each row, the float64 that its value maps to, or the default if it has none."""
        by_level = [mapping.get(key, default) for key in as_scalars(self.levels)]
        return self.translate(by_level, default)


def as_scalars(labels: np.ndarray) -> list[Any]:
    # `tolist` would turn times in nanoseconds into integers.
    return list(labels) if labels.dtype.kind in "Mm" else labels.tolist()


class Column(ABC):
    """Its values are text or numbers; times have become seconds."""

    kind: Kind
    dtype = FLOAT64  # of `numbers`
    is_categorical = False  # by its own dtype
    zones: frozenset[bool] = (
        frozenset()
    )  # for datetimes: True if some have a zone, False if some don't
    is_respelled = False  # its text stands for values that do not equal it, such as bytes

    @abstractmethod
    def numbers(self, rows: slice) -> Array:
        """Floats, with NaN for missing values. Not for text."""

    @abstractmethod
    def factors(self, rows: slice) -> Factors: ...

    def has_value(self, rows: slice) -> np.ndarray:
        return to_host(self.factors(rows).codes != MISSING)

    def has_any_value(self, n_rows: int, row_mask: np.ndarray | None = None) -> bool:
        for rows in growing_slices(n_rows, BLOCK_CELLS):
            has_value = self.has_value(rows)
            if (has_value if row_mask is None else has_value[row_mask[rows]]).any():
                return True
        return False


class ValueColumn(Column):
    """`fetch` gives a slice as an array of either device, which may be masked."""

    def __init__(
        self, dtype: np.dtype, fetch: Callable[[slice], Array], *, has_zone: bool = False
    ) -> None:
        self.kind = (
            "datetime" if dtype.kind == "M" else "timedelta" if dtype.kind == "m" else "number"
        )
        self.dtype = float_dtype(dtype)
        if self.kind == "datetime":
            self.zones = frozenset([has_zone])
        self._fetch = fetch

    def _values(self, rows: slice) -> Array:
        values = self._fetch(rows)
        if self.kind == "number":
            return values
        if isinstance(values, np.ma.MaskedArray):
            return np.ma.array(to_seconds(values.data), mask=values.mask)
        return to_seconds(values)

    def numbers(self, rows: slice) -> Array:
        return as_floats(self._values(rows), self.dtype)

    def factors(self, rows: slice) -> Factors:
        return factorize_numbers(self._values(rows))

    def has_value(self, rows: slice) -> np.ndarray:
        numbers = self.numbers(rows)
        return to_host(numbers == numbers)


class DecimalColumn(ValueColumn):
    """Numbers that may have more digits than a float64, which they keep as categories or ids.

    `exact` gives a slice as factors whose levels are the numbers or their digits.
    """

    def __init__(self, fetch: Callable[[slice], Array], exact: Callable[[slice], Factors]) -> None:
        super().__init__(FLOAT64, fetch)
        self._exact = exact

    def factors(self, rows: slice) -> Factors:
        rounded = super().factors(rows)
        if not (abs(rounded.levels) >= EXACT_INTEGERS).any():
            return rounded
        codes, levels = self._exact(rows)
        return Factors(codes, np.array(list(map(_whole_or_float, levels.tolist())), object))


def _whole_or_float(number: Any) -> int | float:
    exact = Decimal(number) if isinstance(number, str) else number
    return int(exact) if math.isfinite(exact) and exact == int(exact) else float(exact)


class FactorColumn(Column):
    """`fetch` gives a slice as factors."""

    def __init__(
        self, kind: Kind, fetch: Callable[[slice], Factors], *, is_respelled: bool = False
    ) -> None:
        self.kind, self.is_respelled = kind, is_respelled
        self._fetch = fetch

    def numbers(self, rows: slice) -> Array:
        factors = self._fetch(rows)
        return factors.translate(factors.levels)

    def factors(self, rows: slice) -> Factors:
        return self._fetch(rows)


def empty_column(n_rows: int) -> Column:
    codes = np.broadcast_to(MISSING, n_rows)
    return FactorColumn("empty", lambda rows: Factors(codes[rows], np.empty(0)))


def factorize_numbers(values: Array) -> Factors:
    """The levels keep the values' dtype, so that labels do and large integers stay apart."""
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
    return Factors(codes, levels.astype(level_dtype))


def _factorize_complete(values: Array) -> Factors:
    """Whole numbers in a range no longer than the array need no sort."""
    if not len(values):
        return Factors(values.astype(np.int64), np.empty(0))
    low, high = values.min().item(), values.max().item()
    if high - low < len(values) and max(-low, high) < EXACT_INTEGERS:
        whole = values.astype(np.int64)
        if values.dtype.kind != "f" or (whole == values).all():
            whole -= int(low)
            return Factors(whole, np.arange(int(low), int(high) + 1))
    levels, codes = module_of(values).unique(values, return_inverse=True)
    return Factors(codes, to_host(levels))


def unusable(what: object) -> TypeError:
    return TypeError(
        f"Values of type {what} cannot be used: each argument must be a string, a number, a "
        "boolean or a time. Convert the column or leave it out."
    )


def complex_data() -> ValueError:
    return ValueError("Complex data not supported. Give real and imaginary parts separately.")
