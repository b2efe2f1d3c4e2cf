"""The negative log likelihood of a censored time, with its derivatives: accelerated failure time.

The model is log(time) = score + scale * Z. So a row's bounds on its time are bounds `low` and
`high` on the noise Z, and its likelihood is F(high) - F(low), or the density if the two are equal.
That difference would round to zero a few scales from the centre. Each distribution below therefore
has a form that works on logs of tails, and that subtracts no two probabilities.

Their functions take `low`, `high` and `width`, which is high - low without cancellation, and is
zero for an exact time. Either bound may be infinite, but not both. They return the loss, and its
first two derivatives by a shift of both bounds.
"""

import math

from gpugbm_kernels.intrinsics import fma, inlined
from gpugbm_kernels.portable_math import exp, expm1, log, sigmoid

DISTRIBUTIONS = ("normal", "logistic", "extreme")
_NORMAL, _LOGISTIC = DISTRIBUTIONS.index("normal"), DISTRIBUTIONS.index("logistic")
Terms = tuple[float, float, float]

_TINY = 2.0**-1022  # the least argument of `log`
_LOG_SQRT_TWO_PI = 0.9189385332046728
_SQRT_HALF_PI = math.sqrt(math.pi / 2)
# `_hazard_excess` takes a series below this, and a continued fraction above. With these numbers of
# terms, both have converged there.
_SERIES_END, _FRACTION_DEPTH = 3.0, 56
_MILLS_SERIES = tuple(1 / math.prod(range(1, power + 1, 2)) for power in range(67, 0, -2))
# If a normal density changes by less than this share across an interval, its midpoint's stands for
# it. The error of that is about the square, and that of the exact form about 1e-12 over this.
_NARROW = 1e-4
# From e ** 6.5 on, a cumulative hazard leaves no survivors, yet its own `exp` does not saturate.
_MOST_LOG_HAZARD = 6.5
# The extreme distribution's derivatives grow as e ** Z. Stopping both here keeps them within a
# float32, and keeps the Newton step.
_MOST_DERIVATIVE = 2.0**60
_MOST_OVERSHOOT = 4.0  # in scales; see `aft_terms`
_LEAST_CURVATURE = 1e-16  # A row with no hessian would count as absent.


@inlined
def _hazard_excess(z: float) -> float:
    """For z >= 0, by how much the normal hazard f(z) / (1 - F(z)) exceeds z, to 11 digits.

    The hazard's reciprocal is the Mills ratio M, for which M' = z M - 1. That gives

        M = sqrt(pi / 2) exp(z^2 / 2) - (z + z^3 / 3 + z^5 / (3 * 5) + ...)
        1 / M - z = 1 / (z + 2 / (z + 3 / (z + ...)))

    The fraction is evaluated from its end as a ratio of two sums, in units that cannot overflow.
    """
    square = z * z
    if z < _SERIES_END:
        series = 0.0
        for index in range(len(_MILLS_SERIES)):
            series = fma(series, square, _MILLS_SERIES[index])
        return 1.0 / fma(-z, series, _SQRT_HALF_PI * exp(0.5 * square)) - z
    unit, above, below = 1.0 / square, 1.0, 1.0
    for depth in range(_FRACTION_DEPTH, 1, -1):
        # `above` is at first a known 1. As a factor of its own, it would turn `fma` into a sum.
        above, below = below, fma(float(depth), unit * above, below)
    return above / (z * below)


@inlined
def _normal_tail(z: float) -> Terms:
    """The cumulative hazard -log(1 - F(z)); its derivative, the hazard; and the hazard minus z."""
    excess = _hazard_excess(abs(z))
    hazard, of_density = abs(z) + excess, fma(0.5 * z, z, _LOG_SQRT_TWO_PI)
    if z >= 0.0:
        return of_density + log(hazard), hazard, excess
    density = exp(-of_density)
    survival = 1.0 - density / hazard
    return -log(survival), density / survival, density / survival - z


