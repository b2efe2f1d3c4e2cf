"""Turns a rank's tables into the `BinnedMatrix` that the kernels grow trees on.

`bin_layout.py` has decided which features go into byte columns, fine columns and entries. That is
independent of whether a table is dense or sparse, so either kind of table may fill all three.
"""

from collections.abc import Sequence

import numpy as np

from gpugbm.data.arrays import expand_indptr
from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.tables.base import Table
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import NONE, BinnedMatrix

_LEAST_ROWS = 1024  # of a dense block; see `_block_cells`
_ALIGNMENT = 64  # a cache line, so that no row of a group straddles two


def bin_rows(tables: Sequence[Table], layout: BinLayout, device: Device) -> BinnedMatrix:
    """Bin the tables' rows in order, a block at a time, so that no table is copied whole."""
    firsts = np.cumsum([0, *(table.n_rows for table in tables)]).tolist()
    binner = _Binner(layout, firsts[-1], device)
    blocks = [
        (table, rows, first + rows.start)
        for table, first in zip(tables, firsts, strict=False)
        for rows in table.row_blocks(_block_cells(table, device))
    ]
    entries = device.map(lambda block: binner.add(*block), blocks)
    bins, xp = binner.bins, device.xp
    if not len(bins.entry_starts):
        return bins
    return bins._replace(
        entry_starts=xp.cumsum(bins.entry_starts), entries=xp.concatenate([bins.entries, *entries])
    )


def move_bins(bins: BinnedMatrix, device: Device) -> BinnedMatrix:
    """A copy of the other device's bins on this one."""
    by_row = _aligned_bytes(bins.by_row.shape, device)
    for group, rows in enumerate(bins.by_row):  # one at a time, as each passes through a temporary
        by_row[group] = device.asarray(rows)
    return BinnedMatrix(by_row, *map(device.asarray, bins[1:]))


def _block_cells(table: Table, device: Device) -> int:
    """A block's size. A wide table gets larger ones, as each block fetches all features' edges."""
    cells = table.block_cells(device)
    return cells if table.is_sparse else min(max(cells, _LEAST_ROWS * table.n_columns), 8 * cells)


