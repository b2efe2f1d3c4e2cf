import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import joblib
import pytest

from gpugbm import backend
from gpugbm.backend import count_threads, select_device


@pytest.fixture
def machine(monkeypatch):
    """Pretends that the machine has this NVIDIA driver, and no CUDA packages."""

    def install(*, status=0, n_gpus=1, version=13000, driver=True):
        def answer(value):
            return lambda pointer: setattr(pointer._obj, "value", value) or 0

        def load(name):
            if not driver:
                raise OSError(name)
            return SimpleNamespace(
                cuInit=lambda flags: status,
                cuDeviceGetCount=answer(n_gpus),
                cuDriverGetVersion=answer(version),
            )

        def import_module(name):
            raise ModuleNotFoundError("No module named 'cupy'")

        ctypes = SimpleNamespace(**vars(backend.ctypes) | {"CDLL": load})
        monkeypatch.setattr(backend, "ctypes", ctypes)
        monkeypatch.setattr(backend, "import_module", import_module)
        monkeypatch.setattr(backend, "find_gpu_problem", backend.find_gpu_problem.__wrapped__)

    return install


@pytest.mark.parametrize(
    ("facts", "reason"),
    [({"driver": False}, "no NVIDIA driver"), ({"status": 100}, "CUDA_VISIBLE_DEVICES")],
)
def test_without_a_gpu_auto_is_quiet_and_cuda_says_why(machine, facts, reason):
    machine(**facts)
    with warnings.catch_warnings(action="error"):
        assert select_device("auto", None).kind == "cpu"
    with pytest.raises(ValueError, match=reason):
        select_device("cuda", None)


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"version": 13010}, r"cupy.*\[cu13\]"),
        ({"version": 12080}, r"cupy.*\[cu12\]"),
        ({"status": 803}, "CUDA error 803"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_never_passed_over_in_silence(machine, facts, reason):
    machine(**facts)
    with pytest.warns(UserWarning, match=reason):
        assert select_device("auto", None).kind == "cpu"
    with pytest.raises(ValueError, match=reason):
        select_device("cuda", None)
    with warnings.catch_warnings(action="error"):
        assert select_device("cpu", None).kind == "cpu"


def assert_falls_back(monkeypatch, reason):
    monkeypatch.setattr(backend, "find_gpu_problem", backend.find_gpu_problem.__wrapped__)
    with pytest.warns(UserWarning, match=reason):
        assert select_device("auto", None).kind == "cpu"
    with pytest.raises(ValueError, match=reason):
        select_device("cuda", None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("capability", "supported", "reason"),
    [
        ("61", (50, 90), r"too old.*capability 6\.1, and 7\.0 is needed"),
        ("70", (75, 90), r"too old.*capability 7\.0, and 7\.5 is needed unless.*cu12"),
    ],
)
def test_a_gpu_that_is_too_old(monkeypatch, capability, supported, reason):
    from gpugbm_kernels.cuda import requirements

    cuda = SimpleNamespace(
        Device=lambda: SimpleNamespace(compute_capability=capability),
        nvrtc=SimpleNamespace(getSupportedArchs=lambda: supported),
    )
    monkeypatch.setattr(requirements, "cp", SimpleNamespace(cuda=cuda))
    assert_falls_back(monkeypatch, reason)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "entry",
    [
        "cupy.cuda.compiler._NVRTCProgram.compile",
        "numba.cuda.cudadrv.nvvm.CompilationUnit.compile",
        "numba.cuda.cudadrv.driver._Linker.complete",
    ],
    ids=["NVRTC", "NVVM", "nvJitLink"],
)
def test_a_compiler_that_is_missing(monkeypatch, entry):
    class LibraryNotFound(Exception):
        pass

    def fail(*arguments, **options):
        raise LibraryNotFound("no such library\nin these folders")

    monkeypatch.setattr(entry, fail)
    assert_falls_back(monkeypatch, r"\(no such library\).*\[cu1[23]\]")


@pytest.mark.gpu
def test_auto_takes_the_gpu():
    assert select_device("auto", None).kind == "cuda"


@pytest.mark.parametrize("n_jobs", [1, 5, -1, -2, -1000])
def test_threads_are_counted_as_in_joblib(n_jobs):
    assert count_threads(n_jobs) == joblib.effective_n_jobs(n_jobs)


def test_the_default_is_all_cores():
    assert count_threads(None) == joblib.cpu_count()


@pytest.mark.cuda_packages
def test_with_the_cuda_packages_but_no_gpu_auto_loads_none_of_them():
    script = (
        "import sys; from gpugbm.backend import select_device\n"
        "assert select_device('auto', None).kind == 'cpu'\n"
        "assert not {'cupy', 'numba.cuda', 'cuda'} & set(sys.modules)"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.call([sys.executable, "-c", script], env=environment) == 0
