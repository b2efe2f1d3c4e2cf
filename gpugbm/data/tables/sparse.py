"""The table for a SciPy or CuPy sparse matrix. A cell without an entry is zero, and not missing.

Finding cuts reads by columns, while binning and prediction read by rows, so one of them goes
against the way in which the matrix is stored. That takes a pass over all entries, however little is
read, and converting the whole matrix would double its memory. So about an eighth of it, a window,
is converted at a time and kept for the reads that follow.
"""

import threading
from collections import deque
from collections.abc import Iterator

import numpy as np

from gpugbm.data.arrays import as_floats, float_dtype, module_of
from gpugbm.data.blocks import ALL, bounded, slices_by_entries
from gpugbm.data.sparse_matrix import CompressedMatrix
from gpugbm.data.tables.base import Compressed, Table
from gpugbm_kernels.device import Array, Device, is_on_gpu, to_host

_N_WINDOWS = 8
_KEPT_WINDOWS = 2  # more than one, for threads that are not quite in step


class SparseTable(Table):
    """Reads a matrix in either direction. `by_rows` says that it is stored as CSR, and not CSC."""

    is_sparse = True

    def __init__(self, matrix: CompressedMatrix, by_rows: bool) -> None:
        self._matrix = matrix
        self._by_rows = by_rows
        shape = (len(matrix.indptr) - 1, matrix.n_minor)
        self.n_rows, self.n_columns = shape if by_rows else shape[::-1]
        self.on_gpu = is_on_gpu(matrix.values)
        self.dtype = float_dtype(matrix.values.dtype)
        self._windows: deque[tuple[slice, CompressedMatrix]] = deque(maxlen=_KEPT_WINDOWS)
        self._lock = threading.Lock()

    @property
    def n_entries(self) -> int:
        return len(self._matrix.values)

    def csr(self, rows: slice) -> Compressed:
        return self._compressed(self._read(bounded(rows, self.n_rows), by_rows=True))

    def csc(self, columns: slice) -> Compressed:
        return self._compressed(self._read(bounded(columns, self.n_columns), by_rows=False))

    def dense(self, rows: slice, columns: slice) -> Array:
        return self._densify(rows, columns, self.dtype)

    def column(self, position: int) -> Array:
        """One whole column, dense and in the matrix's own dtype, as floats could merge long ids."""
        return self._densify(ALL, slice(position, position + 1), self._matrix.values.dtype)[:, 0]

    def whole(self, by_rows: bool) -> CompressedMatrix:
        """All entries in the matrix's own dtype, as CSR if `by_rows` and otherwise as CSC."""
        return self._read(slice(0, self.n_rows if by_rows else self.n_columns), by_rows)

    def _densify(self, rows: slice, columns: slice, dtype: np.dtype) -> Array:
        rows, columns = bounded(rows, self.n_rows), bounded(columns, self.n_columns)
        # Read the block's whole rows or its whole columns, whichever have fewer cells.
        row_cells = (rows.stop - rows.start) * self.n_columns
        column_cells = (columns.stop - columns.start) * self.n_rows
        by_rows = self._by_rows if row_cells == column_cells else row_cells < column_cells
        major, minor = (rows, columns) if by_rows else (columns, rows)
        matrix = self._read(major, by_rows)
        xp = module_of(matrix.values)
        block = xp.zeros((major.stop - major.start, minor.stop - minor.start), dtype)
        inside = (matrix.indices >= minor.start) & (matrix.indices < minor.stop)
        cells = matrix.major_indices()[inside], matrix.indices[inside] - minor.start
        block[cells] = matrix.values[inside]
        return block if by_rows else block.T

    def row_blocks(self, cells: int) -> Iterator[slice]:
        return slices_by_entries(self.row_indptr(), cells)

    def row_indptr(self) -> np.ndarray:
        """The indptr that the table has as CSR, on the host. This converts no entries."""
        if self._by_rows:
            return to_host(self._matrix.indptr)
        counts = np.zeros(self.n_rows + 1, np.int64)
        for first in range(0, self.n_entries, step := max(2**22, self.n_rows)):
            rows = to_host(self._matrix.indices[first : first + step])
            counts[1:] += np.bincount(rows, minlength=self.n_rows)
        return counts.cumsum()

    def on(self, device: Device) -> Table:
        return sparse_table_on(self, device)

    def _read(self, span: slice, by_rows: bool) -> CompressedMatrix:
        """Some rows as CSR if `by_rows`, and otherwise some columns as CSC."""
        if by_rows == self._by_rows:
            return self._matrix.major_slice(span)
        with self._lock:
            covered, matrix = self._window(span)
        return matrix.major_slice(slice(span.start - covered.start, span.stop - covered.start))

    def _window(self, span: slice) -> tuple[slice, CompressedMatrix]:
        """A window that covers a span of the minor axis: the slice that it covers, and its entries.

        A window overlaps the next one by the span's length, so it can serve any such span that
        starts in it. On an axis of 80, windows start every 10, and the span 18:22 gets the window
        10:24.
        """
        for covered, matrix in self._windows:
            if covered.start <= span.start and span.stop <= covered.stop:
                return covered, matrix
        n_minor = self._matrix.n_minor
        step = max(-(-n_minor // _N_WINDOWS), 1)
        start = span.start // step * step
        covered = slice(start, min(start + step + span.stop - span.start, n_minor))
        matrix = self._matrix.swap_axes(covered)
        if span.stop - span.start <= step:  # a wider one is too big to keep
            self._windows.append((covered, matrix))
        return covered, matrix

    def _compressed(self, matrix: CompressedMatrix) -> Compressed:
        indices = matrix.indices.astype(np.int32, copy=False)
        return matrix.indptr, indices, as_floats(matrix.values, self.dtype)


def sparse_table_of_columns(
    rows: list[np.ndarray], values: list[np.ndarray], n_rows: int, dtype: np.dtype
) -> SparseTable:
    """A table from each column's entries on the host: their ascending rows and nonzero values."""
    indptr = np.cumsum([0, *map(len, rows)])
    indices = np.concatenate(rows, dtype=np.int32)
    entries = np.concatenate(values, dtype=dtype, casting="unsafe")
    return SparseTable(CompressedMatrix(indptr, indices, entries, n_rows), by_rows=False)


def sparse_table_on(table: Table, device: Device) -> Table:
    """All entries of a sparse table, as CSR on a device. A stored one stays so for a CPU."""
    if table.is_stored and device.kind == "cpu":
        return table
    indptr, indices, values = map(device.asarray, table.csr(ALL))
    return SparseTable(CompressedMatrix(indptr, indices, values, table.n_columns), by_rows=True)
