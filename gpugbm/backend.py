"""Picks the device that a call computes on, which no other module does.

It also holds the two helpers that keep users' functions and a fit's CUDA stream apart.
"""

import ctypes
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import joblib

from gpugbm.checks import check_choice, check_integer
from gpugbm.notices import warn
from gpugbm_kernels.caching import explain_cupy_cache
from gpugbm_kernels.cpu import CpuDevice
from gpugbm_kernels.device import Device

_DRIVER = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
# The driver's error codes that only mean that there is no GPU.
_ERROR_STUB_LIBRARY, _ERROR_NO_DEVICE = 34, 100


@dataclass(frozen=True)
class GpuProblem:
    """Why this process cannot use a GPU."""

    reason: str  # a clause, to go into a message
    has_gpu: bool  # If there seems to be one, falling back to the CPU deserves a warning.


def select_device(request: str, n_jobs: int | None, *, own_stream: bool = True) -> Device:
    """The device that an estimator's `device` and `n_jobs` ask for. Use it in a `with` block.

    Without `own_stream`, a GPU works on the caller's CUDA stream. It can then predict, but cannot
    grow trees.
    """
    check_request(request, n_jobs)
    if request != "cpu":
        problem = find_gpu_problem()
        if problem is None:
            return import_module("gpugbm_kernels.cuda").CudaDevice(own_stream)
        if request == "cuda":
            raise ValueError(f"device='cuda' needs a usable GPU, but {problem.reason}")
        if problem.has_gpu:
            warn(
                f"gpugbm is using the CPU: {problem.reason}. A fit with device='cpu' does not warn."
            )
    return CpuDevice(count_threads(n_jobs))


def user_code(device: Any) -> AbstractContextManager[object]:
    """A context in which a fit calls a user's function, such as a callback or an objective.

    On a GPU, the function runs on the stream that was current when `fit` was called. Whichever
    stream it leaves current, the fit goes on with its own.
    """
    return device.callers_stream if device.kind == "cuda" else nullcontext()


def wait_for_all_streams(device: Any) -> None:
    """Call this when arrays pass to or from a user's function, which may use any CUDA stream."""
    if device.kind == "cuda":
        device.wait_for_all_streams()


def check_request(request: str, n_jobs: int | None) -> None:
    """Check the `device` and `n_jobs` parameters, without looking for a GPU."""
    check_choice("device", request, ("auto", "cpu", "cuda"))
    # The test for any kind of integer would add a tenth to the time for predicting a row.
    if n_jobs is not None and type(n_jobs) is not int:
        check_integer("n_jobs", n_jobs)
    if n_jobs == 0:
        raise ValueError("n_jobs must not be 0; None or -1 uses all cores")


def count_threads(n_jobs: int | None) -> int:
    """The threads that `n_jobs` asks for. None and -1 are all usable cores, and -2 all but one."""
    if n_jobs is None:
        return _usable_cores()
    return int(n_jobs) if n_jobs > 0 else max(1, _usable_cores() + 1 + int(n_jobs))


@cache
def _usable_cores() -> int:
    return joblib.cpu_count()  # It respects the affinity mask and a container's quota.


@cache
def find_gpu_problem() -> GpuProblem | None:
    """Why this process cannot use a GPU, or None if it can.

    It asks the driver first, so that a machine without a GPU never imports the CUDA packages.
    """
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return GpuProblem(f"no NVIDIA driver is installed ({_DRIVER} was not found)", has_gpu=False)
    n_devices = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(n_devices))
    if status not in (0, _ERROR_STUB_LIBRARY, _ERROR_NO_DEVICE):
        return GpuProblem(f"the NVIDIA driver failed to start (CUDA error {status})", has_gpu=True)
    if n_devices.value == 0:
        return GpuProblem(
            "the NVIDIA driver sees no GPU (check CUDA_VISIBLE_DEVICES)", has_gpu=False
        )
    try:
        requirements = import_module("gpugbm_kernels.cuda.requirements")
        if reason := requirements.explain_if_too_old():
            return GpuProblem(f"this machine's GPU is too old: {reason}", has_gpu=True)
        requirements.try_compilers()
    except Exception as error:  # Each of NVIDIA's libraries has its own exception classes.
        if reason := explain_cupy_cache(error):
            return GpuProblem(reason, has_gpu=True)
        cause = str(error).partition("\n")[0]  # The rest may list every file that was tried.
        version = ctypes.c_int()
        driver.cuDriverGetVersion(ctypes.byref(version))
        extra = "cu13" if version.value >= 13000 else "cu12"
        return GpuProblem(
            f"the CUDA packages for this machine's GPU are missing or broken ({cause}); "
            f"install gpugbm's {extra} extra (in its source folder: pip install '.[{extra}]')",
            has_gpu=True,
        )
    return None
