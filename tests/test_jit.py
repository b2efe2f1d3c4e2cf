import numba
import numpy as np
import pytest

from gpugbm_kernels.cpu.jit import kernel, subroutine
from gpugbm_kernels.intrinsics import shared


@pytest.fixture
def start_worker(tmp_path, monkeypatch):
    """Gives a kernel as a new process would have it, with its cache in `tmp_path`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def start():
        def last(values):
            return values[-1]

        return kernel(last)

    return start


def test_workers_that_save_at_once_never_load_each_others_code(start_worker, tmp_path):
    singles, doubles = np.float32([1, 2]), np.float64([3, 4])
    start_worker()(singles)
    [index] = tmp_path.rglob("*.nbi")
    written_last = index.read_bytes()
    index.unlink()  # the second worker has not seen it yet
    start_worker()(doubles)
    index.write_bytes(written_last)

    later = start_worker()
    assert later(singles) == 2
    assert later.signatures == [(numba.typeof(singles),)]
    assert later.stats.cache_hits.total() == 1


def test_a_subroutine_is_not_forced_into_a_shared_caller():
    doubled = subroutine(lambda value: 2 * value)
    caller = shared(lambda value: doubled(value))
    assert numba.njit(lambda value: caller(value))(3) == 6
    [code] = doubled.inspect_llvm().values()
    assert "alwaysinline" not in code
