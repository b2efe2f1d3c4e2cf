"""A rank's rows as bins, in the layout that the kernels grow trees on."""

from collections.abc import Sequence

import numpy as np

from gpugbm.data.arrays import expand_indptr
from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.tables.base import Table
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import NONE, BinnedMatrix

_LEAST_ROWS = 1024
_ALIGNMENT = 64  # a cache line, so that no row of a group straddles two


def bin_rows(tables: Sequence[Table], layout: BinLayout, device: Device) -> BinnedMatrix:
    """Bin the tables where they lie, a block at a time."""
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


def _block_cells(table: Table, device: Device) -> int:
    """Rows enough, however wide they are, to pay for fetching every column's edges."""
    cells = table.block_cells(device)
    return cells if table.is_sparse else min(max(cells, _LEAST_ROWS * table.n_columns), 8 * cells)


class _Binner:
    """Fills in the byte columns, and counts each row's entries in `entry_starts`."""

    def __init__(self, layout: BinLayout, n_rows: int, device: Device) -> None:
        xp, features = device.xp, layout.features
        self._device, self._xp = device, xp
        self._features, self._edges = device.asarray(features), device.asarray(layout.edges)
        self._byte_features = device.asarray(layout.byte_features)
        self._offset, self._column, self._shift, self._zero_bin = (
            device.asarray(features[name].copy())
            for name in ("offset", "column", "shift", "zero_bin")
        )
        self._with_entries = xp.flatnonzero(self._column == NONE).astype(np.int32)
        stored = features[layout.byte_features]
        self._shifts = np.unique(stored["shift"]).tolist()
        fields = stored["zero_bin"] << stored["shift"]
        zeros = np.bincount(stored["column"], fields, layout.byte_columns.size).astype(np.uint8)
        self._zero_row = device.asarray(zeros)
        n_groups, width = layout.byte_columns.shape
        self.bins = BinnedMatrix(
            by_row=_aligned_bytes((n_groups, n_rows, width), device),
            by_column=xp.zeros((layout.n_byte_columns, n_rows), np.uint8),
            columns=device.asarray(layout.byte_columns.ravel()),
            entry_starts=xp.zeros(n_rows + 1 if len(self._with_entries) else 0, np.int64),
            entries=xp.empty(0, np.uint32),
        )

    def add(self, table: Table, rows: slice, first: int) -> Array | None:
        """Bin a block, whose first row is the rank's row `first`. Returns its entries."""
        xp, n_rows = self._xp, rows.stop - rows.start
        if table.is_sparse:
            starts, features, values = map(self._device.asarray, table.csr(rows))
            at = expand_indptr(starts, len(values))
        else:
            block = self._device.asarray(table.dense(rows, slice(None)))
            self._device.bin_block(
                block, self._features, self._byte_features, self._edges, self.bins, first
            )
            if not len(self._with_entries):
                return None
            block = block.take(self._with_entries, axis=1)
            is_set = block.view(f"i{block.itemsize}") != 0  # as floats, a GPU may flush denormals
            at, places = divmod(xp.flatnonzero(is_set), block.shape[1])
            features, values = self._with_entries[places], block[at, places]
        bins = self._device.bin_values(values, features, self._features, self._edges)
        columns = self._column[features]
        if table.is_sparse:
            has_byte = columns != NONE
            self._write_bytes(first, n_rows, at[has_byte], features[has_byte], bins[has_byte])
        if not len(self._with_entries):
            return None
        kept = (columns == NONE) & (bins != self._zero_bin[features])
        counts = xp.diff(xp.searchsorted(at[kept], xp.arange(n_rows + 1)))
        self.bins.entry_starts[first + 1 : first + 1 + n_rows] = counts
        return (self._offset[features] + bins)[kept].astype(np.uint32)

    def _write_bytes(
        self, first: int, n_rows: int, at: Array, features: Array, bins: Array
    ) -> None:
        by_row = self.bins.by_row[:, first : first + n_rows]
        by_column = self.bins.by_column[:, first : first + n_rows]
        width = by_row.shape[2]
        by_row[...] = self._zero_row.reshape(-1, 1, width)
        by_column[...] = self._zero_row[: len(by_column), None]
        for shift in self._shifts:  # so that no byte is written twice at once
            chosen = self._shift[features] == shift if len(self._shifts) > 1 else slice(None)
            rows, columns = at[chosen], self._column[features[chosen]]
            changes = (bins[chosen] ^ self._zero_bin[features[chosen]]) << shift
            changed = by_column[columns, rows] ^ changes
            by_row[columns // width, rows, columns % width] = by_column[columns, rows] = changed


def _aligned_bytes(shape: tuple[int, int, int], device: Device) -> Array:
    size = shape[0] * shape[1] * shape[2]
    memory = device.xp.zeros(size + _ALIGNMENT, np.uint8)
    skipped = -memory.ctypes.data % _ALIGNMENT if isinstance(memory, np.ndarray) else 0
    return memory[skipped : skipped + size].reshape(shape)
