"""Single values, such as labels and categories, in a form that JSON holds exactly.

Text, booleans and the numbers that a float64 holds stay as they are. Any other value becomes its
type and its text, as in {"type": "date", "value": "2024-05-17"}. That includes infinities, which
JSON lacks, and integers beyond 2**53, which many of its readers would round.
"""

import math
import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from typing import Any

import numpy as np

from gpugbm.checks import require
from gpugbm.data.arrays import EXACT_INTEGERS

NUMPY_TIME = re.compile(r"(datetime|timedelta)64\[\w+\]")  # the name of such a dtype
_MICROSECOND = timedelta(microseconds=1)
# A type's name -> how to write a value of it, and how to read it.
_CONVERTERS: dict[str, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    "bool": (str, "True".__eq__),
    "int": (str, int),
    "float": (repr, float),
    "str": (str, str),
    "bytes": (bytes.hex, bytes.fromhex),
    "date": (date.isoformat, date.fromisoformat),
    "datetime": (datetime.isoformat, datetime.fromisoformat),
    "time": (time.isoformat, time.fromisoformat),
    "timedelta": (lambda span: str(span // _MICROSECOND), lambda text: int(text) * _MICROSECOND),
}


def encode(value: Any) -> Any:
    """Raises TypeError for a value of a type that cannot be stored."""
    if isinstance(value, np.datetime64):
        return {"type": value.dtype.name, "value": str(value)}
    if isinstance(value, np.timedelta64):
        return {"type": value.dtype.name, "value": str(value.astype(np.int64))}
    if _is_exact_in_json(value := to_builtin(value)):
        return value
    name, text = to_text(value)
    return {"type": name, "value": text}


def decode(document: Any) -> Any:
    """Undo `encode`."""
    if type(document) in (str, bool, int, float):
        return document
    name, text = document["type"], document["value"]
    require(isinstance(text, str), f"a value of the type {name} is not text")
    if NUMPY_TIME.fullmatch(name):
        return np.array(text if name.startswith("datetime") else int(text), name)[()]
    return from_text(name, text)


def to_text(value: Any) -> tuple[str, str]:
    """The name of a built-in value's type, and the value as text."""
    name = type(value).__name__
    if name not in _CONVERTERS:
        raise TypeError(
            f"{value!r} cannot be stored: its type is {name}, and not one of "
            f"{', '.join(_CONVERTERS)}."
        )
    return name, _CONVERTERS[name][0](value)


def from_text(name: str, text: str) -> Any:
    return _CONVERTERS[name][1](text)


def to_builtin(value: Any) -> Any:
    """A NumPy or pandas scalar as the equal value of a built-in type, where there is one."""
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(value, "to_pydatetime") and not value.nanosecond:
        return value.to_pydatetime()  # pandas gives times with a zone as its own `Timestamp`.
    if hasattr(value, "to_pytimedelta") and not value.nanoseconds:
        return value.to_pytimedelta()
    return str.__str__(value) if isinstance(value, str) else value  # such as an enum's member


def _is_exact_in_json(value: Any) -> bool:
    if type(value) is int:
        return abs(value) <= EXACT_INTEGERS
    return math.isfinite(value) if type(value) is float else type(value) in (str, bool)
