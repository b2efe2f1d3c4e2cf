"""How a row's gradient and hessian are stored, and those of softmax.

The other losses look at one score at a time. Each objective in `gpugbm/objectives` passes its own
`derivatives` function, around which `cpu/gradients.py` and `cuda/gradients.py` compile a kernel.
"""

from collections.abc import Callable

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import inlined

# An `@inlined` function from a loss's setting, a target and a raw score to (gradient, hessian).
Derivatives = Callable[[float, float, float], tuple[float, float]]

# The least normal float32. GPUs may treat a smaller one as zero, so none is ever stored.
LEAST_NORMAL = 2.0**-126


@inlined
def softmax_derivatives(is_target: bool, probability: float) -> tuple[float, float]:
    """For one class of one row.

    Trees use only the diagonal of the hessian, with which steps would overshoot. So it is doubled,
    as in XGBoost.
    """
    return probability - (1.0 if is_target else 0.0), 2.0 * bernoulli_variance(probability)


@inlined
def bernoulli_variance(probability: float) -> float:
    """The hessian of the log loss. It stays positive even where the probability rounds to 1."""
    return max(probability * (1.0 - probability), 1e-16)


@inlined
def weighted(pair: tuple[float, float], weight: Array, row: int) -> tuple[float, float]:
    """A row's (gradient, hessian) times its weight. An empty `weight` stands for all ones.

    A result that is too small for a normal float32 becomes zero, except that a positive hessian
    stays positive, so that the row still counts as present.
    """
    factor = weight[row] if len(weight) else 1.0
    gradient, hessian = pair[0] * factor, pair[1] * factor
    least = LEAST_NORMAL if hessian > 0.0 else 0.0
    return (
        0.0 if abs(gradient) < LEAST_NORMAL else gradient,
        least if abs(hessian) < LEAST_NORMAL else hessian,
    )
