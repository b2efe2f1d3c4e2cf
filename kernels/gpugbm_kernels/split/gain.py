"""What a leaf should add and what a split is worth, from integer sums."""

from typing import NamedTuple

import numpy as np

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import fma, inlined, int64
from gpugbm_kernels.layout import NONE

# Far wider than the rounding of the quick bound in `might_beat`.
_SLACK = 1.0 - 2.0**-40
# A gain below this share of the node's own score is rounding.
_ROUNDING = 2.0**-44

Pair = tuple[float, float]  # gradient and hessian


class NodeStats(NamedTuple):
    """All that scoring needs to know of a node, held in registers."""

    gradient: int
    hessian: int
    lower: float
    upper: float
    reg_lambda: float
    reg_alpha: float
    min_hessian: int


class Split(NamedTuple):
    children_gain: float
    left_gradient: int
    left_hessian: int
    feature: int
    bin: int  # the first that goes right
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
    )


@inlined
def leaf(stats: NodeStats, gradient: int, hessian: int) -> tuple[float, float]:
    """The best weight within the bounds, and twice the loss that it saves."""
    if hessian <= 0:
        return 0.0, 0.0
    pull = max(abs(float(gradient)) - stats.reg_alpha, 0.0)
    pull = 0.0 - pull if gradient > 0 else pull
    curvature = float(hessian) + stats.reg_lambda
    free = pull / curvature
    weight = min(max(free, stats.lower), stats.upper)
    if weight == free:
        return weight, pull * pull / curvature
    linear = fma(float(gradient), weight, stats.reg_alpha * abs(weight))
    return weight, -fma(curvature * weight, weight, 2.0 * linear)


@inlined
def no_split(stats: NodeStats, min_gain: float) -> Split:
    """What a split has to beat."""
    _, score = leaf(stats, stats.gradient, stats.hessian)
    return Split(score + max(min_gain, abs(score) * _ROUNDING), 0, 0, NONE, 0, 0)


@inlined
def outranks(score: float, feature: int, bin_: int, best: Split) -> bool:
    """Ties go to the lower feature, then the lower bin."""
    if score != best.children_gain:
        return score > best.children_gain
    return feature < best.feature or (feature == best.feature and bin_ < best.bin)


@inlined
def might_beat(left: Pair, right: Pair, reg_lambda: float, score: float) -> bool:
    """A bound without a division: `reg_alpha` and the node's bounds only ever lower a score."""
    left_curvature, right_curvature = left[1] + reg_lambda, right[1] + reg_lambda
    above = fma(left[0] * left[0], right_curvature, right[0] * right[0] * left_curvature)
    return above > left_curvature * right_curvature * (score * _SLACK)


@inlined
def _is_promising(stats: NodeStats, gradient: int, hessian: int, score: float) -> bool:
    right = float(stats.gradient - gradient), float(stats.hessian - hessian)
    return might_beat((float(gradient), float(hessian)), right, stats.reg_lambda, score)


@inlined
def _score(stats: NodeStats, gradient: int, hessian: int, monotone: int) -> float:
    if min(hessian, stats.hessian - hessian) < stats.min_hessian:
        return -np.inf
    left_weight, left = leaf(stats, gradient, hessian)
    right_weight, right = leaf(stats, stats.gradient - gradient, stats.hessian - hessian)
    return -np.inf if monotone * (right_weight - left_weight) < 0.0 else left + right


@inlined
def scan_bins(
    stats: NodeStats,
    bins: Array,
    start: int,
    stop: int,
    before: tuple[int, int],
    missing: tuple[int, int],
    feature: int,
    monotone: int,
    best: Split,
) -> Split:
    """The better of `best` and the cuts just below each of `bins[start:stop]`.

    `before` sums the bins below `start`. Where the node has no missing values, any that come at
    prediction follow the heavier child.
    """
    gradient, hessian = before
    has_missing = missing[0] != 0 or missing[1] != 0
    for unsigned in range(np.uint32(start), np.uint32(stop)):
        bin_ = int64(unsigned)
        if _is_promising(stats, gradient, hessian, best.children_gain):
            score = _score(stats, gradient, hessian, monotone)
            if score > best.children_gain:
                heavier = not has_missing and hessian > stats.hessian - hessian
                best = Split(score, gradient, hessian, feature, bin_, 1 if heavier else 0)
        if has_missing:
            with_gradient, with_hessian = gradient + missing[0], hessian + missing[1]
            if _is_promising(stats, with_gradient, with_hessian, best.children_gain):
                score = _score(stats, with_gradient, with_hessian, monotone)
                if score > best.children_gain:
                    best = Split(score, with_gradient, with_hessian, feature, bin_, 1)
        gradient += bins[unsigned, 0]
        hessian += bins[unsigned, 1]
    return best


@inlined
def sum_bins(bins: Array, start: int, stop: int) -> tuple[int, int]:
    gradient = hessian = 0
    for bin_ in range(np.uint32(start), np.uint32(stop)):
        gradient += bins[bin_, 0]
        hessian += bins[bin_, 1]
    return gradient, hessian
