"""A worker's GPU: which one it is, and where its memory comes from."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from gpugbm.backend import find_gpu_problem


def identify_gpu() -> str:
    """The current GPU's UUID. Two processes, on any machines, share it only if they share a GPU."""
    import cupy

    # CuPy's device properties cut the UUID short at its first zero byte.
    from cuda.bindings import driver

    status, uuid = driver.cuDeviceGetUuid(driver.CUdevice(cupy.cuda.Device().id))
    if status:
        raise RuntimeError(f"the GPU's UUID could not be read: {status!r}")
    return bytes(uuid.bytes).hex()


def rmm_allocator() -> AbstractContextManager[object]:
    """Have CuPy allocate from the worker's RMM pool, if it has one, on this thread.

    dask-cuda's `rmm_pool_size` alone does not redirect CuPy, which would then compete with the pool
    for the rest of the GPU.
    """
    rmm = sys.modules.get("rmm")  # Dask imports it if it is installed, with or without a GPU
    if rmm is None or find_gpu_problem():
        return nullcontext()
    if isinstance(rmm.mr.get_current_device_resource(), rmm.mr.CudaMemoryResource):
        return nullcontext()
    import cupy
    from rmm.allocators.cupy import rmm_cupy_allocator

    return cupy.cuda.using_allocator(rmm_cupy_allocator)


@contextmanager
def releasing_gpu_memory() -> Iterator[None]:
    """On leaving, give the driver back the memory that CuPy's own pool no longer uses."""
    try:
        yield
    finally:
        if "gpugbm_kernels.cuda" in sys.modules:
            sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
