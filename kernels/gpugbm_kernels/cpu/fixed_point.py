"""Converts rows' gradients and hessians to fixed point, with the scales of `fixed_point`.

Once for each tree, both integers of a row are packed into one int64, so that a histogram adds them
with one instruction. The word is (gradient << 32) + hessian, and sums of words unpack correctly for
as long as each half fits an int32. A negative low half borrows from the high one:

    gradient 3, hessian -2  ->  0x00000002_FFFFFFFE
    hessian = int32(word) = -2, and gradient = (word - hessian) >> 32 = 3

`pairs` is one output's `RowBuffers.gradients`, float32 [row, 2], or a pointer to it.
"""

from typing import Any

import numpy as np

from gpugbm_kernels.cpu.intrinsics import nearest_integer, pointer
from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.fixed_point import USUAL_BITS
from gpugbm_kernels.intrinsics import float32_bits, inlined, int64

OUTLIER = -(1 << 63)  # the word of a row whose values are too large to pack

Scales = tuple[np.float32, np.float32]  # the gradients' and the hessians'


@inlined
def _scaled(pairs: Any, row: int, scales: Scales) -> tuple[np.float32, np.float32]:
    """A row's values times the scales, still unrounded. A positive hessian becomes at least 1."""
    hessian = pairs[2 * row + 1] * scales[1]
    is_lost = (pairs[2 * row + 1] > 0) & (hessian < 1)
    return pairs[2 * row] * scales[0], np.float32(1) if is_lost else hessian


@inlined
def quantise(pairs: Any, row: int, scales: Scales) -> tuple[int, int]:
    """A row's gradient and hessian as int64, whatever their size."""
    gradient, hessian = _scaled(pairs, row, scales)
    return nearest_integer(gradient), nearest_integer(hessian)


@subroutine
def pack_gradients(pairs: np.ndarray, scales: Scales, packed: np.ndarray) -> None:
    """Write each row's word, or `OUTLIER`, to `packed`: int64 [row]."""
    floats, out = pointer(pairs), pointer(packed)
    for row in range(len(packed)):
        gradient, hessian = _scaled(floats, row, scales)
        both = (_round_small(gradient) << 32) + _round_small(hessian)
        limit = np.float32(1 << USUAL_BITS)
        out[row] = both if (abs(gradient) <= limit) & (abs(hessian) <= limit) else OUTLIER


@inlined
def _round_small(value: np.float32) -> int:
    """`nearest_integer` for magnitudes below 2 ** 22, in operations that every vector unit has.

    It is the trick of `portable_math.ROUNDER`, in float32.
    """
    rounder = np.float32(3 << 22)
    return int64(float32_bits(value + rounder)) - int64(float32_bits(rounder))
