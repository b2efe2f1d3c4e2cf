"""Clusters for tests, and data to put on them."""

import importlib
import sys
import threading
import time
from contextlib import contextmanager

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

LOCAL_ONLY = {
    "host": "127.0.0.1",
    # Dask serves HTTP even with no dashboard, by default on a fixed port and every interface.
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
}
# Keeps a cluster from giving up on a worker while its nanny is restarting it.
WAIT_FOR_RESTARTS = {"distributed.deploy.lost-worker-timeout": "10m"}
SMALL = {"n_estimators": 6, "max_depth": 4, "device": "cpu"}
OVERFITS = SMALL | {"n_estimators": 100, "learning_rate": 0.5, "early_stopping_rounds": 4}


def local_cluster(n_workers, **options):
    return LocalCluster(n_workers=n_workers, **({"threads_per_worker": 1} | LOCAL_ONLY | options))


@contextmanager
def threaded_client(n_workers):
    """Workers that are threads start faster, and the scheduler can lose them just the same."""
    cluster = local_cluster(n_workers, processes=False, protocol="tcp://")
    with cluster, Client(cluster) as client:
        yield client
        eventually(lambda: not leftovers(client))


def make_rows(n_rows=3000, n_features=6):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features))
    y = X[:, 0] * X[:, 1] + np.sin(3 * X[:, 2]) + rng.normal(0, 0.1, n_rows)
    X[rng.random(X.shape) < 0.05] = np.nan
    return X, y


def with_noise(y):
    return y + np.random.default_rng(1).normal(size=len(y))


def chunked(rows, *arrays):
    """Each array as a Dask array. `rows` is the length of a chunk, or a tuple of all lengths."""
    return [da.from_array(array, chunks=(rows, *array.shape[1:])) for array in arrays]


def scattered(client, array):
    """Six blocks, dealt to the workers in turn."""
    blocks = []
    for piece, address in zip(np.split(array, 6), sorted(client.nthreads()) * 2, strict=True):
        future = client.scatter(piece, workers=[address], hash=False)
        blocks.append(da.from_delayed(future, piece.shape, piece.dtype))
    return da.concatenate(blocks)


def fingerprint(model):
    return model.booster_.fingerprint


def local_twin(model, *data, **more):
    """A local fit on the CPU with the same parameters."""
    return model.to_local().set_params(device="cpu", callbacks=None).fit(*data, **more)


def squared_error(y, raw):
    return raw - y, np.ones_like(y)


def first_time(path):
    """True for only the first call with this path, among all processes."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def warm_up():
    """Import what a rank needs. During a test, that could outlast a short timeout."""
    importlib.import_module("gpugbm.dask.worker")


def eventually(condition, seconds=30):
    """Wait until `condition()` is true, and fail if that takes too long."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def leftovers(client):
    """Every task, handler, plugin or thread of a fit that is still on the cluster."""

    def on_scheduler(dask_scheduler):
        names = [*dask_scheduler.tasks, *dask_scheduler.plugins]
        return [name for name in names if "gpugbm" in str(name)]

    def on_worker(dask_worker):
        threads = [thread.name for thread in threading.enumerate()]
        kept = getattr(sys.modules.get("gpugbm.dask.between_attempts"), "_waiting", {})
        names = [*dask_worker.state.tasks, *dask_worker.handlers, *threads]
        names += [f"gpugbm's carryover {key}" for key in list(kept)]
        return [name for name in names if "gpugbm" in str(name)]

    found = client.run(on_worker).values()
    return client.run_on_scheduler(on_scheduler) + [name for names in found for name in names]
