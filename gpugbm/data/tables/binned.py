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

from gpugbm.data.arrays import FLOAT64, expand_indptr
from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.blocks import bounded, fixed_slices
from gpugbm.data.tables.base import Compressed, Table
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import NONE, BinnedMatrix

# Rows are read as entries if the table has this many times more cells than stored values.
_SPARSE_RATIO = 8


class BinnedTable(Table):
    """Only the `wanted` features are decoded. All others read as zero."""

    dtype = FLOAT64

    def __init__(
        self, layout: BinLayout, bins: BinnedMatrix, wanted: np.ndarray, device: Device
    ) -> None:
        features = layout.features
        self._bins, self._xp = bins, device.xp
        self.n_rows, self.n_columns = bins.by_column.shape[1], len(features)
        self.on_gpu = device.kind == "cuda"

        # For each position in a histogram: the value that it reads as, and its feature.
        feature_of, bin_of, positions = layout.list_bins()
        values, feature_at = layout.edges.copy(), np.zeros(layout.n_bins, np.int32)
        values[positions[bin_of == features["n_bins"][feature_of]]] = np.nan
        values[positions[bin_of == features["zero_bin"][feature_of]]] = 0.0
        values[positions[~np.isin(feature_of, wanted)]] = 0.0
        feature_at[positions] = feature_of
        self._values, self._feature_at = device.asarray(values), device.asarray(feature_at)

        in_bytes = wanted[features["byte_column"][wanted] != NONE]
        self._byte_features = device.asarray(in_bytes)
        self._byte_column, self._mask, self._shift, self._offset = (
            device.asarray(features[name][in_bytes])
            for name in ("byte_column", "mask", "shift", "offset")
        )
        entries_per_row = len(bins.entries) // max(self.n_rows, 1) + 1
        self._stored_per_row = len(layout.byte_features) + entries_per_row
        self.is_sparse = self._stored_per_row * _SPARSE_RATIO < self.n_columns

    def row_blocks(self, cells: int) -> Iterator[slice]:
        width = self._stored_per_row if self.is_sparse else self.n_columns
        return fixed_slices(0, self.n_rows, cells // width)

    def dense(self, rows: slice, columns: slice) -> Array:
        rows = bounded(rows, self.n_rows)
        by_feature = self._xp.zeros((self.n_columns, rows.stop - rows.start))
        by_feature[self._byte_features] = self._decode_bytes(rows)
        at, features, values = self._decode_entries(rows)
        by_feature[features, at] = values
        return by_feature[columns].T

    def csr(self, rows: slice) -> Compressed:
        xp, rows = self._xp, bounded(rows, self.n_rows)
        decoded = self._decode_bytes(rows)
        which, byte_rows = xp.nonzero(decoded)
        from_bytes = byte_rows, self._byte_features[which], decoded[which, byte_rows]
        at, features, values = map(
            xp.concatenate, zip(from_bytes, self._decode_entries(rows), strict=True)
        )
        order = xp.argsort(at * self.n_columns + features)
        indptr = xp.searchsorted(at[order], xp.arange(rows.stop - rows.start + 1))
        return indptr, features[order].astype(np.int32), values[order]

    def _decode_bytes(self, rows: slice) -> Array:
        """The values of the wanted features that are stored in bytes: float64 [feature, row]."""
        stored = self._bins.by_column[:, rows][self._byte_column]
        bins = (stored & self._mask[:, None]) >> self._shift[:, None]
        return self._values[self._offset[:, None] + bins]

    def _decode_entries(self, rows: slice) -> tuple[Array, Array, Array]:
        """The row within the block, the feature and the value of each wanted entry."""
        starts = self._bins.entry_starts[rows.start : rows.stop + 1]
        if not len(starts):
            return self._xp.empty(0, np.int64), self._feature_at[:0], self._values[:0]
        positions = self._bins.entries[int(starts[0]) : int(starts[-1])]
        values = self._values[positions]
        kept = self._xp.flatnonzero(values)
        at = expand_indptr(starts - starts[0], len(positions))
        return at[kept], self._feature_at[positions[kept]], values[kept]
