"""The search for categorical splits on a CPU. `split/categorical.py` has the method and formulas.

The lanes whose order of adding it must keep lie side by side here, so that vector instructions
advance several at once. Seven bins in three lanes would be:

    lane      0  1  2
    step 0    0  3  6
    step 1    1  4  .        a dot is an empty bin, which adds nothing
    step 2    2  5  .

Most features have no split as good as the node's best numeric one. `_might_beat` shows that for
many of them from their spread alone, and the rest of their search is skipped.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpugbm_kernels.cpu.intrinsics import advance, pointer
from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.intrinsics import inlined, int64, select
from gpugbm_kernels.layout import N_BUCKETS, NONE, ROWS_IN, TreeBuffers
from gpugbm_kernels.split import categorical, search
from gpugbm_kernels.split.categorical import CategoryOrder, Sums
from gpugbm_kernels.split.gain import (
    NodeStats,
    Split,
    can_split,
    no_split,
    raised_to,
    scan_bins,
    stats_of,
)
from gpugbm_kernels.split.row_counts import count_rows_below
from gpugbm_kernels.warp import WARP_SIZE, lane_length

_N_SUMS = 3  # the most that a lane keeps at once
_RELATIVE_ERROR = 2.0**-44  # far more than a category adds to the rounding error of any sum here


class CategoryScratch(NamedTuple):
    """A thread's own."""

    cells: np.ndarray  # float64 [3, cell]: a feature's gradients, hessians and effects, by step
    noise_cells: np.ndarray  # float64 [4, cell]: see `_estimate_noise`
    lane_sums: np.ndarray  # float64 [_N_SUMS, lane]
    buckets: np.ndarray  # int64 [2, N_BUCKETS, 2]: their sums, and their row counts or zeros
    ends: np.ndarray  # int64 [N_BUCKETS]: the bucket after each one that is not empty


def make_scratch(features: np.ndarray) -> CategoryScratch:
    most_categories = (features["size"] * features["categorical"]).max()
    return CategoryScratch(
        np.empty((3, most_categories + WARP_SIZE)),
        np.empty((4, features["n_bins"].max() + WARP_SIZE)),
        np.empty((_N_SUMS, WARP_SIZE)),
        np.zeros((2, N_BUCKETS, 2), np.int64),
        np.empty(N_BUCKETS, np.int64),
    )


@inlined
def _count_steps_and_lanes(n_bins: int) -> tuple[int, int]:
    """The lanes that get no bin are left out."""
    n_steps = lane_length(n_bins)
    return n_steps, n_bins if n_steps == 1 else (n_bins + n_steps - 1) // n_steps


@inlined
def _load(words: Any, n_bins: int, gradients: Any, hessians: Any) -> None:
    """Copy bins to cells, as floats: bin `lane * n_steps + step` to `step * n_lanes + lane`."""
    n_steps, n_lanes = _count_steps_and_lanes(n_bins)
    for step in range(n_steps):
        last = step * n_lanes + n_lanes - 1
        gradients[last] = hessians[last] = 0.0
        cell, bin_ = step * n_lanes, step
        while bin_ < n_bins:
            gradients[cell], hessians[cell] = float(words[2 * bin_]), float(words[2 * bin_ + 1])
            cell, bin_ = cell + 1, bin_ + n_steps


@inlined
def _sums_of(sums: Any, lane: int, step: int) -> Sums:
    """A lane's sums before a step."""
    if step == 0:
        return 0.0, 0.0, 0.0
    return sums[lane], sums[WARP_SIZE + lane], sums[2 * WARP_SIZE + lane]


@inlined
def _keep(sums: Any, lane: int, values: Sums) -> None:
    sums[lane], sums[WARP_SIZE + lane], sums[2 * WARP_SIZE + lane] = values


@inlined
def _total(sums: Any, n_lanes: int) -> Sums:
    total = 0.0, 0.0, 0.0
    for lane in range(n_lanes):
        total = categorical.added(total, _sums_of(sums, lane, 1))
    return total


@subroutine
def _compare_bins(words: Any, n_bins: int, mean: float, cells: Any, sums: Any) -> Sums:
    """The sums of `categorical.add_bin` over a numeric feature's bins.

    `cells` gets each bin's mean and hessian, and those of the last non-empty bin before it.
    """
    n_steps, n_lanes = _count_steps_and_lanes(n_bins)
    size = n_bins + WARP_SIZE
    means, hessians = cells, advance(cells, size)
    last_means, last_hessians = advance(cells, 2 * size), advance(cells, 3 * size)
    _load(words, n_bins, means, hessians)
    for cell in range(n_steps * n_lanes):
        means[cell] /= hessians[cell]
    last = size - 1
    means[last] = hessians[last] = 0.0
    for lane in range(n_lanes):
        cell = lane
        for _ in range(n_steps):
            last_means[cell], last_hessians[cell] = means[last], hessians[last]
            last, cell = select(hessians[cell] > 0.0, cell, last), cell + n_lanes
    for step in range(n_steps):
        for lane in range(n_lanes):
            cell = step * n_lanes + lane
            this, before = (means[cell], hessians[cell]), (last_means[cell], last_hessians[cell])
            _keep(sums, lane, categorical.add_bin(_sums_of(sums, lane, step), this, before, mean))
    return _total(sums, n_lanes)


