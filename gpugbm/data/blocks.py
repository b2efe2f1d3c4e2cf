"""Blocks."""

from collections.abc import Iterator

import numpy as np

ALL = slice(None)
# Long enough to hide the cost of a call, short enough that a block's temporaries do not count.
BLOCK_CELLS = 2**22


def fixed_slices(start: int, stop: int, length: int) -> Iterator[slice]:
    """Consecutive slices of a length (at least one) that cover a range."""
    length = max(length, 1)
    return (slice(first, min(first + length, stop)) for first in range(start, stop, length))


def growing_slices(n_rows: int, longest: int) -> Iterator[slice]:
    """For a search that nearly always ends in the first few rows."""
    start = 0
    while start < n_rows:
        stop = min(start + max(min(8 * start + 8, longest), 1), n_rows)
        yield slice(start, stop)
        start = stop


def slices_by_entries(entries_before: np.ndarray, entries: int) -> Iterator[slice]:
    """Slices of rows that have at most so many entries and rows, unless one row has more."""
    start, n_rows = 0, len(entries_before) - 1
    while start < n_rows:
        last_entry = min(int(entries_before[start]) + entries, int(entries_before[-1]))
        stop = entries_before.searchsorted(entries_before.dtype.type(last_entry), side="right") - 1
        stop = max(min(int(stop), start + entries), start + 1)
        yield slice(start, stop)
        start = stop


def bounded(span: slice, length: int) -> slice:
    """The same slice, with 0 <= start <= stop <= length."""
    start, stop, _ = span.indices(length)
    return slice(start, max(start, stop))
