"""Scalar functions that give the same bits on a CPU and on a GPU.

The two devices' own `exp` and `log` round differently, so these are built from basic arithmetic.

One rule holds for all kernel code. CUDA fuses a product into the sum that follows it, and a CPU
does not. So every such pair is written as `fma`, unless the product is exact.
"""

import math

from gpugbm_kernels.intrinsics import float64_bits, float64_from_bits, fma, inlined

# ln 2 in two parts; the first ends in 21 zero bits, so its product with an exponent is exact.
_LN2_HIGH = float.fromhex("0x1.62e42feep-1")
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
_LOG2_E = float.fromhex("0x1.71547652b82fep+0")
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
# Floats near this one are a whole number apart. So adding it rounds a small float to an integer,
# and the sum's bits minus its own bits are that integer.
ROUNDER = 1.5 * 2.0**52
_EXP_LIMIT = 708.0
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(21, 0, -2))


@inlined
def power_of_two(exponent: int) -> float:
    """2 ** exponent, for exponents of normal floats."""
    return float64_from_bits((exponent + 1023) << 52)


@inlined
def exp(x: float) -> float:
    """e ** x within 2 ulp. It saturates at |x| = 708, so it is always finite and positive.

    With x = exponent * ln 2 + remainder, it is 2 ** exponent times the remainder's Taylor series.
    """
    x = min(max(x, -_EXP_LIMIT), _EXP_LIMIT)
    rounded = fma(x, _LOG2_E, ROUNDER)
    exponent = rounded - ROUNDER
    remainder = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, x))
    series = 0.0
    for index in range(len(_EXP_SERIES)):
        series = fma(series, remainder, _EXP_SERIES[index])
    return series * power_of_two(float64_bits(rounded) - float64_bits(ROUNDER))


@inlined
def expm1(x: float) -> float:
    """e ** x - 1, which keeps its precision near zero: there, it is the series without its 1."""
    if abs(x) > _LN2_HIGH / 2:
        return exp(x) - 1.0
    series = 0.0
    for index in range(len(_EXP_SERIES) - 2):
        series = fma(series, x, _EXP_SERIES[index])
    return fma(series * x, x, x)


@inlined
def log(x: float) -> float:
    """ln x within 3 ulp, for finite x of at least 2 ** -1022.

    With x = 2 ** exponent * m and m within a factor of sqrt(2) of 1, ln m is 2 * atanh((m - 1) / (m
    + 1)), whose series converges quickly.
    """
    exponent = (float64_bits(x) - _SQRT_HALF_BITS) >> 52
    near_one = float64_from_bits(float64_bits(x) - (exponent << 52))
    ratio = (near_one - 1.0) / (near_one + 1.0)
    square = ratio * ratio
    series = 0.0
    for index in range(len(_ATANH_SERIES)):
        series = fma(series, square, _ATANH_SERIES[index])
    return fma(float(exponent), _LN2_HIGH, fma(series, ratio, exponent * _LN2_LOW))


@inlined
def sigmoid(x: float) -> float:
    return 1.0 / (1.0 + exp(-x))
