"""Leaf weights and the gains of splits, from integer sums of gradients and hessians.

These are XGBoost's formulas. Without `reg_alpha` or bounds, rows with the sums G and H have

    leaf weight = -G / (H + reg_lambda)
    leaf gain   = G ** 2 / (H + reg_lambda)

A split's gain is the sum of its children's leaf gains, `children_gain`, minus the node's own leaf
gain. The last term is the same for all of a node's splits, so the search compares `children_gain`.
Everything is in the tree's fixed point, and a weight here is a leaf's, never a sample weight.
"""

from typing import NamedTuple

import numpy as np

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import fma, inlined, int64
from gpugbm_kernels.layout import NONE, ROWS_BELOW

# Loosens `unbounded_gain` by far more than its rounding error, so it never rejects a better split.
_BOUND_SLACK = 1.0 - 2.0**-40
# A gain below this fraction of the node's own leaf gain is taken for rounding error.
_ROUNDING = 2.0**-44

Pair = tuple[float, float]  # gradient and hessian
Totals = tuple[int, int, int]  # of some rows: their gradients, their hessians and their number


class NodeStats(NamedTuple):
    """What the search needs of a `layout.NODE` and `STATE`, copied out to stay in registers."""

    gradient: int
    hessian: int
    lower: float
    upper: float
    reg_lambda: float
    reg_alpha: float
    min_hessian: int
    n_rows: int  # these two are 0 without row counts
    min_rows: int


class Split(NamedTuple):
    """A split of a node. The right child's sums are the node's minus the left child's."""

    children_gain: float
    left_gradient: int
    left_hessian: int
    feature: int  # NONE for no split
    bin: int  # the first bin that goes right
    missing_left: int


@inlined
def stats_of(state: np.record, node: np.record) -> NodeStats:
    return NodeStats(
        node.gradient,
        node.hessian,
        node.lower,
        node.upper,
        state.reg_lambda,
        state.reg_alpha,
        state.min_hessian,
        node.n_rows,
        state.min_rows,
    )


@inlined
def can_split(stats: NodeStats) -> bool:
    """Whether a node is large enough for two children. If not, its histogram is never read."""
    return stats.hessian // 2 >= stats.min_hessian and stats.n_rows // 2 >= stats.min_rows


@inlined
def solve_leaf(stats: NodeStats, gradient: int, hessian: int) -> tuple[float, float]:
    """The best leaf weight within the node's bounds, and its leaf gain: twice the loss saved."""
    if hessian <= 0:
        return 0.0, 0.0
    # The negative gradient, moved towards zero by `reg_alpha`.
    descent = max(abs(float(gradient)) - stats.reg_alpha, 0.0)
    descent = 0.0 - descent if gradient > 0 else descent
    denominator = float(hessian) + stats.reg_lambda
    unbounded = descent / denominator
    weight = min(max(unbounded, stats.lower), stats.upper)
    if weight == unbounded:
        return weight, descent * descent / denominator
    # The closed form holds only at the optimum, so a clipped weight is put into the loss itself.
    linear = fma(float(gradient), weight, stats.reg_alpha * abs(weight))
    return weight, -fma(denominator * weight, weight, 2.0 * linear)


@inlined
def split_gain(stats: NodeStats, children_gain: float) -> float:
    """The gain of a split: what its two children gain, less what the node gains as a leaf."""
    return children_gain - solve_leaf(stats, stats.gradient, stats.hessian)[1]


@inlined
def no_split(stats: NodeStats, min_gain: float) -> Split:
    """The split that a search starts from, which only a gain above `min_gain` can beat."""
    _, leaf_gain = solve_leaf(stats, stats.gradient, stats.hessian)
    return Split(leaf_gain + max(min_gain, abs(leaf_gain) * _ROUNDING), 0, 0, NONE, 0, 0)


@inlined
def outranks(children_gain: float, feature: int, bin_: int, best: Split) -> bool:
    """Whether a split is better than `best`. Ties go to the lower feature, then the lower bin.

    With this rule, the winner does not depend on how the search was divided among threads.
    """
    if children_gain != best.children_gain:
        return children_gain > best.children_gain
    return feature < best.feature or (feature == best.feature and bin_ < best.bin)


@inlined
def raised_to(best: Split, children_gain: float) -> Split:
    """`best`, unless a split with this gain is known to exist and to be better.

    Then no split, but one that any gain from `children_gain` up beats. So a search can skip more
    cuts, and still finds the first of the best.
    """
    just_below = children_gain - abs(children_gain) * _ROUNDING
    return Split(just_below, 0, 0, NONE, 0, 0) if just_below > best.children_gain else best


