"""How CPU kernels are compiled."""

from numba import njit

from gpugbm_kernels.intrinsics import Function
from gpugbm_kernels.sources import stamped


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, and cannot allocate.

    Without Numba's runtime, threads do not fight over the reference counts of the arrays they share.
    """
    return njit(nogil=True, cache=True, error_model="numpy", _nrt=False)(stamped(function, "cpu"))
