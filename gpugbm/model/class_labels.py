"""Class labels as text: exactly, for the model file, and by value, for the fingerprint."""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

import numpy as np

_SIZED_DTYPES = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|(datetime|timedelta)64\[\w+\]")
_UNSIZED_DTYPES = {"U": "str", "S": "bytes", "O": "object", "T": "object"}
_MICROSECOND = timedelta(microseconds=1)
# A type's name -> how to write a value of it, and how to read it.
_SPELLINGS: dict[str, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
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


def to_document(classes: np.ndarray) -> dict[str, Any]:
    labels = classes.astype(np.int64) if classes.dtype.kind in "mM" else classes
    return {
        "dtype": _UNSIZED_DTYPES.get(classes.dtype.kind, classes.dtype.name),
        "labels": list(map(_spell, labels)),
    }


def check_storable(classes: np.ndarray | None) -> None:
    if classes is not None:
        to_document(classes)


def from_document(document: dict[str, Any]) -> np.ndarray:
    dtype = document["dtype"]
    if dtype not in _UNSIZED_DTYPES.values() and not _SIZED_DTYPES.fullmatch(dtype):
        raise ValueError(f"class labels cannot have the dtype {dtype!r}")
    classes = np.array([_SPELLINGS[name][1](text) for name, text in document["labels"]], dtype)
    if to_document(classes) != document:
        raise ValueError("the class labels do not fit their dtype")
    return classes


def by_value(label: Any) -> str:
    """Text that is the same for equal labels, whatever their type: 1, 1.0 and True give one."""
    if isinstance(label, datetime) and label.tzinfo:
        label = label.astimezone(UTC).replace(tzinfo=None)
    if isinstance(label, date):
        label = np.datetime64(label)
    if isinstance(label, timedelta):
        label = np.timedelta64(label)
    if isinstance(label, np.datetime64 | np.timedelta64):
        seconds = label.astype(f"{label.dtype.char}8[s]")
        nanoseconds = (label - seconds).astype("m8[ns]")
        return f"{label.dtype.char} {seconds.astype(np.int64)} {nanoseconds.astype(np.int64)}"
    label = _plain(label)
    is_whole = isinstance(label, bool) or (isinstance(label, float) and label.is_integer())
    return " ".join(_spell(int(label) if is_whole else label))


def _spell(label: Any) -> list[str]:
    name = type(label := _plain(label)).__name__
    if name not in _SPELLINGS:
        raise TypeError(
            f"The class label {label!r} cannot be stored: its type is {name}, and not one of "
            f"{', '.join(_SPELLINGS)}. Convert y to one of those, such as by y.astype(str)."
        )
    return [name, _SPELLINGS[name][0](label)]


def _plain(label: Any) -> Any:
    if isinstance(label, np.generic):
        return label.item()
    if hasattr(label, "to_pydatetime") and not label.nanosecond:
        return label.to_pydatetime()  # pandas holds times with a zone as its own type
    if hasattr(label, "to_pytimedelta") and not label.nanoseconds:
        return label.to_pytimedelta()
    return str.__str__(label) if isinstance(label, str) else label  # an enum's member, for one
