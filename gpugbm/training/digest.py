"""A digest of the data, by which a resumed fit knows that it has the same."""

import hashlib
from collections.abc import Sequence

import narwhals as nw
import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.binning import Binning
from gpugbm.data.counting import line_of_entries
from gpugbm.data.shard import Shard
from gpugbm.data.tables.base import ALL, spans
from gpugbm.params import Params
from gpugbm.training.constraints import monotone_directions
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.layout import BYTE_BINS, Bins

_BLOCK_ENTRIES = 1 << 22


def digest_data(
    params: Params,
    shard: Shard,
    eval_shards: Sequence[Shard],
    binning: Binning,
    bins: Bins,
    device: Device,
    collective: Collective,
) -> str:
    """Covers what decides the model and its scores; not how rows are partitioned or bins stored."""
    totals = [_hash_bins(_hash_rows(shard, device), binning, bins, device)]
    for one in eval_shards:
        hashes = _hash_rows(one, device)
        totals.append(int(hashes.sum()) + _hash_features(hashes, one, device))
    digest = hashlib.sha256(collective.allreduce(np.concatenate(totals)).tobytes())
    *_, places = binning.list_bins()
    digest.update(binning.edges[places].tobytes())
    classes = None if shard.classes is None else shard.classes.tolist()
    digest.update(ascii((shard.schema.to_document(), classes)).encode())
    # A checkpoint's name covers the values of a series, but not the labels that may reorder them.
    if nw.dependencies.is_pandas_like_series(constraints := params.monotone_constraints):
        directions = monotone_directions(constraints, shard.schema).tolist()
        digest.update(b"" if directions == constraints.tolist() else str(directions).encode())
    return digest.hexdigest()


def have_same_rows(one: Shard, other: Shard, device: Device, collective: Collective) -> bool:
    """Whether two sets hold the same targets and features, in any order. A collective call."""

    def total(shard: Shard, with_features: bool) -> int:
        hashes = device.xp.zeros(shard.n_rows, np.int64)
        _fold_values(hashes, shard.target, device)
        mine = _hash_features(hashes, shard, device) if with_features else [int(hashes.sum())]
        return collective.allreduce(np.array(mine, np.int64)).item()

    # The features, which take longest, are read only if all else agrees.
    return one.n_global_rows == other.n_global_rows and all(
        total(one, with_features) == total(other, with_features) for with_features in (False, True)
    )


def _hash_rows(shard: Shard, device: Device) -> Array:
    hashes = shard.row_numbers(device.xp)
    for values in (shard.target, shard.weight, shard.base_margin, shard.qid):
        if values is not None:
            _fold_values(hashes, values, device)
    return hashes


def _fold_values(hashes: Array, values: Array, device: Device) -> None:
    for line in device.asarray(values).reshape(-1, len(hashes)) if len(hashes) else ():
        device.fold_rows(hashes, line.view(np.uint32).reshape(-1, 2))


def _hash_features(row_hashes: Array, shard: Shard, device: Device) -> np.ndarray:
    """An eval set has no bins, so its values count: a dense row whole, a sparse one by entries."""
    xp, total, first = device.xp, np.zeros(1, np.int64), 0
    for table in shard.tables:
        for rows in table.row_blocks(_BLOCK_ENTRIES):
            hashes = row_hashes[first + rows.start : first + rows.stop].copy()
            if table.is_sparse:
                starts, columns, values = map(device.asarray, table.csr(rows))
                hashes = hashes[line_of_entries(starts, len(values))]
                block = xp.stack([columns.astype(np.float64), values.astype(np.float64)], axis=1)
            else:
                block = device.asarray(table.dense(rows, ALL))
            cells = xp.empty(block.shape)
            cells[...] = block
            xp.copyto(cells.view(np.int64), -1, where=xp.isnan(cells))  # NaNs' bits vary
            device.fold_rows(hashes, cells.view(np.uint32))
            total += int(hashes.sum())
        first += table.n_rows
    return total


def _hash_bins(row_hashes: Array, binning: Binning, bins: Bins, device: Device) -> np.ndarray:
    """Each bin of a row adds its code to the row's hash, which is then stirred."""
    n_rows = len(row_hashes)
    if not n_rows:
        return np.zeros(1, np.int64)
    codes = _code_bins(binning, device)
    device.add_codes(row_hashes, bins.by_column, device.asarray(_code_bytes(binning, codes)))
    if len(bins.entries):
        _add_entry_codes(row_hashes, bins, device.asarray(codes), device)
    # Unstirred, the sum over the rows would not tell which row has which bins.
    device.fold_rows(row_hashes, device.xp.zeros((n_rows, 1), np.uint32))
    return np.array([int(row_hashes.sum())])


def _add_entry_codes(row_hashes: Array, bins: Bins, codes: Array, device: Device) -> None:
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
    device.fold_rows(hashes, device.asarray(np.stack([owners, numbers], 1).astype(np.uint32)))
    codes = np.zeros(binning.n_bins, np.int64)
    codes[places] = np.where(numbers == binning.features["zero_bin"][owners], 0, to_host(hashes))
    return codes


def _code_bytes(binning: Binning, codes: np.ndarray) -> np.ndarray:
    """For each column and each value of its byte, the sum of the codes of the bins in it."""
    totals = np.zeros((binning.n_columns, BYTE_BINS), np.int64)
    stored = binning.features[binning.in_bytes]
    for shift in np.unique(stored["shift"]):
        fields = stored[stored["shift"] == shift][:, None]
        numbers = (np.arange(BYTE_BINS) & fields["mask"]) >> shift
        places = fields["offset"] + np.minimum(numbers, fields["size"] - 1)
        totals[fields["column"][:, 0]] += codes[places]
    return totals
