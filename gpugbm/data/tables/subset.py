"""Some rows of a table, picked block by block so that the table is never copied whole."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gpugbm.data.arrays import array_module
from gpugbm.data.blocks import BLOCK_CELLS, bounded, slices_by_entries
from gpugbm.data.tables.base import Compressed, Table
from gpugbm.data.tables.sparse import SparseTable, sparse_table_on
from gpugbm_kernels.device import Array, Device


def select_rows(table: Table, row_mask: np.ndarray) -> Table:
    """The rows that a boolean mask marks."""
    return (SparseSubset if isinstance(table, SparseTable) else Subset)(table, row_mask)


class Subset(Table):
    def __init__(self, table: Table, row_mask: np.ndarray) -> None:
        self._table = self.origin = table
        self._present = row_mask
        self._kept = np.flatnonzero(row_mask)
        self._xp = array_module(table.on_gpu)
        self.n_rows, self.n_columns = len(self._kept), table.n_columns
        self.on_gpu, self.dtype = table.on_gpu, table.dtype

    def as_given(self) -> Table:
        return select_rows(self._table.as_given(), self._present)

    def dense(self, rows: slice, columns: slice) -> Array:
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


class SparseSubset(Subset):
    _table: SparseTable
    is_sparse = True

    @cached_property
    def _entries_before_rows(self) -> np.ndarray:
        counts = np.diff(self._table.entries_before_rows())[self._kept]
        return np.append(0, counts.cumsum(dtype=np.int64))

    @cached_property
    def _renumbered(self) -> Array:
        """Each row's number in the subset, or -1."""
        numbers = np.where(self._present, self._present.cumsum() - 1, -1)
        return self._xp.asarray(numbers.astype(np.int32))

    @property
    def n_entries(self) -> int:
        return int(self._entries_before_rows[-1])

    def csr(self, rows: slice) -> Compressed:
        xp, rows = self._xp, bounded(rows, self.n_rows)
        kept = self._kept[rows]
        span = slice(int(kept[0]), int(kept[-1]) + 1) if len(kept) else slice(0, 0)
        old_indptr, indices, values = self._table.csr(span)
        before = self._entries_before_rows[rows.start : rows.stop + 1]
        indptr = xp.asarray(before - before[0])
        shifts = old_indptr[xp.asarray(kept - span.start)] - indptr[:-1]
        entries = xp.arange(int(before[-1] - before[0]))
        entries += shifts[xp.searchsorted(indptr, entries, side="right") - 1]
        return indptr, indices[entries], values[entries]

    def csc(self, columns: slice) -> Compressed:
        indptr, indices, values = self._table.csc(columns)
        indices = self._renumbered[indices]
        entries = self._xp.flatnonzero(indices >= 0)
        return self._xp.searchsorted(entries, indptr), indices[entries], values[entries]

    def row_blocks(self, cells: int) -> Iterator[slice]:
        return slices_by_entries(self._entries_before_rows, cells)

    def on(self, device: Device) -> Table:
        return sparse_table_on(self, device)
