"""Class labels as text: exactly, for the model file, and by value, for the fingerprint."""

import datetime
import decimal
import numbers
import re
import uuid
import zoneinfo
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

_DTYPES = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|(datetime|timedelta)64\[\d*\w+\]")
_UNSIZED_DTYPES = {"U": "str", "S": "bytes", "O": "object", "T": "object"}
_ATTOSECONDS = {
    unit: 10 ** (3 * power) for power, unit in enumerate(("as", "fs", "ps", "ns", "us", "ms", "s"))
} | {"m": 60 * 10**18, "h": 3600 * 10**18, "D": 86400 * 10**18, "W": 604800 * 10**18}


def _spell_moment(moment: datetime.datetime) -> str:
    """RFC 9557: ISO 8601, then the zone's name in brackets if it has one."""
    zone = getattr(moment.tzinfo, "key", None)
    return moment.isoformat() + (f"[{zone}]" if zone else "")


def _parse_moment(text: str, parse: Callable[[str], Any] = datetime.datetime.fromisoformat) -> Any:
    moment, _, zone = text.removesuffix("]").partition("[")
    return parse(moment).astimezone(zoneinfo.ZoneInfo(zone)) if zone else parse(moment)


def _parse_timestamp(text: str) -> Any:
    import pandas

    return _parse_moment(text, pandas.Timestamp)


_MICROSECOND = datetime.timedelta(microseconds=1)
# Name in the file -> (type, to text, from text). Subclasses come before their bases.
_TYPES: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "bool": (bool, str, {"False": False, "True": True}.__getitem__),
    "int": (int, int.__repr__, int),
    "float": (float, float.__repr__, float),
    "str": (str, str.__str__, str),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "datetime": (datetime.datetime, _spell_moment, _parse_moment),
    "timestamp": (datetime.datetime, _spell_moment, _parse_timestamp),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda span: str(span // _MICROSECOND),
        lambda text: int(text) * _MICROSECOND,
    ),
}


def _spell(label: Any) -> list[str]:
    if isinstance(label, np.generic):
        label = label.item()
    for name, (kind, to_text, _) in _TYPES.items():
        if isinstance(label, kind):
            return ["timestamp" if hasattr(label, "to_pydatetime") else name, to_text(label)]
    raise TypeError(
        f"The class label {label!r} cannot be stored, as it is a {type(label).__name__}. "
        "Use text, bytes, numbers, booleans, dates or times as labels."
    )


def to_document(classes: np.ndarray) -> dict[str, Any]:
    labels = classes.astype(np.int64) if classes.dtype.kind in "mM" else classes
    return {
        "dtype": _UNSIZED_DTYPES.get(classes.dtype.kind, classes.dtype.name),
        "labels": [_spell(label) for label in labels.tolist()],
    }


def from_document(document: dict[str, Any]) -> np.ndarray:
    dtype = document["dtype"]
    if dtype not in _UNSIZED_DTYPES.values() and not _DTYPES.fullmatch(dtype):
        raise ValueError(f"class labels cannot have the dtype {dtype!r}")
    classes = np.array([_TYPES[name][2](text) for name, text in document["labels"]], dtype)
    if to_document(classes) != document:
        raise ValueError("the class labels do not fit their dtype")
    return classes


def by_value(label: Any) -> str:
    """Text that is the same for equal labels, whatever their type: 1, 1.0 and True give one."""
    if isinstance(label, datetime.date | datetime.timedelta):
        label = _numpy_time(label)
    if isinstance(label, np.datetime64 | np.timedelta64):
        if np.datetime_data(label.dtype)[0] not in _ATTOSECONDS:  # months or years
            label = label.astype(f"{label.dtype.char}8[s]")
        unit, multiple = np.datetime_data(label.dtype)
        return f"{label.dtype.char} {int(label.astype(np.int64)) * multiple * _ATTOSECONDS[unit]}"
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, numbers.Real | decimal.Decimal):
        return f"number {float(label) if abs(label) == np.inf else Fraction(label)}"  # type: ignore[arg-type]
    return " ".join(_spell(label))


def _numpy_time(label: Any) -> np.datetime64 | np.timedelta64:
    if hasattr(label, "to_numpy"):  # pandas, with its nanoseconds
        return label.to_numpy()
    if isinstance(label, datetime.timedelta):
        return np.timedelta64(label)
    if getattr(label, "tzinfo", None):
        label = label.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(label)
