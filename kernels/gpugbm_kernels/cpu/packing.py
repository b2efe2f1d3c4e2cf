"""A row's gradient and hessian as integers, and both in one word if they are of the usual size."""

from typing import Any

import numpy as np

from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.cpu.machine import nearest_integer, pointer
from gpugbm_kernels.fixed_point import USUAL_BITS
from gpugbm_kernels.intrinsics import bits_of_single, int64, shared

OUTLIER = -(1 << 63)  # the word of a row that cannot be packed

Scales = tuple[np.float32, np.float32]


@shared
def _scaled(pairs: Any, row: int, scales: Scales) -> tuple[np.float32, np.float32]:
    """A row in fixed point, once rounded. A positive hessian never becomes zero."""
    hessian = pairs[2 * row + 1] * scales[1]
    is_lost = (pairs[2 * row + 1] > 0) & (hessian < 1)
    return pairs[2 * row] * scales[0], np.float32(1) if is_lost else hessian


@shared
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


@shared
def _round_small(value: np.float32) -> int:
    """`nearest_integer` below 2 ** 22, in a form that every vector unit has."""
    rounder = np.float32(3 << 22)
    return int64(bits_of_single(value + rounder)) - int64(bits_of_single(rounder))
