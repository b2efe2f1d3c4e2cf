"""`python -m gpugbm warm-up`, and how a fit reports its compiling."""

import os
import subprocess
import sys
import threading
import time

import numba
import pytest

from gpugbm import __main__ as command_line
from gpugbm import warm_up
from gpugbm.collective import SingleRank
from gpugbm.training.observer_proxy import ObserverProxy
from gpugbm_kernels import caching
from gpugbm_kernels.cpu.jit import kernel
from tests.test_cache_faults import disk_full

# A new process has no kernel in memory, so one that the command left out would show as loading.
AFTER_WARM_UP = """
import runpy, sys
sys.argv[1:] = "warm-up", "--device", "cpu"
runpy.run_module("gpugbm", run_name="__main__")

import gpugbm
from gpugbm_kernels.caching import seconds_compiling
from tests.matrix import FEATURES

KINDS = {"regression": "Regressor", "classification": "Classifier", "ranking": "Ranker"}
for name, feature in FEATURES.items():
    before, data = seconds_compiling(), feature.data()
    model = getattr(gpugbm, "GBM" + KINDS[feature.task])(device="cpu", **feature.all_params())
    model.fit(**data).predict(data["X"])
    if seconds_compiling() > before or model.report_.seconds["compile"]:
        print("compiles:", name)
"""


def test_no_fit_compiles_after_it():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-W", "ignore", "-c", AFTER_WARM_UP]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert "cpu: numbers as float32" in lines[0]
    assert not [line for line in lines if line.startswith("compiles")]


def test_it_fails_if_nothing_can_be_saved(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(caching, "_warning", threading.Lock())
    monkeypatch.setattr(warm_up, "_fit_and_predict", lambda _: [kernel(lambda: 1)()])
    monkeypatch.setattr(os, "replace", disk_full)
    monkeypatch.setattr(sys, "argv", ["gpugbm", "warm-up", "--device", "cpu"])
    with pytest.raises(SystemExit) as caught:
        command_line.main()
    assert caught.value.code == 1
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err


def test_compiling_is_booked_apart_from_the_phase_in_which_it_happens(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    proxy, new = ObserverProxy(None, SingleRank()), kernel(lambda: 1)
    before, start = caching.seconds_compiling(), time.perf_counter()
    with proxy.phase("trees"):
        new()
    assert 0 < proxy.seconds["compile"] == caching.seconds_compiling() - before
    assert sum(proxy.seconds.values()) <= time.perf_counter() - start
