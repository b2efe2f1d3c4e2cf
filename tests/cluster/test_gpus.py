"""When a worker asks RMM about its pool. A stub stands in for RMM."""

import sys
from types import SimpleNamespace

from gpugbm.backend import GpuProblem
from gpugbm.cluster import gpus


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
