"""`portable_math.exp` and `log` over arrays, as NumPy's own vary with the processor."""

from collections.abc import Callable

import numpy as np

from gpugbm_kernels import portable_math
from gpugbm_kernels.cpu.jit import kernel


@kernel
def _exp(values: np.ndarray) -> None:
    for index in range(values.size):
        values[index] = portable_math.exp(values[index])


@kernel
def _log(values: np.ndarray) -> None:
    for index in range(values.size):
        values[index] = portable_math.log(values[index])


def _on_copy(transform: Callable[[np.ndarray], None], values: np.ndarray) -> np.ndarray:
    result = np.array(values, np.float64, order="C")
    transform(result.reshape(-1))
    return result


def exp(values: np.ndarray) -> np.ndarray:
    return _on_copy(_exp, values)


def log(values: np.ndarray) -> np.ndarray:
    return _on_copy(_log, values)
