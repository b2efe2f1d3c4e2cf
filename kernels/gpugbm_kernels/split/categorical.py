"""Splits on sets of categories.

With many categories, some set always fits the noise. So each category's effect is first shrunk
towards the average one, the more the fewer rows it has and the less the categories differ beyond
chance. The shrunk effects are sorted into buckets, which are then scanned like a number's bins.
`tests/reference_categories.py` does the same in plain NumPy.

All `warp` call these functions together, and get the same results.
"""

import math
from typing import NamedTuple

import numpy as np

from gpugbm_kernels import warp
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import fma, inlined
from gpugbm_kernels.layout import N_BUCKETS, NONE, TreeBuffers
from gpugbm_kernels.split.gain import NodeStats, Split, scan_bins

_FREE_CATEGORIES = 8.0  # a choice among so few fits noise no better than a number's cuts do
_DOUBT = 2.0  # standard errors by which the spread must exceed chance
_MARGIN = 1.3  # on the noise, as earlier splits on the same rows have flattered the estimate
# A spread below this share of chance shows that earlier trees have fitted these rows' noise. Each
# further split would fit more of it, as leaves take their true sums.
_SPENT = 0.7
_HARMLESS_CATEGORIES = 16.0  # so few may always split, which finds effects that only pairs have
_OVERALL_STEPS = 8.0  # how many pairs of bins the tree's overall noise counts for
_BUCKET_BITS = N_BUCKETS.bit_length() - 1
_FINE_BITS = 3 * _BUCKET_BITS  # a crowded bucket may be divided anew three times
_LARGEST_SUM = 2.0**62  # of gradients in fixed point


class CategoryOrder(NamedTuple):
    """Maps a category's sums to its bucket."""

    centre: float  # the gradient per unit of hessian that effects are measured from
    prior: float  # a hessian, of imagined rows at the centre
    lowest: float
    steps: float  # buckets per unit of effect; 0 if the categories do not differ enough


Sums = tuple[float, float, float]


@inlined
def _added(one: Sums, other: Sums) -> Sums:
    return one[0] + other[0], one[1] + other[1], one[2] + other[2]


@inlined
def _totals(sums: Sums) -> Sums:
    return warp.total(sums[0]), warp.total(sums[1]), warp.total(sums[2])


@inlined
def _effect(bins: Array, category: int, mean: float, prior: float) -> float:
    hessian = float(bins[category, 1])
    if hessian <= 0.0:
        return 0.0
    return fma(-hessian, mean, float(bins[category, 0])) / (hessian + prior)


@inlined
def _mean_of(bins: Array, bin_: int) -> tuple[float, float]:
    """A bin's gradient per unit of hessian, and its hessian."""
    hessian = float(bins[bin_, 1])
    return float(bins[bin_, 0]) / hessian, hessian


@inlined
def _compare_bins(bins: Array, start: int, stop: int, mean: float) -> Sums:
    """How far the filled bins lie from the mean and from the last filled one; how many have one."""
    between = steps = n_steps = last_mean = last_hessian = 0.0
    for bin_ in range(start, stop):
        if bins[bin_, 1] <= 0:
            continue
        bin_mean, hessian = _mean_of(bins, bin_)
        between = fma((bin_mean - mean) * (bin_mean - mean), hessian, between)
        earlier = start - 1
        while last_hessian == 0.0 and earlier >= 0:
            if bins[earlier, 1] > 0:
                last_mean, last_hessian = _mean_of(bins, earlier)
            earlier -= 1
        if last_hessian > 0.0:
            step, share = bin_mean - last_mean, hessian / (hessian + last_hessian)
            steps = fma(step * step, share * last_hessian, steps)
            n_steps += 1.0
        last_mean, last_hessian = bin_mean, hessian
    return between, steps, n_steps


