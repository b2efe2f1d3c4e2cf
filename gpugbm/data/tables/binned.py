"""Binned rows, read back as a table, so that trees can be applied once the raw features are gone.

Each bin reads as one value that lies in it. A tree that was grown on these bins has only cuts for
thresholds, and so sends that value where it would send the row's own:

    cuts                -1.5     2.5
    bins             0        1       2      3 (missing)
    values read     -inf     0.0     2.5     NaN

The value is the bin's lower edge, or a category's code. The bin that holds zero reads as zero, so
that sparse rows stay sparse.
"""

from collections.abc import Iterator

import numpy as np

from gpugbm.data.arrays import FLOAT64
from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.blocks import bounded, fixed_slices
from gpugbm.data.tables.base import Compressed, Table
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import BYTE_BINS, NONE, BinnedMatrix

# Rows are read as sparse if the table has this many times more cells than stored values.
_SPARSE_RATIO = 8
# This keeps a block, with its temporaries, too small to matter to the estimate of a fit's memory.
_MOST_BLOCK_CELLS = 1 << 21


class BinnedTable(Table):
    """Its columns are only the `wanted` features, which are ascending, so no others are decoded."""

    dtype = FLOAT64

    def __init__(
        self, layout: BinLayout, bins: BinnedMatrix, wanted: np.ndarray, device: Device
    ) -> None:
        self._bins, self._xp = bins, device.xp
        self.n_rows, self.n_columns = bins.by_column.shape[1], len(wanted)
        self.on_gpu = device.kind == "cuda"
        features, values = layout.features[wanted], [_bin_values(layout, one) for one in wanted]

        # A feature that is stored in a column gets a table with its value for each value of a cell.
        in_bytes = np.flatnonzero(features["byte_column"] != NONE)
        in_fine = np.flatnonzero(features["fine_column"] != NONE)
        tables = [values[one].take(_bins_by_byte(features[one]), mode="clip") for one in in_bytes]
        tables += [values[one] for one in in_fine]
        self._in_columns = device.asarray(np.append(in_bytes, in_fine))
        self._by_cell = device.asarray(np.concatenate([[], *tables]))
        self._table_starts = device.asarray(np.cumsum([0, *map(len, tables)])[:-1, None])
        self._byte_columns = device.asarray(features["byte_column"][in_bytes])
        self._fine_columns = device.asarray(features["fine_column"][in_fine])

        # An entry is a bin's position in a histogram, so the wanted bins are listed by position.
        # The last item is a position that no entry has, which gives every search something to find.
        with_entries = np.flatnonzero(layout.has_entries[wanted])
        sizes = features["size"][with_entries]
        positions = [features["offset"][one] + np.arange(len(values[one])) for one in with_entries]
        self._positions, self._columns, self._values = (
            device.asarray(np.concatenate([*arrays, [last]]))
            for arrays, last in [
                (positions, layout.n_bins),
                ([np.repeat(with_entries, sizes)], 0),
                ([values[column] for column in with_entries], 0.0),
            ]
        )
        entries_per_row = len(bins.entries) // max(self.n_rows, 1) if len(with_entries) else 0
        self._stored_per_row = len(tables) + entries_per_row + 1
        self.is_sparse = self._stored_per_row * _SPARSE_RATIO < self.n_columns

    def block_cells(self, device: Device) -> int:
        return min(super().block_cells(device), _MOST_BLOCK_CELLS)

    def row_blocks(self, cells: int) -> Iterator[slice]:
        width = self._stored_per_row + (0 if self.is_sparse else self.n_columns)
        return fixed_slices(0, self.n_rows, cells // width)

    def dense(self, rows: slice, columns: slice) -> Array:
        rows = bounded(rows, self.n_rows)
        by_column = self._decode_columns(rows)
        if len(self._byte_columns) < self.n_columns:
            decoded = by_column
            by_column = self._xp.zeros((self.n_columns, rows.stop - rows.start))
            by_column[self._in_columns] = decoded
            entry_rows, entry_columns, values = self._decode_entries(rows)
            by_column[entry_columns, entry_rows] = values
        return by_column[columns].T

    def csr(self, rows: slice) -> Compressed:
        xp, rows = self._xp, bounded(rows, self.n_rows)
        decoded = self._decode_columns(rows)
        which, cell_rows = xp.nonzero(decoded)
        from_columns = cell_rows, self._in_columns[which], decoded[which, cell_rows]
        entry_rows, columns, values = map(
            xp.concatenate, zip(from_columns, self._decode_entries(rows), strict=True)
        )
        order = xp.argsort(entry_rows * self.n_columns + columns)
        indptr = xp.searchsorted(entry_rows[order], xp.arange(rows.stop - rows.start + 1))
        return indptr, columns[order].astype(np.int32), values[order]

    def _decode_columns(self, rows: slice) -> Array:
        """The values of the features in byte columns, then in fine ones: float64 [column, row]."""
        cells = self._bins.by_column[:, rows][self._byte_columns]
        if len(self._fine_columns):
            cells = self._xp.concatenate([cells, self._bins.fine[rows].T[self._fine_columns]])
        return self._by_cell.take(self._table_starts + cells)

    def _decode_entries(self, rows: slice) -> tuple[Array, Array, Array]:
        """The row within the block, the column and the value of each wanted entry."""
        xp, starts = self._xp, self._bins.entry_starts[rows.start : rows.stop + 1]
        if not len(starts):  # No feature has entries.
            starts = xp.zeros(1, np.int64)
        entries = self._bins.entries[int(starts[0]) : int(starts[-1])].astype(np.int64)
        found = xp.searchsorted(self._positions, entries)
        kept = xp.flatnonzero(self._positions[found] == entries)
        entry_rows = xp.searchsorted(starts, kept + starts[0], side="right") - 1
        return entry_rows, self._columns[found[kept]], self._values[found[kept]]


def _bins_by_byte(feature: np.void) -> np.ndarray:
    return (np.arange(BYTE_BINS) & feature["mask"]) >> feature["shift"]


def _bin_values(layout: BinLayout, feature: int) -> np.ndarray:
    """The value that each of a feature's bins reads as."""
    record = layout.features[feature]
    values = np.append(layout.edges_of(feature), np.nan)[: record["size"]]
    values[record["zero_bin"]] = 0.0
    return values
