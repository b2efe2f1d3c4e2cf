"""What the kernels need of a GPU and of its compilers, checked before any of them runs."""

import cupy as cp
from cupy.cuda.compiler import compile_using_nvrtc

from gpugbm_kernels.cuda.jit import cuda

# As NVRTC numbers them. Older GPUs lack the 64 KB of shared memory that a histogram takes.
_LEAST_CAPABILITY = 70


def explain_if_too_old() -> str | None:
    """Raises if NVRTC, which knows the GPUs that its version of CUDA supports, is missing."""
    found = int(cp.cuda.Device().compute_capability)
    least = max(_LEAST_CAPABILITY, min(cp.cuda.nvrtc.getSupportedArchs()))
    if found >= least:
        return None
    reason = f"it has compute capability {found / 10}, and {least / 10} is needed"
    return reason if found < _LEAST_CAPABILITY else f"{reason} unless you install the cu12 extra"


def try_compilers() -> None:
    """Raises if NVRTC, NVVM or nvJitLink is missing or broken.

    Each is loaded at its first use, which cached kernels can put off until the middle of a fit.
    """
    compile_using_nvrtc('extern "C" __global__ void do_nothing() {}')
    cuda.jit("void()")(_do_nothing)


def _do_nothing() -> None:
    pass
