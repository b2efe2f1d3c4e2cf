"""What the kernels need of a GPU and of its compilers, checked before any of them runs."""

import cupy as cp
from cupy.cuda.compiler import compile_using_nvrtc

from gpugbm_kernels.cuda.jit import cuda

# Compute capability 7.0, as NVRTC numbers it. Older GPUs lack a histogram's 64 KB of shared memory.
_MIN_CAPABILITY = 70


def explain_if_too_old() -> str | None:
    """Return why the current GPU is too old, or None if it is not.

    It asks NVRTC which GPUs the installed CUDA supports, and so raises if NVRTC is missing.
    """
    found = int(cp.cuda.Device().compute_capability)
    least = max(_MIN_CAPABILITY, min(cp.cuda.nvrtc.getSupportedArchs()))
    if found >= least:
        return None
    reason = f"it has compute capability {found / 10}, and {least / 10} is needed"
    return reason if found < _MIN_CAPABILITY else f"{reason} unless you install the cu12 extra"


def try_compilers() -> None:
    """Compile an empty kernel each way, which raises if NVRTC, NVVM or nvJitLink is broken.

    Each is loaded at its first use, which cached kernels could put off until the middle of a fit.
    """
    compile_using_nvrtc('extern "C" __global__ void do_nothing() {}')
    cuda.jit("void()")(_do_nothing)


def _do_nothing() -> None:
    pass
