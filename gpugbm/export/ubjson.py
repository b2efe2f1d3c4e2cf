"""Writes Universal Binary JSON (UBJSON), as XGBoost reads it.

It is used in place of JSON text to save memory. XGBoost's format has a number for each byte of each
category, and its parser makes each number in a text an object of some fifty bytes. In UBJSON, a
NumPy array goes in as its bytes.

A value starts with a marker for its type. "#" precedes a list's length, and "$" the type of all its
items. Numbers are big-endian.
"""

import struct
from typing import Any

import numpy as np

_MARKERS = {"int8": b"i", "uint8": b"U", "int32": b"l", "int64": b"L", "float32": b"d"}


def dumps(document: dict[str, Any]) -> bytearray:
    """Encode nested dicts, lists, strings, integers and one-dimensional arrays."""
    out = bytearray()
    _write(document, out)
    return out


def _write(value: Any, out: bytearray) -> None:
    if isinstance(value, dict):
        out += b"{"
        for key, item in value.items():
            out += _text(key)
            _write(item, out)
        out += b"}"
    elif isinstance(value, list):
        out += b"[#" + _integer(len(value))
        for item in value:
            _write(item, out)
    elif isinstance(value, np.ndarray):
        out += b"[$" + _MARKERS[value.dtype.name] + b"#" + _integer(len(value))
        out += np.ascontiguousarray(value, value.dtype.newbyteorder(">")).data
    elif isinstance(value, str):
        out += b"S" + _text(value)
    else:
        out += _integer(value)


def _integer(value: int) -> bytes:
    return struct.pack(">cq", _MARKERS["int64"], value)


def _text(text: str) -> bytes:
    encoded = text.encode()
    return _integer(len(encoded)) + encoded
