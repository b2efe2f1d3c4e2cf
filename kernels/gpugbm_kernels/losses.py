"""Each loss's derivatives, and how they are stored."""

from enum import IntEnum

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import fma, inlined
from gpugbm_kernels.portable_math import exp, sigmoid

# GPUs may treat a smaller float32 as zero, so none is stored.
LEAST_NORMAL = 2.0**-126
# Poisson's hessian is taken this far up the curve, which keeps a Newton step from overshooting.
_POISSON_DAMPING = 2.0


class Loss(IntEnum):
    SQUARED = 0
    LOGISTIC = 1
    SOFTMAX = 2
    QUANTILE = 3
    HUBER = 4
    POISSON = 5
    TWEEDIE = 6  # with a power of 2 it is the gamma loss


@inlined
def derivatives(loss: int, parameter: float, target: float, score: float) -> tuple[float, float]:
    """Gradient and hessian of any loss that looks at one score."""
    if loss == Loss.SQUARED:
        return score - target, 1.0
    if loss == Loss.LOGISTIC:
        probability = sigmoid(score)
        return probability - target, _variance(probability)
    if loss == Loss.QUANTILE:
        return (1.0 - parameter if score > target else -parameter if score < target else 0.0), 1.0
    if loss == Loss.HUBER:
        # The hessian of the parabola that touches the loss from above: the true one is 0 far out.
        error = score - target
        return max(-parameter, min(parameter, error)), parameter / max(parameter, abs(error))
    if loss == Loss.POISSON:
        mean = exp(score)
        return mean - target, mean * _POISSON_DAMPING
    pull, push = exp((1.0 - parameter) * score), exp((2.0 - parameter) * score)
    return fma(-target, pull, push), fma((parameter - 1.0) * target, pull, (2.0 - parameter) * push)


@inlined
def softmax_derivatives(is_target: bool, probability: float) -> tuple[float, float]:
    """The hessian is doubled, as in XGBoost: its diagonal alone would overshoot."""
    return probability - (1.0 if is_target else 0.0), 2.0 * _variance(probability)


@inlined
def _variance(probability: float) -> float:
    return max(probability * (1.0 - probability), 1e-16)


@inlined
def weighted(pair: tuple[float, float], weight: Array, row: int) -> tuple[float, float]:
    """A row's gradient and hessian as they are stored. An empty `weight` is all ones."""
    factor = weight[row] if len(weight) else 1.0
    gradient, hessian = pair[0] * factor, pair[1] * factor
    least = LEAST_NORMAL if hessian > 0.0 else 0.0
    return (
        0.0 if abs(gradient) < LEAST_NORMAL else gradient,
        least if abs(hessian) < LEAST_NORMAL else hessian,
    )
