"""The warning filters belong to the whole process, so a fit in a thread must never swap them.

`warnings.catch_warnings` puts back what it found on entry. When two threads overlap in it, the
later one puts back the earlier one's temporary filters, for good.
"""

import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gpugbm
from gpugbm import backend
from gpugbm.backend import GpuProblem
from gpugbm.callbacks.progress_bar import Bar
from gpugbm.dask.worker import choose_device

ROOT = Path(__file__).parents[1]


def test_no_module_of_ours_swaps_the_filters():
    sources = [*ROOT.glob("gpugbm/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    assert sources
    assert [path for path in sources if "catch_warnings(" in path.read_text("utf-8")] == []


def test_a_fit_with_a_bar_never_swaps_the_filters(monkeypatch, capsys):
    X = np.arange(40.0).reshape(20, 2)
    model = gpugbm.GBMRegressor(n_estimators=2, device="cpu", verbose=True)
    model.fit(X, X[:, 0])  # importing and compiling do swap them, each under a lock
    with monkeypatch.context() as patch:
        patch.setattr(warnings.catch_warnings, "__enter__", lambda _: pytest.fail("swapped"))
        model.fit(X, X[:, 0])
    assert "2/2" in capsys.readouterr().err


@pytest.mark.filterwarnings("error")
def test_a_notebook_without_widgets_gets_text_and_no_warning(monkeypatch, capsys):
    shell = SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)  # which would warn
    Bar(0, 7).close()
    assert "0/7" in capsys.readouterr().err


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_worker_hands_its_warning_to_the_client(monkeypatch, has_gpu):
    monkeypatch.setattr(backend, "find_gpu_problem", lambda: GpuProblem("CuPy is missing", has_gpu))
    worker = SimpleNamespace(address="tcp://w", memory_manager=SimpleNamespace(memory_limit=9))
    device, warned = choose_device(worker, "auto", 1)
    assert device.kind == "cpu"
    assert [text.partition(". ")[0] for text in warned] == has_gpu * [
        "On tcp://w, gpugbm is using the CPU: CuPy is missing"
    ]
