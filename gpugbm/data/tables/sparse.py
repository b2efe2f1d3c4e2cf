"""SciPy and CuPy sparse matrices, in which an absent entry is zero."""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpugbm.data.columns.base import complex_data
from gpugbm.data.counting import line_of_entries
from gpugbm.data.floats import REAL, as_floats, float_dtype, module_of
from gpugbm.data.tables.base import ALL, Compressed, Table, bounded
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

    def line_of_entries(self) -> Array:
        return line_of_entries(self.indptr, len(self.indices))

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
        cells = lines.line_of_entries()[inside], lines.indices[inside] - across.start
        block[cells] = lines.values[inside]
        return block if by_rows else block.T

    def row_blocks(self, cells: int) -> Iterator[slice]:
        return balanced_blocks(self.entries_before_rows(), cells)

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


def balanced_blocks(entries_before: np.ndarray, entries: int) -> Iterator[slice]:
    """Slices of rows that have at most so many entries and rows, unless one row has more."""
    start, n_rows = 0, len(entries_before) - 1
    while start < n_rows:
        last_entry = min(int(entries_before[start]) + entries, int(entries_before[-1]))
        stop = entries_before.searchsorted(entries_before.dtype.type(last_entry), side="right") - 1
        stop = max(min(int(stop), start + entries), start + 1)
        yield slice(start, stop)
        start = stop


def is_sparse(X: Any) -> bool:
    modules = (sys.modules.get(name) for name in ("scipy.sparse", "cupyx.scipy.sparse"))
    return any(module and module.issparse(X) for module in modules)


def open_sparse(X: Any) -> SparseTable:
    """Shares the user's arrays if they are in canonical form, and never writes to them."""
    if X.dtype.kind not in REAL:
        raise complex_data()
    if not is_on_gpu(getattr(X, "data", None)):
        return SparseTable(*_host_lines(X))
    if X.format in ("csr", "csc", "coo") and (found := _gpu_lines(X)):
        return SparseTable(*found)
    # Duplicates are added up by the host, whose order of addition is fixed.
    lines, by_rows = _host_lines(X.get())
    indptr, indices, values = map(module_of(X.data).asarray, lines[:3])
    return SparseTable(Lines(indptr, indices, values, lines.width), by_rows)


def _host_lines(X: Any) -> tuple[Lines, bool]:
    from scipy import sparse

    by_rows = X.format != "csc"
    if X.format == "coo":
        # The new object checks its indices. Marked canonical, it converts without sorting.
        X = sparse.coo_array((X.data, (X.row, X.col)), X.shape)
        X.has_canonical_format = True
    X = X.tocsr() if by_rows else X
    # A new object, as SciPy caches flags on a matrix. Columns are the rows of the transpose.
    matrix = sparse.csr_array((X.data, X.indices, X.indptr), X.shape if by_rows else X.shape[::-1])
    del X
    matrix.check_format(full_check=True)
    if not (matrix.has_canonical_format and matrix.data.all()):
        # Turning sorts stably, so that duplicates add up in the order that `toarray` uses.
        matrix, by_rows = matrix.tocsc().T, not by_rows
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return Lines(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1]), by_rows


def _gpu_lines(X: Any) -> tuple[Lines, bool] | None:
    """None if there are duplicates."""
    cupy = module_of(X.data)
    by_rows = X.format != "csc"
    n_lines, width = X.shape if by_rows else X.shape[::-1]
    if X.format == "coo":
        lines, indices, values = X.row.astype(np.int64), X.col, X.data
    else:
        stored = Lines(X.indptr, X.indices, X.data, width).part(slice(0, n_lines))
        lines, indices, values = stored.line_of_entries(), stored.indices, stored.values
    if ((indices < 0) | (indices >= width) | (lines < 0) | (lines >= n_lines)).any():
        raise ValueError("The sparse matrix has an index that lies outside its shape.")
    cells = lines
    cells *= width
    cells += indices
    if not (cells[1:] > cells[:-1]).all():
        order = cupy.argsort(cells)
        cells, indices, values = cells[order], indices[order], values[order]
        if (cells[1:] == cells[:-1]).any():
            return None
    nonzero = as_floats(values) != 0
    if not nonzero.all():
        cells, indices, values = cells[nonzero], indices[nonzero], values[nonzero]
    indptr = cupy.searchsorted(cells, cupy.arange(n_lines + 1) * width)
    return Lines(indptr, indices, values, width), by_rows
