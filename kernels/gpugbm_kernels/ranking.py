"""LambdaMART's gradients, or lambdas: the terms that one pair of a query's rows contributes.

A row's *position* is where it stands in its query, by falling raw score. Of a pair, `upper` is the
row in the earlier position. Both devices add up a row's pairs in the order of the other rows'
positions, so they get the same sums.
"""

from typing import NamedTuple

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import fma, inlined
from gpugbm_kernels.portable_math import log

# A pair counts only if one of its rows is in this many top positions, which keeps a query's work
# linear in its size. XGBoost takes 32 and LightGBM 30.
TRUNCATION_LEVEL = 32
# A pair's weight is divided by the gap between its raw scores, plus this.
_MIN_GAP = 0.01
_LN2 = 0.6931471805599453


class RankedRows(NamedTuple):
    """Rows query by query, each query's by falling raw score."""

    starts: Array  # int64 [query + 1]: each query's first row
    scores: Array  # float64 [row]
    exp_scores: Array  # float64 [row]: exp(score - the query's highest score)
    gains: Array  # float64 [row]: the gain of its relevance, divided by the query's ideal DCG
    discounts: Array  # float64 [position]


class Lambdas(NamedTuple):
    """Sums over each row's pairs: float64 [row], in the order of `RankedRows`."""

    gradient: Array
    hessian: Array
    magnitude: Array  # the sum of |gradient| over the pairs in which it is the upper row


@inlined
def weigh_pair(
    rows: RankedRows, start: int, stop: int, upper: int, lower: int
) -> tuple[float, float]:
    """Return `delta` and `p_wrong` for two rows of the query whose rows are `start` to `stop`.

    `delta` is what swapping the two would add to the NDCG, so it is positive if `lower` is the more
    relevant. `p_wrong` is the model's probability that the less relevant one comes first.
    """
    gain_difference = rows.gains[lower] - rows.gains[upper]
    delta = gain_difference * (rows.discounts[upper - start] - rows.discounts[lower - start])
    # Pairs whose scores are far apart count less, unless all the query's scores are still equal.
    gap = rows.scores[upper] - rows.scores[lower] + _MIN_GAP
    delta /= gap if rows.scores[start] != rows.scores[stop - 1] else 1.0
    less_relevant = rows.exp_scores[upper] if gain_difference > 0 else rows.exp_scores[lower]
    return delta, less_relevant / (rows.exp_scores[upper] + rows.exp_scores[lower])


@inlined
def add_pair(delta: float, p_wrong: float, gradient: float, hessian: float) -> tuple[float, float]:
    """Return the upper row's sums with one more pair. For the lower row, negate `delta`."""
    return fma(delta, p_wrong, gradient), fma(abs(delta) * p_wrong, 1.0 - p_wrong, hessian)


@inlined
def add_magnitude(delta: float, p_wrong: float, magnitude: float) -> float:
    return fma(abs(delta), p_wrong, magnitude)


@inlined
def normalising_factor(lambdas: Lambdas, start: int, stop: int) -> float:
    """log2(1 + total) / total, where the total is |gradient| over both rows of all a query's pairs.

    Scaled by this, a query with many wrong pairs does not drown out the others.
    """
    total = 0.0
    for row in range(start, min(stop, start + TRUNCATION_LEVEL)):
        total = fma(2.0, lambdas.magnitude[row], total)
    return log(1.0 + total) / (total * _LN2) if total > 1e-9 else 1.0 / _LN2
