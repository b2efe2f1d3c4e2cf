"""Fits on a `LocalCUDACluster` that has a worker for each GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import dask.array as da
from dask_cuda import LocalCUDACluster
from distributed import Client

import gpugbm
from bench.cluster.connect import LOOPBACK
from gpu_check.comparison import (
    FRAME_PARAMS,
    choose_features,
    compare_features,
    compare_models,
    compare_values,
)
from gpu_check.findings import Finding, passed_unless, skipped
from tests.gpu_frames import every_kind

_TIMEOUT = 120  # a worker's first fit may have to compile


def check_arrays(quick: bool) -> Iterator[Finding]:
    names, transports = choose_features(quick), set()

    def fit(kind: str, params: dict[str, Any], data: dict[str, Any]) -> Any:
        lazy = {field: _to_dask(rows).map_blocks(cupy.asarray) for field, rows in data.items()}
        model = _estimator(kind, params).fit(**lazy)
        transports.add(model.report_.transport)
        return model

    with _cluster() as client:
        n_workers = len(client.nthreads())
        claim = f"the CPU's model for {len(names)} of gpugbm's features; workers: {n_workers}"
        yield passed_unless(claim, compare_features(names, fit))
    if n_workers < 2:
        yield skipped("NCCL, which needs two GPUs")
    elif absence := _explain_no_nccl():
        yield skipped(f"NCCL, as {absence}")
    else:
        problems = [] if transports == {"nccl"} else [f"they used {sorted(transports)}"]
        yield passed_unless("those fits summed their histograms by NCCL", problems)


def check_dask_cudf(quick: bool) -> Iterator[Finding]:
    import cudf
    import dask_cudf

    X_host, y_host = every_kind()
    expected = gpugbm.GBMRegressor(**FRAME_PARAMS, device="cpu").fit(X_host, y_host)
    with _cluster() as client:
        X, y = (
            dask_cudf.from_cudf(cudf.from_pandas(rows), npartitions=2 * len(client.nthreads()))
            for rows in (X_host, y_host)
        )
        model = _estimator("GBMRegressor", FRAME_PARAMS).fit(X, y)
        problems = [
            *compare_models(model, expected, X_host, X_host),
            *compare_values("Dask's predict", model.predict(X).compute(), expected.predict(X_host)),
        ]
        yield passed_unless("a frame with every kind of column gives the CPU's results", problems)


def check_rmm(quick: bool) -> Iterator[Finding]:
    def fit(kind: str, params: dict[str, Any], data: dict[str, Any]) -> Any:
        return _estimator(kind, params).fit(**{name: _to_dask(rows) for name, rows in data.items()})

    with _cluster(rmm_pool_size="256MB") as client:
        before = client.run(_count_rmm_allocations)
        problems = list(compare_features(choose_features(quick=True), fit))
        if client.run(_count_rmm_allocations) == before:
            problems.append("the pool was not used")
        yield passed_unless(
            "a fit allocates from the workers' pools, and gives the CPU's model", problems
        )


@contextmanager
def _cluster(**options: Any) -> Iterator[Client]:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # like Dask, it stays on this machine
    with LocalCUDACluster(**LOOPBACK, **options) as cluster, Client(cluster) as client:
        client.wait_for_workers(len(cluster.workers), timeout=_TIMEOUT)
        yield client


def _estimator(kind: str, params: dict[str, Any]) -> Any:
    """Ask for "cuda" if NCCL is installed, so that its failure is an error and not a fallback."""
    device = "auto" if _explain_no_nccl() else "cuda"
    return getattr(gpugbm, f"Dask{kind}")(**params, device=device, timeout=_TIMEOUT)


def _explain_no_nccl() -> str | None:
    try:
        import nccl.core
    except ImportError as error:
        return f"nccl4py cannot be imported ({error})"
    return None if nccl.core.get_version().libnccl else "its library is not installed"


def _to_dask(rows: Any) -> da.Array:
    """A Dask array with enough partitions for eight workers."""
    return da.from_array(rows, chunks=(len(rows) // 8, *rows.shape[1:]))


def _count_rmm_allocations() -> int:
    from rmm import statistics

    statistics.enable_statistics()  # the count starts at the first call
    return statistics.get_statistics().total_count
