"""The decorators that compile CPU code.

`kernel` marks what Python calls. The functions that a kernel calls are `intrinsics.inlined`, or
`subroutine` if they hold a hot loop.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit, typeof, types

from gpugbm_kernels.caching import cached
from gpugbm_kernels.intrinsics import Function
from gpugbm_kernels.linking import KernelCompiler, LinkOnlyCompiler

# Numba's rewrite passes serve only array expressions, which kernels do not use, and are slow.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_rewrites": True}


def kernel(function: Function) -> Function:
    """Compile and cache a function that Python calls. It releases the GIL, and cannot allocate.

    Allocation needs Numba's runtime, which is turned off because threads would contend for the
    reference counts of the arrays that they share.
    """
    return cached(
        partial(njit, nogil=True, pipeline_class=KernelCompiler, **_OPTIONS), function, "cpu"
    )


def subroutine(function: Function) -> Function:
    """Compile a hot loop as a function of its own, which LLVM inlines only where that pays."""
    # Unless it is set, `forceinline` is inherited from an `@inlined` caller.
    options = {"forceinline": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return njit(pipeline_class=LinkOnlyCompiler, **_OPTIONS, **options)(function)


def address_of(compiled: Any, signature: tuple[types.Type, ...]) -> int:
    """Compile a kernel, and return the address at which other kernels can call it as C would."""
    compiled.compile(signature)
    result = compiled.overloads[signature]
    return result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)


def any_layout(compiled: Any) -> Callable[..., None]:
    """Compile a kernel once for each dtype of its matrices, whatever their strides.

    Numba would otherwise compile it again for C order, Fortran order and read-only input. The first
    argument is typed as read-only, so it must be one that the kernel does not write.
    """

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
