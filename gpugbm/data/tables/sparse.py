"""SciPy and CuPy sparse matrices, in which an absent entry is zero."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpugbm.data.arrays import as_floats, expand_indptr, float_dtype, module_of
from gpugbm.data.blocks import ALL, bounded, slices_by_entries
from gpugbm.data.tables.base import Compressed, Table
from gpugbm_kernels.device import Array, Device, is_on_gpu, to_host

# Reading across the stored direction takes a pass over all entries, so a whole stripe is turned
# at once. The last two are kept, for threads that are not quite in step.
N_STRIPES = 8
KEPT_STRIPES = 2


class Lines(NamedTuple):
    """Compressed rows or columns on either device: sorted, with no duplicate and no zero."""

    indptr: Array
    indices: Array
    values: Array
    width: int  # of a line

    def part(self, lines: slice) -> "Lines":
        indptr = self.indptr[lines.start : lines.stop + 1].astype(np.int64)
        entries = slice(int(indptr[0]), int(indptr[-1]))
        return Lines(
            indptr - entries.start, self.indices[entries], self.values[entries], self.width
        )

    def expand_indptr(self) -> Array:
        return expand_indptr(self.indptr, len(self.indices))

    def turned(self, span: slice) -> "Lines":
        """The lines that cross these at some positions: columns if these are rows."""
        n_lines = len(self.indptr) - 1
        if not is_on_gpu(self.values):
            from scipy.sparse import csr_array

            matrix = csr_array((self.values, self.indices, self.indptr), (n_lines, self.width))
            if span.stop - span.start < self.width:
                matrix = matrix[:, span]
            turned = matrix.tocsc()
            return Lines(turned.indptr, turned.indices, turned.data, n_lines)
        cupy = module_of(self.values)
        entries = cupy.flatnonzero((self.indices >= span.start) & (self.indices < span.stop))
        entries = entries[cupy.argsort(self.indices[entries])]  # CuPy's sort is stable
        indptr = cupy.searchsorted(self.indices[entries], cupy.arange(span.start, span.stop + 1))
        lines = cupy.searchsorted(self.indptr, entries, side="right") - 1
        return Lines(indptr, lines.astype(np.int32), self.values[entries], n_lines)


class SparseTable(Table):
    is_sparse = True

    def __init__(self, lines: Lines, by_rows: bool) -> None:
        self._lines = lines
        self._by_rows = by_rows
        shape = (len(lines.indptr) - 1, lines.width)
        self.n_rows, self.n_columns = shape if by_rows else shape[::-1]
        self.on_gpu = is_on_gpu(lines.values)
        self.dtype = float_dtype(lines.values.dtype)
        self._stripes: deque[tuple[slice, Lines]] = deque(maxlen=KEPT_STRIPES)
        self._lock = threading.Lock()

    @property
    def n_entries(self) -> int:
        return len(self._lines.values)

    def csr(self, rows: slice) -> Compressed:
        return self._compressed(self._read(bounded(rows, self.n_rows), by_rows=True))

    def csc(self, columns: slice) -> Compressed:
        return self._compressed(self._read(bounded(columns, self.n_columns), by_rows=False))

    def dense(self, rows: slice, columns: slice) -> Array:
        return self._block(rows, columns, self.dtype)

    def column(self, position: int) -> Array:
        """In the matrix's own dtype, which keeps long ids apart."""
        return self._block(ALL, slice(position, position + 1), self._lines.values.dtype)[:, 0]

    def _block(self, rows: slice, columns: slice, dtype: np.dtype) -> Array:
        rows, columns = bounded(rows, self.n_rows), bounded(columns, self.n_columns)
        row_share = (rows.stop - rows.start) * self.n_columns
        column_share = (columns.stop - columns.start) * self.n_rows
        by_rows = self._by_rows if row_share == column_share else row_share < column_share
        along, across = (rows, columns) if by_rows else (columns, rows)
        lines = self._read(along, by_rows)
        xp = module_of(lines.values)
        block = xp.zeros((along.stop - along.start, across.stop - across.start), dtype)
        inside = (lines.indices >= across.start) & (lines.indices < across.stop)
        cells = lines.expand_indptr()[inside], lines.indices[inside] - across.start
        block[cells] = lines.values[inside]
        return block if by_rows else block.T

    def row_blocks(self, cells: int) -> Iterator[slice]:
        return slices_by_entries(self.entries_before_rows(), cells)

    def entries_before_rows(self) -> np.ndarray:
        if self._by_rows:
            return to_host(self._lines.indptr)
        counts = np.zeros(self.n_rows + 1, np.int64)
        for first in range(0, self.n_entries, step := max(2**22, self.n_rows)):
            rows = to_host(self._lines.indices[first : first + step])
            counts[1:] += np.bincount(rows, minlength=self.n_rows)
        return counts.cumsum()

    def on(self, device: Device) -> Table:
        return sparse_table_on(self, device)

    def _read(self, span: slice, by_rows: bool) -> Lines:
        if by_rows == self._by_rows:
            return self._lines.part(span)
        with self._lock:
            covered, lines = self._stripe(span)
        return lines.part(slice(span.start - covered.start, span.stop - covered.start))

    def _stripe(self, span: slice) -> tuple[slice, Lines]:
        for covered, lines in self._stripes:
            if covered.start <= span.start and span.stop <= covered.stop:
                return covered, lines
        width = self._lines.width
        step = max(-(-width // N_STRIPES), 1)
        # It overlaps the next stripe, to serve any span of this length that starts in it.
        start = span.start // step * step
        covered = slice(start, min(start + step + span.stop - span.start, width))
        lines = self._lines.turned(covered)
        if span.stop - span.start <= step:  # a wider one is too big to keep
            self._stripes.append((covered, lines))
        return covered, lines

    def _compressed(self, lines: Lines) -> Compressed:
        indices = lines.indices.astype(np.int32, copy=False)
        return lines.indptr, indices, as_floats(lines.values, self.dtype)


def from_columns(
    rows: list[np.ndarray], values: list[np.ndarray], n_rows: int, dtype: np.dtype
) -> SparseTable:
    """From the ascending rows, and the nonzero values, of each column's entries on the host."""
    indptr = np.cumsum([0, *map(len, rows)])
    indices = np.concatenate(rows, dtype=np.int32)
    entries = np.concatenate(values, dtype=dtype, casting="unsafe")
    return SparseTable(Lines(indptr, indices, entries, n_rows), by_rows=False)


def sparse_table_on(table: Table, device: Device) -> Table:
    indptr, indices, values = map(device.asarray, table.csr(ALL))
    return SparseTable(Lines(indptr, indices, values, table.n_columns), by_rows=True)
