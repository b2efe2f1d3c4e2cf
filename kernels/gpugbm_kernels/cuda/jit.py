"""How Numba-CUDA kernels are compiled and launched. No other file imports Numba-CUDA.

CuPy owns all memory and streams. `launch` hands its arrays and its current stream to Numba.
"""

from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np

from gpugbm_kernels.caching import cached
from gpugbm_kernels.cuda.launch_shapes import SHAPES, grid_to_fill
from gpugbm_kernels.intrinsics import Function

# Numba-CUDA 0.30 still refers to this name, which NumPy 2.5 dropped.
vars(np).setdefault("row_stack", np.vstack)

from numba import cuda  # noqa: E402
from numba.cuda.extending import overload  # noqa: E402

__all__ = [
    "BLOCK_DIM",
    "cuda",
    "device_function",
    "grid_for",
    "kernel",
    "launch",
    "replaces",
    "stride_grid",
    "view",
]

BLOCK_DIM = 256  # threads in a thread block, for most kernels

# The kernels in growth.py run as one thread block on purpose, which Numba would warn about.
cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = 0


def kernel(function: Callable[..., None]) -> Any:
    """Compile and cache a function for `launch`."""
    return cached(cuda.jit, function, "cuda")


def device_function(function: Function) -> Function:
    """Compile a function that uses CUDA's own operations, and inline it into its callers."""
    return cuda.jit(device=True, forceinline=True)(function)


def replaces(original: Callable[..., Any]) -> Callable[[Function], Function]:
    """Use the decorated function on a GPU wherever a kernel calls the `@inlined` `original`."""

    def register(function: Function) -> Function:
        options = {"forceinline": True}
        overload(original, jit_options=options, strict=False)(lambda *arguments: function)
        return function

    return register


def grid_for(n_threads: int) -> int:
    """How many thread blocks of `BLOCK_DIM` give at least `n_threads` threads."""
    return max(1, -(-n_threads // BLOCK_DIM))


def stride_grid(n_items: int) -> int:
    """As `grid_for`, for threads that stride over the items, so that filling the GPU is enough."""
    return min(grid_for(n_items), grid_to_fill(SHAPES.row_blocks_per_sm))


def view(argument: Any) -> Any:
    """Wrap a CuPy array, or a named tuple of them, for Numba, without a copy or a wait."""
    if isinstance(argument, cp.ndarray):
        # The interface describes a record as plain bytes, so Numba is given the dtype itself. With
        # no stream named, Numba does not synchronise.
        interface = {**argument.__cuda_array_interface__, "typestr": argument.dtype, "stream": None}
        return cuda.from_cuda_array_interface(interface, owner=argument)
    if isinstance(argument, tuple) and hasattr(argument, "_fields"):
        return type(argument)(*map(view, argument))
    return argument


def launch(compiled: Any, grid: int | tuple[int, ...], block_dim: int, *arguments: Any) -> None:
    """Queue a kernel on CuPy's current stream."""
    stream = cuda.external_stream(cp.cuda.get_current_stream().ptr)
    compiled[grid, block_dim, stream](*map(view, arguments))
