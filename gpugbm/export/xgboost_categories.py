"""Which code each category has in XGBoost, and the table by which XGBoost finds it.

XGBoost's splits list codes, as ours do. Given a frame's categorical column, it finds each value's
code in a table that the model stores. Given plain numbers, it takes them for the codes.
"""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from gpugbm.limits import MAX_CATEGORIES

Categories = Sequence[Any]  # one column's categories: all text, or all numbers

_INT64_CATEGORIES = 15  # XGBoost's number for this type of categories
# XGBoost compares text as signed bytes. Flipping each top bit makes Python's order the same.
_SIGNED_ORDER = bytes(byte ^ 0x80 for byte in range(256))


def is_text(values: Categories) -> bool:
    return all(isinstance(value, str) for value in values)


def is_storable(values: Categories) -> bool:
    """Whether XGBoost's table can hold these categories. It takes only text and int64."""
    return is_text(values) or _are_integers(values, range(-(2**63), 2**63))


def can_be_own_codes(values: Categories) -> bool:
    """Whether the categories are integers that are small enough to serve as XGBoost's codes.

    A split costs XGBoost a bit for each code up to the largest, so codes must stay small.
    """
    return _are_integers(values, range(MAX_CATEGORIES))


def in_code_order(values: Categories) -> Categories:
    """A column's categories, listed so that each one's position is its XGBoost code.

    Small integers are padded until each is its own code: (2, 5) becomes (0, 1, 2, 3, 4, 5). XGBoost
    then reads the column correctly both as a categorical and as plain numbers.
    """
    return tuple(range(max(values) + 1)) if can_be_own_codes(values) else values


def category_table(columns: Sequence[Categories]) -> dict[str, Any]:
    """The "cats" entry of XGBoost's model, from each column's categories in the order of codes.

    A numeric column has no categories. For the columns ("b", "a"), () and (5,), the entry has:

        enc                each column's values, as `_encode` stores them
        feature_segments   [0, 2, 2, 3]: where each column's part of `sorted_idx` starts and ends
        sorted_idx         [1, 0, 0]: each column's codes in the order of their values
    """
    return {
        "enc": list(map(_encode, columns)),
        "feature_segments": _offsets(columns),
        "sorted_idx": np.array(
            [code for each in columns for code in _search_order(each)], np.int32
        ),
    }


def _are_integers(values: Categories, allowed: range) -> bool:
    return all(isinstance(value, int) and value in allowed for value in values)


def _encode(values: Categories) -> dict[str, Any]:
    """Store text as Arrow does: ("a", "bc") has the bytes "abc" and the offsets [0, 1, 3]."""
    if not is_text(values):
        return {"type": _INT64_CATEGORIES, "values": np.array(values, np.int64)}
    texts = list(map(_utf8, values))
    return {
        "offsets": _offsets(texts),
        "values": np.frombuffer(b"".join(texts), np.int8),
    }


def _offsets(items: Sequence[Sized]) -> np.ndarray:
    """Where each item starts if they lie end to end, and where the last ends; empty for none."""
    return np.cumsum([0, *map(len, items)] if items else [], dtype=np.int32)


def _search_order(values: Categories) -> list[int]:
    """The codes in the order of their values, in which XGBoost makes a binary search."""
    keys = [_utf8(text).translate(_SIGNED_ORDER) for text in values] if is_text(values) else values
    return sorted(range(len(values)), key=keys.__getitem__)


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
