import functools

import pytest

from gpugbm_kernels.cpu import CpuDevice


@functools.cache
def why_no_gpu():
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        return f"no usable GPU: {error}"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each device in turn, entered. Its `kind` is what an estimator's `device` takes."""
    if request.param == "cuda":
        from gpugbm_kernels.cuda import CudaDevice

        chosen = CudaDevice()
    else:
        chosen = CpuDevice(2)
    with chosen:
        yield chosen
