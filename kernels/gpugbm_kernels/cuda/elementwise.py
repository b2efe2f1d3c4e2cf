"""`portable_math.exp` and `log` over arrays, as CuPy's own round differently from a CPU's."""

from typing import Any

import cupy as cp

from gpugbm_kernels import portable_math
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.device import Array


@kernel
def _exp(values: Array) -> None:
    index = cuda.grid(1)
    if index < values.size:
        values[index] = portable_math.exp(values[index])


@kernel
def _log(values: Array) -> None:
    index = cuda.grid(1)
    if index < values.size:
        values[index] = portable_math.log(values[index])


def _on_copy(transform: Any, values: Array) -> Array:
    result = cp.array(values, cp.float64, order="C")
    launch(transform, grid_for(result.size), BLOCK_DIM, result.reshape(-1))
    return result


def exp(values: Array) -> Array:
    return _on_copy(_exp, values)


def log(values: Array) -> Array:
    return _on_copy(_log, values)