class _Binner:
    """Bins blocks of rows into `bins`. Threads may add different blocks at the same time.

    Columns are written in place. A block's entries have no known position until all earlier
    blocks are done, so they are returned, and `entry_starts[row + 1]` only counts them. `bin_rows`
    then joins the entries, and sums the counts up: 0 2 0 1 becomes 0 2 2 3.
    """

    def __init__(self, layout: BinLayout, n_rows: int, device: Device) -> None:
        xp, features = device.xp, layout.features
        self._device, self._xp = device, xp
        self._features, self._edges = device.asarray(features), device.asarray(layout.edges)
        self._byte_features = device.asarray(layout.byte_features)
        self._offset, self._byte_column, self._fine_column, self._shift, self._zero_bin = (
            device.asarray(features[name].copy())
            for name in ("offset", "byte_column", "fine_column", "shift", "zero_bin")
        )
        self._fine_features = device.asarray(layout.fine_columns["feature"].copy())
        self._has_entries = device.asarray(layout.has_entries)
        self._with_entries = device.asarray(np.flatnonzero(layout.has_entries).astype(np.int32))
        stored = features[layout.byte_features]
        self._shifts = np.unique(stored["shift"]).tolist()
        # The bytes of a row whose values are all zero: uint8 [byte column], with the padding.
        fields = stored["zero_bin"] << stored["shift"]
        zeros = np.bincount(stored["byte_column"], fields, layout.byte_columns.size).astype(
            np.uint8
        )
        self._zero_row = device.asarray(zeros)
        n_groups, width = layout.byte_columns.shape
        self.bins = BinnedMatrix(
            by_row=_aligned_bytes((n_groups, n_rows, width), device),
            by_column=xp.zeros((layout.n_byte_columns, n_rows), np.uint8),
            columns=device.asarray(layout.byte_columns.ravel()),
            fine=xp.empty((n_rows, len(layout.fine_columns)), np.uint16),
            fine_columns=device.asarray(layout.fine_columns),
            entry_starts=xp.zeros(n_rows + 1 if len(self._with_entries) else 0, np.int64),
            entries=xp.empty(0, np.uint32),
        )

    def add(self, table: Table, rows: slice, first: int) -> Array | None:
        """Bin some of a table's rows, of which the first is this rank's row `first`.

        Returns their entries, uint32 [entry], or None if no feature is stored as entries.
        """
        xp, n_rows = self._xp, rows.stop - rows.start
        if table.is_sparse:
            starts, features, values = map(self._device.asarray, table.csr(rows))
            entry_rows = expand_indptr(starts, len(values))
        else:
            block = self._device.asarray(table.dense(rows, slice(None)))
            self._device.bin_block(
                block, self._features, self._byte_features, self._edges, self.bins, first
            )
            if len(self._fine_features):
                self._write_dense_fine(first, block.take(self._fine_features, axis=1))
            if not len(self._with_entries):
                return None
            block = block.take(self._with_entries, axis=1)
            # Compared as integers, since a GPU may take a denormal float for zero.
            is_set = block.view(f"i{block.itemsize}") != 0
            entry_rows, which = divmod(xp.flatnonzero(is_set), block.shape[1])
            features, values = self._with_entries[which], block[entry_rows, which]

        # What is left are single values, each with its row in the block and its feature.
        bins = self._device.bin_values(values, features, self._features, self._edges)
        if table.is_sparse:
            has_byte = self._byte_column[features] != NONE
            self._write_sparse_bytes(
                first, n_rows, entry_rows[has_byte], features[has_byte], bins[has_byte]
            )
            if len(self._fine_features):
                self._write_sparse_fine(first, n_rows, entry_rows, features, bins)
        if not len(self._with_entries):
            return None
        kept = self._has_entries[features] & (bins != self._zero_bin[features])
        counts = xp.diff(xp.searchsorted(entry_rows[kept], xp.arange(n_rows + 1)))
        self.bins.entry_starts[first + 1 : first + 1 + n_rows] = counts
        return (self._offset[features] + bins)[kept].astype(np.uint32)

    def _write_dense_fine(self, first: int, values: Array) -> None:
        """`values` is a dense block's [row, fine column]."""
        features = self._xp.tile(self._fine_features, len(values))
        bins = self._device.bin_values(values.ravel(), features, self._features, self._edges)
        self.bins.fine[first : first + len(values)] = bins.reshape(values.shape)

    def _write_sparse_fine(
        self, first: int, n_rows: int, entry_rows: Array, features: Array, bins: Array
    ) -> None:
        fine, columns = self.bins.fine[first : first + n_rows], self._fine_column[features]
        fine[...] = self._zero_bin[self._fine_features]
        is_fine = columns != NONE
        fine[entry_rows[is_fine], columns[is_fine]] = bins[is_fine]

    def _write_sparse_bytes(
        self, first: int, n_rows: int, entry_rows: Array, features: Array, bins: Array
    ) -> None:
        """Write a sparse block's byte columns: first as if all were zero, then the stored values.

        An exclusive or replaces one field and leaves the rest of its byte. For a field at shift 4
        whose zero is in bin 1, the bin 3 is written as 00_01_00_10 ^ ((3 ^ 1) << 4) = 00_11_00_10.
        """
        by_row = self.bins.by_row[:, first : first + n_rows]
        by_column = self.bins.by_column[:, first : first + n_rows]
        width = by_row.shape[2]
        by_row[...] = self._zero_row.reshape(-1, 1, width)
        by_column[...] = self._zero_row[: len(by_column), None]
        for shift in self._shifts:  # one field at a time, so that no byte is written twice at once
            chosen = self._shift[features] == shift if len(self._shifts) > 1 else slice(None)
            rows, byte_columns = entry_rows[chosen], self._byte_column[features[chosen]]
            changes = (bins[chosen] ^ self._zero_bin[features[chosen]]) << shift
            changed = by_column[byte_columns, rows] ^ changes
            by_column[byte_columns, rows] = changed
            by_row[byte_columns // width, rows, byte_columns % width] = changed


def _aligned_bytes(shape: tuple[int, int, int], device: Device) -> Array:
    """Zeroed uint8 memory that starts on a cache line. A GPU's allocations always do."""
    size = shape[0] * shape[1] * shape[2]
    memory = device.xp.zeros(size + _ALIGNMENT, np.uint8)
    skipped = -memory.ctypes.data % _ALIGNMENT if isinstance(memory, np.ndarray) else 0
    return memory[skipped : skipped + size].reshape(shape)
