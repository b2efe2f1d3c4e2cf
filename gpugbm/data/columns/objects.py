"""Columns of Python objects, whose kind only their values can tell."""

import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from numbers import Complex, Integral, Real
from typing import Any
from uuid import UUID

import numpy as np

from gpugbm.data.arrays import FLOAT64
from gpugbm.data.columns.base import (
    KIND_WORDS,
    MISSING,
    Column,
    DecimalColumn,
    Factorized,
    FactorizedColumn,
    ValueColumn,
    complex_data_error,
    empty_column,
    unusable_type_error,
)
from gpugbm.data.columns.times import iso_to_seconds, object_to_seconds
from gpugbm.data.schema import Kind

# The types of missing values, by name, so that pandas need not be imported.
_NULL_TYPES = frozenset({"NoneType", "NAType", "NaTType", "MaskedConstant"})
# The order matters: to Python, a NumPy timedelta64 is an integer.
_TYPES_OF_KIND: dict[Kind, tuple[type, ...]] = {
    "text": (str, bytes, UUID),
    "datetime": (dt.date, np.datetime64),
    "timedelta": (dt.timedelta, dt.time, np.timedelta64),
    "number": (Real, Decimal, np.bool_),
}
_ISO_EXAMPLES = {
    "datetime": "'2026-05-17T10:30Z'",
    "timedelta": "'10:30:00' or, without years or months, 'P400DT2H30M'",
}


def object_column(values: np.ndarray) -> Column:
    """The column of an array of objects. All but its missing values must be of one kind."""
    types = set(map(type, values))
    has_nulls = any(one.__name__ in _NULL_TYPES for one in types)
    types = {one for one in types if one.__name__ not in _NULL_TYPES}
    if len({_kind_of(one) for one in types}) > 1 or _may_be_whole(types):
        # NaN stands for a missing value among values of any type, so it must not count as a float.
        types = {type(value) for value in values if not _is_missing(value)}
        has_nulls = True
    kinds = sorted({_kind_of(one) for one in types})
    if not kinds:
        return empty_column(len(values))
    if len(kinds) > 1:
        mixed = " and ".join(KIND_WORDS[kind] for kind in kinds)
        raise TypeError(f"The values mix {mixed}. Convert them to one type.")
    if kinds == ["text"]:
        return FactorizedColumn(
            "text",
            lambda rows: factorize_text(values[rows].tolist()),
            is_stringified=not all(issubclass(one, str) for one in types),
        )
    if kinds == ["number"]:
        return _number_column(values, types, has_nulls)
    column = FactorizedColumn(
        kinds[0], lambda rows: _factorize(values[rows].tolist(), object_to_seconds, FLOAT64)
    )
    if column.kind == "datetime":
        times = (time for time in values if not _is_missing(time))
        column.zones = frozenset(getattr(time, "tzinfo", None) is not None for time in times)
    return column


def iso_column(text: Column, kind: Kind) -> Column:
    """A column of ISO 8601 text as times of this kind."""
    codes, levels = text.factorize(slice(None))
    seconds, zones = np.empty(len(levels)), set()
    for code, level in enumerate(levels):
        try:
            seconds[code], has_zone = iso_to_seconds(level, kind)
        except (ValueError, OverflowError):
            raise ValueError(
                f"It held {KIND_WORDS[kind]} in the training data, so text must be ISO 8601, such "
                f"as {_ISO_EXAMPLES[kind]}, but it holds {level[:80]!r}."
            ) from None
        zones.add(has_zone)
    column = FactorizedColumn(kind, lambda rows: Factorized(codes[rows], seconds))
    column.zones = frozenset(zones)
    return column


def factorize_text(values: list[Any]) -> Factorized:
    return _factorize(values, _text, np.dtype(object))


def _factorize(values: list[Any], convert: Callable[[Any], Any], dtype: np.dtype) -> Factorized:
    """Factorize with a dict, so that `convert` runs only once for each distinct value."""
    code_of = dict.fromkeys(values, MISSING)
    levels = [value for value in code_of if type(value) is str or not _is_missing(value)]
    code_of.update(zip(levels, range(len(levels)), strict=True))
    codes = np.fromiter(map(code_of.__getitem__, values), np.int64, len(values))
    return Factorized(codes, np.fromiter(map(convert, levels), dtype, len(levels)))


def _number_column(values: np.ndarray, types: set[type], has_nulls: bool) -> Column:
    dtype = FLOAT64
    if types <= {bool, np.bool_}:
        dtype = np.dtype(bool)
    elif all(issubclass(one, Integral) for one in types):
        widest = max(abs(int(value)) for value in values if not (has_nulls and _is_missing(value)))
        dtype = np.dtype(np.int64) if widest < 2**63 else FLOAT64

    def fetch(rows: slice) -> np.ndarray:
        block = values[rows]
        if not has_nulls:
            return block.astype(dtype)
        missing = np.fromiter(map(_is_missing, block), bool, len(block))
        return np.ma.array(np.where(missing, 0, block).astype(dtype), mask=missing)

    if dtype != FLOAT64 or all(issubclass(one, float | np.floating) for one in types):
        return ValueColumn(dtype, fetch)
    return DecimalColumn(
        fetch,
        lambda rows: _factorize(list(map(_as_python, values[rows])), _as_python, np.dtype(object)),
    )


def _as_python(number: Any) -> Any:
    """A number as Python's own type, which unlike NumPy's compares integers with floats exactly."""
    return number.item() if isinstance(number, np.generic) else number


def _may_be_whole(types: set[type]) -> bool:
    """Whether floats are mixed with integers or booleans, and so may all be NaN for "missing"."""
    return float in types and bool(types & {int, bool})


def _kind_of(value_type: type) -> Kind:
    for kind, types in _TYPES_OF_KIND.items():
        if issubclass(value_type, types):
            return kind
    raise (
        complex_data_error()
        if issubclass(value_type, Complex)
        else unusable_type_error(value_type.__name__)
    )


def _is_missing(value: Any) -> bool:
    return type(value).__name__ in _NULL_TYPES or value != value


def _text(value: str | bytes | UUID) -> str:
    if isinstance(value, UUID):
        return str(value)
    # A subclass's own __str__, such as an enum's, need not give the text that it equals.
    return (
        value.decode(errors="surrogateescape") if isinstance(value, bytes) else str.__str__(value)
    )
