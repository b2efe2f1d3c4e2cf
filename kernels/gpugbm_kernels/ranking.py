"""LambdaMART's pull between two rows of a query.

A row adds up its pairs in the order of its partners' ranks on both devices, so the sums agree.
"""

from typing import NamedTuple

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import fma, inlined
from gpugbm_kernels.portable_math import log

# A pair counts only if one of its rows is among this many at the top, which keeps a query's work
# linear in its size. XGBoost takes 32 and LightGBM 30.
TRUNCATION_LEVEL = 32
# A pair's pull is divided by the gap between its scores plus this.
_LEAST_GAP = 0.01
_LN2 = 0.6931471805599453


class RankedRows(NamedTuple):
    """Rows query by query, each query's by falling score."""

    starts: Array  # int64 [n_queries + 1]
    scores: Array
    odds: Array  # exp(score - the query's best score)
    gains: Array  # as shares of the query's ideal DCG
    discounts: Array  # by place within a query


class Lambdas(NamedTuple):
    """Sums over each ranked row's pairs, zero to begin with."""

    gradient: Array
    hessian: Array
    downward: Array  # the size of its pairs with rows below it


@inlined
def pair(rows: RankedRows, start: int, stop: int, upper: int, lower: int) -> tuple[float, float]:
    """What swapping two rows would add to the NDCG, and the chance that their order is wrong."""
    change = rows.gains[lower] - rows.gains[upper]
    stake = change * (rows.discounts[upper - start] - rows.discounts[lower - start])
    # Pairs that are far apart already count less, unless no tree has told the rows apart yet.
    gap = rows.scores[upper] - rows.scores[lower] + _LEAST_GAP
    stake /= gap if rows.scores[start] != rows.scores[stop - 1] else 1.0
    worse = rows.odds[upper] if change > 0 else rows.odds[lower]
    return stake, worse / (rows.odds[upper] + rows.odds[lower])


@inlined
def add_pair(stake: float, wrong: float, gradient: float, hessian: float) -> tuple[float, float]:
    """The upper row's sums with one more pair. For the lower row, negate the stake."""
    return fma(stake, wrong, gradient), fma(abs(stake) * wrong, 1.0 - wrong, hessian)


@inlined
def add_size(stake: float, wrong: float, size: float) -> float:
    return fma(abs(stake), wrong, size)


@inlined
def damping(lambdas: Lambdas, start: int, stop: int) -> float:
    """The factor that makes a query's whole pull grow only with the logarithm of its pairs'."""
    total = 0.0
    for row in range(start, min(stop, start + TRUNCATION_LEVEL)):
        total = fma(2.0, lambdas.downward[row], total)
    return log(1.0 + total) / (total * _LN2) if total > 1e-9 else 1.0 / _LN2