@inlined
def _estimate_noise(
    buffers: TreeBuffers, stats: NodeStats, histogram: Any, scratch: CategoryScratch
) -> float:
    cells, lane_sums = pointer(scratch.noise_cells), pointer(scratch.lane_sums)
    mean, sums = categorical.mean_of(stats), (0.0, 0.0, 0.0)
    for index in buffers.noise_features:
        feature = buffers.features[index]
        words, n_bins = advance(histogram, 2 * feature.offset), int64(feature.n_bins)
        sums = categorical.added(sums, _compare_bins(words, n_bins, mean, cells, lane_sums))
    return categorical.noise_from(buffers, stats, sums)


@subroutine
def _compare_categories(
    words: Any, size: int, mean: float, gradients: Any, hessians: Any, sums: Any
) -> Sums:
    """Load a feature's cells, and return the sums of `categorical.add_to_spread` over them."""
    n_steps, n_lanes = _count_steps_and_lanes(size)
    _load(words, size, gradients, hessians)
    for step in range(n_steps):
        for lane in range(n_lanes):
            pair = gradients[step * n_lanes + lane], hessians[step * n_lanes + lane]
            _keep(sums, lane, categorical.add_to_spread(_sums_of(sums, lane, step), pair, mean))
    return _total(sums, n_lanes)


@subroutine
def _are_hessians_positive(words: Any, size: int) -> bool:
    """Whether every category that has sums has a positive hessian. A custom loss may deny that."""
    n_others = 0
    for category in range(size):
        gradient, hessian = words[2 * category], words[2 * category + 1]
        n_others += (hessian <= 0) & (gradient | hessian != 0)
    return n_others == 0


@inlined
def _might_beat(stats: NodeStats, size: int, spread: float, shrunk: float, to_beat: float) -> bool:
    """False only if no set of categories, all of positive hessian, can gain more than `to_beat`.

    Two children gain at most what a leaf for each category would: the node's own gain, and the
    spread of the effects. `shrunk` bounds that spread after shrinking, which never raises it.
    The gain's square root is a norm of the children's gradients, so their rounding errors, of up to
    a unit for each category, add to it no more than their own norm.
    """
    gradient, hessian = abs(float(stats.gradient)), float(stats.hessian)
    gain = (gradient * gradient + shrunk * hessian) / (hessian + stats.reg_lambda)
    error = size * (1.0 + _RELATIVE_ERROR * (gradient + hessian * math.sqrt(spread)))
    root = math.sqrt(gain) + error * math.sqrt(2.0 / (stats.min_hessian + stats.reg_lambda))
    return not root * root < to_beat


@subroutine
def _order_categories(
    size: int, mean: float, prior: float, gradients: Any, hessians: Any, effects: Any, sums: Any
) -> tuple[CategoryOrder, float]:
    """Fill in `effects`, and return their order and their spread around its centre."""
    n_steps, n_lanes = _count_steps_and_lanes(size)
    centre = mean
    if prior > 0.0:
        for step in range(n_steps):
            for lane in range(n_lanes):
                pair = gradients[step * n_lanes + lane], hessians[step * n_lanes + lane]
                _keep(
                    sums, lane, categorical.add_to_centre(_sums_of(sums, lane, step), pair, prior)
                )
        centre = categorical.centre_from(_total(sums, n_lanes))
    for step in range(n_steps):
        for lane in range(n_lanes):
            cell = step * n_lanes + lane
            effect = categorical.effect_of((gradients[cell], hessians[cell]), centre, prior)
            effects[cell], (lowest, highest, spread) = effect, _sums_of(sums, lane, step)
            spread += effect * effect * hessians[cell]
            _keep(sums, lane, (min(lowest, effect), max(highest, effect), spread))
    lowest = highest = spread = 0.0
    for lane in range(n_lanes):
        own = _sums_of(sums, lane, 1)
        lowest, highest, spread = min(lowest, own[0]), max(highest, own[1]), spread + own[2]
    return categorical.order_from(centre, prior, lowest, highest), spread