@inlined
def unbounded_gain(left: Pair, right: Pair, reg_lambda: float) -> Pair:
    """The numerator and denominator of a little more than the children's gain.

    It ignores `reg_alpha` and the node's bounds, because they only ever lower a leaf gain.
    """
    left_denominator, right_denominator = left[1] + reg_lambda, right[1] + reg_lambda
    numerator = fma(left[0] * left[0], right_denominator, right[0] * right[0] * left_denominator)
    return numerator, left_denominator * right_denominator * _BOUND_SLACK


@inlined
def is_promising(stats: NodeStats, gradient: int, hessian: int, to_beat: float) -> bool:
    """A test without divisions, which is False only if this left child cannot beat `to_beat`."""
    right = float(stats.gradient - gradient), float(stats.hessian - hessian)
    bound = unbounded_gain((float(gradient), float(hessian)), right, stats.reg_lambda)
    return bound[0] > bound[1] * to_beat


@inlined
def gain_of_children(stats: NodeStats, gradient: int, hessian: int, monotone: int) -> float:
    """For a left child with these sums; -inf if `min_child_weight` or `monotone` forbids it."""
    if min(hessian, stats.hessian - hessian) < stats.min_hessian:
        return -np.inf
    left_weight, left = solve_leaf(stats, gradient, hessian)
    right_weight, right = solve_leaf(stats, stats.gradient - gradient, stats.hessian - hessian)
    return -np.inf if monotone * (right_weight - left_weight) < 0.0 else left + right


@inlined
def has_enough_rows(stats: NodeStats, counts: Array, bin_: int, n_more: int) -> bool:
    """Whether `min_samples_leaf` allows the cut below a bin, if `n_more` other rows go left too."""
    n_left = counts[np.uint64(bin_), ROWS_BELOW] + n_more if stats.min_rows else 0
    return min(n_left, stats.n_rows - n_left) >= stats.min_rows


@inlined
def scan_bins(
    stats: NodeStats,
    bins: Array,
    counts: Array,
    start: int,
    stop: int,
    before: tuple[int, int],
    missing: Totals,
    feature: int,
    monotone: int,
    best: Split,
) -> Split:
    """Try the cut below each of `bins[start:stop]`, and return the best of those and `best`.

        bins      int64 [bin, 2]: one feature's part of a histogram
        counts    its row counts, which are not read if there are none; see `split.row_counts`
        before    the sums of `bins[:start]`
        missing   the sums and the number of the rows whose value is missing
        monotone  the feature's constraint: -1, 0 or 1

    Each cut is tried with the missing values on the right and then on the left. If the node has
    none, any that turn up in prediction follow the child with the larger hessian.
    """
    gradient, hessian = before
    has_missing = missing[0] | missing[1] | missing[2] != 0
    # An unsigned index spares Numba's check for negative ones.
    for unsigned in range(np.uint32(start), np.uint32(stop)):
        bin_ = int64(unsigned)
        is_worth_trying = is_promising(stats, gradient, hessian, best.children_gain)
        if is_worth_trying and has_enough_rows(stats, counts, bin_, 0):
            children_gain = gain_of_children(stats, gradient, hessian, monotone)
            if children_gain > best.children_gain:
                heavier = not has_missing and hessian > stats.hessian - hessian
                best = Split(children_gain, gradient, hessian, feature, bin_, 1 if heavier else 0)
        if has_missing:
            with_gradient, with_hessian = gradient + missing[0], hessian + missing[1]
            is_worth_trying = is_promising(stats, with_gradient, with_hessian, best.children_gain)
            if is_worth_trying and has_enough_rows(stats, counts, bin_, missing[2]):
                children_gain = gain_of_children(stats, with_gradient, with_hessian, monotone)
                if children_gain > best.children_gain:
                    best = Split(children_gain, with_gradient, with_hessian, feature, bin_, 1)
        gradient += bins[unsigned, 0]
        hessian += bins[unsigned, 1]
    return best


@inlined
def sum_bins(bins: Array, start: int, stop: int) -> tuple[int, int]:
    """The sums of the gradients and of the hessians in `bins[start:stop]`."""
    gradient = hessian = 0
    for bin_ in range(np.uint32(start), np.uint32(stop)):
        gradient += bins[bin_, 0]
        hessian += bins[bin_, 1]
    return gradient, hessian
