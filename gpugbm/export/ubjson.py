"""Writes Universal Binary JSON, as XGBoost reads it.

A NumPy array goes in as its bytes. As JSON text, each number would become an object of some fifty
bytes in XGBoost's parser, and XGBoost's format has a number for each byte of each category.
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
