"""The powers of two that turn a tree's gradients and hessians into integers.

They come from how many values have each float32 exponent, which no order of rows can change. Most
values get `USUAL_BITS`, so that thousands can be added in 32 bits. Outliers keep their size and
take a slower path to the 64-bit sums, so they cost the other rows no precision.
"""

import math

import numpy as np

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import float32_bits, fma, inlined, int64
from gpugbm_kernels.layout import N_EXPONENTS, TreeBuffers
from gpugbm_kernels.losses import LEAST_NORMAL
from gpugbm_kernels.portable_math import power_of_two

USUAL_BITS = 18
_MEDIAN_BITS = 6
_OUTLIER_SHARE = 128  # one value in this many may exceed the usual bits
_IN_BINADE = 0.6  # a typical value, as a share of the power of two above it
_BIAS = 126  # a float32 with the exponent field e is below 2 ** (e - _BIAS)
_NOT_FINITE = N_EXPONENTS - 1
# In fixed point. From here up, `reg_lambda` itself costs a split more than rounding can gain it.
_EFFECTIVE_LAMBDA = 16.0
_FLOAT32_ERROR = 2.0**-23  # of a ratio of two


@inlined
def repeated_exponent(value: float, repeats: int) -> int:
    """The float32 exponent field of one repeat's share of a row's gradient or hessian."""
    share = abs(np.float64(value)) / np.float64(repeats)
    return 0 if share < LEAST_NORMAL else (int64(float32_bits(np.float32(share))) >> 23) & 0xFF


@inlined
def _scale(counts: Array, extra_bits: int, max_row_bits: int) -> float:
    total = 0
    for exponent in range(1, _NOT_FINITE):
        total += counts[exponent]
    shift, above = 127, 0
    usual = median = -_BIAS
    for exponent in range(_NOT_FINITE - 1, 0, -1):
        if counts[exponent] > 0:
            size = exponent - _BIAS
            if above == 0:
                shift = min(shift, max_row_bits - size)
            if above <= total // _OUTLIER_SHARE:
                usual = size
            if above <= total // 2:
                median = size
            above += counts[exponent]
    wanted = max(USUAL_BITS + extra_bits - usual, _MEDIAN_BITS - median)
    return power_of_two(max(-126, min(shift, wanted)))


@inlined
def _bound_sum(counts: Array, power: int) -> float:
    """The sum of the values' sizes, or of their squares, if each were at the top of its binade."""
    total = 0.0
    for exponent in range(1, _NOT_FINITE):
        total = fma(float(counts[exponent]), power_of_two(power * (exponent - _BIAS)), total)
    return total


@inlined
def choose_scales(buffers: TreeBuffers) -> None:
    """Set the tree's scales, and express the settings in them."""
    settings, state, exponents = buffers.settings[0], buffers.state[0], buffers.exponents
    gradient_scale = _scale(exponents[0], settings.extra_bits, settings.max_row_bits)
    hessian_scale = _scale(exponents[1], settings.extra_bits, settings.max_row_bits)
    gain_scale = gradient_scale * gradient_scale / hessian_scale
    state.gradient_scale = gradient_scale
    state.hessian_scale = hessian_scale
    state.reg_lambda = settings.reg_lambda * hessian_scale
    state.reg_alpha = settings.reg_alpha * gradient_scale
    least = min(settings.min_child_weight * hessian_scale, 2.0**62)
    state.min_hessian = max(1, int(math.ceil(least)))  # noqa: RUF046 (a float on CUDA)
    state.min_gain = settings.min_split_loss * gain_scale
    gradients, hessians = _bound_sum(exponents[0], 1), _bound_sum(exponents[1], 1)
    state.sum_bound = max(gradients * gradient_scale, hessians * hessian_scale)
    state.overflowed = exponents[0, _NOT_FINITE] + exponents[1, _NOT_FINITE]

    # Noise grows with the square of an observation's weight, but only with the number of them.
    observed = exponents[len(exponents) - 2 :]
    hessians = _bound_sum(observed[1], 1) / settings.repeats_per_observation
    state.noise = state.row_hessian = 0.0
    if hessians > 0.0:
        state.noise = _bound_sum(observed[0], 2) / hessians * gain_scale
        state.row_hessian = _bound_sum(observed[1], 2) / hessians * hessian_scale * _IN_BINADE


@inlined
def _least_hessian(exponent: int, scale: float) -> float:
    """In fixed point, of a row whose float32 has this exponent field."""
    return max(1.0, power_of_two(exponent - _BIAS - 1) * np.float64(scale))


@inlined
def _are_hessians_equal(counts: Array, scale: float, total: int) -> bool:
    """Whether all are one power of two, as those of unweighted least squares are."""
    for exponent in range(1, _NOT_FINITE):
        if counts[exponent] > 0:
            return float(counts[exponent]) * _least_hessian(exponent, scale) == float(total)
    return True


@inlined
def _most_rows(counts: Array, scale: float, hessian: int) -> float:
    """How many rows a sum of hessians can hold: the lightest ones."""
    n_rows, room = 0.0, float(hessian)
    for exponent in range(1, _NOT_FINITE):
        if counts[exponent] > 0:
            least = _least_hessian(exponent, scale)
            taken = min(float(counts[exponent]), room / least)
            n_rows, room = n_rows + taken, fma(-taken, least, room)
            if room <= 0.0:
                break
    return n_rows


@inlined
def is_rounding(
    buffers: TreeBuffers, node: np.record, left_gradient: int, left_hessian: int
) -> bool:
    """Whether the rounding of the rows can explain all that a split's sides differ by.

    Rows that ask for the same step, but differ in weight, are rounded to slightly different ones.
    Only with equal hessians are they rounded alike.
    """
    state, counts = buffers.state[0], buffers.exponents[1]
    scale = state.hessian_scale
    if state.reg_lambda >= _EFFECTIVE_LAMBDA:
        return False
    if _are_hessians_equal(counts, scale, buffers.nodes[0].hessian):
        return False
    step = abs(float(node.gradient) / float(node.hessian))
    # A gradient is rounded, or flushed to zero. A hessian may be rounded up by a whole unit.
    row_error = max(0.5, LEAST_NORMAL * np.float64(state.gradient_scale)) + step
    difference = error = 0.0
    for side in range(2):
        gradient = node.gradient - left_gradient if side else left_gradient
        hessian = node.hessian - left_hessian if side else left_hessian
        difference = float(gradient) / float(hessian) - difference
        error += _most_rows(counts, scale, hessian) * row_error / float(hessian)
    return abs(difference) <= fma(2.0 * _FLOAT32_ERROR, step, error)
