"""However a fit ends, it leaves no object, thread, descriptor or file on the cluster.

The workers and the scheduler are threads of this process, so one look covers all parties.
"""

import gc
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import Client

from gpugbm import DaskGBMRegressor, Dataset, check_cluster, cv
from gpugbm.dask import rank_inputs, stored_block
from tests.dask.clusters import SMALL, chunked, leftovers, local_cluster, make_rows

pytestmark = [
    pytest.mark.skipif(not psutil.LINUX, reason="it reads /proc"),
    pytest.mark.usefixtures("frozen_heap"),
]

X, y = make_rows()
OF_A_FIT = {"Supervisor", "Monitor", "MetaInfo", "BinnedMatrix", "SocketConnection", "tasks"}


@pytest.fixture(scope="module")
def threads():
    options = {"processes": False, "protocol": "tcp://", "threads_per_worker": 2}
    with local_cluster(2, **options) as cluster, Client(cluster) as client:
        yield client


def census(client):
    """Counts what a fit could leave. Dask's own pools of threads and connections are left out."""
    gc.collect()
    objects = gc.get_objects()
    kinds = Counter(map(type, objects))
    found = Counter({k.__qualname__: n for k, n in kinds.items() if is_ours(k)})
    found.update(t.name for t in threading.enumerate() if "Dask-" not in t.name)
    found.update(map(str, leftovers(client)))
    found["tasks"] = len(client.cluster.scheduler.tasks)
    found["futures"] = len(client.futures)
    # A socket that a rank has taken from Dask no longer belongs to an event loop's stream.
    streams = [one for one in objects if type(one).__name__ == "IOStream" and one.socket]
    pooled = {one.socket.fileno() for one in streams if not one.closed()}
    for link in Path("/proc/self/fd").iterdir():
        if link.is_symlink() and int(link.name) not in pooled:
            found[str(link.readlink()).partition(":")[0]] += 1
    for worker in client.cluster.workers.values():
        found.update(map(str, Path(worker.local_directory).rglob("*")))
    return found


def is_ours(kind):
    return str(kind.__module__).startswith("gpugbm")


def left_since(before, client, kinds=None):
    """What is there that was not before, once the cluster has had the time to clear up."""
    deadline = time.monotonic() + 60
    while True:
        left = census(client) - before
        left = {kind: n for kind, n in left.items() if kinds is None or kind in kinds}
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(1)


def fit(**parameters):
    data = chunked(500, X, y)
    return DaskGBMRegressor(**SMALL, n_jobs=2, **parameters).fit(*data, eval_set=[tuple(data)])


def fit_until(error):
    def stop(event):
        raise error

    with pytest.raises(error):
        fit(callbacks=[stop])


def fail_on_a_rank():
    with pytest.raises(ZeroDivisionError):
        fit(objective=lambda y, raw: 1 / 0)


def fail_to_compute():
    features, target = chunked(500, X, y)
    with pytest.raises(ZeroDivisionError):
        DaskGBMRegressor(**SMALL).fit(features.map_blocks(lambda _: 1 / 0, meta=X), target)


def refuse_the_data():
    with pytest.raises(ValueError, match="y"):
        DaskGBMRegressor(**SMALL).fit(*chunked(500, X, np.r_[y[1:], np.nan]))


def use_a_dataset():
    with Dataset(*chunked(500, X, y)) as data:
        cv(DaskGBMRegressor(**SMALL), data, folds=2)


def end_in_every_way():
    fit()
    use_a_dataset()
    check_cluster()
    fit_until(KeyboardInterrupt)
    fit_until(ZeroDivisionError)
    fail_to_compute()
    refuse_the_data()
    fail_on_a_rank()


@pytest.mark.parametrize("streams", [False, True])
def test_nothing_stays_however_a_fit_ends(threads, monkeypatch, streams):
    if streams:
        monkeypatch.setattr(stored_block, "_KEPT_SHARE", 0)
        monkeypatch.setattr(rank_inputs, "_has_room", lambda *_: False)
    # The first time, modules make their constants and libraries start their threads.
    before = census(threads)
    end_in_every_way()
    assert not left_since(before, threads, OF_A_FIT)
    before = census(threads)
    end_in_every_way()
    assert not left_since(before, threads)


def test_the_census_sees_a_fit_that_is_running(threads):
    before, seen = census(threads), Counter()
    fit(callbacks=[lambda event: None if seen else seen.update(census(threads) - before)])
    assert set(seen) >= OF_A_FIT
