"""Where each column is cut into bins: exact weighted quantiles of the rows of all ranks.

A column with few distinct values gets a bin for each. In any other, a value that would fill several
bins gets just one, and the remaining bins divide the remaining weight evenly. A cut lies halfway
between the two values that it separates.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import expand_indptr
from gpugbm.data.blocks import fixed_slices
from gpugbm.data.exact_sums import integer_weights
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.quantiles import SortedRuns, distinct_keys, keys_of, values_of
from gpugbm.data.tables.base import Table
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.layout import BYTE_BINS

_HEAVY_BINS = 4  # a value is heavy if it would fill more bins than this
# Past this many columns, one that is mostly zero gets fewer bins: all of them if one value in
# `_FULL_SHARE` is not zero, and in proportion below that.
_MANY_COLUMNS, _FULL_SHARE, _LEAST_BINS = 8192, 64, 8
# A batch of sorted columns may take a byte for each of the rank's cells and 32 for each row, which
# the bins and the rows' state will need afterwards anyway; but within these bounds.
_LEAST_BATCH_BYTES, _MOST_BATCH_BYTES = 1 << 24, 1 << 29
_MOST_BATCH_COLUMNS = 4096


@dataclass(frozen=True)
class Cuts:
    """The same on every rank. A value below a cut is in the bin before it."""

    values: np.ndarray  # float64: each column's ascending cuts, end to end
    counts: np.ndarray  # how many each column has
    has_missing: np.ndarray
    n_nonzero: np.ndarray  # rows, the missing included


def find_cuts(
    tables: Sequence[Table],
    info: MetaInfo,
    n_columns: int,
    max_bin: int,
    device: Device,
    collective: Collective,
) -> Cuts:
    tables = [table for table in tables if table.n_rows]
    weights = None if info.weight is None else device.asarray(info.weight)
    weights = integer_weights(weights, collective)
    is_wide = any(table.dtype == np.float64 for table in tables)
    is_sparse = any(table.is_sparse for table in tables)
    n_cells = sum(table.n_entries for table in tables)
    cell_bytes = (8 if is_wide else 4) + 8 * (weights is not None) + 32 * is_sparse
    budget = np.clip(n_cells + 32 * info.n_rows, _LEAST_BATCH_BYTES, _MOST_BATCH_BYTES)
    n_batches = -(-n_cells * cell_bytes // int(budget))
    is_wide, n_batches = collective.allreduce(np.array([is_wide, max(n_batches, 1)]), "max")

    read = _read_entries if is_sparse else _read_columns
    batches = []
    for columns in fixed_slices(0, n_columns, min(-(-n_columns // n_batches), _MOST_BATCH_COLUMNS)):
        keys = read(tables, columns, weights, np.int64 if is_wide else np.int32, device)
        batches.append(
            _cut_batch(
                SortedRuns(*keys, device, collective), n_columns, info.n_global_rows, max_bin
            )
        )
        del keys
    return Cuts(*map(np.concatenate, zip(*batches, strict=True)))


def _read_columns(
    tables: Sequence[Table], columns: slice, weights: Array | None, key_dtype: type, device: Device
) -> tuple[Array, np.ndarray, Array | None]:
    """The keys of some columns end to end, where each column starts, and the keys' weights."""
    width = columns.stop - columns.start
    firsts = np.cumsum([0, *(table.n_rows for table in tables)])
    keys = device.xp.empty((width, firsts[-1]), key_dtype)

    def read(block: tuple[Table, int, slice]) -> None:
        table, first, rows = block
        values = device.asarray(table.dense(rows, columns))
        device.write_sort_keys(values, keys[:, first + rows.start : first + rows.stop])

    blocks = [
        (table, first, rows)
        for table, first in zip(tables, firsts.tolist(), strict=False)
        for rows in fixed_slices(0, table.n_rows, table.block_cells(device) // width)
    ]
    device.map(read, blocks)
    starts = np.arange(width + 1) * firsts[-1]
    return keys.ravel(), starts, None if weights is None else device.xp.tile(weights, width)


def _read_entries(
    tables: Sequence[Table], columns: slice, weights: Array | None, key_dtype: type, device: Device
) -> tuple[Array, np.ndarray, Array]:
    """As `_read_columns`, but all of a column's zeros are one key, with their total weight."""
    xp, width = device.xp, columns.stop - columns.start
    n_rows = sum(table.n_rows for table in tables)
    weights = xp.ones(n_rows, np.int64) if weights is None else weights
    pieces, first = [], 0
    for table in tables:
        starts, rows, values = map(device.asarray, _compressed_columns(table, columns, device))
        pieces.append((starts, keys_of(values, device, key_dtype), weights[first:][rows]))
        first += table.n_rows
    sizes = sum(xp.diff(starts) for starts, _, _ in pieces)
    has_zeros = sizes < n_rows
    ends = xp.cumsum(sizes + has_zeros)
    keys = xp.zeros(int(ends[-1]), key_dtype)
    key_weights = xp.zeros(len(keys), np.int64)
    free, zero_weights = ends - sizes - has_zeros, xp.full(width, weights.sum())
    for starts, piece_keys, piece_weights in pieces:
        entries = xp.arange(len(piece_keys))
        places = entries + (free - starts[:-1])[expand_indptr(starts, len(entries))]
        keys[places], key_weights[places] = piece_keys, piece_weights
        free += xp.diff(starts)
        # The running total may wrap around; its differences are right all the same.
        running = xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(piece_weights)])
        zero_weights -= xp.diff(running[starts])
    key_weights[free[has_zeros]] = zero_weights[has_zeros]
    return keys, np.append(0, to_host(ends)), key_weights