@subroutine
def _scan_categories(
    stats: NodeStats,
    order: CategoryOrder,
    words: Any,
    counts: Any,
    size: int,
    effects: Any,
    all_buckets: np.ndarray,
    ends: Any,
    feature: int,
    best: Split,
) -> Split:
    """The better of `best` and this feature's best set, given its order and cells' `effects`."""
    n_steps, n_lanes = _count_steps_and_lanes(size)
    buckets, bucket_counts = all_buckets[0], all_buckets[1]
    sums, tallies, zoom = pointer(buckets), pointer(bucket_counts), categorical.WHOLE_RANGE
    while True:
        for word in range((4 if stats.min_rows else 2) * N_BUCKETS):
            sums[word] = 0
        for step in range(n_steps):
            cell, category = step * n_lanes, step
            while category < size:
                gradient, hessian = words[2 * category], words[2 * category + 1]
                at = 2 * categorical.bucket_of(order, effects[cell], zoom)
                sums[at] += categorical.shrunk_gradient(order, gradient, hessian, effects[cell])
                sums[at + 1] += hessian
                if stats.min_rows:
                    tallies[at + ROWS_IN] += counts[2 * category + ROWS_IN]
                cell, category = cell + 1, category + n_steps
        closer = categorical.zoom_in(stats, buckets, bucket_counts, zoom)
        if closer[1] == zoom[1]:
            break
        zoom = closer
    # Of the equal cuts around empty buckets, the first is taken. So only that one is tried.
    n_used = 0
    for index in range(N_BUCKETS):
        gradient, hessian = sums[2 * index], sums[2 * index + 1]
        sums[2 * n_used], sums[2 * n_used + 1], ends[n_used] = gradient, hessian, index + 1
        tallies[2 * n_used + ROWS_IN] = n_rows = tallies[2 * index + ROWS_IN]
        n_used += gradient | hessian | n_rows != 0
    if stats.min_rows:
        count_rows_below(bucket_counts, n_used)
    best = scan_bins(stats, buckets, bucket_counts, 0, n_used, (0, 0), (0, 0, 0), feature, 0, best)
    if best.feature != feature:
        return best
    return categorical.split_at(best, ends[best.bin - 1], zoom)


@inlined
def search_categories(
    buffers: TreeBuffers, child: int, chunk: int, orders: np.ndarray, scratch: CategoryScratch
) -> None:
    """Write one child's candidate for one categorical chunk, and its order to `orders[chunk]`.

    The numeric candidates are known by now, and only a split that might beat them is looked for.
    """
    node_id, slot = search.locate_child(buffers, child)
    if node_id == NONE:
        return
    state, node, n_chunks = buffers.state[0], buffers.nodes[node_id], buffers.settings[0].n_chunks
    stats = stats_of(state, node)
    best = no_split(stats, state.min_gain)
    for candidate in buffers.candidates[child][:n_chunks]:
        best = raised_to(best, candidate.children_gain)
    histogram, sums = pointer(buffers.histograms[slot]), pointer(scratch.lane_sums)
    gradients, hessians = pointer(scratch.cells[0]), pointer(scratch.cells[1])
    effects, ends = pointer(scratch.cells[2]), pointer(scratch.ends)
    mean, noise, is_noise_known = categorical.mean_of(stats), 0.0, False
    n_features = len(buffers.categorical) if can_split(stats) else 0
    for i in range(chunk, n_features, len(orders)):
        index = int64(buffers.categorical[i])
        if not search.may_use(buffers, node, index):
            continue
        feature = buffers.features[index]
        words, size = advance(histogram, 2 * feature.offset), int64(feature.size)
        spread_sums = _compare_categories(words, size, mean, gradients, hessians, sums)
        spread, is_bounded = spread_sums[0], _are_hessians_positive(words, size)
        if is_bounded and not _might_beat(stats, size, spread, spread, best.children_gain):
            continue
        if categorical.needs_noise(spread_sums) and not is_noise_known:
            noise, is_noise_known = _estimate_noise(buffers, stats, histogram, scratch), True
        if not categorical.is_spread_enough(spread_sums, noise):
            continue
        prior = categorical.choose_prior(stats, spread_sums, noise)
        order, shrunk = _order_categories(size, mean, prior, gradients, hessians, effects, sums)
        if order.buckets_per_unit == 0.0 or (
            is_bounded and not _might_beat(stats, size, spread, shrunk, best.children_gain)
        ):
            continue
        counts = pointer(buffers.histograms[slot][search.counts_of(buffers, feature)])
        best = _scan_categories(
            stats, order, words, counts, size, effects, scratch.buckets, ends, index, best
        )
        if best.feature == index:
            orders[chunk, 0], orders[chunk, 1], orders[chunk, 2], orders[chunk, 3] = order
    search.store_candidate(buffers.candidates[child, n_chunks + chunk], best)


@inlined
def pick_split(buffers: TreeBuffers, child: int, orders: np.ndarray) -> None:
    """Store the best of a child's candidates, given the `orders` that the search has left."""
    n_chunks = buffers.settings[0].n_chunks
    best, chunk = search.best_candidate(buffers, child, n_chunks + len(orders))
    if chunk >= n_chunks:
        kept = orders[chunk - n_chunks]
        order = CategoryOrder(kept[0], kept[1], kept[2], kept[3])
        best = search.choose_categories(buffers, child, order, best)
    search.store_split(buffers, child, best)
