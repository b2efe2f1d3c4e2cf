"""Refuses a prediction whose result does not fit in memory, before any of it is computed.

Allocation alone would not tell. A host grants memory that it does not have, and the process is
killed later, as the result is filled in.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from gpugbm.backend import select_device
from gpugbm.data.arrays import array_module
from gpugbm_kernels.device import Array, Device

_UNCHECKED_BYTES = 1 << 25  # Asking the system takes as long as predicting hundreds of rows.


def new_result(shape: tuple[int, ...], dtype: type, on_gpu: bool) -> Array:
    """An array of zeros, [row, ...], if there is room for it."""
    check_room(
        shape,
        dtype,
        lambda: select_device("cuda" if on_gpu else "cpu", 1, own_stream=False),
        "Pass a sample of the rows, or pass them in batches and reduce or store each result.",
    )
    return array_module(on_gpu).zeros(shape, dtype)


def check_room(
    shape: tuple[int, ...], dtype: DTypeLike, find_device: Callable[[], Device], remedy: str
) -> None:
    """Raise MemoryError unless an array of [row, ...] fits. A small one is taken to fit."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if n_bytes <= _UNCHECKED_BYTES:
        return
    device = find_device()
    free = device.memory_if_short(n_bytes)
    if free is None:
        return
    n_rows = free // (n_bytes // shape[0])
    advice = f"That is room for {n_rows:,} rows. {remedy}"
    if not n_rows:
        advice = "Not even one row fits. Use more memory, or a model of fewer columns."
    place = "the host" if device.kind == "cpu" else device.name
    raise MemoryError(
        f"The result for {shape[0]:,} rows needs {n_bytes / 1e6:,.0f} MB on {place}, where "
        f"{free / 1e6:,.0f} MB are free. {advice}"
    )
