"""The search for splits that send a set of categories left.

The usual method sorts a feature's categories by gradient / hessian and scans them in that order.
With many categories, it always finds a set that fits the noise. So this search shrinks them first:

- `estimate_noise` measures how much the node's gradients vary by chance.
- `_order_categories` compares the spread between the categories with that, and chooses a prior. A
  category's *effect* is how far its gradient / hessian lies from the average, shrunk by the prior:
  the more so the fewer rows it has, and the less the categories differ beyond chance.
- `scan_categories` sums the categories into `N_BUCKETS` buckets by effect, which takes the place of
  a sort, and scans the buckets as if they were a numeric feature's bins.
- `write_category_set` turns the winning cut into a set. Shrinking only chooses the split: the
  children get their true sums.

`bins` is one feature's part of a histogram, int64 [bin, 2], in which missing values are one more
category. The public functions are warp-wide (see `warp`), and every lane gets the result.
`tests/reference_categories.py` does the same in plain NumPy.
"""

import math
from typing import NamedTuple

import numpy as np

from gpugbm_kernels import warp
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import fma, inlined
from gpugbm_kernels.layout import N_BUCKETS, NONE, TreeBuffers
from gpugbm_kernels.split.gain import NodeStats, Split, scan_bins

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


@inlined
def _added(one: Sums, other: Sums) -> Sums:
    return one[0] + other[0], one[1] + other[1], one[2] + other[2]


@inlined
def _totals(sums: Sums) -> Sums:
    return warp.reduce_sum(sums[0]), warp.reduce_sum(sums[1]), warp.reduce_sum(sums[2])


@inlined
def _effect(bins: Array, category: int, centre: float, prior: float) -> float:
    """A category's effect (see `CategoryOrder`), which is 0 if it has no hessian."""
    hessian = float(bins[category, 1])
    if hessian <= 0.0:
        return 0.0
    return fma(-hessian, centre, float(bins[category, 0])) / (hessian + prior)


@inlined
def _mean_of(bins: Array, bin_: int) -> tuple[float, float]:
    """A bin's gradient per unit of hessian, and its hessian."""
    hessian = float(bins[bin_, 1])
    return float(bins[bin_, 0]) / hessian, hessian


@inlined
def _compare_bins(bins: Array, start: int, stop: int, mean: float) -> Sums:
    """Measure how the non-empty ones of a numeric feature's `bins[start:stop]` vary.

    Returns the sum of their squared differences from `mean`, the same from the non-empty bin before
    each, and the number of such pairs. Each square is weighted so that, if the feature has no
    effect, its expected value is the noise.
    """
    between = adjacent = n_pairs = last_mean = last_hessian = 0.0
    for bin_ in range(start, stop):
        if bins[bin_, 1] <= 0:
            continue
        bin_mean, hessian = _mean_of(bins, bin_)
        between = fma((bin_mean - mean) * (bin_mean - mean), hessian, between)
        earlier = start - 1
        # The first pair may begin in another lane's range.
        while last_hessian == 0.0 and earlier >= 0:
            if bins[earlier, 1] > 0:
                last_mean, last_hessian = _mean_of(bins, earlier)
            earlier -= 1
        if last_hessian > 0.0:
            difference, share = bin_mean - last_mean, hessian / (hessian + last_hessian)
            adjacent = fma(difference * difference, share * last_hessian, adjacent)
            n_pairs += 1.0
        last_mean, last_hessian = bin_mean, hessian
    return between, adjacent, n_pairs


@inlined
def estimate_noise(buffers: TreeBuffers, stats: NodeStats, slot: int) -> float:
    """The variance of a node's gradients per unit of hessian, from its histogram in `slot`.

    A histogram has no sums of squares, so this looks at a few finely binned numeric features.
    Adjacent bins have nearly the same true mean, so their differences measure the variance within
    bins. The variance between the bins is added to that. The figure for the whole tree,
    `STATE.noise`, is only a prior: on its own, it would pass a noisy node's noise off as signal.
    """
    state, histogram = buffers.state[0], buffers.histograms[slot]
    mean = float(stats.gradient) / float(stats.hessian)
    adjacent = between = n_pairs = 0.0
    for index in buffers.noise_features:
        feature = buffers.features[index]
        bins = histogram[feature.offset :]
        sums = 0.0, 0.0, 0.0
        for lane in warp.my_lanes():
            start, stop = warp.lane_range(lane, feature.n_bins)
            sums = _added(sums, _compare_bins(bins, start, stop, mean))
        between, adjacent, n_pairs = _added((between, adjacent, n_pairs), _totals(sums))
    within = fma(state.noise, _TREE_NOISE_PAIRS, adjacent) / (n_pairs + _TREE_NOISE_PAIRS)
    row_fraction = state.row_hessian / (float(stats.hessian) * max(1, len(buffers.noise_features)))
    return _NOISE_INFLATION * fma(max(0.0, between - adjacent), row_fraction, within)


