"""A table without its rows of weight zero. Rows are picked as blocks are read, to save a copy."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gpugbm.data.arrays import array_module
from gpugbm.data.blocks import BLOCK_CELLS, bounded, slices_by_entries
from gpugbm.data.tables.base import Compressed, Table
from gpugbm.data.tables.sparse import SparseTable, sparse_table_on
from gpugbm_kernels.device import Array, Device


def select_rows(table: Table, row_mask: np.ndarray) -> Table:
    """A view of the rows that a boolean host array marks."""
    return (SparseRowSubset if isinstance(table, SparseTable) else RowSubset)(table, row_mask)


class RowSubset(Table):
    """The rows of `table` that `row_mask` marks, numbered from 0."""

    def __init__(self, table: Table, row_mask: np.ndarray) -> None:
        self._table = self.base = table
        self._row_mask = row_mask
        self._kept = np.flatnonzero(row_mask)  # each row's number in the whole table
        self._xp = array_module(table.on_gpu)
        self.n_rows, self.n_columns = len(self._kept), table.n_columns
        self.on_gpu, self.dtype, self.is_stored = table.on_gpu, table.dtype, table.is_stored

    def as_given(self) -> Table:
        return select_rows(self._table.as_given(), self._row_mask)

    def dense(self, rows: slice, columns: slice) -> Array:
        """Read the whole table's rows in bounded spans, and pick the kept rows from each.

        Kept rows may lie far apart, so one span could be far larger than the block that is asked
        for. If the rows 1 2 5 9 are kept and a span may have 5 rows, the spans are 1:6 and 9:10.
        """
        kept = self._kept[rows]
        width = len(range(self.n_columns)[columns])
        block = self._xp.empty((len(kept), width), self.dtype)
        step = max(BLOCK_CELLS // max(width, 1), 1)
        done = 0
        while done < len(kept):
            first = int(kept[done])
            offsets = kept[done : kept.searchsorted(first + step)] - first
            span = self._table.dense(slice(first, first + int(offsets[-1]) + 1), columns)
            block[done : done + len(offsets)] = span[self._xp.asarray(offsets)]
            done += len(offsets)
        return block


class SparseRowSubset(RowSubset):
    """A subset of a sparse table, which can be read as entries too."""

    _table: SparseTable
    is_sparse = True

    @cached_property
    def _row_indptr(self) -> np.ndarray:
        """The subset's indptr as CSR: int64 [row + 1], on the host."""
        counts = np.diff(self._table.row_indptr())[self._kept]
        return np.append(0, counts.cumsum(dtype=np.int64))

    @cached_property
    def _renumbered(self) -> Array:
        """For each row of the whole table, its number in the subset, or -1 if it is left out."""
        numbers = np.where(self._row_mask, self._row_mask.cumsum() - 1, -1)
        return self._xp.asarray(numbers.astype(np.int32))

    @property
    def n_entries(self) -> int:
        return int(self._row_indptr[-1])

    def csr(self, rows: slice) -> Compressed:
        """Read the span of rows that holds these, and close the gaps that the other rows leave.

        the span's indptr               0 2 3 6     of which rows 0 and 2 are kept
        the new indptr                  0 2 5
        how far each kept row moves     0 1
        the entries to take             0 1 3 4 5
        """
        xp, rows = self._xp, bounded(rows, self.n_rows)
        kept = self._kept[rows]
        span = slice(int(kept[0]), int(kept[-1]) + 1) if len(kept) else slice(0, 0)
        old_indptr, indices, values = self._table.csr(span)
        before = self._row_indptr[rows.start : rows.stop + 1]
        indptr = xp.asarray(before - before[0])
        shifts = old_indptr[xp.asarray(kept - span.start)] - indptr[:-1]
        entries = xp.arange(int(before[-1] - before[0]))
        entries += shifts[xp.searchsorted(indptr, entries, side="right") - 1]
        return indptr, indices[entries], values[entries]

    def csc(self, columns: slice) -> Compressed:
        """Read the columns, drop the entries of rows that are left out, and renumber the others.

        indptr and rows     0 2 5     0  1 | 0  1  2     of which rows 0 and 2 are kept
        renumbered                    0 -1 | 0 -1  1
        the result          0 1 3     0    | 0     1
        """
        indptr, indices, values = self._table.csc(columns)
        indices = self._renumbered[indices]
        entries = self._xp.flatnonzero(indices >= 0)
        return self._xp.searchsorted(entries, indptr), indices[entries], values[entries]

    def row_blocks(self, cells: int) -> Iterator[slice]:
        return slices_by_entries(self._row_indptr, cells)

    def on(self, device: Device) -> Table:
        return sparse_table_on(self, device)
