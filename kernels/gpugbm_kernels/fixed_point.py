"""Chooses the powers of two that turn a tree's gradients and hessians into integers.

Histograms sum integers, because such a sum is the same in any order and on any number of ranks. For
the same reason, the scales come only from how many values have each float32 exponent.

Most values get up to `USUAL_BITS`, so that thousands of them can be added in 32 bits. The few
larger ones, the *outliers*, are not clipped: they take a slower path to the 64-bit sums, and so
cost the other rows no precision. Skewed weights, or the late rounds of an easy fit, make many
outliers. `STATE.n_digits` then says in how many digits of `USUAL_BITS` a GPU is to sum values.

Below, `counts` is the gradients' or the hessians' part of `TreeBuffers.exponents`, and `exponents`
is the range outside which it has only zeros.
"""

import math

import numpy as np

from gpugbm_kernels import warp
from gpugbm_kernels.device import Array
from gpugbm_kernels.gradients import LEAST_NORMAL
from gpugbm_kernels.intrinsics import float32_bits, fma, inlined, int64
from gpugbm_kernels.layout import N_EXPONENTS, TreeBuffers
from gpugbm_kernels.portable_math import power_of_two

USUAL_BITS = 18
_MEDIAN_BITS = 6  # the median value gets at least this many, even if that makes more outliers
_OUTLIER_RARITY = 128  # one value in this many may be an outlier
_DIGIT_RARITY = 64  # if more than one value in this many needs another digit, all are given it
_TYPICAL_FRACTION = 0.6  # a typical value, as a fraction of the next power of two
_BIAS = 126  # a float32 with the exponent field e is below 2 ** (e - _BIAS)
_NOT_FINITE = N_EXPONENTS - 1  # the exponent field of infinities and NaN
# A `reg_lambda` of at least this, in fixed point, lowers a split's gain by more than rounding can
# raise it. No split is then made on rounding error alone.
_EFFECTIVE_LAMBDA = 16.0
_FLOAT32_ERROR = 2.0**-23  # the relative error of a ratio of two float32

Range = tuple[int, int]  # start and stop


@inlined
def repeated_exponent(value: float, repeats: int) -> int:
    """The float32 exponent field of `value / repeats`, which is 0 if that is not a normal float."""
    share = abs(np.float64(value)) / np.float64(repeats)
    return 0 if share < LEAST_NORMAL else (int64(float32_bits(np.float32(share))) >> 23) & 0xFF


@inlined
def _find_exponents(all_counts: Array) -> tuple[int, int]:
    """The start and stop of the exponent fields of all finite, normal values. Warp-wide.

    They seldom span more than a tenth of all, and one lane has to go through them many times.
    """
    first, stop = _NOT_FINITE, 0
    for row in range(len(all_counts)):
        for exponent in warp.strided(_NOT_FINITE):
            if exponent > 0 and all_counts[row, exponent] > 0:
                first, stop = min(first, exponent), max(stop, exponent + 1)
    return -int(warp.reduce_max(float(-first))), int(warp.reduce_max(float(stop)))


