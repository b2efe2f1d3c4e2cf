"""What gpugbm assumes of RMM and of CuPy's counting."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from gpugbm.backend import GpuProblem
from gpugbm.dask import gpus
from gpugbm.data.arrays import count_codes


def test_rmm_is_left_alone_on_a_worker_without_a_gpu(monkeypatch):
    asked = []
    mr = SimpleNamespace(
        CudaMemoryResource=object, get_current_device_resource=lambda: asked.append(1)
    )
    monkeypatch.setitem(sys.modules, "rmm", SimpleNamespace(mr=mr))
    for problem, n_asked in (GpuProblem("no driver", has_gpu=False), 0), (None, 1):
        monkeypatch.setattr(gpus, "find_gpu_problem", lambda problem=problem: problem)
        with gpus.rmm_allocator():
            assert len(asked) == n_asked


@pytest.mark.parametrize(("n_rows", "n_codes"), [(0, 3), (100, 3), (100, 50_000)])
def test_codes_are_counted_however_many_there_are(device, n_rows, n_codes):
    codes = np.random.default_rng(0).integers(n_codes, size=n_rows)
    expected = (codes[:, None] == np.arange(n_codes)).sum(axis=0)
    np.testing.assert_array_equal(count_codes(device.asarray(codes), n_codes), expected)
