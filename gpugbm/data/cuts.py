"""Finds the cuts between each column's bins, from exact weighted quantiles of all ranks' rows.

A column with no more distinct values than bins gets a bin for each value. Any other is cut at even
steps of its weight. A heavy value, whose weight would fill several bins, would waste them, so it
gets one bin to itself and the other bins divide the remaining weight evenly. For `max_bin=6`, this
column uses five bins:

    value    1  2 |  3 | 4  5 | 6  7 | 8  9
    weight   1  1 | 28 | 1  1 | 1  1 | 1  1
    cuts         2.5  3.5    5.5    7.5

A cut lies halfway between the two values that it separates. The work is done on keys, which are
integers that sort as the values do; see `quantiles.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import expand_indptr
from gpugbm.data.blocks import fixed_slices
from gpugbm.data.exact_sums import integer_weights
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.quantiles import OrderStatistics, distinct_keys, from_keys, to_keys
from gpugbm.data.tables.base import Table
from gpugbm_kernels.device import LONG_RUN, Array, Device, to_host
from gpugbm_kernels.layout import BYTE_BINS

_HEAVY_BINS = 4  # a value is heavy if its weight would fill more bins than this
# In data with over `_MANY_COLUMNS` columns, one that is mostly zero gets fewer bins. It gets all of
# `max_bin` if one value in `_FULL_SHARE` is not zero, and in proportion below that, down to
# `_LEAST_BINS`.
_MANY_COLUMNS, _FULL_SHARE, _LEAST_BINS = 8192, 64, 8
# Columns are sorted in batches. A batch may take a byte for each of the rank's cells and 32 for
# each row, since the bins and the rows' state will need that much afterwards anyway. These are the
# bounds on that budget.
_LEAST_BATCH_BYTES, _MOST_BATCH_BYTES = 1 << 24, 1 << 29
_MOST_BATCH_BINS = 1 << 20  # Choosing the cuts takes a dozen int64 arrays of [column, bin].
_SORT_BYTES = 48  # for each key that a GPU sorts at once: its copies, and those of its index


@dataclass(frozen=True)
class Cuts:
    """The cuts of all columns, the same on every rank. A value equal to a cut is in the bin above.

    A categorical column has cuts too, but `lay_out_bins` ignores them and gives each category a
    bin.
    """

    values: np.ndarray  # float64 [cut]: each column's ascending cuts, one column after another
    counts: np.ndarray  # int64 [column]: how many cuts it has
    has_missing: np.ndarray  # bool [column]
    n_nonzero: np.ndarray  # int64 [column]: its nonzero values, missing ones included
    is_by_weight: np.ndarray  # bool [column]: it has more values than bins, so weights move cuts


def find_cuts(
    tables: Sequence[Table],
    info: MetaInfo,
    n_columns: int,
    max_bin: int,
    device: Device,
    collective: Collective,
) -> Cuts:
    """Cut each column into at most `max_bin` bins. All ranks must call this together."""
    tables = [table for table in tables if table.n_rows]
    weights = None if info.weight is None else device.asarray(info.weight)
    weights = integer_weights(weights, collective)
    has_float64 = any(table.dtype == np.float64 for table in tables)
    is_sparse = any(table.is_sparse for table in tables)
    n_cells = sum(table.n_entries for table in tables)
    budget = _batch_bytes(tables)
    if (free := device.memory_if_short(2 * budget)) is not None:  # a sort may need a copy
        budget = max(free // 2, 1)
    n_batches = -(-n_cells * _cell_bytes(tables, weights is not None) // budget)
    # All ranks must use keys of one width, and take the same columns in each batch.
    has_float64, n_batches = collective.allreduce(np.array([has_float64, max(n_batches, 1)]), "max")

    read = _read_sparse_keys if is_sparse else _read_dense_keys
    batches = []
    most_columns = _MOST_BATCH_BINS // max(max_bin, BYTE_BINS)
    for columns in fixed_slices(0, n_columns, min(-(-n_columns // n_batches), most_columns)):
        keys = read(tables, columns, weights, np.int64 if has_float64 else np.int32, device)
        statistics = OrderStatistics(*keys, device, collective)
        batches.append(_cut_batch(statistics, n_columns, info.n_global_rows, max_bin))
        del keys, statistics  # before the next batch is allocated
    return Cuts(*map(np.concatenate, zip(*batches, strict=True)))


def sorting_bytes(tables: Sequence[Table], is_weighted: bool) -> int:
    """Roughly the most memory that `find_cuts` takes on a GPU for dense tables."""
    n_rows, n_cells = sum(one.n_rows for one in tables), sum(one.n_entries for one in tables)
    cell_bytes = _cell_bytes(tables, is_weighted)
    n_keys = min(max(_batch_bytes(tables) // cell_bytes, n_rows), n_cells)
    return cell_bytes * n_keys + _SORT_BYTES * (n_rows if n_rows >= LONG_RUN else n_keys)


def _cell_bytes(tables: Sequence[Table], is_weighted: bool) -> int:
    """A key, its weight, and the temporary arrays of `_read_sparse_keys`."""
    key_bytes = max((table.dtype.itemsize for table in tables), default=4)
    return key_bytes + 8 * is_weighted + 32 * any(table.is_sparse for table in tables)


def _batch_bytes(tables: Sequence[Table]) -> int:
    wanted = sum(table.n_entries + 32 * table.n_rows for table in tables)
    return min(max(wanted, _LEAST_BATCH_BYTES), _MOST_BATCH_BYTES)


def _read_dense_keys(
    tables: Sequence[Table], columns: slice, weights: Array | None, key_dtype: type, device: Device
) -> tuple[Array, np.ndarray, Array | None]:
    """Read some columns of this rank's rows as the arguments of `OrderStatistics`.

    Returns their keys, one column after another; where each column starts, as int64 [column + 1] on
    the host; and each key's weight, or None.
    """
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


def _read_sparse_keys(
    tables: Sequence[Table], columns: slice, weights: Array | None, key_dtype: type, device: Device
) -> tuple[Array, np.ndarray, Array]:
    """As `_read_dense_keys`, but a column's unstored zeros become one key with their total weight.

    A column holds its entries from each table in turn, and then that key if it has such zeros. For
    two tables of two rows, with every weight 1:

        table 0   7 .      keys of     7 8 0 | 9 0
                  . .      weights     1 1 2 | 1 3
        table 1   8 9      starts      0 3 5
                  . .
    """
    xp, width = device.xp, columns.stop - columns.start
    n_rows = sum(table.n_rows for table in tables)
    weights = xp.ones(n_rows, np.int64) if weights is None else weights
    by_table, first = [], 0
    for table in tables:
        starts, rows, values = map(device.asarray, _compressed_columns(table, columns, device))
        by_table.append((starts, to_keys(values, device, key_dtype), weights[first:][rows]))
        first += table.n_rows
    sizes = sum(xp.diff(starts) for starts, _, _ in by_table)
    has_zeros = sizes < n_rows
    ends = xp.cumsum(sizes + has_zeros)
    keys = xp.zeros(int(ends[-1]), key_dtype)
    key_weights = xp.zeros(len(keys), np.int64)
    next_free, zero_weights = ends - sizes - has_zeros, xp.full(width, weights.sum())
    for starts, table_keys, table_weights in by_table:
        entries = xp.arange(len(table_keys))
        positions = entries + (next_free - starts[:-1])[expand_indptr(starts, len(entries))]
        keys[positions], key_weights[positions] = table_keys, table_weights
        next_free += xp.diff(starts)
        # The running total may wrap around; its differences are right all the same.
        running = xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(table_weights)])
        zero_weights -= xp.diff(running[starts])
    key_weights[next_free[has_zeros]] = zero_weights[has_zeros]
    return keys, np.append(0, to_host(ends)), key_weights


def _compressed_columns(table: Table, columns: slice, device: Device) -> tuple[Array, Array, Array]:
    """Some columns as CSC. In a dense table among sparse ones, every cell becomes an entry."""
    if table.is_sparse:
        return table.csc(columns)
    block = device.asarray(table.dense(slice(None), columns))
    n_rows, width = block.shape
    rows = device.xp.tile(device.xp.arange(n_rows), width)
    return device.xp.arange(width + 1) * n_rows, rows, device.xp.concatenate(list(block.T))


def _cut_batch(
    statistics: OrderStatistics, n_columns: int, n_global_rows: int, max_bin: int
) -> tuple[np.ndarray, ...]:
    """The fields of `Cuts` for a batch of columns, each of which is one run of `statistics`."""
    columns = np.arange(statistics.n_runs)
    has_missing = statistics.count_outside(columns, -statistics.missing, statistics.missing) > 0
    n_nonzero = statistics.count_outside(columns, 0, 1)  # the key of zero is 0
    # If only the bin of missing values would not fit a byte, the other values give one up.
    n_bins = max_bin - (has_missing & (max_bin == BYTE_BINS))
    n_bins = np.minimum(n_bins, n_nonzero + 1)  # No column has more values, so no cut changes.
    if n_columns > _MANY_COLUMNS:
        in_proportion = n_nonzero * _FULL_SHARE * max_bin // n_global_rows
        n_bins = np.minimum(n_bins, np.maximum(in_proportion, _LEAST_BINS))

    # The greatest key in each bin, as [column, bin]. If a column has no more distinct keys than
    # bins, these are simply its keys. NaN's key, `missing`, sorts last, and so serves as padding.
    maxima = statistics.list_distinct(int(n_bins.max()))
    is_by_weight = maxima[columns, n_bins] != statistics.missing
    many = np.flatnonzero(is_by_weight)
    if len(many):
        found = _quantile_maxima(statistics, many, n_bins[many])
        maxima[many] = statistics.missing
        maxima[many, : found.shape[1]] = found

    # A cut goes between each bin's greatest key and the next key, if there is one.
    column_of, positions = np.nonzero(maxima != statistics.missing)
    lows = maxima[column_of, positions]
    highs = statistics.after(column_of, lows)
    has_next = highs != statistics.missing
    low, high = (from_keys(keys[has_next], statistics.key_dtype) for keys in (lows, highs))
    with np.errstate(invalid="ignore"):
        middle = low / 2 + high / 2
    # Beside an infinity, or between adjacent floats, the middle may not separate the two.
    cuts = np.where((low < middle) & (middle <= high), middle, high)
    return (
        cuts,
        np.bincount(column_of[has_next], minlength=statistics.n_runs),
        has_missing,
        n_nonzero,
        is_by_weight,
    )


def _quantile_maxima(
    statistics: OrderStatistics, columns: np.ndarray, n_bins: np.ndarray
) -> np.ndarray:
    """For columns with more values than bins, the greatest key in each bin but the last.

    The result is int64 [column, bin], ascending and padded with `missing`.
    """
    missing = statistics.missing
    totals = statistics.weight_below(columns, missing)
    column_of = np.broadcast_to(columns[:, None], (len(columns), n_bins.max() - 1))
    maxima = _select(statistics, column_of, _quantile_weights(totals, n_bins, column_of.shape[1]))
    _isolate_heavy_values(statistics, column_of, maxima, totals, n_bins)

    # No cut can follow a column's greatest value, so a quantile that falls on it is cut before it.
    greatest = statistics.before(columns, np.full(len(columns), missing))
    second_greatest = statistics.before(columns, greatest)
    maxima = np.where(maxima == greatest[:, None], second_greatest[:, None], maxima)
    return distinct_keys(maxima, missing)


def _isolate_heavy_values(
    statistics: OrderStatistics,
    column_of: np.ndarray,
    maxima: np.ndarray,
    totals: np.ndarray,
    n_bins: np.ndarray,
) -> None:
    """Update `maxima`, so that each heavy value has its own bin and the light ones share the rest.

    `column_of` holds the column of each element of `maxima`. A heavy value spans several quantiles,
    so it is sure to be in `maxima`. It uses up two cuts, one on each side. In the module's example:

        light weight, and bins for it           36 - 28 = 8, and 6 - 2 = 4
        quantiles of the light weight           2   4   6
        plus 28 if they lie beyond the value 3  2  32  34
        the values at those weights             2   5   7
        with 3 and the value before it          2   3   5   7
    """
    missing, width = statistics.missing, maxima.shape[1]
    exists = maxima != missing
    below, weights = np.zeros((2, *maxima.shape), np.int64)
    below[exists] = statistics.weight_below(column_of[exists], maxima[exists])
    weights[exists] = statistics.weight_below(column_of[exists], maxima[exists] + 1) - below[exists]
    whole, rest = np.divmod(totals, n_bins)  # as _HEAVY_BINS * totals could overflow
    heavy = weights > (_HEAVY_BINS * whole + _HEAVY_BINS * rest // n_bins)[:, None]
    heavy &= (n_bins > _HEAVY_BINS)[:, None]
    if not heavy.any():
        return

    has_heavy = heavy.any(axis=1)
    weights *= heavy
    light_bins = n_bins - 2 * heavy.sum(axis=1)
    wanted = _quantile_weights(totals - weights.sum(axis=1), light_bins, width)[has_heavy]
    rows, _ = np.nonzero(heavy[has_heavy])
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)  # among its column's heavy values
    starts, sizes = below[heavy, None], weights[heavy, None]
    for rank in range(ranks.max() + 1):
        at = ranks == rank
        wanted[rows[at]] += (wanted[rows[at]] > starts[at]) * sizes[at]
    before_heavy = np.full_like(maxima, missing)
    before_heavy[heavy] = statistics.before(column_of[heavy], maxima[heavy])
    heavy_keys = np.where(heavy, maxima, missing)
    light_keys = _select(statistics, column_of[has_heavy], wanted)
    pooled = np.hstack([light_keys, before_heavy[has_heavy], heavy_keys[has_heavy]])
    maxima[has_heavy] = distinct_keys(pooled, missing)[:, :width]


def _quantile_weights(totals: np.ndarray, n_bins: np.ndarray, width: int) -> np.ndarray:
    """The weight at or below each cut, for bins of equal weight: int64 [column, width].

    That is ceil(k * total / n_bins) for 0 < k < n_bins, computed without overflow, and then zeros.
    A total of 10 in 4 bins gives 3 5 8 for a width of 3, and 3 5 8 0 for a width of 4.
    """
    k, n = np.arange(1, width + 1), n_bins[:, None]
    whole, rest = np.divmod(totals[:, None], n)
    k = k * (k < n)
    return k * whole - (-k * rest // n)


def _select(statistics: OrderStatistics, column_of: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The distinct keys at each row of `_quantile_weights`, ascending and padded with `missing`."""
    keys, asked = np.full(weights.shape, statistics.missing), weights > 0
    keys[asked] = statistics.select(column_of[asked], weights[asked])
    return distinct_keys(keys, statistics.missing)
