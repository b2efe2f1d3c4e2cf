"""Fits on lazy data that is larger than the workers' memory together."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
from distributed import Client, LocalCluster, Worker

from bench import memory
from bench.clock import timed
from bench.cluster.connect import LOOPBACK
from bench.options import Options
from bench.trial import Record
from gpugbm import DaskGBMRegressor, GBMRegressor

_N_ROWS, _N_COLUMNS, _N_ROUNDS = 5_000_000, 96, 5
_MEMORY_LIMIT = 1_500_000_000
_N_PARTITIONS, _N_THREADS = 20, 4  # four partitions at once would take half of a worker's memory


def exceed_memory(options: Options) -> Iterator[Record]:
    if options.scheduler:
        raise ValueError("this study sets the workers' memory limit, so it starts its own cluster")
    n_rows, n_workers = round(_N_ROWS * options.scale), options.workers or 2
    params: dict[str, Any] = {"n_estimators": options.rounds or _N_ROUNDS, "device": "cpu"}
    chunks = -(-n_rows // _N_PARTITIONS), _N_COLUMNS
    X = da.random.default_rng(options.seed).random((n_rows, _N_COLUMNS), chunks=chunks)
    y = X[:, 0] * X[:, 1] + X[:, 2]
    # This comes first, so that the workers find the kernels compiled.
    local = GBMRegressor(**params, n_jobs=options.threads).fit(*da.compute(X, y))
    model = DaskGBMRegressor(
        **params, n_jobs=max(1, options.threads // n_workers), on_worker_loss="raise"
    )
    cluster = LocalCluster(
        n_workers=n_workers,
        threads_per_worker=_N_THREADS,
        memory_limit=_MEMORY_LIMIT,
        **LOOPBACK,
    )
    with cluster, Client(cluster) as client:
        measured = _measure(client, model, X, y)
    yield measured | {
        "rows": n_rows,
        "columns": _N_COLUMNS,
        "raw_bytes": X.nbytes,
        "partitions": _N_PARTITIONS,
        "threads": _N_THREADS,
        "memory_limit": _MEMORY_LIMIT,
        "same_model": model.booster_.fingerprint == local.booster_.fingerprint,
    }


def _measure(client: Client, model: DaskGBMRegressor, X: da.Array, y: da.Array) -> Record:
    """A worker that is killed ends the fit with an error, as its model must not resume."""
    scratch: dict[str, int] = {}

    def watch_scratch(_: object) -> None:
        if not scratch:
            scratch.update(client.run(_count_scratch_bytes))

    _, seconds = timed(partial(model.set_params(callbacks=[watch_scratch]).fit, X, y), "cpu")
    peaks = client.run(memory.host_peak_since, 0)
    return {
        "fit_seconds": seconds,
        "phases": model.report_.seconds,
        "peak_bytes": [peaks[address] for address in sorted(peaks)],
        "scratch_bytes": [scratch[address] for address in sorted(peaks)],
    }


def _count_scratch_bytes(dask_worker: Worker) -> int:
    """The size of the open files in the worker's folder that have no name, as Linux lists them."""
    n_bytes, folder = 0, Path(dask_worker.local_directory).resolve()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if (path := link.readlink()).parent == folder and path.name.endswith("(deleted)"):
                n_bytes += link.stat().st_size
    return n_bytes
