"""A hash for each row, of its values or its bins. How bins are stored does not show in it."""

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
    """Stir each line of 64-bit `values`, which has one for each row, into the rows' hashes."""
    for line in device.asarray(values).reshape(-1, len(hashes)) if len(hashes) else ():
        device.mix_row_hashes(hashes, line.view(np.uint32).reshape(-1, 2))


def mix_bins(row_hashes: Array, layout: BinLayout, bins: BinnedMatrix, device: Device) -> None:
    """Each bin of a row adds its code to the row's hash, which is then stirred."""
    n_rows = len(row_hashes)
    if not n_rows:
        return
    codes = _code_bins(layout, device)
    device.add_byte_hashes(row_hashes, bins.by_column, device.asarray(_code_bytes(layout, codes)))
    if len(bins.entries):
        _add_entry_codes(row_hashes, bins, device.asarray(codes), device)
    # Unstirred, a sum over the rows would not tell which row has which bins.
    device.mix_row_hashes(row_hashes, device.xp.zeros((n_rows, 1), np.uint32))


def _add_entry_codes(row_hashes: Array, bins: BinnedMatrix, codes: Array, device: Device) -> None:
    xp, n_rows = device.xp, len(row_hashes)
    for rows in fixed_slices(0, n_rows, max(1, _BLOCK_ENTRIES * n_rows // len(bins.entries))):
        starts = bins.entry_starts[rows.start : rows.stop + 1]
        running = xp.zeros(int(starts[-1] - starts[0]) + 1, np.int64)
        xp.cumsum(codes[bins.entries[int(starts[0]) : int(starts[-1])]], out=running[1:])
        row_hashes[rows] += xp.diff(running[starts - starts[0]])


def _code_bins(layout: BinLayout, device: Device) -> np.ndarray:
    """A hash for each bin, laid out as a histogram. Zero's bin has no entry, so its code is 0."""
    owners, numbers, places = layout.list_bins()
    hashes = device.xp.zeros(len(places), np.int64)
    device.mix_row_hashes(hashes, device.asarray(np.stack([owners, numbers], 1).astype(np.uint32)))
    codes = np.zeros(layout.n_bins, np.int64)
    codes[places] = np.where(numbers == layout.features["zero_bin"][owners], 0, to_host(hashes))
    return codes


def _code_bytes(layout: BinLayout, codes: np.ndarray) -> np.ndarray:
    """For each column and each value of its byte, the sum of the codes of the bins in it."""
    totals = np.zeros((layout.n_byte_columns, BYTE_BINS), np.int64)
    stored = layout.features[layout.byte_features]
    for shift in np.unique(stored["shift"]):
        fields = stored[stored["shift"] == shift][:, None]
        numbers = (np.arange(BYTE_BINS) & fields["mask"]) >> shift
        places = fields["offset"] + np.minimum(numbers, fields["size"] - 1)
        totals[fields["column"][:, 0]] += codes[places]
    return totals


def sum_feature_hashes(row_hashes: Array, tables: Sequence[Table], device: Device) -> np.ndarray:
    """Mix the rows' feature values into copies of their hashes, and sum those: int64 [1].

    A dense row gives one hash, and a sparse row gives one for each of its entries.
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
