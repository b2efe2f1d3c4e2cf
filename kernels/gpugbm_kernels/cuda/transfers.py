"""Copies between the host and a GPU through pinned memory, which alone lets them run unattended."""

import cupy as cp
import cupyx
import numpy as np

from gpugbm_kernels.device import Array


def fetch(array: Array) -> np.ndarray:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    pinned = cupyx.empty_pinned(array.shape, array.dtype)
    return array.get(cp.cuda.get_current_stream(), out=pinned, blocking=False)


def wait() -> None:
    cp.cuda.get_current_stream().synchronize()
