"""The search for splits that send a set of categories left.

The usual method sorts a feature's categories by gradient / hessian and scans them in that order.
With many categories, it always finds a set that fits the noise. So this search shrinks them first:

- `noise_from` measures how much the node's gradients vary by chance.
- `choose_prior` compares the spread between the categories with that. A category's *effect* is how
  far its gradient / hessian lies from the average, shrunk by the prior: the more so the fewer rows
  it has, and the less the categories differ beyond chance.
- The categories are summed into `N_BUCKETS` buckets by effect, which takes the place of a sort, and
  the buckets are scanned as if they were a numeric feature's bins.
- `write_category_set` turns the winning cut into a set. Shrinking only chooses the split: the
  children get their true sums.

This module has the formulas, and `cpu/categorical.py` and `cuda/categorical.py` have the loops. A
sum of floats depends on its order, so both add as a warp does: each of 32 lanes adds up its own
range of the bins (`warp.lane_range`), and then the lanes' sums are added in order.

`bins` is one feature's part of a histogram, int64 [bin, 2], in which missing values are one more
category. `tests/reference_categories.py` does the whole search in plain NumPy.
"""

import math
from typing import NamedTuple

import numpy as np

from gpugbm_kernels import warp
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import fma, inlined, int64, select
from gpugbm_kernels.layout import N_BUCKETS, ROWS_IN, TreeBuffers
from gpugbm_kernels.split.gain import NodeStats, Pair, Split

# Up to this many categories are not shrunk: so few fit noise no better than numeric cuts do.
_FREE_CATEGORIES = 8.0
_STANDARD_ERRORS = 2.0  # only the spread that exceeds chance by this many counts as signal
_NOISE_INFLATION = 1.3  # earlier splits on the same rows make the measured noise too low
# A spread below this fraction of chance shows that earlier trees have already fitted these rows'
# noise. Another split would fit more of it, as leaves take their true sums, so none is made.
_MIN_SPREAD_RATIO = 0.7
# Up to this many categories are exempt, which finds effects that show only in a pair of features.
_HARMLESS_CATEGORIES = 16.0
_TREE_NOISE_PAIRS = 8.0  # the whole tree's noise counts as this many pairs of a node's bins
_BUCKET_BITS = N_BUCKETS.bit_length() - 1
_FINE_BITS = 3 * _BUCKET_BITS  # so that a crowded bucket can be subdivided three times
_MAX_SUM = 2.0**62  # of gradients in fixed point


class CategoryOrder(NamedTuple):
    """The map from a category's sums to its effect, and from there to its bucket.

    The effect is (gradient - centre * hessian) / (hessian + prior), and the bucket is
    (effect - lowest) * buckets_per_unit.
    """

    centre: float  # the gradient per unit of hessian that effects are measured from
    prior: float  # the hessian of imaginary rows at the centre, which every category is given
    lowest: float  # the lowest effect
    buckets_per_unit: float  # 0 if the categories do not differ enough to be split


Sums = tuple[float, float, float]
# The positions that the buckets cover, as (first, shift): bucket `b` takes the `1 << shift` from
# `first + (b << shift)` on. The first and last buckets also take all positions beyond them.
Zoom = tuple[int, int]
WHOLE_RANGE = 0, _FINE_BITS


@inlined
def added(one: Sums, other: Sums) -> Sums:
    return one[0] + other[0], one[1] + other[1], one[2] + other[2]


@inlined
def mean_of(stats: NodeStats) -> float:
    return float(stats.gradient) / float(stats.hessian)


@inlined
def effect_of(category: Pair, centre: float, prior: float) -> float:
    """A category's effect (see `CategoryOrder`), which is 0 if it has no hessian."""
    gradient, hessian = category
    return fma(-hessian, centre, gradient) / (hessian + prior) if hessian > 0.0 else 0.0


@inlined
def add_bin(sums: Sums, this: Pair, last: Pair, mean: float) -> Sums:
    """Add a numeric feature's bin to the sums that measure how its non-empty bins vary.

    `this` and `last` are the gradient / hessian and the hessian: of the bin, and of the non-empty
    one before it, or zeros. The sums are of the squared differences from `mean`, of those from the
    last bin, and of such pairs. Each square is weighted so that, if the feature has no effect, its
    expected value is the noise.
    """
    (between, adjacent, n_pairs), (bin_mean, hessian), (last_mean, last_hessian) = sums, this, last
    # Terms that do not count are zeroed, as a branch would become a slow, masked vector store.
    is_pair = (hessian > 0.0) & (last_hessian > 0.0)
    deviation = bin_mean - mean if hessian > 0.0 else 0.0
    difference = bin_mean - last_mean if is_pair else 0.0
    share = hessian / (hessian + last_hessian) if is_pair else 0.0
    return (
        fma(deviation * deviation, hessian, between),
        fma(difference * difference, share * last_hessian, adjacent),
        n_pairs + (1.0 if is_pair else 0.0),
    )


