"""From a batch of histograms to each node's best split: the parts that both devices share.

Build `b` of a batch has two children, numbered `2 * b` (summed over rows) and `2 * b + 1` (got by
subtraction, in its parent's slot). Each has a candidate for every chunk of features.
"""

import numpy as np

from gpugbm_kernels import lanes
from gpugbm_kernels.categories import estimate_noise, list_categories, scan_categories
from gpugbm_kernels.device import Array
from gpugbm_kernels.fixed_point import is_rounding
from gpugbm_kernels.gains import Split, Terms, leaf, no_split, outranks, terms_of
from gpugbm_kernels.intrinsics import int64, shared
from gpugbm_kernels.layout import NONE, Books
from gpugbm_kernels.sampling import is_feature_sampled


@shared
def find_child(books: Books, child: int) -> tuple[int, int]:
    """Its node (or NONE), and where its histogram is."""
    build = books.builds[child >> 1]
    if child & 1 == 0:
        return int64(build.node), child >> 1
    if build.sibling == NONE:
        return NONE, NONE
    return int64(build.sibling), int64(books.nodes[build.sibling].slot)


@shared
def bins_of(feature: np.record) -> slice:
    return slice(feature.offset, feature.offset + feature.size)


@shared
def missing_sums(bins: Array, feature: np.record) -> tuple[int, int]:
    if feature.size == feature.n_bins:
        return 0, 0
    return bins[feature.n_bins, 0], bins[feature.n_bins, 1]


@shared
def fill_zero_bin(terms: Terms, bins: Array, feature: np.record, summed: tuple[int, int]) -> None:
    """Add the rows that have no entry: whatever the feature's bins lack of the node's totals."""
    bins[feature.zero_bin, 0] += terms.gradient - summed[0]
    bins[feature.zero_bin, 1] += terms.hessian - summed[1]


@shared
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


@shared
def may_use(books: Books, node: np.record, feature: int) -> bool:
    seed, n_features = books.state[0].seed, len(books.features)
    return is_feature_sampled(books.settings[0], seed, node, feature, n_features) and _may_interact(
        books.nodes, books.interactions, node, feature
    )


@shared
def offer(candidate: np.record, split: Split) -> None:
    candidate.score = split.score
    candidate.left_gradient = split.left_gradient
    candidate.left_hessian = split.left_hessian
    candidate.feature = split.feature
    candidate.bin = split.bin
    candidate.missing_left = split.missing_left


@shared
def search_categories(books: Books, child: int, chunk: int, buckets: Array) -> None:
    """Offer the best of one chunk of the categorical features. All `lanes` call it."""
    index, place = find_child(books, child)
    if index == NONE:
        return
    state, node, n_chunks = books.state[0], books.nodes[index], books.settings[0].n_chunks
    terms = terms_of(state, node)
    best = no_split(terms, state.min_gain)
    if node.hessian // 2 >= state.min_hessian:
        noise = estimate_noise(books, terms, place)
        for at in range(chunk, len(books.categorical), books.candidates.shape[1] - n_chunks):
            feature = int64(books.categorical[at])
            if may_use(books, node, feature):
                bins = books.histograms[place][bins_of(books.features[feature])]
                best = scan_categories(terms, bins, noise, feature, buckets, best)
    if lanes.is_first():
        offer(books.candidates[child, n_chunks + chunk], best)


@shared
def pick_split(books: Books, child: int) -> None:
    """Give a node the best of its candidates. All `lanes` call it."""
    index, place = find_child(books, child)
    if index == NONE:
        return
    state, node = books.state[0], books.nodes[index]
    terms = terms_of(state, node)
    best = no_split(terms, state.min_gain)
    for chunk in range(books.candidates.shape[1]):
        offered = books.candidates[child, chunk]
        if offered.feature != NONE and outranks(offered.score, offered.feature, offered.bin, best):
            best = Split(
                offered.score,
                offered.left_gradient,
                offered.left_hessian,
                int64(offered.feature),
                int64(offered.bin),
                int64(offered.missing_left),
            )
    if best.feature == NONE:
        return
    feature = books.features[best.feature]
    if feature.categorical:
        bins, words = books.histograms[place][bins_of(feature)], books.category_sets[index]
        best = list_categories(
            terms, bins, estimate_noise(books, terms, place), best, feature.n_bins, words
        )
    if not lanes.is_first() or is_rounding(books, node, best.left_gradient, best.left_hessian):
        return
    node.gain = best.score - leaf(terms, node.gradient, node.hessian)[1]
    node.left_gradient = best.left_gradient
    node.left_hessian = best.left_hessian
    node.feature = best.feature
    node.bin = best.bin
    node.missing_left = best.missing_left
