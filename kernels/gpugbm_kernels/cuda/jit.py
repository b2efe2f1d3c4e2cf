"""How Numba-CUDA kernels are compiled and launched: the one file that imports Numba-CUDA."""

from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np

from gpugbm_kernels.caching import cached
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
    "view",
]

BLOCK_DIM = 256

# Kernels that keep a tree's books are one block by design.
cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = 0


def kernel(function: Callable[..., None]) -> Any:
    return cached(cuda.jit, function, "cuda")


def device_function(function: Function) -> Function:
    return cuda.jit(device=True, forceinline=True)(function)


def replaces(inlined: Callable[..., Any]) -> Callable[[Function], Function]:
    """Give a `@inlined` function another body on the GPU."""

    def register(function: Function) -> Function:
        options = {"forceinline": True}
        overload(inlined, jit_options=options, strict=False)(lambda *arguments: function)
        return function

    return register


def grid_for(n_threads: int) -> int:
    return max(1, -(-n_threads // BLOCK_DIM))


def view(argument: Any) -> Any:
    """A kernel argument as Numba takes it, without a copy or a wait."""
    if isinstance(argument, cp.ndarray):
        # Numba would read a record's type as plain bytes from the interface's own description.
        interface = {**argument.__cuda_array_interface__, "typestr": argument.dtype, "stream": None}
        return cuda.from_cuda_array_interface(interface, owner=argument)
    if isinstance(argument, tuple) and hasattr(argument, "_fields"):
        return type(argument)(*map(view, argument))
    return argument


def launch(compiled: Any, grid: int | tuple[int, ...], block: int, *arguments: Any) -> None:
    """Queue a kernel on CuPy's current stream."""
    stream = cuda.external_stream(cp.cuda.get_current_stream().ptr)
    compiled[grid, block, stream](*map(view, arguments))
