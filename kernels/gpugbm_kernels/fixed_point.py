"""The powers of two that turn a tree's gradients and hessians into integers.

They come from how many values have each float32 exponent, which no order of rows can change. Most
values get `USUAL_BITS`, so that thousands can be added in 32 bits. Outliers keep their size and
take a slower path to the 64-bit sums, so they cost the other rows no precision.
"""

import math

from gpugbm_kernels.device import Array
from gpugbm_kernels.formulas import power_of_two
from gpugbm_kernels.intrinsics import fma, shared
from gpugbm_kernels.layout import N_EXPONENTS, Books

USUAL_BITS = 18
_MEDIAN_BITS = 6
_OUTLIER_SHARE = 128  # one value in this many may exceed the usual bits
_IN_BINADE = 0.6  # a typical value, as a share of the power of two above it
_BIAS = 126  # a float32 with the exponent field e is below 2 ** (e - _BIAS)
_NOT_FINITE = N_EXPONENTS - 1


@shared
def _scale(counts: Array, extra_bits: int, most_bits: int) -> float:
    total = 0
    for exponent in range(1, _NOT_FINITE):
        total += counts[exponent]
    shift, above = 127, 0
    usual = median = -_BIAS
    for exponent in range(_NOT_FINITE - 1, 0, -1):
        if counts[exponent] > 0:
            size = exponent - _BIAS
            if above == 0:
                shift = min(shift, most_bits - size)
            if above <= total // _OUTLIER_SHARE:
                usual = size
            if above <= total // 2:
                median = size
            above += counts[exponent]
    wanted = max(USUAL_BITS + extra_bits - usual, _MEDIAN_BITS - median)
    return power_of_two(max(-126, min(shift, wanted)))


@shared
def _bound_sum(counts: Array, power: int) -> float:
    """The sum of the values' sizes, or of their squares, if each were at the top of its binade."""
    total = 0.0
    for exponent in range(1, _NOT_FINITE):
        total = fma(float(counts[exponent]), power_of_two(power * (exponent - _BIAS)), total)
    return total


@shared
def choose_scales(books: Books) -> None:
    """Set the tree's scales, and express the settings in them."""
    settings, state, exponents = books.settings[0], books.state[0], books.exponents
    gradient_scale = _scale(exponents[0], settings.extra_bits, settings.most_bits)
    hessian_scale = _scale(exponents[1], settings.extra_bits, settings.most_bits)
    gain_scale = gradient_scale * gradient_scale / hessian_scale
    state.gradient_scale = gradient_scale
    state.hessian_scale = hessian_scale
    state.reg_lambda = settings.reg_lambda * hessian_scale
    state.reg_alpha = settings.reg_alpha * gradient_scale
    least = min(settings.min_child_weight * hessian_scale, 2.0**62)
    state.min_hessian = max(1, int(math.ceil(least)))  # noqa: RUF046 (a float on CUDA)
    state.min_gain = settings.min_split_loss * gain_scale
    gradients, hessians = _bound_sum(exponents[0], 1), _bound_sum(exponents[1], 1)
    state.noise = state.row_hessian = 0.0
    if hessians > 0.0:
        state.noise = _bound_sum(exponents[0], 2) / hessians * gain_scale
        state.row_hessian = _bound_sum(exponents[1], 2) / hessians * hessian_scale * _IN_BINADE
    state.total_size = max(gradients * gradient_scale, hessians * hessian_scale)
    state.overflowed = exponents[0, _NOT_FINITE] + exponents[1, _NOT_FINITE]
