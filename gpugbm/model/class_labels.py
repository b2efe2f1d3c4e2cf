"""Class labels as JSON and as text.

The model file must give back each label with its type, so `to_document` keeps the types. The
fingerprint must not depend on which container held the labels, so `by_value` drops them.
"""

import re
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np

from gpugbm.checks import require
from gpugbm.model import scalars

_DTYPES = re.compile(r"str|bytes|object|bool|u?int(8|16|32|64)|float(16|32|64)")
_UNSIZED_DTYPES = {"U": "str", "S": "bytes", "O": "object", "T": "object"}


def to_document(classes: np.ndarray) -> dict[str, Any]:
    """The labels as JSON values: {"dtype": "int64", "labels": [0, 1]}."""
    try:
        labels = list(map(scalars.encode, classes))
    except TypeError as error:
        raise TypeError(
            f"The class label {error} Convert y to one of those, such as by y.astype(str)."
        ) from None
    return {"dtype": _UNSIZED_DTYPES.get(classes.dtype.kind, classes.dtype.name), "labels": labels}


def check_storable(classes: np.ndarray | None) -> None:
    """Raise TypeError for a label that cannot be saved, so that a fit fails before it trains."""
    if classes is not None:
        to_document(classes)


def from_document(document: dict[str, Any]) -> np.ndarray:
    """Undo `to_document`. Raise ValueError if the dtype would change a label."""
    dtype, labels = document["dtype"], document["labels"]
    is_known = _DTYPES.fullmatch(dtype) or scalars.NUMPY_TIME.fullmatch(dtype)
    require(is_known, f"class labels cannot have the dtype {dtype!r}")
    classes = np.array(list(map(scalars.decode, labels)), dtype)
    require(to_document(classes)["labels"] == labels, "the class labels do not fit their dtype")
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
    label = scalars.to_builtin(label)
    is_whole = isinstance(label, bool) or (isinstance(label, float) and label.is_integer())
    return " ".join(scalars.to_text(int(label) if is_whole else label))
