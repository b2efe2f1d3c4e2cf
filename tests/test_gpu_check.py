"""The GPU check must fail when something is wrong, and outlive a check that crashes or hangs."""

import os
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import psutil
import pytest

import gpugbm
from gpu_check import installation, runner
from gpu_check.__main__ import main
from gpu_check.comparison import compare_features
from gpu_check.runner import Check, explain_absence
from tests import standins
from tests.dask.clusters import eventually

CHECKS = """
import ctypes, resource, subprocess, sys, threading
from pathlib import Path
from gpu_check.findings import failed, passed

def good(quick):
    yield passed(f"quick is {quick}")

def wrong(quick):
    yield failed("it is wrong")

def raises(quick):
    raise MemoryError("no room")

def crashes(quick):
    yield passed("the first half")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)

def hangs(quick):
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(__file__).with_name("worker.tmp").write_text(str(worker.pid))
    Path(__file__).with_name("worker.tmp").rename(Path(__file__).with_name("worker.pid"))
    threading.Event().wait()
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Gives the exit status and the report."""
    (tmp_path / "trial.py").write_text(CHECKS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))

    def check(*checks, options=()):
        path = tmp_path / "report.txt"
        listed = [
            Check(each, f"trial:{each}") if isinstance(each, str) else each for each in checks
        ]
        return main([*options, "--output", str(path)], listed), path.read_text()

    return check


def test_a_skip_has_a_reason_and_is_no_failure(check):
    absent = Check("frames", "trial:wrong", needs=("pytest", "no_such_module"))
    status, report = check("good", absent, options=["--quick"])
    assert status == 0
    assert report.splitlines()[2:] == [
        "ok       good: quick is True",
        "skipped  frames: no_such_module is not installed",
        "",
        "1 ok, 1 skipped, 0 failed",
    ]


@pytest.mark.parametrize(
    ("name", "signs"),
    [
        ("wrong", ["FAILED   wrong: it is wrong"]),
        ("raises", ["FAILED   raises: it ended with status 1", "MemoryError: no room"]),
        ("crashes", ["ok       crashes: the first half", "it crashed (Segm", " in crashes"]),
    ],
)
def test_the_checks_after_a_failure_still_run(check, name, signs):
    status, report = check(name, "good")
    assert status == 1
    assert [sign for sign in [*signs, "ok       good"] if sign not in report] == []


def test_a_check_that_hangs_is_ended_with_its_workers(check, tmp_path, monkeypatch):
    pid_file, wait = tmp_path / "worker.pid", subprocess.Popen.wait

    def pass_the_deadline_once_it_hangs(child, timeout):
        monkeypatch.setattr(subprocess.Popen, "wait", wait)
        eventually(pid_file.exists)
        return wait(child, 0)

    monkeypatch.setattr(subprocess.Popen, "wait", pass_the_deadline_once_it_hangs)
    monkeypatch.setattr(runner, "_GRACE_SECONDS", 60)
    status, report = check("hangs", "good")
    assert status == 1
    assert "hangs: it did not end within 270 s" in report and " in hangs" in report
    assert "ok       good" in report

    def is_dead():
        try:
            return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(is_dead)


def test_a_check_without_time_fails(check):
    status, report = check("good", options=["--minutes", "0"])
    assert status == 1 and "no time was left" in report


def test_nothing_more_is_tried_without_a_gpu(check):
    _, report = check(Check("GPU", "trial:wrong", is_required=True), "good")
    assert "skipped  good: the GPU check failed" in report


def test_a_stand_in_is_never_taken_for_cudf(monkeypatch):
    monkeypatch.syspath_prepend(standins.PACKAGES)
    monkeypatch.delitem(sys.modules, "cudf", raising=False)
    assert "belongs to no installed package" in explain_absence("cudf")


def test_old_and_missing_packages_are_named(monkeypatch):
    versions = {package.name: package.version for package in metadata.distributions()}
    versions |= {"numba": "0.63.1", "cupy-cuda12x": "14.10.0", "rmm": "26.08.00a5"}
    del versions["narwhals"]
    packages = [SimpleNamespace(name=name, version=number) for name, number in versions.items()]
    monkeypatch.setattr(metadata, "distributions", lambda: packages)
    [finding] = installation.check_packages(quick=True)
    assert finding.status == "FAILED"
    assert [line for line in finding.text.splitlines() if " is " in line] == [
        "narwhals is missing",
        "numba is 0.63.1, and gpugbm needs 0.64 or newer",
        "rmm is 26.08.00a5, and gpugbm needs 26.10 or newer",
    ]


def test_another_model_or_device_or_an_error_is_a_problem():
    def fit(kind, params, data):
        if kind == "GBMClassifier":
            raise MemoryError("no room")
        return gpugbm.GBMRegressor(**params, learning_rate=0.5, device="cpu").fit(**data)

    error, device, model = compare_features(["binary", "regression"], fit)
    assert error == "binary: MemoryError: no room"
    assert device.startswith("regression: it ran on ['cpu")
    assert model.startswith("regression: the fingerprint is")


@pytest.mark.gpu
@pytest.mark.usefixtures("two_emulated_gpus")
@pytest.mark.parametrize(
    "function", ["local:check_cudf", "accelerated:check_cudf_pandas", "cluster:check_dask_cudf"]
)
def test_the_checks_of_cudf_pass_on_what_the_tests_take_for_it(function, monkeypatch):
    standins.install()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    [finding] = runner.run(Check("", f"gpu_check.{function}"), quick=True, seconds=500)
    assert finding.status == "ok", finding.text