@inlined
def _compare_categories(bins: Array, start: int, stop: int, mean: float) -> Sums:
    """Measure how the non-empty categories among `bins[start:stop]` differ from `mean`.

    Each has the term hessian * unshrunk effect ** 2. Returns the sum of the terms, which is the
    *spread*, the sum of their squares, and their number.
    """
    spread = squares = n_present = 0.0
    for category in range(start, stop):
        if bins[category, 1] > 0:
            effect, hessian = _effect(bins, category, mean, 0.0), float(bins[category, 1])
            term = effect * effect * hessian
            spread, squares = fma(effect * effect, hessian, spread), fma(term, term, squares)
            n_present += 1.0
    return spread, squares, n_present


@inlined
def _centre(bins: Array, prior: float) -> float:
    """The mean of the categories' gradient / hessian, weighted by hessian / (hessian + prior).

    Only around this centre do the shrunk gradients still add up to the node's. The scan gets the
    right child by subtraction, so any difference would land there, and could make a few rows look
    like a huge gain.
    """
    gradient = weight = 0.0
    for lane in warp.my_lanes():
        start, stop = warp.lane_range(lane, len(bins))
        lane_gradient = lane_weight = 0.0
        for category in range(start, stop):
            if bins[category, 1] > 0:
                hessian = float(bins[category, 1])
                scale = 1.0 / (hessian + prior)
                lane_gradient = fma(float(bins[category, 0]), scale, lane_gradient)
                lane_weight = fma(hessian, scale, lane_weight)
        gradient, weight = gradient + lane_gradient, weight + lane_weight
    return warp.reduce_sum(gradient) / warp.reduce_sum(weight)


@inlined
def _order_categories(stats: NodeStats, bins: Array, noise: float) -> CategoryOrder:
    """Choose the prior by empirical Bayes, and fit the buckets to the range of the effects.

    By chance alone, each category adds about `noise` to the spread. The excess over that estimates
    the variance of the true effects, and the prior is the noise divided by that variance.
    """
    mean = float(stats.gradient) / float(stats.hessian)
    sums = 0.0, 0.0, 0.0
    for lane in warp.my_lanes():
        start, stop = warp.lane_range(lane, len(bins))
        sums = _added(sums, _compare_categories(bins, start, stop, mean))
    spread, squares, n_present = _totals(sums)
    if not spread > _MIN_SPREAD_RATIO * noise * max(0.0, n_present - _HARMLESS_CATEGORIES):
        return CategoryOrder(mean, 0.0, 0.0, 0.0)
    n_penalised = max(0.0, n_present - _FREE_CATEGORIES)
    # The spread's standard error. It is measured, as heavy tails make it larger than a
    # chi-square's, but capped, so that a few strong effects are not mistaken for it.
    error = min(math.sqrt(squares), 3.0 * noise * math.sqrt(2.0 * n_penalised))
    excess = fma(-_STANDARD_ERRORS, error, fma(-noise, n_penalised, spread))
    excess = max(excess, spread * _FREE_CATEGORIES / n_present)
    prior = noise * n_penalised / excess * float(stats.hessian) / n_present
    centre = _centre(bins, prior) if prior > 0.0 else mean
    lowest = highest = 0.0
    for category in warp.strided(len(bins)):
        effect = _effect(bins, category, centre, prior)
        lowest, highest = min(lowest, effect), max(highest, effect)
    lowest, highest = -warp.reduce_max(-lowest), warp.reduce_max(highest)
    buckets_per_unit = N_BUCKETS / (highest - lowest) if highest > lowest else 0.0
    return CategoryOrder(centre, prior, lowest, buckets_per_unit)


@inlined
def _position(order: CategoryOrder, effect: float) -> int:
    """An effect's bucket in fixed point, with `_FINE_BITS` bits for where in the bucket it lies."""
    position = (effect - order.lowest) * order.buckets_per_unit * (1 << _FINE_BITS)
    return int(min(position, (N_BUCKETS << _FINE_BITS) - 1.0))