def _compressed_columns(table: Table, columns: slice, device: Device) -> tuple[Array, Array, Array]:
    if table.is_sparse:
        return table.csc(columns)
    block = device.asarray(table.dense(slice(None), columns))
    n_rows, width = block.shape
    rows = device.xp.tile(device.xp.arange(n_rows), width)
    return device.xp.arange(width + 1) * n_rows, rows, device.xp.concatenate(list(block.T))


def _cut_batch(
    runs: SortedRuns, n_features: int, n_global_rows: int, max_bin: int
) -> tuple[np.ndarray, ...]:
    """The fields of `Cuts`, for these columns."""
    columns = np.arange(runs.n_runs)
    has_missing = runs.count_outside(columns, -runs.missing, runs.missing) > 0
    n_nonzero = runs.count_outside(columns, 0, 1)
    n_bins = np.minimum(max_bin, BYTE_BINS - has_missing)
    if n_features > _MANY_COLUMNS:
        in_proportion = n_nonzero * _FULL_SHARE * max_bin // n_global_rows
        n_bins = np.minimum(n_bins, np.maximum(in_proportion, _LEAST_BINS))

    # The greatest key of each bin: a row for each column, padded with `missing`.
    tops = runs.few_keys(int(n_bins.max()))
    many = np.flatnonzero(tops[columns, n_bins] != runs.missing)
    if len(many):
        found = _quantile_tops(runs, many, n_bins[many])
        tops[many] = runs.missing
        tops[many, : found.shape[1]] = found
    at, places = np.nonzero(tops != runs.missing)
    lows = tops[at, places]
    highs = runs.after(at, lows)
    inner = highs != runs.missing
    low, high = (values_of(keys[inner], runs.key_dtype) for keys in (lows, highs))
    with np.errstate(invalid="ignore"):
        middle = low / 2 + high / 2
    cuts = np.where((low < middle) & (middle <= high), middle, high)
    return cuts, np.bincount(at[inner], minlength=runs.n_runs), has_missing, n_nonzero


def _quantile_tops(runs: SortedRuns, columns: np.ndarray, n_bins: np.ndarray) -> np.ndarray:
    """For columns with more values than bins, the greatest key of each bin but the last."""
    totals = runs.weight_below(columns, runs.missing)
    at = np.broadcast_to(columns[:, None], (len(columns), n_bins.max() - 1))
    tops = _select(runs, at, _even_steps(totals, n_bins, at.shape[1]))

    # A heavy value cannot have been missed by these quantiles.
    present = tops != runs.missing
    below, weights = np.zeros((2, *tops.shape), np.int64)
    below[present] = runs.weight_below(at[present], tops[present])
    weights[present] = runs.weight_below(at[present], tops[present] + 1) - below[present]
    whole, rest = np.divmod(totals, n_bins)
    heavy = weights > (_HEAVY_BINS * whole + _HEAVY_BINS * rest // n_bins)[:, None]
    heavy &= (n_bins > _HEAVY_BINS)[:, None]
    if heavy.any():
        again = heavy.any(axis=1)
        weights *= heavy
        light_bins = n_bins - 2 * heavy.sum(axis=1)
        steps = _even_steps(totals - weights.sum(axis=1), light_bins, at.shape[1])[again]
        for place in np.flatnonzero(heavy.any(axis=0)):
            steps += (steps > below[again, place, None]) * weights[again, place, None]
        under = np.full_like(tops, runs.missing)
        under[heavy] = runs.before(at[heavy], tops[heavy])
        own = np.where(heavy, tops, runs.missing)
        pooled = np.hstack([_select(runs, at[again], steps), under[again], own[again]])
        tops[again] = distinct_keys(pooled, runs.missing)[:, : at.shape[1]]

    # No cut can follow the greatest value, so a quantile that falls on it is cut before it.
    greatest = runs.before(columns, np.full(len(columns), runs.missing))
    tops = np.where(tops == greatest[:, None], runs.before(columns, greatest)[:, None], tops)
    return distinct_keys(tops, runs.missing)


def _even_steps(totals: np.ndarray, n_bins: np.ndarray, width: int) -> np.ndarray:
    """ceil(k * total / n_bins) for 0 < k < n_bins, without overflow; rows are padded with 0."""
    k, n = np.arange(1, width + 1), n_bins[:, None]
    whole, rest = np.divmod(totals[:, None], n)
    k = k * (k < n)
    return k * whole - (-k * rest // n)


def _select(runs: SortedRuns, at: np.ndarray, weights: np.ndarray) -> np.ndarray:
    keys, asked = np.full(weights.shape, runs.missing), weights > 0
    keys[asked] = runs.select(at[asked], weights[asked])
    return distinct_keys(keys, runs.missing)