@inlined
def estimate_noise(buffers: TreeBuffers, stats: NodeStats, place: int) -> float:
    """The variance of a node's gradients per unit of hessian, from the bins of a few numbers.

    Neighbouring bins differ by the variance within them, and to that comes the variance between
    them. The tree's overall figure alone would pass a noisy node's noise off as signal.
    """
    state, histogram = buffers.state[0], buffers.histograms[place]
    mean = float(stats.gradient) / float(stats.hessian)
    steps = between = n_steps = 0.0
    for index in buffers.noise_features:
        feature = buffers.features[index]
        bins = histogram[feature.offset :]
        sums = 0.0, 0.0, 0.0
        for lane in warp.mine():
            start, stop = warp.stretch(lane, feature.n_bins)
            sums = _added(sums, _compare_bins(bins, start, stop, mean))
        between, steps, n_steps = _added((between, steps, n_steps), _totals(sums))
    within = fma(state.noise, _OVERALL_STEPS, steps) / (n_steps + _OVERALL_STEPS)
    rows_share = state.row_hessian / (float(stats.hessian) * max(1, len(buffers.noise_features)))
    return _MARGIN * fma(max(0.0, between - steps), rows_share, within)


@inlined
def _compare_categories(bins: Array, start: int, stop: int, mean: float) -> Sums:
    """The sum of the categories' weighted squared effects, that of its terms' squares, a count."""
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
    """The categories' mean, each weighted by the share of its effect that shrinking leaves.

    Only around this one do the shrunk gradients still add up to the node's. Any difference would
    fall to the right child, and make a few rows there look like a huge gain.
    """
    gradient = weight = 0.0
    for lane in warp.mine():
        start, stop = warp.stretch(lane, len(bins))
        lane_gradient = lane_weight = 0.0
        for category in range(start, stop):
            if bins[category, 1] > 0:
                hessian = float(bins[category, 1])
                scale = 1.0 / (hessian + prior)
                lane_gradient = fma(float(bins[category, 0]), scale, lane_gradient)
                lane_weight = fma(hessian, scale, lane_weight)
        gradient, weight = gradient + lane_gradient, weight + lane_weight
    return warp.total(gradient) / warp.total(weight)


@inlined
def _ladder(stats: NodeStats, bins: Array, noise: float) -> CategoryOrder:
    """Empirical Bayes: the prior follows from how far the categories' spread exceeds chance."""
    mean = float(stats.gradient) / float(stats.hessian)
    sums = 0.0, 0.0, 0.0
    for lane in warp.mine():
        start, stop = warp.stretch(lane, len(bins))
        sums = _added(sums, _compare_categories(bins, start, stop, mean))
    spread, squares, n_present = _totals(sums)
    if not spread > _SPENT * noise * max(0.0, n_present - _HARMLESS_CATEGORIES):
        return CategoryOrder(mean, 0.0, 0.0, 0.0)
    n_free = max(0.0, n_present - _FREE_CATEGORIES)
    # The spread's own standard error: heavy tails make it larger than a chi-square's, but a few
    # strong effects must not pass for it.
    error = min(math.sqrt(squares), 3.0 * noise * math.sqrt(2.0 * n_free))
    excess = fma(-_DOUBT, error, fma(-noise, n_free, spread))
    excess = max(excess, spread * _FREE_CATEGORIES / n_present)
    prior = noise * n_free / excess * float(stats.hessian) / n_present
    centre = _centre(bins, prior) if prior > 0.0 else mean
    lowest = highest = 0.0
    for category in warp.strided(len(bins)):
        effect = _effect(bins, category, centre, prior)
        lowest, highest = min(lowest, effect), max(highest, effect)
    lowest, highest = -warp.greatest(-lowest), warp.greatest(highest)
    steps = N_BUCKETS / (highest - lowest) if highest > lowest else 0.0
    return CategoryOrder(centre, prior, lowest, steps)