@inlined
def _shrunk_gradient(order: CategoryOrder, gradient: int, hessian: int, effect: float) -> int:
    """The gradient sum that a category would have if its shrunk effect were its true one."""
    if hessian <= 0:
        return gradient
    if abs(order.centre) * hessian < _MAX_SUM:
        return int((order.centre + effect) * hessian)
    # So large a centre all but cancels with the effect, and the rounding error of their sum could
    # overflow an int64. This form is equal, and has no such cancellation.
    share = hessian / (hessian + order.prior)
    return int(fma(order.centre, order.prior, float(gradient)) * share)


@inlined
def _fill_buckets(
    order: CategoryOrder, bins: Array, first: int, shift: int, buckets: Array
) -> None:
    """Overwrite `buckets` with the sums of the categories' shrunk gradients and their hessians.

    Bucket `b` takes the `1 << shift` positions from `first + (b << shift)` on. The first and last
    buckets also take all positions beyond them.
    """
    warp.sync()
    for bucket in warp.strided(N_BUCKETS):
        buckets[bucket, 0] = buckets[bucket, 1] = 0
    warp.sync()
    for category in warp.strided(len(bins)):
        gradient, hessian = bins[category, 0], bins[category, 1]
        if gradient != 0 or hessian != 0:
            effect = _effect(bins, category, order.centre, order.prior)
            bucket = min(max((_position(order, effect) - first) >> shift, 0), N_BUCKETS - 1)
            warp.atomic_add(buckets, bucket, 0, _shrunk_gradient(order, gradient, hessian, effect))
            warp.atomic_add(buckets, bucket, 1, hessian)
    warp.sync()


@inlined
def _find_crowded(stats: NodeStats, buckets: Array) -> int:
    """The bucket that holds nearly all the hessian, if no cut is allowed beside it; else NONE.

    A few rows with an extreme effect cause this. They stretch the range so far that all other
    categories share a bucket, and are themselves too light for `min_child_weight`.
    """
    below = 0
    for bucket in range(N_BUCKETS):
        if below + buckets[bucket, 1] >= stats.min_hessian:
            above = stats.hessian - below - buckets[bucket, 1]
            is_blocked = min(below, above) >= 0 and above < stats.min_hessian
            return bucket if is_blocked and below + above < stats.hessian // N_BUCKETS else NONE
        below += buckets[bucket, 1]
    return NONE


@inlined
def scan_categories(
    stats: NodeStats, bins: Array, noise: float, feature: int, buckets: Array, best: Split
) -> Split:
    """Return the better of `best` and this feature's best set of categories.

    In such a split, `bin` is the first `_position` that goes right, and the sums are shrunk ones.
    `buckets` is scratch that the lanes share: int64 [N_BUCKETS, 2].
    """
    order = _order_categories(stats, bins, noise)
    if order.buckets_per_unit == 0.0:
        return best
    first, shift = 0, _FINE_BITS
    while True:
        _fill_buckets(order, bins, first, shift, buckets)
        crowded = _find_crowded(stats, buckets)
        if crowded == NONE or shift == 0:
            break
        # Zoom in: spread all the buckets over the crowded one.
        first, shift = first + (crowded << shift), shift - _BUCKET_BITS
    best = scan_bins(stats, buckets, 0, N_BUCKETS, (0, 0), (0, 0), feature, 0, best)
    if best.feature != feature:
        return best
    first_right = first + (best.bin << shift)
    return Split(best.children_gain, best.left_gradient, best.left_hessian, feature, first_right, 0)


@inlined
def _goes_left(order: CategoryOrder, bins: Array, category: int, first_right: int) -> bool:
    """A category that has no rows in this node goes where an average one would."""
    effect = _effect(bins, category, order.centre, order.prior) if category < len(bins) else 0.0
    return _position(order, effect) < first_right


@inlined
def write_category_set(
    stats: NodeStats, bins: Array, noise: float, split: Split, n_categories: int, words: Array
) -> Split:
    """Turn a split from `scan_categories` into a set, and return it with its true sums.

    `words`, uint32 [word], gets a bit for each category that goes left; each lane writes whole
    words. The order is worked out again, which spares storing one with every candidate.
    """
    order = _order_categories(stats, bins, noise)
    gradient = hessian = 0
    for word in warp.strided(len(words)):
        bits = 0
        for category in range(32 * word, min(32 * word + 32, len(bins))):
            if _goes_left(order, bins, category, split.bin):
                bits |= 1 << (category & 31)
                gradient += bins[category, 0]
                hessian += bins[category, 1]
        words[word] = np.uint32(bits)
    gradient, hessian = warp.reduce_sum(gradient), warp.reduce_sum(hessian)
    missing_left = _goes_left(order, bins, n_categories, split.bin)
    return Split(split.children_gain, gradient, hessian, split.feature, 0, 1 if missing_left else 0)
