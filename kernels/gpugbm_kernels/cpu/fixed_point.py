"""A row's gradient and hessian as integers, and both in one word if they are of the usual size."""

from typing import Any

import numpy as np

from gpugbm_kernels.cpu.intrinsics import nearest_integer, pointer
from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.fixed_point import USUAL_BITS
from gpugbm_kernels.intrinsics import float32_bits, inlined, int64

OUTLIER = -(1 << 63)  # the word of a row that cannot be packed

Scales = tuple[np.float32, np.float32]


@inlined
def _scaled(pairs: Any, row: int, scales: Scales) -> tuple[np.float32, np.float32]:
    """A row in fixed point, once rounded. A positive hessian never becomes zero."""
    hessian = pairs[2 * row + 1] * scales[1]
    is_lost = (pairs[2 * row + 1] > 0) & (hessian < 1)
    return pairs[2 * row] * scales[0], np.float32(1) if is_lost else hessian


@inlined
def integers(pairs: Any, row: int, scales: Scales) -> tuple[int, int]:
    gradient, hessian = _scaled(pairs, row, scales)
    return nearest_integer(gradient), nearest_integer(hessian)


@subroutine
def pack_rows(pairs: np.ndarray, scales: Scales, packed: np.ndarray) -> None:
    floats, out = pointer(pairs), pointer(packed)
    for row in range(len(packed)):
        gradient, hessian = _scaled(floats, row, scales)
        both = (_round_small(gradient) << 32) + _round_small(hessian)
        limit = np.float32(1 << USUAL_BITS)
        out[row] = both if (abs(gradient) <= limit) & (abs(hessian) <= limit) else OUTLIER


@inlined
def _round_small(value: np.float32) -> int:
    """`nearest_integer` below 2 ** 22, in a form that every vector unit has."""
    rounder = np.float32(3 << 22)
    return int64(float32_bits(value + rounder)) - int64(float32_bits(rounder))