@inlined
def _choose_scale(counts: Array, exponents: Range, settings: np.record) -> tuple[float, int]:
    """The power of two for the gradients, or for the hessians, and how many digits they then need.

    Suppose that the median is below 2 ** -2, all but 1 in 128 values are below 2 ** 0, and a row
    may take 42 bits. The scale is then 2 ** 18, which gives the median 16 bits. Only an outlier of
    2 ** 24 or more would lower it, to keep the sum of all rows within an int64.
    """
    first, stop = exponents
    total = 0
    for exponent in range(first, stop):
        total += counts[exponent]
    max_shift, n_larger = 127, 0
    usual_exponent = digit_exponent = median_exponent = -_BIAS
    for exponent in range(stop - 1, first - 1, -1):
        if counts[exponent] > 0:
            n_bits = exponent - _BIAS  # these values are below 2 ** n_bits
            if n_larger == 0:
                max_shift = min(max_shift, settings.max_row_bits - n_bits)
            if n_larger <= total // _OUTLIER_RARITY:
                usual_exponent = n_bits
            if n_larger <= total // _DIGIT_RARITY:
                digit_exponent = n_bits
            if n_larger <= total // 2:
                median_exponent = n_bits
            n_larger += counts[exponent]
    wanted = max(USUAL_BITS + settings.extra_bits - usual_exponent, _MEDIAN_BITS - median_exponent)
    shift = max(-126, min(max_shift, wanted))
    return power_of_two(shift), max(1, (digit_exponent + shift + USUAL_BITS - 1) // USUAL_BITS)


@inlined
def _bound_sum(counts: Array, exponents: Range, power: int) -> float:
    """An upper bound on the sum of |value| ** power: each is rounded up to a power of two."""
    total = 0.0
    for exponent in range(exponents[0], exponents[1]):
        total = fma(float(counts[exponent]), power_of_two(power * (exponent - _BIAS)), total)
    return total


@inlined
def choose_scales(buffers: TreeBuffers) -> None:
    """Fill in the fixed-point part of `buffers.state`, from `buffers.exponents`. Warp-wide."""
    settings, state, counts = buffers.settings[0], buffers.state[0], buffers.exponents
    exponents = _find_exponents(counts)
    if not warp.is_leader():
        return
    state.first_exponent, state.stop_exponent = exponents
    gradient_scale, gradient_digits = _choose_scale(counts[0], exponents, settings)
    hessian_scale, hessian_digits = _choose_scale(counts[1], exponents, settings)
    state.n_digits = max(gradient_digits, hessian_digits)
    gain_scale = gradient_scale * gradient_scale / hessian_scale
    state.gradient_scale = gradient_scale
    state.hessian_scale = hessian_scale
    state.reg_lambda = settings.reg_lambda * hessian_scale
    state.reg_alpha = settings.reg_alpha * gradient_scale
    least = min(settings.min_child_weight * hessian_scale, 2.0**62)
    state.min_hessian = max(1, int(math.ceil(least)))  # noqa: RUF046 (a float on CUDA)
    state.min_gain = settings.min_split_loss * gain_scale
    gradients, hessians = _bound_sum(counts[0], exponents, 1), _bound_sum(counts[1], exponents, 1)
    state.sum_bound = max(gradients * gradient_scale, hessians * hessian_scale)
    state.overflowed = counts[0, _NOT_FINITE] + counts[1, _NOT_FINITE]

    # The rest serves only categorical splits, which must tell a category's effect from noise. The
    # exponents give an estimate of that noise: the gradients' variance per unit of hessian. A row
    # of sample weight w adds w ** 2 to it. But if the weights count identical rows, such a row adds
    # only w, and the last two rows of `counts` have counted it as w rows of weight one.
    observed = counts[len(counts) - 2 :]
    hessians = _bound_sum(observed[1], exponents, 1) / settings.repeats_per_observation
    state.noise = state.row_hessian = 0.0
    if hessians > 0.0:
        state.noise = _bound_sum(observed[0], exponents, 2) / hessians * gain_scale
        state.row_hessian = (
            _bound_sum(observed[1], exponents, 2) / hessians * hessian_scale * _TYPICAL_FRACTION
        )


@inlined
def _min_row_hessian(exponent: int, scale: float) -> float:
    """The smallest fixed-point hessian of a row whose float32 has this exponent field."""
    return max(1.0, power_of_two(exponent - _BIAS - 1) * np.float64(scale))


@inlined
def _are_hessians_equal(counts: Array, exponents: Range, scale: float, total: int) -> bool:
    """Whether all hessians are the same power of two, as in unweighted least squares."""
    for exponent in range(exponents[0], exponents[1]):
        if counts[exponent] > 0:
            return float(counts[exponent]) * _min_row_hessian(exponent, scale) == float(total)
    return True


@inlined
def _max_rows(counts: Array, exponents: Range, scale: float, hessian: int) -> float:
    """An upper bound on how many rows make up a sum of hessians: it takes the smallest first."""
    n_rows, room = 0.0, float(hessian)
    for exponent in range(exponents[0], exponents[1]):
        if counts[exponent] > 0:
            least = _min_row_hessian(exponent, scale)
            taken = min(float(counts[exponent]), room / least)
            n_rows, room = n_rows + taken, fma(-taken, least, room)
            if room <= 0.0:
                break
    return n_rows


@inlined
def is_only_rounding_error(
    buffers: TreeBuffers, node: np.record, left_gradient: int, left_hessian: int
) -> bool:
    """Whether rounding to fixed point can explain the whole difference between a split's sides.

    Rows with the same ratio of gradient to hessian ask for the same Newton step, and should stay
    together. If their sample weights differ, rounding makes the ratios differ slightly, which looks
    like a gain. Rows with equal hessians are rounded alike, so they need no such check.
    """
    state, counts = buffers.state[0], buffers.exponents[1]
    scale, exponents = state.hessian_scale, (state.first_exponent, state.stop_exponent)
    if state.reg_lambda >= _EFFECTIVE_LAMBDA:
        return False
    if _are_hessians_equal(counts, exponents, scale, buffers.nodes[0].hessian):
        return False
    ratio = abs(float(node.gradient) / float(node.hessian))
    # The most that rounding moves one row's gradient - ratio * hessian. The gradient was rounded or
    # flushed to zero, and the hessian may have been rounded up by a whole unit.
    row_error = max(0.5, LEAST_NORMAL * np.float64(state.gradient_scale)) + ratio
    difference = error = 0.0
    for side in range(2):
        gradient = node.gradient - left_gradient if side else left_gradient
        hessian = node.hessian - left_hessian if side else left_hessian
        difference = float(gradient) / float(hessian) - difference
        error += _max_rows(counts, exponents, scale, hessian) * row_error / float(hessian)
    return abs(difference) <= fma(2.0 * _FLOAT32_ERROR, ratio, error)
