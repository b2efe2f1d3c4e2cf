"""How CPU kernels are compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit, typeof, types

from gpugbm_kernels.caching import cached
from gpugbm_kernels.intrinsics import Function

# Rewrites only serve array expressions, and take compile time.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_rewrites": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, and cannot allocate.

    Without Numba's runtime, threads do not fight over the reference counts of shared arrays.
    """
    return cached(partial(njit, nogil=True, **_OPTIONS), function, "cpu")


def subroutine(function: Function) -> Function:
    """Compile a hot loop apart from its callers, so that it has the registers to itself."""
    # Unless it is set, `forceinline` is inherited from a `@inlined` caller.
    options = {"forceinline": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return njit(**_OPTIONS, **options)(function)


def inlined_early(function: Function) -> Function:
    """Paste a function into its one caller, or LLVM would optimise all that it calls once more."""
    return njit(inline="always")(function)


def any_layout(compiled: Any) -> Callable[..., None]:
    """Compile a kernel once for each dtype of its arrays, whatever their strides and flags."""

    def loosen(argument: Any, first: bool) -> types.Type:
        found = typeof(argument)
        is_matrix = isinstance(found, types.Array) and found.ndim == 2
        return found.copy(layout="A", readonly=first) if is_matrix else found

    def call(*arguments: Any) -> None:
        signature = tuple(loosen(value, at == 0) for at, value in enumerate(arguments))
        if signature not in compiled.overloads:
            compiled.compile(signature)
        compiled.overloads[signature].entry_point(*arguments)

    return call
