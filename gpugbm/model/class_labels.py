"""Class labels as text, in two ways.

The model file must give back each label with its type, so `to_document` keeps the types. The
fingerprint must not depend on which container held the labels, so `by_value` drops them.
"""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

import numpy as np

_SIZED_DTYPES = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|(datetime|timedelta)64\[\w+\]")
_UNSIZED_DTYPES = {"U": "str", "S": "bytes", "O": "object", "T": "object"}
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


def to_document(classes: np.ndarray) -> dict[str, Any]:
    """The labels as JSON values: {"dtype": "int64", "labels": [["int", "0"], ["int", "1"]]}."""
    labels = classes.astype(np.int64) if classes.dtype.kind in "mM" else classes
    return {
        "dtype": _UNSIZED_DTYPES.get(classes.dtype.kind, classes.dtype.name),
        "labels": list(map(_to_text, labels)),
    }


def check_storable(classes: np.ndarray | None) -> None:
    """Raise TypeError for a label that cannot be saved, so that a fit fails before it trains."""
    if classes is not None:
        to_document(classes)


def from_document(document: dict[str, Any]) -> np.ndarray:
    """Undo `to_document`. Raise ValueError if the dtype would change a label."""
    dtype = document["dtype"]
    if dtype not in _UNSIZED_DTYPES.values() and not _SIZED_DTYPES.fullmatch(dtype):
        raise ValueError(f"class labels cannot have the dtype {dtype!r}")
    classes = np.array([_CONVERTERS[name][1](text) for name, text in document["labels"]], dtype)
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
    label = _to_builtin(label)
    is_whole = isinstance(label, bool) or (isinstance(label, float) and label.is_integer())
    return " ".join(_to_text(int(label) if is_whole else label))


def _to_text(label: Any) -> list[str]:
    """[the name of the label's type, its value as text]."""
    name = type(label := _to_builtin(label)).__name__
    if name not in _CONVERTERS:
        raise TypeError(
            f"The class label {label!r} cannot be stored: its type is {name}, and not one of "
            f"{', '.join(_CONVERTERS)}. Convert y to one of those, such as by y.astype(str)."
        )
    return [name, _CONVERTERS[name][0](label)]


def _to_builtin(label: Any) -> Any:
    """A NumPy or pandas scalar as the equal value of a built-in type, where there is one."""
    if isinstance(label, np.generic):
        return label.item()
    if hasattr(label, "to_pydatetime") and not label.nanosecond:
        return label.to_pydatetime()  # pandas gives times with a zone as its own `Timestamp`.
    if hasattr(label, "to_pytimedelta") and not label.nanoseconds:
        return label.to_pytimedelta()
    return str.__str__(label) if isinstance(label, str) else label  # such as an enum's member
