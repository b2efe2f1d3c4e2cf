"""A digest of the data, by which a resumed fit knows that it has the same."""

import hashlib
from collections.abc import Sequence

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.binned import Binning
from gpugbm.data.counting import line_of_entries
from gpugbm.data.shard import Shard
from gpugbm.data.tables.base import ALL
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import Bins

_BLOCK_ENTRIES = 1 << 22


def digest_data(
    shard: Shard,
    eval_shards: Sequence[Shard],
    binning: Binning,
    bins: Bins,
    device: Device,
    collective: Collective,
) -> str:
    """Covers what decides the model and its scores, and not how the rows are partitioned."""
    hashes = [_hash_rows(one, device) for one in (shard, *eval_shards)]
    if shard.n_rows:
        for group in bins.by_row:
            device.fold_rows(hashes[0], group.view(np.uint32))
    totals = np.array([int(one.sum()) for one in hashes])
    totals[:1] += _hash_entries(hashes[0], bins, device)
    for place, one in enumerate(eval_shards, 1):
        totals[place : place + 1] += _hash_features(hashes[place], one, device)
    digest = hashlib.sha256(collective.allreduce(totals).tobytes())
    digest.update(binning.edges.tobytes())
    classes = None if shard.classes is None else shard.classes.tolist()
    digest.update(ascii((shard.schema.to_document(), classes)).encode())
    return digest.hexdigest()


def _hash_rows(shard: Shard, device: Device) -> Array:
    hashes = shard.row_numbers(device.xp)
    for values in (shard.target, shard.weight, shard.base_margin, shard.qid):
        if values is not None and shard.n_rows:
            for line in device.asarray(values).reshape(-1, shard.n_rows):
                device.fold_rows(hashes, line.view(np.uint32).reshape(-1, 2))
    return hashes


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


def _hash_entries(row_hashes: Array, bins: Bins, device: Device) -> np.ndarray:
    xp, total = device.xp, np.zeros(1, np.int64)
    for start in range(0, len(bins.entries), _BLOCK_ENTRIES):
        entries = bins.entries[start : start + _BLOCK_ENTRIES]
        rows = xp.searchsorted(bins.entry_starts, xp.arange(start, start + len(entries)), "right")
        hashes = row_hashes[rows - 1]
        device.fold_rows(hashes, entries[:, None])
        total += int(hashes.sum())
    return total
