"""Starts or joins a cluster, and puts the data on it before any timing starts."""

import logging
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask.array as da
import numpy as np
from dask import delayed
from distributed import Client, LocalCluster, wait
from scipy import sparse

from bench import memory
from bench.generators import RowSource
from bench.options import Options
from bench.workloads import Data, Problem, to_gpu

LOOPBACK = {
    "host": "127.0.0.1",
    "scheduler_port": 0,
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},  # Dask serves HTTP anyway.
    "silence_logs": logging.ERROR,
}


@contextmanager
def connect(options: Options, n_workers: int) -> Iterator[Client]:
    """A client of the scheduler in the options, or of new local workers that share the threads."""
    if options.scheduler:
        with Client(options.scheduler) as client:
            _upload_benchmark(client)
            yield client
    else:
        with _start_cluster(options, n_workers) as cluster, Client(cluster) as client:
            client.wait_for_workers(n_workers, timeout=120)
            yield client


def _start_cluster(options: Options, n_workers: int) -> LocalCluster:
    if options.device == "cuda":
        from dask_cuda import LocalCUDACluster

        return LocalCUDACluster(n_workers=n_workers, **LOOPBACK)
    n_threads = max(1, options.threads // n_workers)
    return LocalCluster(n_workers=n_workers, threads_per_worker=n_threads, **LOOPBACK)


def _upload_benchmark(client: Client) -> None:
    """Send this package to the workers. They need it to generate rows, but have only gpugbm."""
    package = Path(__file__).parents[1]
    with TemporaryDirectory() as folder:
        archive = Path(folder, "bench.zip")
        with zipfile.ZipFile(archive, "w") as files:
            for path in package.rglob("*.py"):
                files.write(path, path.relative_to(package.parent))
        client.upload_file(str(archive))


def persist(client: Client, problem: Problem, device: str, per_worker: int = 4) -> Data:
    """Put an equal run of rows on each worker, in such a way that Dask can recompute a lost one.

    `per_worker` is the number of partitions in each run.
    """
    workload = problem.workload
    if workload.weight_bits:
        raise ValueError(f"The workload {workload.name} has weights, and runs only locally.")
    rows = _persist_rows(client, problem, 0, workload.n_rows, device, per_worker)
    if not workload.evaluates:
        return Data(*rows, None, None)
    stop = workload.n_rows + problem.n_test_rows
    return Data(*rows, *_persist_rows(client, problem, workload.n_rows, stop, device, per_worker))


def _persist_rows(
    client: Client, problem: Problem, start: int, stop: int, device: str, per_worker: int
) -> tuple[da.Array, da.Array]:
    workers, workload = sorted(client.nthreads()), problem.workload
    bounds = np.linspace(start, stop, len(workers) * per_worker + 1).astype(int)
    source = delayed(problem.source, traverse=False)
    empty = np.empty((0, 0), np.float32)
    meta = sparse.csr_matrix(empty) if workload.row_entries else empty
    partitions = []
    for index, (first, last) in enumerate(pairwise(bounds.tolist())):
        X, y = delayed(_draw, nout=2)(source, first, last, device)
        arrays = [
            da.from_delayed(X, (last - first, workload.n_features), meta=meta),
            da.from_delayed(y, (last - first,), np.float32),
        ]
        home = workers[index // per_worker]
        partitions.append(client.persist(arrays, workers=[home], allow_other_workers=True))
    X, y = client.persist([da.concatenate(arrays) for arrays in zip(*partitions, strict=True)])
    wait([X, y])
    return X, y


def _draw(source: RowSource, start: int, stop: int, device: str) -> tuple[Any, ...]:
    arrays = source.rows(start, stop)
    return tuple(map(to_gpu, arrays)) if device == "cuda" else arrays


def watch_workers(client: Client) -> Callable[[], int | None]:
    """As `memory.watch_host`, summed over the workers."""
    before = client.run(memory.reset_host_peak)

    def read_peak() -> int | None:
        if None in before.values():
            return None
        peaks = (client.run(memory.host_peak_since, before[at], workers=[at]) for at in before)
        return sum(peak for answer in peaks for peak in answer.values())

    return read_peak
