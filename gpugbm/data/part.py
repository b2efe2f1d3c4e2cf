"""Rows as the user holds them."""

from dataclasses import dataclass
from typing import Any

PER_ROW = ("y", "sample_weight", "base_margin", "qid")  # the fields that go with X's rows


@dataclass(frozen=True)
class Part:
    """One partition's features and per-row values, unchecked. Local data is a single part."""

    X: Any
    y: Any
    sample_weight: Any = None
    base_margin: Any = None
    qid: Any = None
    # Its place among a Dask collection's partitions, which orders the rows and names it in errors.
    index: int | None = None
