"""An int64 hash for each row, to tell whether rows or whole data sets are the same.

The hashes depend only on the rows' values or bins, and not on the device or on how the bins are
stored. Sums of them wrap around, and so do not depend on the order of the rows. Checkpoints are
named after such sums, so a change to any hash would orphan the stored ones.
"""

from collections.abc import Sequence

import numpy as np

from gpugbm.data.arrays import expand_indptr
from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.blocks import ALL, fixed_slices
from gpugbm.data.tables.base import Table
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.layout import BYTE_BINS, BinnedMatrix

_BLOCK_ENTRIES = 1 << 22


def mix_values(hashes: Array, values: Array, device: Device) -> None:
    """Mix 64-bit `values`, [row] or [k, row], into `hashes`, int64 [row], in place."""
    for of_rows in device.asarray(values).reshape(-1, len(hashes)) if len(hashes) else ():
        device.mix_row_hashes(hashes, of_rows.view(np.uint32).reshape(-1, 2))


def mix_bins(row_hashes: Array, layout: BinLayout, bins: BinnedMatrix, device: Device) -> None:
    """Mix each row's bins into its hash in `row_hashes`, int64 [row], in place.

    Each bin of each feature has a fixed hash, and a row adds up those of its bins. A sum can be
    taken in any order, so it comes out the same however the bins are stored.
    """
    n_rows = len(row_hashes)
    if not n_rows:
        return
    bin_hashes = _hash_bins(layout, device)
    byte_hashes = device.asarray(_hash_bytes(layout, bin_hashes))
    device.add_byte_hashes(row_hashes, bins.by_column, byte_hashes)
    if len(layout.fine_columns):
        _add_fine_hashes(row_hashes, bins.fine, layout, device.asarray(bin_hashes), device)
    if len(bins.entries):
        _add_entry_hashes(row_hashes, bins, device.asarray(bin_hashes), device)
    # Without this last mixing, a sum of the rows' hashes would stay the same if rows swapped bins.
    device.mix_row_hashes(row_hashes, device.xp.zeros((n_rows, 1), np.uint32))


def _add_fine_hashes(
    row_hashes: Array, fine: Array, layout: BinLayout, bin_hashes: Array, device: Device
) -> None:
    """Rows that did not make the layout may name a bin beyond the last, for a missing value."""
    offsets = device.asarray(layout.fine_columns["offset"].copy())
    for rows in fixed_slices(0, len(fine), _BLOCK_ENTRIES // fine.shape[1]):
        positions = device.xp.minimum(fine[rows] + offsets, layout.n_bins - 1)
        row_hashes[rows] += bin_hashes[positions].sum(axis=1)


def _add_entry_hashes(
    row_hashes: Array, bins: BinnedMatrix, bin_hashes: Array, device: Device
) -> None:
    """Add the hashes of each row's entries, as differences of a running total.

    Entries with the hashes 5 1 | | 4 have the running total 0 5 6 10. At the rows' starts 0 2 2 3
    that is 0 6 6 10, so the rows get 6, 0 and 4.
    """
    xp, n_rows = device.xp, len(row_hashes)
    for rows in fixed_slices(0, n_rows, max(1, _BLOCK_ENTRIES * n_rows // len(bins.entries))):
        starts = bins.entry_starts[rows.start : rows.stop + 1]
        running = xp.zeros(int(starts[-1] - starts[0]) + 1, np.int64)
        xp.cumsum(bin_hashes[bins.entries[int(starts[0]) : int(starts[-1])]], out=running[1:])
        row_hashes[rows] += xp.diff(running[starts - starts[0]])


def _hash_bins(layout: BinLayout, device: Device) -> np.ndarray:
    """A hash of each bin's feature and number: int64 [bin], laid out as a histogram.

    The bin of zero gets the hash 0, since a row in that bin has no entry to add.
    """
    feature_of, bin_of, positions = layout.list_bins()
    hashes = device.xp.zeros(len(positions), np.int64)
    words = np.stack([feature_of, bin_of], 1).astype(np.uint32)
    device.mix_row_hashes(hashes, device.asarray(words))
    is_zero_bin = bin_of == layout.features["zero_bin"][feature_of]
    bin_hashes = np.zeros(layout.n_bins, np.int64)
    bin_hashes[positions] = np.where(is_zero_bin, 0, to_host(hashes))
    return bin_hashes


def _hash_bytes(layout: BinLayout, bin_hashes: np.ndarray) -> np.ndarray:
    """The sum of the hashes of the bins that each byte stands for: int64 [byte column, 256]."""
    totals = np.zeros((layout.n_byte_columns, BYTE_BINS), np.int64)
    stored = layout.features[layout.byte_features]
    for shift in np.unique(stored["shift"]):  # so that `+=` meets each byte column only once
        fields = stored[stored["shift"] == shift][:, None]
        bin_of = (np.arange(BYTE_BINS) & fields["mask"]) >> shift
        # Bytes that name a bin beyond the feature's last never occur, so any hash will do for them.
        positions = fields["offset"] + np.minimum(bin_of, fields["size"] - 1)
        totals[fields["byte_column"][:, 0]] += bin_hashes[positions]
    return totals


def sum_feature_hashes(row_hashes: Array, tables: Sequence[Table], device: Device) -> np.ndarray:
    """Mix the rows' feature values into copies of their hashes, and sum those: int64 [1].

    This is for rows that have no bins. A dense row gives one hash, and a sparse row gives one for
    each of its entries, so a dense and a sparse table of the same values have different sums.
    """
    xp, total, first = device.xp, np.zeros(1, np.int64), 0
    for table in tables:
        for rows in table.row_blocks(_BLOCK_ENTRIES):
            hashes = row_hashes[first + rows.start : first + rows.stop].copy()
            if table.is_sparse:
                starts, columns, values = map(device.asarray, table.csr(rows))
                hashes = hashes[expand_indptr(starts, len(values))]
                block = xp.stack([columns.astype(np.float64), values.astype(np.float64)], axis=1)
            else:
                block = device.asarray(table.dense(rows, ALL))
            cells = xp.empty(block.shape)
            cells[...] = block
            # NaN has many bit patterns, which must all hash alike.
            xp.copyto(cells.view(np.int64), -1, where=xp.isnan(cells))
            device.mix_row_hashes(hashes, cells.view(np.uint32))
            total += int(hashes.sum())
        first += table.n_rows
    return total
