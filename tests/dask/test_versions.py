"""A cluster that mixes versions of gpugbm gives an error that says so, before any work."""

import importlib
import os
import pickle
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask.array as da
import pytest
from distributed import Client

import gpugbm
from gpugbm import DaskGBMRegressor, GBMRegressor, check_cluster
from gpugbm.cluster.recovery import WorkerLoss
from gpugbm.dask.versions import SOURCE_DIGEST, WorkerVersions, digest_source
from tests.dask.clusters import SMALL, chunked, eventually, fingerprint, local_cluster, make_rows

X, y = make_rows(600)
PACKAGE = Path(gpugbm.__file__).parent


def test_the_digest_follows_the_source_and_nothing_else(tmp_path):
    package = tmp_path / "package"
    (package / "cuda").mkdir(parents=True)
    (package / "a.py").write_bytes(b"a = 1\nb = 2\n")
    (package / "cuda" / "b.cu").write_bytes(b"int b;\n")
    digest = digest_source(package)
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path, "package")
    with zipfile.ZipFile(archive) as zipped:
        assert digest_source(zipfile.Path(zipped, "package/")) == digest

    (package / "a.py").write_bytes(b"a = 1\r\nb = 2\r\n")
    for litter in ("__pycache__/a.cpython-312.pyc", ".ipynb_checkpoints/a.py", "._a.py", "a.py~"):
        (package / litter).parent.mkdir(exist_ok=True)
        (package / litter).write_bytes(b"litter")
    assert digest_source(package) == digest
    (package / "cuda" / "b.cu").write_bytes(b"int c;\n")
    assert digest_source(package) != digest


# Each of these three installs another gpugbm in a folder, and returns a pattern for its version.


def edited(folder):
    shutil.copytree(PACKAGE, folder / "gpugbm", ignore=shutil.ignore_patterns("__pycache__"))
    with (folder / "gpugbm" / "data" / "cuts.py").open("a") as source:
        source.write("# another commit\n")
    return rf"build (?!{SOURCE_DIGEST})\w{{12}} of version {gpugbm.__version__}"


def without_a_digest(folder):
    """As much of release 0.1.0 as the client's question looks at."""
    (folder / "gpugbm" / "dask").mkdir(parents=True)
    (folder / "gpugbm" / "__init__.py").write_text('__version__ = "0.1.0"')
    (folder / "gpugbm" / "dask" / "__init__.py").touch()
    return "build unknown of version 0.1.0"


def missing(folder):
    (folder / "gpugbm.py").write_text("raise ModuleNotFoundError(\"No module named 'gpugbm'\")")
    return r"none that can be imported \(No module named 'gpugbm'\)"


@contextmanager
def dask_process(program, options, folder):
    """Run one of Dask's programs on this machine, with imports from `folder` first."""
    local_only = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    command = [sys.executable, "-m", f"distributed.cli.{program}", *options, *local_only]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    with subprocess.Popen(command, env=environment, cwd=folder) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def worker_from(folder, client, address=":0"):
    """Add a worker that imports from this folder first, and yield its address."""
    before = set(client.nthreads())
    options = [client.scheduler.address, "--no-nanny", "--nthreads", "1"]
    with dask_process("dask_worker", [*options, "--worker-port", address.split(":")[-1]], folder):
        eventually(lambda: client.nthreads().keys() - before, seconds=120)
        yield (client.nthreads().keys() - before).pop()


@pytest.fixture
def pair():
    with local_cluster(2, processes=False, protocol="tcp://") as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("install", [edited, without_a_digest, missing])
def test_another_version_is_named_before_any_work(pair, tmp_path, install):
    version = install(tmp_path)
    model = DaskGBMRegressor(**SMALL).fit(X, y)
    ours = set(pair.nthreads())
    rows = da.from_array(X, (200, -1)).map_blocks(lambda _: 1 / 0, meta=X[:0])
    with worker_from(tmp_path, pair) as odd:
        message = f"build {SOURCE_DIGEST} of version .* on the client; {version} on {odd}. Install"
        for call in (model.fit, model.score, lambda X, _: model.predict(X)):
            with pytest.raises(RuntimeError, match=message) as raised:
                call(rows, y)
        found = check_cluster(pair)
    assert str(raised.value) in found.problems
    assert {worker.address for worker in found.workers} == ours and "MB by" in found.trial