@inlined
def _position(ladder: CategoryOrder, effect: float) -> int:
    """An effect's bucket, followed by `_FINE_BITS` bits for its place within that bucket."""
    position = (effect - ladder.lowest) * ladder.steps * (1 << _FINE_BITS)
    return int(min(position, (N_BUCKETS << _FINE_BITS) - 1.0))


@inlined
def _shrunk_gradient(ladder: CategoryOrder, gradient: int, hessian: int, effect: float) -> int:
    if hessian <= 0:
        return gradient
    if abs(ladder.centre) * hessian < _LARGEST_SUM:
        return int((ladder.centre + effect) * hessian)
    # The effect all but cancels such a centre, and the error of their sum could overflow.
    share = hessian / (hessian + ladder.prior)
    return int(fma(ladder.centre, ladder.prior, float(gradient)) * share)


@inlined
def _fill_buckets(
    ladder: CategoryOrder, bins: Array, first: int, shift: int, buckets: Array
) -> None:
    """Each takes `1 << shift` positions, from `first` on. The outer two also take all beyond."""
    warp.meet()
    for bucket in warp.strided(N_BUCKETS):
        buckets[bucket, 0] = buckets[bucket, 1] = 0
    warp.meet()
    for category in warp.strided(len(bins)):
        gradient, hessian = bins[category, 0], bins[category, 1]
        if gradient != 0 or hessian != 0:
            effect = _effect(bins, category, ladder.centre, ladder.prior)
            bucket = min(max((_position(ladder, effect) - first) >> shift, 0), N_BUCKETS - 1)
            warp.add(buckets, bucket, 0, _shrunk_gradient(ladder, gradient, hessian, effect))
            warp.add(buckets, bucket, 1, hessian)
    warp.meet()


@inlined
def _find_crowded(stats: NodeStats, buckets: Array) -> int:
    """The bucket that holds nearly all, if too little lies beside it for any cut; else NONE.

    A few rows with an extreme effect do this, by stretching the range that the buckets divide.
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
    """The better of `best` and this feature's sets. `buckets` is scratch, int64 [N_BUCKETS, 2].

    The `bin` of such a split is the first position that goes right.
    """
    ladder = _ladder(stats, bins, noise)
    if ladder.steps == 0.0:
        return best
    first, shift = 0, _FINE_BITS
    while True:
        _fill_buckets(ladder, bins, first, shift, buckets)
        crowded = _find_crowded(stats, buckets)
        if crowded == NONE or shift == 0:
            break
        first, shift = first + (crowded << shift), shift - _BUCKET_BITS
    best = scan_bins(stats, buckets, 0, N_BUCKETS, (0, 0), (0, 0), feature, 0, best)
    if best.feature != feature:
        return best
    first_right = first + (best.bin << shift)
    return Split(best.children_gain, best.left_gradient, best.left_hessian, feature, first_right, 0)


@inlined
def _goes_left(ladder: CategoryOrder, bins: Array, category: int, first_right: int) -> bool:
    """Categories that the node has not seen go where an average one would."""
    effect = _effect(bins, category, ladder.centre, ladder.prior) if category < len(bins) else 0.0
    return _position(ladder, effect) < first_right


@inlined
def list_categories(
    stats: NodeStats, bins: Array, noise: float, split: Split, n_categories: int, words: Array
) -> Split:
    """Write the set that `split` stands for as bits, and give the split its true sums."""
    ladder = _ladder(stats, bins, noise)
    gradient = hessian = 0
    for word in warp.strided(len(words)):
        bits = 0
        for category in range(32 * word, min(32 * word + 32, len(bins))):
            if _goes_left(ladder, bins, category, split.bin):
                bits |= 1 << (category & 31)
                gradient += bins[category, 0]
                hessian += bins[category, 1]
        words[word] = np.uint32(bits)
    gradient, hessian = warp.total(gradient), warp.total(hessian)
    missing_left = _goes_left(ladder, bins, n_categories, split.bin)
    return Split(split.children_gain, gradient, hessian, split.feature, 0, 1 if missing_left else 0)
