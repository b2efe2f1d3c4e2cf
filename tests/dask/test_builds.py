"""A worker with another build of gpugbm never takes part."""

import os
import pickle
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
from gpugbm import DaskGBMRegressor, WorkerLostError, check_cluster
from gpugbm.dask.builds import SOURCE_DIGEST, WorkerBuilds, digest_source
from gpugbm.dask.letters import Seat
from tests.dask.clusters import SMALL, chunked, eventually, local_cluster, make_rows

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


def edited(folder):
    shutil.copytree(PACKAGE, folder / "gpugbm", ignore=shutil.ignore_patterns("__pycache__"))
    with (folder / "gpugbm" / "data" / "cuts.py").open("a") as source:
        source.write("# another commit\n")
    return rf"build (?!{SOURCE_DIGEST})\w{{12}} of version {gpugbm.__version__}"


def without_a_digest(folder):
    """What the question finds of the first release."""
    (folder / "gpugbm" / "dask").mkdir(parents=True)
    (folder / "gpugbm" / "__init__.py").write_text('__version__ = "0.1.0"')
    (folder / "gpugbm" / "dask" / "letters.py").touch()
    return "build unknown of version 0.1.0"


def missing(folder):
    (folder / "gpugbm.py").write_text("raise ModuleNotFoundError(\"No module named 'gpugbm'\")")
    return r"none that can be imported \(No module named 'gpugbm'\)"


@contextmanager
def worker_from(folder, client, address=":0"):
    """A worker process that imports from this folder first. Gives its address."""
    before = set(client.nthreads())
    options = ["--no-nanny", "--no-dashboard", "--nthreads", "1", "--host", "127.0.0.1"]
    options += ["--dashboard-address", "127.0.0.1:0", "--worker-port", address.split(":")[-1]]
    command = [sys.executable, "-m", "distributed.cli.dask_worker", client.scheduler.address]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    with subprocess.Popen([*command, *options], env=environment, cwd=folder) as process:
        try:
            eventually(lambda: client.nthreads().keys() - before, seconds=120)
            yield (client.nthreads().keys() - before).pop()
        finally:
            process.kill()


@pytest.fixture
def pair():
    with local_cluster(2, processes=False, protocol="tcp://") as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("install", [edited, without_a_digest, missing])
def test_another_build_is_named_before_any_work(pair, tmp_path, install):
    build = install(tmp_path)
    model = DaskGBMRegressor(**SMALL).fit(X, y)
    ours = set(pair.nthreads())
    rows = da.from_array(X, (200, -1)).map_blocks(lambda _: 1 / 0, meta=X[:0])
    with worker_from(tmp_path, pair) as odd:
        message = f"build {SOURCE_DIGEST} of version .* on the client; {build} on {odd}. Install"
        for call in (model.fit, model.score, lambda X, _: model.predict(X)):
            with pytest.raises(RuntimeError, match=message) as raised:
                call(rows, y)
        found = check_cluster(pair)
    assert str(raised.value) in found.problems
    assert {worker.address for worker in found.workers} == ours and "MB by" in found.trial


def test_another_build_that_takes_a_lost_workers_address_is_refused(pair, tmp_path):
    build, victim = without_a_digest(tmp_path), pair.cluster.workers[0]
    address = victim.address

    def replace_a_worker(event):
        if event.round == 2:
            pair.sync(victim.close, executor_wait=False)
            eventually(lambda: address not in pair.nthreads())
            workers.enter_context(worker_from(tmp_path, pair, address))

    with ExitStack() as workers, pytest.raises(WorkerLostError) as raised:
        DaskGBMRegressor(**SMALL, callbacks=[replace_a_worker]).fit(*chunked(200, X, y))
    raised.match(f"{build} on {address}")
    assert raised.value.booster.n_rounds >= 3


def test_a_worker_whose_build_cannot_be_learned_is_left_out(pair, monkeypatch):
    (silent, other), ask = sorted(pair.nthreads()), WorkerBuilds._ask
    unreachable = {silent}

    async def ask_the_reachable(self, address):
        return None if address in unreachable else await ask(self, address)

    monkeypatch.setattr(WorkerBuilds, "_ask", ask_the_reachable)
    report = DaskGBMRegressor(**SMALL).fit(*chunked(200, X, y)).report_
    assert [worker.address for worker in report.workers] == [other]
    assert report.notes == (f"{silent} was left out, as it was silent",)
    unreachable.add(other)
    with pytest.raises(ConnectionError, match=f"cannot reach {silent}, {other}"):
        DaskGBMRegressor(**SMALL).fit(*chunked(200, X, y))


def test_a_rank_refuses_a_client_of_the_first_release():
    seat = Seat("ticket", 0, ("tcp://first", "tcp://second"), 1, 60.0)
    assert pickle.loads(pickle.dumps(seat)) == seat
    del vars(seat)["build"]
    with pytest.raises(RuntimeError, match=f"unknown on the client; build {SOURCE_DIGEST}.*second"):
        pickle.loads(pickle.dumps(seat))