def test_another_version_that_takes_a_lost_workers_address_is_left_out(pair, tmp_path):
    version, victim = without_a_digest(tmp_path), pair.cluster.workers[0]
    address = victim.address

    def replace_a_worker(event):
        if event.round == 2:
            pair.sync(victim.close, executor_wait=False)
            eventually(lambda: address not in pair.nthreads())
            workers.enter_context(worker_from(tmp_path, pair, address))
        return bool(warned)

    with ExitStack() as workers, pytest.warns(UserWarning) as warned:
        model = DaskGBMRegressor(**SMALL | {"n_estimators": 10_000}, callbacks=[replace_a_worker])
        model.fit(*(lazy + 0 for lazy in chunked(200, X, y)))
    assert re.search(f"left out, .*{version} on {address}", str(warned[0].message))
    local = GBMRegressor(**SMALL | {"n_estimators": model.booster_.n_rounds}).fit(X, y)
    assert fingerprint(model) == fingerprint(local)


def test_a_worker_whose_version_cannot_be_learned_is_left_out(pair, monkeypatch):
    (silent, other), ask = sorted(pair.nthreads()), WorkerVersions._ask
    unreachable = {silent}

    async def ask_the_reachable(self, address):
        return None if address in unreachable else await ask(self, address)

    monkeypatch.setattr(WorkerVersions, "_ask", ask_the_reachable)
    report = DaskGBMRegressor(**SMALL).fit(*chunked(200, X, y)).report_
    assert [worker.address for worker in report.workers] == [other]
    assert report.notes == (f"{silent} was left out, as it was silent",)
    unreachable.add(other)
    with pytest.raises(ConnectionError, match=f"cannot reach {silent}, {other}"):
        DaskGBMRegressor(**SMALL).fit(*chunked(200, X, y))


def test_a_worker_that_loaded_the_release_before_an_upgrade_on_disk_is_refused(pair, tmp_path):
    version = without_a_digest(tmp_path)
    with worker_from(tmp_path, pair) as odd:
        pair.run(exec, "import gpugbm.dask", workers=[odd])
        shutil.rmtree(tmp_path / "gpugbm")
        edited(tmp_path)
        pair.run(importlib.invalidate_caches, workers=[odd])
        with pytest.raises(RuntimeError, match=f"differ: .*{version} on {odd}"):
            DaskGBMRegressor(**SMALL).fit(X, y)


@pytest.mark.parametrize("install", [without_a_digest, missing])
def test_a_scheduler_that_lacks_the_plugin_is_named(tmp_path, install):
    version, file = install(tmp_path), tmp_path / "scheduler.json"
    options = ["--port", "0", "--scheduler-file", str(file)]
    with (
        dask_process("dask_scheduler", options, tmp_path),
        Client(scheduler_file=str(file), timeout=120) as client,
        pytest.raises(RuntimeError, match=f"differ: .* on the client; {version} on the scheduler"),
    ):
        DaskGBMRegressor(**SMALL, client=client).fit(X, y)


def test_a_client_of_the_release_is_refused(client):
    """These are the first names that its fits and predictions have the cluster unpickle."""
    address, refusal = min(client.nthreads()), f"unknown on the client; build {SOURCE_DIGEST}.* on "
    with pytest.raises(RuntimeError, match=refusal + "the scheduler"):
        client.run_on_scheduler(pickle.loads, b"cgpugbm.dask.board\njoin\n.")
    with pytest.raises(RuntimeError, match=refusal + address):
        client.submit(pickle.loads, b"cgpugbm.dask.rank\nrun_rank\n.", workers=[address]).result()
    with pytest.raises(RuntimeError, match=refusal + address):
        predict = pickle.loads(b"cgpugbm.dask.prediction\n_predict_block\n.")
        client.submit(predict, X, workers=[address]).result()


def test_the_releases_name_for_a_worker_loss_still_loads():
    assert pickle.loads(b"cgpugbm.dask.recovery\nWorkerLoss\n.") is WorkerLoss