@inlined
def noise_from(buffers: TreeBuffers, stats: NodeStats, sums: Sums) -> float:
    """The variance of a node's gradients per unit of hessian, from the sums of `add_bin`.

    A histogram has no sums of squares, so this looks at a few finely binned numeric features.
    Adjacent bins have nearly the same true mean, so their differences measure the variance within
    bins. The variance between the bins is added to that. The figure for the whole tree,
    `STATE.noise`, is only a prior: on its own, it would pass a noisy node's noise off as signal.
    """
    state, (between, adjacent, n_pairs) = buffers.state[0], sums
    within = fma(state.noise, _TREE_NOISE_PAIRS, adjacent) / (n_pairs + _TREE_NOISE_PAIRS)
    row_fraction = state.row_hessian / (float(stats.hessian) * max(1, len(buffers.noise_features)))
    return _NOISE_INFLATION * fma(max(0.0, between - adjacent), row_fraction, within)


@inlined
def add_to_spread(sums: Sums, category: Pair, mean: float) -> Sums:
    """Add a category to the sums that measure how the non-empty ones differ from `mean`.

    Each has the term hessian * unshrunk effect ** 2. The sums are of the terms, which is the
    *spread*, of their squares, and of their number.
    """
    (spread, squares, n_present), hessian = sums, category[1]
    effect = effect_of(category, mean, 0.0)
    term = effect * effect * hessian
    spread, squares = fma(effect * effect, hessian, spread), fma(term, term, squares)
    return spread, squares, n_present + (1.0 if hessian > 0.0 else 0.0)


@inlined
def needs_noise(sums: Sums) -> bool:
    """Whether the next two functions depend on the noise, given these sums of `add_to_spread`."""
    return sums[2] > _FREE_CATEGORIES


@inlined
def is_spread_enough(sums: Sums, noise: float) -> bool:
    spread, _, n_present = sums
    return spread > _MIN_SPREAD_RATIO * noise * max(0.0, n_present - _HARMLESS_CATEGORIES)


@inlined
def choose_prior(stats: NodeStats, sums: Sums, noise: float) -> float:
    """Choose it by empirical Bayes, from the sums of `add_to_spread`.

    By chance alone, each category adds about `noise` to the spread. The excess over that estimates
    the variance of the true effects, and the prior is the noise divided by that variance.
    """
    spread, squares, n_present = sums
    n_penalised = max(0.0, n_present - _FREE_CATEGORIES)
    # The spread's standard error. It is measured, as heavy tails make it larger than a
    # chi-square's, but capped, so that a few strong effects are not mistaken for it.
    error = min(math.sqrt(squares), 3.0 * noise * math.sqrt(2.0 * n_penalised))
    excess = fma(-_STANDARD_ERRORS, error, fma(-noise, n_penalised, spread))
    excess = max(excess, spread * _FREE_CATEGORIES / n_present)
    return noise * n_penalised / excess * float(stats.hessian) / n_present


@inlined
def add_to_centre(sums: Sums, category: Pair, prior: float) -> Sums:
    """Add a category to the two sums that `centre_from` divides."""
    gradient, hessian = category
    scale = 1.0 / (hessian + prior) if hessian > 0.0 else 0.0
    return fma(gradient, scale, sums[0]), fma(hessian, scale, sums[1]), 0.0


@inlined
def centre_from(sums: Sums) -> float:
    """The mean of the categories' gradient / hessian, weighted by hessian / (hessian + prior).

    Only around this centre do the shrunk gradients still add up to the node's. The scan gets the
    right child by subtraction, so any difference would land there, and could make a few rows look
    like a huge gain.
    """
    return sums[0] / sums[1]


@inlined
def order_from(centre: float, prior: float, lowest: float, highest: float) -> CategoryOrder:
    """Fit the buckets to the range of the effects."""
    buckets_per_unit = N_BUCKETS / (highest - lowest) if highest > lowest else 0.0
    return CategoryOrder(centre, prior, lowest, buckets_per_unit)