@inlined
def _normal(low: float, high: float, width: float) -> Terms:
    """With the cumulative hazard H, the likelihood is exp(-H(low)) * (1 - exp(H(low) - H(high))).

    That is precise in the upper tail, so an interval in the lower one is mirrored.
    """
    middle = (low + high) / 2.0
    if width * max(1.0, abs(middle)) < _NARROW:
        of_density = fma(0.5 * middle, middle, _LOG_SQRT_TWO_PI)
        return of_density - (log(width) if width else 0.0), middle, 1.0
    sign = 1.0
    if middle < 0.0:
        low, high, middle, sign = -high, -low, -middle, -1.0
    loss, hazard, excess = _normal_tail(low)
    if high == math.inf:
        return loss, sign * hazard, hazard * excess
    far_loss, far_hazard, far_excess = _normal_tail(high)
    gap = max(far_loss - loss, width * middle)  # The second is a lower bound that cannot cancel.
    odds, rise = 1.0 / expm1(gap), far_hazard - hazard
    change, pull = fma(far_hazard, far_excess, -(hazard * excess)), odds * rise
    curvature = fma(pull, fma(odds, rise, rise), fma(-odds, change, hazard * excess))
    return loss - log(-expm1(-gap)), sign * fma(-odds, rise, hazard), curvature


@inlined
def _log_share(width: float) -> float:
    """log(1 - exp(-width)). For an exact time it is left out, which leaves the density."""
    return log(-expm1(-width)) if width else 0.0


@inlined
def _logistic(low: float, high: float, width: float) -> Terms:
    """The likelihood is (1 - F(low)) * F(high) * (1 - exp(-width))."""
    below, above = sigmoid(low), sigmoid(-high)
    logs = log((1.0 + exp(-abs(low))) * (1.0 + exp(-abs(high))))
    loss = max(low, 0.0) + max(-high, 0.0) + logs - _log_share(width)
    return loss, below - above, fma(below, 1.0 - below, above * (1.0 - above))


@inlined
def _extreme(low: float, high: float, width: float) -> Terms:
    """The cumulative hazard is exp(z), and across the interval it grows by a `gap`.

    So the likelihood is exp(-exp(low)) * (1 - exp(-gap)), and the second factor is gap / (gap +
    ratio), with ratio = gap / (exp(gap) - 1). The log of the gap is known even if it underflows.
    """
    hazard = exp(low)
    derivative = min(hazard, _MOST_DERIVATIVE)
    if not width:
        return hazard - low, derivative - 1.0, derivative
    log_gap = min(high + _log_share(width), _MOST_LOG_HAZARD)
    gap = exp(log_gap)
    ratio = gap / expm1(gap)
    loss = hazard + (log(gap + ratio) - log_gap)
    return loss, derivative - ratio, fma(ratio, gap + ratio - 1.0, derivative)


@inlined
def aft_terms(distribution: int, scale: float, lower: float, upper: float, score: float) -> Terms:
    """One row's loss, gradient and hessian, for 0 <= lower <= upper <= inf and 0 < upper.

    `distribution` is a position in `DISTRIBUTIONS`. In a tail where the loss is nearly straight,
    the true hessian vanishes. It is raised there, so that a row's Newton step ends at most
    `_MOST_OVERSHOOT` scales beyond its nearer bound.
    """
    if lower == 0.0 and upper == math.inf:
        return 0.0, 0.0, _LEAST_CURVATURE
    log_lower = log(max(lower, _TINY)) if lower else -math.inf
    log_upper = log(max(upper, _TINY)) if upper < math.inf else math.inf
    low, high = (log_lower - score) / scale, (log_upper - score) / scale
    width = (log(upper / lower) if upper < 2.0 * lower else log_upper - log_lower) / scale

    if distribution == _NORMAL:
        loss, slope, curvature = _normal(low, high, width)
    elif distribution == _LOGISTIC:
        loss, slope, curvature = _logistic(low, high, width)
    else:
        loss, slope, curvature = _extreme(low, high, width)
    if not width:  # From the density of Z to that of the time.
        loss += log_lower + log(scale)
    distance = max(low, -high, 0.0)
    curvature = max(curvature, abs(slope) / (distance + _MOST_OVERSHOOT), _LEAST_CURVATURE)
    return loss, -slope / scale, curvature / scale / scale
