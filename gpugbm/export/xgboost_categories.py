"""Which code each category has in XGBoost, and the table by which XGBoost finds it for a frame."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from gpugbm.limits import MAX_CATEGORIES

Values = Sequence[Any]  # one column's categories: all text, or all numbers

_INT64_CATEGORIES = 15  # XGBoost's code for the type
_SIGNED_ORDER = bytes(byte ^ 0x80 for byte in range(256))  # XGBoost compares text as signed bytes


def is_text(values: Values) -> bool:
    return all(isinstance(value, str) for value in values)


def is_storable(values: Values) -> bool:
    """XGBoost knows only text and integers."""
    return is_text(values) or _are_integers(values, range(-(2**63), 2**63))


def can_be_own_codes(values: Values) -> bool:
    """A split costs XGBoost a bit for each code up to the largest, so codes must stay small."""
    return _are_integers(values, range(MAX_CATEGORIES))


def in_code_order(values: Values) -> Values:
    """XGBoost takes a plain number for a code, so small integers are padded to equal theirs."""
    return tuple(range(values[-1] + 1)) if can_be_own_codes(values) else values


def category_table(columns: Sequence[Values]) -> dict[str, Any]:
    """What lets XGBoost match a frame's categories by value. A numeric column has none."""
    return {
        "enc": list(map(_encode, columns)),
        "feature_segments": _offsets(columns),
        "sorted_idx": np.array(
            [code for each in columns for code in _search_order(each)], np.int32
        ),
    }


def _are_integers(values: Values, allowed: range) -> bool:
    return all(isinstance(value, int) and value in allowed for value in values)


def _encode(values: Values) -> dict[str, Any]:
    if not is_text(values):
        return {"type": _INT64_CATEGORIES, "values": np.array(values, np.int64)}
    texts = list(map(_utf8, values))
    return {
        "offsets": _offsets(texts),
        "values": np.frombuffer(b"".join(texts), np.int8),
    }


def _offsets(items: Sequence[Sized]) -> np.ndarray:
    return np.cumsum([0, *map(len, items)] if items else [], dtype=np.int32)


def _search_order(values: Values) -> list[int]:
    keys = [_utf8(text).translate(_SIGNED_ORDER) for text in values] if is_text(values) else values
    return sorted(range(len(values)), key=keys.__getitem__)


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
