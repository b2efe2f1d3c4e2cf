"""One fit that starts on one worker, grows to four, loses one, and is drained to two."""

import os
import signal
import warnings
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from time import perf_counter

import numpy as np
from distributed import Client

from bench import workloads
from bench.cluster.connect import connect, persist
from bench.cluster.libraries import fit_gpugbm
from bench.compare import warm_up
from bench.libraries import FITS
from bench.options import Options
from bench.trial import Record
from bench.workloads import Problem

_N_PARTITIONS = 12  # divides evenly among one to four workers
_ENDLESS = 10**6  # rounds; the callback ends the fit


def follow_the_cluster(options: Options) -> Iterator[Record]:
    if options.scheduler:
        raise ValueError("only the benchmark's own local cluster is ever resized")
    options = replace(options, threads=1)
    for problem in workloads.choose(options):
        warm_up("gpugbm", problem, options)  # Otherwise each worker would compile the kernels.
        with connect(options, 1) as client:
            yield problem.describe() | _measure(client, problem, options)


def _measure(client: Client, problem: Problem, options: Options) -> Record:
    """Each of the four sizes of the cluster lasts for the workload's rounds, or a little more."""
    workload, times = problem.workload, []
    changes = _change_cluster(client, workload.n_rounds)

    def on_round(_: object) -> bool:
        times.append(perf_counter() - start)
        return next(changes, True)

    data = persist(client, problem, options.device, _N_PARTITIONS)
    start = perf_counter()
    with warnings.catch_warnings(action="ignore"):
        endless = replace(workload, n_rounds=_ENDLESS)
        fitted = fit_gpugbm(client, endless, data, options, callbacks=[on_round])
    assert fitted.report is not None
    local = FITS["gpugbm"](
        replace(workload, n_rounds=len(times)), problem.load().on(options.device), options
    )

    # Each later attempt begins with one long gap between two rounds.
    gaps, stalls = np.diff(times, prepend=0), []
    restarts = [one["round"] for one in fitted.report.events if one["message"] == "growing trees"]
    for round_ in restarts[1:]:
        near = (one for one in fitted.report.events if 0 <= one["round"] - round_ <= 1)
        kinds = [one["kind"] for one in near if one["kind"] != "phase"]
        usual = median(gaps[round_ + 1 :][: workload.n_rounds // 2].tolist())
        stalls.append({"round": round_, "kinds": kinds, "seconds": float(gaps[round_]) - usual})
    return {
        "round_seconds": times,
        "stalls": stalls,
        "same_model": fitted.fingerprint == local.fingerprint,
    }


def _change_cluster(client: Client, n_calm_rounds: int) -> Iterator[bool]:
    """Is advanced once after each round, and ends when the fit should."""

    def until(kind: str, count: int) -> Iterator[bool]:
        while sum(event["kind"] == kind for _, event in client.get_events("gpugbm")) < count:
            yield False
        yield from [False] * n_calm_rounds

    yield from [False] * n_calm_rounds
    client.cluster.scale(4)
    yield from until("join", 3)
    nanny = client.cluster.workers[max(client.cluster.workers)]
    nanny.process.on_exit = None  # so that it starts no replacement
    os.kill(nanny.pid, signal.SIGKILL)
    yield from until("loss", 1)
    # As from an operator's own process: the fit does not wait for the worker's data to move.
    retire = client.scheduler.retire_workers
    client.cluster.loop.add_callback(retire, workers=[min(client.nthreads())], close_workers=True)
    yield from until("drain", 1)
