import gc
import os
import re
from importlib.util import find_spec

import pytest

from gpugbm.backend import find_gpu_problem
from gpugbm_kernels.cpu import CpuDevice


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail a test that would skip")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := find_gpu_problem()):
        pytest.skip(f"no usable GPU: {problem.reason}")
    if item.get_closest_marker("cuda_packages") and not find_spec("cupy"):
        pytest.skip("the CUDA packages are not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("forbid_skips") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"skips are forbidden: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A file that skips as a whole would take its GPU tests with it, unseen."""
    report = yield
    if report.skipped and collector.config.getoption("forbid_skips"):
        source = collector.path.read_text(encoding="utf-8")
        if re.search(r"mark\.gpu|def test_\w+\([^)]*\bdevice\b", source):
            report.outcome, report.longrepr = "failed", f"GPU tests skip: {report.longrepr[-1]}"
    return report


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


@pytest.fixture(scope="module")
def frozen_heap():
    """For files that collect garbage often: a pass over what earlier files left takes seconds."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def two_emulated_gpus(monkeypatch):
    """For a test that starts a worker on every GPU. Each is slow to start and to emulate."""
    monkeypatch.setenv("SOFTGPU_DEVICES", "2")


@pytest.fixture
def local_mlflow(tmp_path, monkeypatch):
    """MLflow, if it is imported after this, sends no telemetry and logs only to a new folder."""
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
