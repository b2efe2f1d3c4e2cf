"""Decides whether sample weights count observations. Categorical splits need to know.

A categorical split must tell a category's effect from noise, and the noise depends on how many
observations the category has. A row of weight 1,000 may be one observation that matters much, or a
thousand that were alike. The weights cannot tell which, but the rows can: data that was grouped
has a shape that single observations do not take by chance. Two shapes are recognised:

    grouped by features and target        grouped by features, with the mean as target
    advert  clicked  count                advert  site  rate   count
    a       no       950                  a       x     0.05   1000
    a       yes      50                   a       y     0.125  40
    b       no       35                   b       x     0.02   350

The tests below look at *cells*: sets of rows that have the same bin in every feature. Any other
data is taken as single observations, which errs on the side of not splitting. All ranks must call
these functions together, and they all get the same answer.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import count_codes
from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.exact_sums import bits_per_row, exact_sum, largest_magnitude
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.row_hashes import mix_bins, mix_values
from gpugbm.params import Params
from gpugbm.training.dataset import BinnedDataset
from gpugbm.training.folds import spread
from gpugbm_kernels.device import Array, Device, to_host

# The sample of cells is limited in its cells, in its rows, and in the rows of any one cell.
_MOST_CELLS, _MOST_ROWS, _MOST_CELL_ROWS = 1 << 12, 1 << 16, 1 << 11
_N_LIGHTEST = 64  # A common divisor of the weights is sought among this many distinct ones.
_MOST_LIGHTEST_COUNT = 1 << 20  # The float64 ratio of two weights reveals no larger denominator.
# By how many standard errors a cell's targets must be more diverse than chance would make them.
# Less is asked if no cell repeats a target; eight cells with two rows each can then reach it.
_LEAST_Z, _LEAST_Z_WITHOUT_EXCEPTIONS = 4.0, 2.75
# That no two rows share a cell means something only if chance would have made this many do so.
_LEAST_COLLISIONS = 8.0
_LEAST_FRACTIONS = 16  # So many fractional targets do not all give whole totals by accident.
_KEY_SHARE = 0.75  # A column with this many distinct values per row is taken for a row's id.
_PRECISE_COUNT = 8  # A mean of fewer observations than this is mostly noise.
# Counts are uneven if their mean square exceeds their squared mean by this factor. For counts that
# are spread uniformly, it is 4 / 3.
_UNEVEN = 1.5


class Repeats(NamedTuple):
    """How the weights are to be read."""

    counts: Array  # int64 [row]: how many identical rows each row stands for
    per_observation: float  # how many of those identical rows count as one observation


class _Cells(NamedTuple):
    """A sample of whole cells, the same on all ranks."""

    sizes: np.ndarray  # the number of rows in each cell
    # These three have an item for each pair of a cell with several rows and a target in that cell.
    cell: np.ndarray
    target: np.ndarray  # a number that stands for the target's value
    n_rows: np.ndarray


def find_repeats(
    params: Params,
    dataset: BinnedDataset,
    info: MetaInfo,
    rows: Array | None,
    device: Device,
    collective: Collective,
) -> Repeats | None:
    """None if each row is one observation, or if no categorical column needs to know.

    It looks only at the training `rows`, which `info` describes. None stands for all rows.
    """
    if info.weight is None or info.qid is not None or not dataset.schema.categories:
        return None
    counts = _weights_as_counts(info, params.class_weight is not None, device, collective)
    if counts is None:
        return None
    hashes = device.xp.zeros(dataset.info.n_rows, np.int64)
    mix_bins(hashes, dataset.layout, dataset.bins, device)
    cells = _sample_cells(info, hashes if rows is None else hashes[rows], device, collective)
    repeats: Repeats | None = Repeats(counts, 1.0)
    if not _is_grouped_by_target(cells):
        repeats = _repeats_if_means(cells, counts, info, dataset.layout, device, collective)
    if repeats is None:
        return None
    return repeats._replace(counts=spread(counts, rows, len(hashes), 1, device))


def _weights_as_counts(
    info: MetaInfo, has_class_weight: bool, device: Device, collective: Collective
) -> Array | None:
    """The weights as whole numbers, int64 [row]; None if they are not such, or are all one.

    A common factor, or one for each class, is divided out: 0.5, 1.5 and 2.0 give 1, 3 and 4.
    """
    xp = device.xp
    counts: Array = info.weight
    if has_class_weight and info.classes is not None:
        codes = info.target[0].astype(np.intp)
        by_class = (counts[codes == code] for code in range(len(info.classes)))
        units = [_find_unit(weights, device, collective) for weights in by_class]
        counts = counts / xp.asarray(units)[codes]
    elif _total(counts != xp.rint(counts), collective):
        counts = counts / _find_unit(counts, device, collective)
    if not 1.5 < largest_magnitude(counts, collective) < 2.0 ** bits_per_row(info.n_global_rows):
        return None
    whole = xp.maximum(xp.rint(counts), 1)
    if _total(abs(counts - whole) > whole * 2.0**-45, collective):
        return None
    return whole.astype(np.int64)


def _find_unit(weights: Array, device: Device, collective: Collective) -> float:
    """The largest number of which the lightest weights are all multiples; NaN if there is none."""
    lightest, count = _lowest_distinct(weights, _N_LIGHTEST, device, collective).tolist(), 1
    for weight in lightest[1:]:
        ratio = Fraction(weight) / Fraction(lightest[0])
        count = math.lcm(count, ratio.limit_denominator(_MOST_LIGHTEST_COUNT).denominator)
        if count > _MOST_LIGHTEST_COUNT:
            return math.nan
    return lightest[0] / count if lightest else 1.0


def _sample_cells(info: MetaInfo, hashes: Array, device: Device, collective: Collective) -> _Cells:
    """Take the cells with the lowest hashes, since no order or placement of rows changes those."""
    xp = device.xp
    lowest = _lowest_distinct(hashes, _MOST_CELLS, device, collective)
    rows = xp.flatnonzero(hashes <= lowest[-1])
    cells = xp.searchsorted(device.asarray(lowest), hashes[rows])
    sizes = collective.allreduce(count_codes(cells, len(lowest)).astype(np.int64))

    is_listed = (sizes > 1) & (sizes <= _MOST_CELL_ROWS)
    is_listed &= np.cumsum(sizes * is_listed) <= _MOST_ROWS
    kept = device.asarray(is_listed)[cells]
    rows, cells = rows[kept], cells[kept]
    targets = xp.zeros(len(rows), np.int64)
    mix_values(targets, info.target.take(rows, axis=1), device)
    cell, target = np.hstack(collective.allgather(to_host(xp.stack([cells, targets]))))
    _, codes = np.unique(target, return_inverse=True)
    pairs, n_rows = np.unique(cell * _MOST_ROWS + codes, return_counts=True)
    return _Cells(sizes, pairs // _MOST_ROWS, pairs % _MOST_ROWS, n_rows)


def _is_grouped_by_target(cells: _Cells) -> bool:
    """Whether two rows of one cell share their target less often than rows of two cells do.

    Grouping leaves each target once in a cell. Among single observations, rows of one cell share
    their target more often than others, or equally often if the features say nothing.
    """
    sizes = cells.sizes[np.unique(cells.cell)]
    n_cells, size = len(sizes), cells.sizes[cells.cell]
    if n_cells < 2:
        return False
    share = cells.n_rows / size
    overall = np.bincount(cells.target, share) / n_cells
    squares, cubes = math.fsum(overall * overall), math.fsum(overall * overall * overall)
    within = math.fsum(share * (cells.n_rows - 1) / (size - 1)) / n_cells
    between = (squares * n_cells - math.fsum(share * share) / n_cells) / (n_cells - 1)
    pair_variance = max(0.0, squares - 2 * cubes + squares * squares)
    error = math.sqrt(pair_variance * math.fsum(2 / (sizes * (sizes - 1)))) / n_cells
    # A small table cannot give much evidence. If it shows no exception, less will do.
    is_pure = within == 0 and 2 * sizes.sum() >= cells.sizes.sum()
    return between - within > (_LEAST_Z_WITHOUT_EXCEPTIONS if is_pure else _LEAST_Z) * error > 0


def _repeats_if_means(
    cells: _Cells,
    counts: Array,
    info: MetaInfo,
    layout: BinLayout,
    device: Device,
    collective: Collective,
) -> Repeats | None:
    """None unless each row's target is the mean of as many observations as its count says.

    There are three signs of that: every row has a cell to itself, each target times its count is a
    whole number, and the counts have no common divisor. Single observations can show any one of
    them, so two are required.
    """
    if largest_magnitude(info.target, collective) == math.inf:  # A censored time is no mean.
        return None
    xp, n_rows, total = device.xp, info.n_global_rows, _total(counts, collective)
    is_fraction = (info.target != xp.rint(info.target)).any(axis=0)
    are_fractions = 2 * _total(counts * is_fraction, collective) > total
    n_values = [float(size) for size in layout.features["size"] if size > 1]
    has_one_column, has_key = len(n_values) == 1, max(n_values, default=0) >= _KEY_SHARE * n_rows

    # No two rows share a cell, though cells are so few that chance would make some. Beside other
    # columns, an id keeps rows apart too, and so does a survey that asks each person each question.
    n_collisions = len(cells.sizes) * n_rows / (2 * math.prod(n_values))
    is_cross_table = bool(cells.sizes.max() == 1) and n_collisions >= _LEAST_COLLISIONS
    is_cross_table &= has_one_column or (are_fractions and not has_key)

    # A rate times its count is a whole number of events, as far as a float32 rate can show.
    events = abs(info.target * counts)
    is_off = abs(events - xp.rint(events)) > xp.minimum(events * 2.0**-22, 2.0**-6)
    n_off, n_fractions = _total(is_off, collective), _total(is_fraction, collective)
    are_rates = are_fractions and n_fractions >= _LEAST_FRACTIONS and not n_off

    # Round weights, such as 1,000 for each row, make whole numbers of any rounded target. But it
    # would be a coincidence if that lay between 0 and 1 and had just the digits that they allow.
    are_shares = are_rates and not _total((info.target < 0) | (info.target > 1), collective)
    divisor = _find_divisor(counts, device, collective)
    if are_shares:
        whole_events = xp.rint(events).astype(np.int64).ravel()
        divisor = math.gcd(divisor, _find_divisor(whole_events, device, collective))
    if is_cross_table + are_rates + (divisor == 1) < 2:
        return None

    # Repeating a mean does not bring back the noise that it averaged out. So the full count is
    # trusted only if the mean is precise and is all that is known of its cell. With more than one
    # column it must also be a rate, since a panel of single measurements has the same shape.
    # Otherwise the means' own scatter is taken as the noise, as in weighted least squares.
    are_precise = are_rates and 2 * _total(counts >= _PRECISE_COUNT, collective) > n_rows
    are_precise = are_precise and any(
        _differ_beyond_chance(rates, counts, are_shares, n_rows, collective)
        for rates in info.target
    )
    if (is_cross_table or has_key) and (are_precise or has_one_column):
        return Repeats(counts, 1.0)

    # In doubt, single observations are the safer guess, unless uneven counts make it hide effects.
    relative = counts * (n_rows / total)
    is_uneven = exact_sum(relative * relative, collective) > _UNEVEN * n_rows
    return Repeats(counts, total / n_rows) if are_precise or is_uneven else None


def _differ_beyond_chance(
    rates: Array, counts: Array, are_shares: bool, n_rows: int, collective: Collective
) -> bool:
    """Whether binomial or Poisson noise explains under half of the rates' scatter."""
    mean = exact_sum(rates * counts, collective) / _total(counts, collective)
    scatter = exact_sum((rates - mean) * (rates - mean) * counts, collective) / n_rows
    return scatter > 2 * (mean * (1 - mean) if are_shares else abs(mean))


def _find_divisor(numbers: Array, device: Device, collective: Collective) -> int:
    """The greatest common divisor of the lowest distinct ones among these whole numbers."""
    return math.gcd(*_lowest_distinct(numbers, _N_LIGHTEST, device, collective).tolist())


def _lowest_distinct(values: Array, n: int, device: Device, collective: Collective) -> np.ndarray:
    """The `n` lowest distinct values of all ranks, ascending."""
    values = device.xp.sort(values)
    is_first = device.xp.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    return np.unique(np.concatenate(collective.allgather(to_host(values[is_first][:n]))))[:n]


def _total(values: Array, collective: Collective) -> int:
    """The sum of integers or booleans over all ranks."""
    return int(collective.allreduce(np.array([int(values.sum())]))[0])
