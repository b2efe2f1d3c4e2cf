"""Ways to divide rows into blocks, so that work on a large table needs little extra memory."""

from collections.abc import Iterator

import numpy as np

ALL = slice(None)
# A block of this size is large enough to hide the cost of a call, and small enough that the memory
# of its temporary arrays does not matter.
BLOCK_CELLS = 2**22


def fixed_slices(start: int, stop: int, length: int) -> Iterator[slice]:
    """Slices of `length` (or of 1, if that is 0) that cover a range: 0, 7, 3 give 0:3, 3:6, 6:7."""
    length = max(length, 1)
    return (slice(first, min(first + length, stop)) for first in range(start, stop, length))


def growing_slices(n_rows: int, longest: int) -> Iterator[slice]:
    """Slices 0:8, 8:80, 80:728, ... for a search that nearly always ends in the first few rows."""
    start = 0
    while start < n_rows:
        stop = min(start + max(min(8 * start + 8, longest), 1), n_rows)
        yield slice(start, stop)
        start = stop


def slices_by_entries(indptr: np.ndarray, entries: int) -> Iterator[slice]:
    """Slices of a CSR matrix's rows, each with at most `entries` entries and as many rows.

    A row with more entries gets a slice of its own. With a limit of 4, the indptr 0 2 4 9 10 gives
    the slices 0:2, 2:3 and 3:4.
    """
    start, n_rows = 0, len(indptr) - 1
    while start < n_rows:
        last_entry = min(int(indptr[start]) + entries, int(indptr[-1]))
        stop = indptr.searchsorted(indptr.dtype.type(last_entry), side="right") - 1
        stop = max(min(int(stop), start + entries), start + 1)
        yield slice(start, stop)
        start = stop


def bounded(span: slice, length: int) -> slice:
    """The same slice, with 0 <= start <= stop <= length."""
    start, stop, _ = span.indices(length)
    return slice(start, max(start, stop))