@inlined
def _position(order: CategoryOrder, effect: float) -> int:
    """An effect's bucket in fixed point, with `_FINE_BITS` bits for where in the bucket it lies."""
    position = (effect - order.lowest) * order.buckets_per_unit * (1 << _FINE_BITS)
    return int(min(position, (N_BUCKETS << _FINE_BITS) - 1.0))


@inlined
def bucket_of(order: CategoryOrder, effect: float, zoom: Zoom) -> int:
    return min(max((_position(order, effect) - zoom[0]) >> zoom[1], 0), N_BUCKETS - 1)


@inlined
def shrunk_gradient(order: CategoryOrder, gradient: int, hessian: int, effect: float) -> int:
    """The gradient sum that a category would have if its shrunk effect were its true one."""
    if abs(order.centre) * hessian < _MAX_SUM:
        return select(hessian > 0, int((order.centre + effect) * hessian), gradient)
    # So large a centre all but cancels with the effect, and the rounding error of their sum could
    # overflow an int64. This form is equal, and has no such cancellation.
    share = hessian / (hessian + order.prior)
    return int(fma(order.centre, order.prior, float(gradient)) * share)


@inlined
def zoom_in(stats: NodeStats, buckets: Array, counts: Array, zoom: Zoom) -> Zoom:
    """Spread the buckets over one that has nearly all of the node, if no cut is allowed beside it.

    A few rows with an extreme effect cause this. They stretch the range so far that all other
    categories share a bucket, and are themselves too few for `min_child_weight` or
    `min_samples_leaf`. Otherwise this returns `zoom` unchanged. `counts` are the buckets' row
    counts, or zeros.
    """
    below, n_below, (first, shift) = 0, 0, zoom
    for bucket in range(N_BUCKETS if shift else 0):
        up_to, n_up_to = below + buckets[bucket, 1], n_below + counts[bucket, ROWS_IN]
        if up_to >= stats.min_hessian and n_up_to >= stats.min_rows:
            above, n_above = stats.hessian - up_to, stats.n_rows - n_up_to
            is_blocked = above < stats.min_hessian or n_above < stats.min_rows
            is_crowded = (
                below + above < stats.hessian // N_BUCKETS
                or n_below + n_above < stats.n_rows // N_BUCKETS
            )
            if min(below, above) >= 0 and is_blocked and is_crowded:
                return first + (bucket << shift), shift - _BUCKET_BITS
            break
        below, n_below = up_to, n_up_to
    return first, shift


@inlined
def split_at(split: Split, bucket: int, zoom: Zoom) -> Split:
    """A split before a bucket, with its `bin` set to the first `_position` that goes right."""
    first_right = zoom[0] + (bucket << zoom[1])
    gradient, hessian = split.left_gradient, split.left_hessian
    return Split(split.children_gain, gradient, hessian, split.feature, first_right, 0)


@inlined
def pair_of(bins: Array, bin_: int) -> Pair:
    return float(bins[bin_, 0]), float(bins[bin_, 1])


@inlined
def _goes_left(order: CategoryOrder, category: Pair, first_right: int) -> bool:
    """A category that has no rows in this node goes where an average one would."""
    return _position(order, effect_of(category, order.centre, order.prior)) < first_right


@inlined
def write_category_set(
    order: CategoryOrder, bins: Array, split: Split, n_categories: int, words: Array
) -> Split:
    """Turn a split from `split_at` into a set, and return it with its true sums. Warp-wide.

    `words`, uint32 [word], gets a bit for each category that goes left; each lane writes whole
    words.
    """
    gradient = hessian = 0
    for word in warp.strided(len(words)):
        bits = 0
        for category in range(np.uint32(32 * word), np.uint32(min(32 * word + 32, len(bins)))):
            mask = -int64(_goes_left(order, pair_of(bins, category), split.bin))
            bits |= mask & (1 << (int64(category) & 31))
            gradient += mask & bins[category, 0]
            hessian += mask & bins[category, 1]
        words[word] = np.uint32(bits)
    gradient, hessian = warp.reduce_sum(gradient), warp.reduce_sum(hessian)
    missing = pair_of(bins, n_categories) if n_categories < len(bins) else (0.0, 0.0)
    missing_left = 1 if _goes_left(order, missing, split.bin) else 0
    return Split(split.children_gain, gradient, hessian, split.feature, 0, missing_left)
