"""A hash for each row, of its values or its bins. How bins are stored does not show in it."""

import numpy as np

from gpugbm.data.binning import Binning
from gpugbm.data.tables.base import spans
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.layout import BYTE_BINS, BinnedMatrix

_BLOCK_ENTRIES = 1 << 22


def fold_values(hashes: Array, values: Array, device: Device) -> None:
    """Stir each line of 64-bit `values`, which has one for each row, into the rows' hashes."""
    for line in device.asarray(values).reshape(-1, len(hashes)) if len(hashes) else ():
        device.mix_row_hashes(hashes, line.view(np.uint32).reshape(-1, 2))


def fold_bins(row_hashes: Array, binning: Binning, bins: BinnedMatrix, device: Device) -> None:
    """Each bin of a row adds its code to the row's hash, which is then stirred."""
    n_rows = len(row_hashes)
    if not n_rows:
        return
    codes = _code_bins(binning, device)
    device.add_byte_hashes(row_hashes, bins.by_column, device.asarray(_code_bytes(binning, codes)))
    if len(bins.entries):
        _add_entry_codes(row_hashes, bins, device.asarray(codes), device)
    # Unstirred, a sum over the rows would not tell which row has which bins.
    device.mix_row_hashes(row_hashes, device.xp.zeros((n_rows, 1), np.uint32))


def _add_entry_codes(row_hashes: Array, bins: BinnedMatrix, codes: Array, device: Device) -> None:
    xp, n_rows = device.xp, len(row_hashes)
    for rows in spans(0, n_rows, max(1, _BLOCK_ENTRIES * n_rows // len(bins.entries))):
        starts = bins.entry_starts[rows.start : rows.stop + 1]
        running = xp.zeros(int(starts[-1] - starts[0]) + 1, np.int64)
        xp.cumsum(codes[bins.entries[int(starts[0]) : int(starts[-1])]], out=running[1:])
        row_hashes[rows] += xp.diff(running[starts - starts[0]])


def _code_bins(binning: Binning, device: Device) -> np.ndarray:
    """A hash for each bin, laid out as a histogram. Zero's bin has no entry, so its code is 0."""
    owners, numbers, places = binning.list_bins()
    hashes = device.xp.zeros(len(places), np.int64)
    device.mix_row_hashes(hashes, device.asarray(np.stack([owners, numbers], 1).astype(np.uint32)))
    codes = np.zeros(binning.n_bins, np.int64)
    codes[places] = np.where(numbers == binning.features["zero_bin"][owners], 0, to_host(hashes))
    return codes


def _code_bytes(binning: Binning, codes: np.ndarray) -> np.ndarray:
    """For each column and each value of its byte, the sum of the codes of the bins in it."""
    totals = np.zeros((binning.n_columns, BYTE_BINS), np.int64)
    stored = binning.features[binning.byte_features]
    for shift in np.unique(stored["shift"]):
        fields = stored[stored["shift"] == shift][:, None]
        numbers = (np.arange(BYTE_BINS) & fields["mask"]) >> shift
        places = fields["offset"] + np.minimum(numbers, fields["size"] - 1)
        totals[fields["column"][:, 0]] += codes[places]
    return totals
