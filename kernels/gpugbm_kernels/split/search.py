"""From a batch of histograms to each node's best split: the parts that both devices share.

A step searches two nodes for each build `b`, which are numbered as its *children*:

    child 2 * b       the node that was summed from its rows; its histogram is in slot `b`
    child 2 * b + 1   its sibling, if the build has one; subtraction leaves its histogram in the
                      slot that was their parent's

The features are searched in chunks, in parallel, and each chunk writes its best split to
`TreeBuffers.candidates[child, chunk]`. The first `SETTINGS.n_chunks` are numeric, and the rest are
categorical: of `n` such chunks, chunk `c` has the categorical features c, c + n, c + 2 * n and so
on. The best candidate is then stored in the node.
"""

import numpy as np

from gpugbm_kernels import warp
from gpugbm_kernels.device import Array
from gpugbm_kernels.fixed_point import is_only_rounding_error
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import NONE, ROWS_IN, TreeBuffers
from gpugbm_kernels.sampling import is_feature_sampled
from gpugbm_kernels.split.categorical import (
    CategoryOrder,
    write_category_set,
)
from gpugbm_kernels.split.gain import NodeStats, Split, Totals, outranks, split_gain, stats_of
from gpugbm_kernels.split.proposals import read_best_proposal, write_proposal


@inlined
def locate_child(buffers: TreeBuffers, child: int) -> tuple[int, int]:
    """A child's node and the slot of its histogram, or NONE twice if the build has no sibling."""
    build = buffers.builds[child >> 1]
    if child & 1 == 0:
        return int64(build.node), child >> 1
    if build.sibling == NONE:
        return NONE, NONE
    return int64(build.sibling), int64(buffers.nodes[build.sibling].slot)


@inlined
def bins_of(feature: np.record) -> slice:
    """A feature's part of a histogram."""
    return slice(feature.offset, feature.offset + feature.size)


@inlined
def counts_of(buffers: TreeBuffers, feature: np.record) -> slice:
    """A feature's part of a histogram's second half, or of the first if it has no row counts."""
    start = buffers.histograms.shape[1] - buffers.settings[0].n_bins + feature.offset
    return slice(start, start + feature.size)


@inlined
def missing_totals(stats: NodeStats, bins: Array, counts: Array, feature: np.record) -> Totals:
    """Those of the rows whose value is missing, from the feature's bins and row counts."""
    if feature.size == feature.n_bins:
        return 0, 0, 0
    n_rows = counts[feature.n_bins, ROWS_IN] if stats.min_rows else 0
    return bins[feature.n_bins, 0], bins[feature.n_bins, 1], n_rows


@inlined
def has_entries(feature: np.record) -> bool:
    return feature.byte_column == NONE and feature.fine_column == NONE


@inlined
def fill_zero_bin(
    stats: NodeStats, bins: Array, feature: np.record, summed: tuple[int, int]
) -> None:
    """Complete the bins of a feature that is stored as entries, which add up to `summed` so far.

    Rows without an entry were never visited. Their sums are what is missing from the node's.
    """
    bins[feature.zero_bin, 0] += stats.gradient - summed[0]
    bins[feature.zero_bin, 1] += stats.hessian - summed[1]


@inlined
def _may_interact(nodes: Array, interactions: Array, node: np.record, feature: int) -> bool:
    """Whether one interaction constraint lists this feature and those of all the node's ancestors.

    A path that splits on only one feature is always allowed.
    """
    for word in range(interactions.shape[1]):
        common, is_only_feature = interactions[feature, word], True
        ancestor = node.parent
        while ancestor != NONE:
            common &= interactions[nodes[ancestor].feature, word]
            is_only_feature &= nodes[ancestor].feature == feature
            ancestor = nodes[ancestor].parent
        if is_only_feature or common != 0:
            return True
    return interactions.shape[1] == 0


@inlined
def may_use(buffers: TreeBuffers, node: np.record, feature: int) -> bool:
    """Whether this rank is to try a feature: it holds it, and sampling and constraints allow it."""
    if not buffers.is_held[feature]:
        return False
    seed, n_features = buffers.state[0].seed, len(buffers.features)
    return is_feature_sampled(
        buffers.settings[0], seed, node, feature, n_features
    ) and _may_interact(buffers.nodes, buffers.interactions, node, feature)


@inlined
def store_candidate(candidate: np.record, split: Split) -> None:
    candidate.children_gain = split.children_gain
    candidate.left_gradient = split.left_gradient
    candidate.left_hessian = split.left_hessian
    candidate.feature = split.feature
    candidate.bin = split.bin
    candidate.missing_left = split.missing_left


@inlined
def _worst() -> Split:
    return Split(-np.inf, 0, 0, NONE, 0, 0)


@inlined
def best_candidate(buffers: TreeBuffers, child: int, n_chunks: int) -> tuple[Split, int]:
    """The best of a child's first `n_chunks` candidates, and its chunk or NONE."""
    best, best_chunk = _worst(), NONE
    for chunk in range(0 if locate_child(buffers, child)[0] == NONE else n_chunks):
        candidate = buffers.candidates[child, chunk]
        feature, bin_ = int64(candidate.feature), int64(candidate.bin)
        if feature != NONE and outranks(candidate.children_gain, feature, bin_, best):
            gradient, hessian = candidate.left_gradient, candidate.left_hessian
            missing_left, best_chunk = int64(candidate.missing_left), chunk
            best = Split(candidate.children_gain, gradient, hessian, feature, bin_, missing_left)
    return best, best_chunk


@inlined
def choose_categories(
    buffers: TreeBuffers, child: int, order: CategoryOrder, split: Split
) -> Split:
    """Write a child's `TreeBuffers.category_sets`; return the split with true sums. Warp-wide."""
    (node_id, slot), feature = locate_child(buffers, child), buffers.features[split.feature]
    bins = buffers.histograms[slot][bins_of(feature)]
    split = write_category_set(order, bins, split, feature.n_bins, buffers.category_sets[node_id])
    warp.sync()
    return split


@inlined
def store_split(buffers: TreeBuffers, child: int, split: Split) -> None:
    """Write a child's best split to its node, or propose it if other ranks have other features."""
    if split.feature == NONE:
        return
    node_id = locate_child(buffers, child)[0]
    if len(buffers.proposals):
        own = buffers.proposals[child, buffers.settings[0].rank]
        write_proposal(own, split, buffers.category_sets[node_id])
    else:
        _accept_split(buffers, buffers.nodes[node_id], split)


@inlined
def accept_proposal(buffers: TreeBuffers, child: int) -> None:
    """Write the best split that any rank has proposed for a child to its node."""
    node_id = locate_child(buffers, child)[0]
    if node_id == NONE:
        return
    rows, category_set = buffers.proposals[child], buffers.category_sets[node_id]
    best = read_best_proposal(rows, buffers.features, _worst(), category_set)
    if best.feature != NONE:
        _accept_split(buffers, buffers.nodes[node_id], best)


@inlined
def _accept_split(buffers: TreeBuffers, node: np.record, split: Split) -> None:
    """If the best split is not worth making, no other takes its place."""
    if is_only_rounding_error(buffers, node, split.left_gradient, split.left_hessian):
        return
    node.gain = split_gain(stats_of(buffers.state[0], node), split.children_gain)
    if node.gain != node.gain:  # Only an aborted allreduce gives NaN, which no queue could order.
        return
    node.left_gradient = split.left_gradient
    node.left_hessian = split.left_hessian
    node.feature = split.feature
    node.bin = split.bin
    node.missing_left = split.missing_left
