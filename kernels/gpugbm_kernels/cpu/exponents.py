"""Counts the float32 exponents of gradients and hessians, on the CPU.

The fixed-point scales of a tree are chosen from these counts. This runs before the tree's first
histogram, so a thread can use its `LocalHistogram` as scratch. `pairs` is some rows of one output's
`RowBuffers.gradients`.
"""

from typing import Any

import numpy as np

from gpugbm_kernels.cpu.histogram import LOCAL_STRIDE, LocalHistogram
from gpugbm_kernels.cpu.intrinsics import fetch_add, pointer
from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.fixed_point import repeated_exponent
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import N_EXPONENTS


@subroutine
def count_exponents(pairs: np.ndarray, local: LocalHistogram, exponents: np.ndarray) -> None:
    """Add the exponents of some rows' gradients and hessians to `exponents[0]` and `[1]`.

    Consecutive rows tend to have the same exponent, and increments of one counter would wait for
    each other. So the values take turns among eight copies of the counters, which borrow the narrow
    table: gradients use the even copies, and hessians the odd ones.
    """
    words, copies = pointer(pairs.view(np.uint32)), pointer(local.narrow)
    for i in range(2 * len(pairs)):
        copies[(i & 7) * LOCAL_STRIDE + ((int64(words[i]) >> 23) & 0xFF)] += 1
    _merge_exponents(copies, exponents)


@subroutine
def count_repeated_exponents(
    pairs: np.ndarray, repeats: np.ndarray, local: LocalHistogram, exponents: np.ndarray
) -> None:
    """As `count_exponents`, but a row with n repeats counts as n rows with 1 / n of its values."""
    floats, copies = pointer(pairs), pointer(local.narrow)
    for i in range(2 * len(repeats)):
        count = repeats[i >> 1]
        copies[(i & 7) * LOCAL_STRIDE + repeated_exponent(floats[i], count)] += count
    _merge_exponents(copies, exponents)


@inlined
def _merge_exponents(copies: Any, exponents: np.ndarray) -> None:
    """Add the copies to the counts that all threads share, and leave them zero."""
    for side in range(2):
        for exponent in range(N_EXPONENTS):
            count = 0
            for copy in range(side, 8, 2):
                count += copies[copy * LOCAL_STRIDE + exponent]
                copies[copy * LOCAL_STRIDE + exponent] = 0
            if count:
                fetch_add(pointer(exponents), side * N_EXPONENTS + exponent, count)
