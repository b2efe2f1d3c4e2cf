"""What gpugbm assumes of RMM and cuDF, held against stand-ins that behave as their sources do."""

import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from gpugbm.backend import Obstacle
from gpugbm.dask import gpus
from gpugbm.data.counting import count_codes
from gpugbm.data.tables.sources import CudfSource
from gpugbm_kernels.device import to_host


def test_rmm_is_left_alone_on_a_worker_without_a_gpu(monkeypatch):
    asked = []
    mr = SimpleNamespace(
        CudaMemoryResource=object, get_current_device_resource=lambda: asked.append(1)
    )
    monkeypatch.setitem(sys.modules, "rmm", SimpleNamespace(mr=mr))
    for obstacle, n_asked in (Obstacle("no driver", has_gpu=False), 0), (None, 1):
        monkeypatch.setattr(gpus, "find_obstacle", lambda obstacle=obstacle: obstacle)
        with gpus.rmm_allocator():
            assert len(asked) == n_asked


@pytest.mark.gpu
def test_a_cudf_block_is_read_after_the_default_stream_has_filled_it_and_before_it_is_reused():
    import cupy

    from gpugbm_kernels.cuda import CudaDevice

    values = np.arange(12.0).reshape(6, 2)
    given, memory = cupy.asarray(values), cupy.zeros(values.shape)
    cupy.cuda.Stream.null.synchronize()

    class Frame(pd.DataFrame):
        def astype(self, dtype):
            with cupy.cuda.Stream.null:
                cupy.add(given, 0, out=memory)
            return SimpleNamespace(to_cupy=lambda na_value: memory)

    with CudaDevice():
        block = CudfSource(Frame(values)).numbers(slice(None), np.arange(2), values.dtype)
        with cupy.cuda.Stream.null as default:
            memory.fill(-1)
            default.synchronize()
        np.testing.assert_array_equal(to_host(block), values)


@pytest.mark.parametrize(("n_rows", "n_codes"), [(0, 3), (100, 3), (100, 50_000)])
def test_codes_are_counted_however_many_there_are(device, n_rows, n_codes):
    codes = np.random.default_rng(0).integers(n_codes, size=n_rows)
    expected = (codes[:, None] == np.arange(n_codes)).sum(axis=0)
    np.testing.assert_array_equal(count_codes(device.asarray(codes), n_codes), expected)
