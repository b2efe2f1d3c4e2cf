"""From a batch of histograms to each node's best split: the parts that both devices share.

Build `b` of a batch has two children, numbered `2 * b` (summed over rows) and `2 * b + 1` (got by
subtraction, in its parent's slot). Each has a candidate for every chunk of features.
"""

import numpy as np

from gpugbm_kernels import warp
from gpugbm_kernels.device import Array
from gpugbm_kernels.fixed_point import is_rounding
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import NONE, TreeBuffers
from gpugbm_kernels.sampling import is_feature_sampled
from gpugbm_kernels.split.categorical import estimate_noise, list_categories, scan_categories
from gpugbm_kernels.split.gain import NodeStats, Split, leaf, no_split, outranks, stats_of


@inlined
def find_child(buffers: TreeBuffers, child: int) -> tuple[int, int]:
    """Its node (or NONE), and where its histogram is."""
    build = buffers.builds[child >> 1]
    if child & 1 == 0:
        return int64(build.node), child >> 1
    if build.sibling == NONE:
        return NONE, NONE
    return int64(build.sibling), int64(buffers.nodes[build.sibling].slot)


@inlined
def bins_of(feature: np.record) -> slice:
    return slice(feature.offset, feature.offset + feature.size)


@inlined
def missing_sums(bins: Array, feature: np.record) -> tuple[int, int]:
    if feature.size == feature.n_bins:
        return 0, 0
    return bins[feature.n_bins, 0], bins[feature.n_bins, 1]


@inlined
def fill_zero_bin(
    stats: NodeStats, bins: Array, feature: np.record, summed: tuple[int, int]
) -> None:
    """Add the rows that have no entry: whatever the feature's bins lack of the node's totals."""
    bins[feature.zero_bin, 0] += stats.gradient - summed[0]
    bins[feature.zero_bin, 1] += stats.hessian - summed[1]


@inlined
def _may_interact(nodes: Array, interactions: Array, node: np.record, feature: int) -> bool:
    """Whether one group holds this feature and all those above the node."""
    for word in range(interactions.shape[1]):
        groups, alone = interactions[feature, word], True
        above = node.parent
        while above != NONE:
            groups &= interactions[nodes[above].feature, word]
            alone &= nodes[above].feature == feature
            above = nodes[above].parent
        if alone or groups != 0:
            return True
    return interactions.shape[1] == 0


@inlined
def may_use(buffers: TreeBuffers, node: np.record, feature: int) -> bool:
    seed, n_features = buffers.state[0].seed, len(buffers.features)
    return is_feature_sampled(
        buffers.settings[0], seed, node, feature, n_features
    ) and _may_interact(buffers.nodes, buffers.interactions, node, feature)


@inlined
def offer(candidate: np.record, split: Split) -> None:
    candidate.children_gain = split.children_gain
    candidate.left_gradient = split.left_gradient
    candidate.left_hessian = split.left_hessian
    candidate.feature = split.feature
    candidate.bin = split.bin
    candidate.missing_left = split.missing_left


@inlined
def search_categories(buffers: TreeBuffers, child: int, chunk: int, buckets: Array) -> None:
    """Offer the best of one chunk of the categorical features. All `warp` call it."""
    index, place = find_child(buffers, child)
    if index == NONE:
        return
    state, node, n_chunks = buffers.state[0], buffers.nodes[index], buffers.settings[0].n_chunks
    stats = stats_of(state, node)
    best = no_split(stats, state.min_gain)
    if node.hessian // 2 >= state.min_hessian:
        noise = estimate_noise(buffers, stats, place)
        for at in range(chunk, len(buffers.categorical), buffers.candidates.shape[1] - n_chunks):
            feature = int64(buffers.categorical[at])
            if may_use(buffers, node, feature):
                bins = buffers.histograms[place][bins_of(buffers.features[feature])]
                best = scan_categories(stats, bins, noise, feature, buckets, best)
    if warp.is_first():
        offer(buffers.candidates[child, n_chunks + chunk], best)


@inlined
def pick_split(buffers: TreeBuffers, child: int) -> None:
    """Give a node the best of its candidates. All `warp` call it."""
    index, place = find_child(buffers, child)
    if index == NONE:
        return
    state, node = buffers.state[0], buffers.nodes[index]
    stats = stats_of(state, node)
    best = no_split(stats, state.min_gain)
    for chunk in range(buffers.candidates.shape[1]):
        offered = buffers.candidates[child, chunk]
        if offered.feature != NONE and outranks(
            offered.children_gain, offered.feature, offered.bin, best
        ):
            best = Split(
                offered.children_gain,
                offered.left_gradient,
                offered.left_hessian,
                int64(offered.feature),
                int64(offered.bin),
                int64(offered.missing_left),
            )
    if best.feature == NONE:
        return
    feature = buffers.features[best.feature]
    if feature.categorical:
        bins, words = buffers.histograms[place][bins_of(feature)], buffers.category_sets[index]
        best = list_categories(
            stats, bins, estimate_noise(buffers, stats, place), best, feature.n_bins, words
        )
    if not warp.is_first() or is_rounding(buffers, node, best.left_gradient, best.left_hessian):
        return
    node.gain = best.children_gain - leaf(stats, node.gradient, node.hessian)[1]
    node.left_gradient = best.left_gradient
    node.left_hessian = best.left_hessian
    node.feature = best.feature
    node.bin = best.bin
    node.missing_left = best.missing_left
