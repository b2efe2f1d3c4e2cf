"""What a killed worker costs, and what checkpoints cost a fit that loses none."""

import os
import signal
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from distributed import Client

from bench import workloads
from bench.clock import timed
from bench.cluster.connect import connect, persist
from bench.cluster.libraries import fit_gpugbm
from bench.compare import warm_up
from bench.libraries import FittedModel
from bench.options import Options
from bench.trial import Record, fit_in_turns
from bench.workloads import Problem

_REBINNING = "read", "cuts", "bin"
Fit = Callable[..., FittedModel]


def kill_a_worker(options: Options) -> Iterator[Record]:
    if options.scheduler:
        raise ValueError("only a worker of the benchmark's own local cluster is ever killed")
    n_workers = options.workers or 3
    for problem in workloads.choose(options):
        if problem.workload.n_rounds < 4:
            raise ValueError("a fit needs 4 rounds or more to lose a worker halfway")
        warm_up("gpugbm", problem, options)  # Otherwise each worker would compile the kernels.
        with connect(options, n_workers) as client:
            yield problem.describe() | {"workers": n_workers} | _measure(client, problem, options)


def _measure(client: Client, problem: Problem, options: Options) -> Record:
    workload, small = problem.workload, problem.miniature()
    fit_gpugbm(client, small.workload, persist(client, small, options.device), options)
    data, drawing = timed(partial(persist, client, problem, options.device), "cpu")
    fit = partial(fit_gpugbm, client, workload, data, options)
    fits: dict[str, Fit] = {
        "plain": fit,
        "checkpoints": partial(_fit_with_checkpoints, fit),
    }
    trials = fit_in_turns(fits, "cpu", options.repeats)

    pids = client.run(os.getpid)
    halfway, victim = workload.n_rounds // 2, pids[max(pids)]
    undisturbed, undisturbed_times = _fit_timing_rounds(fit)
    with warnings.catch_warnings(action="ignore"):
        killed, times = _fit_timing_rounds(fit, halfway, partial(os.kill, victim, signal.SIGKILL))
    assert killed.report is not None
    # The worker may still finish the round in which it is killed, so take the longest from then on.
    gaps = np.diff(times[halfway - 1 :])
    stall = float(gaps.max()) - median(np.diff(undisturbed_times).tolist())
    recomputing = drawing / len(pids)
    rebinning = sum(killed.phases[phase] for phase in _REBINNING)
    return {
        "libraries": {name: trial.summarise(workload) for name, trial in trials.items()},
        "killed_after_round": halfway,
        "calm_round_seconds": undisturbed_times,
        "killed_round_seconds": times,
        "recovery_seconds": [recovery.seconds for recovery in killed.report.recoveries],
        "stall_seconds": stall,
        "recompute_seconds": recomputing,
        "rebin_seconds": rebinning,
        "beyond_seconds": stall - recomputing - rebinning,
        "same_model": killed.fingerprint == undisturbed.fingerprint,
    }


def _fit_with_checkpoints(fit: Fit) -> FittedModel:
    with TemporaryDirectory() as folder:
        return fit(checkpoint_dir=folder)


def _fit_timing_rounds(
    fit: Fit, n_rounds_before: int | None = None, disturb: Callable[[], None] | None = None
) -> tuple[FittedModel, list[float]]:
    """Return the model, and the seconds from the call to the end of each round.

    `disturb` is called once, when `n_rounds_before` rounds are done.
    """
    start, times = perf_counter(), []

    def on_round(_: object) -> None:
        times.append(perf_counter() - start)
        if disturb and len(times) == n_rounds_before:
            disturb()

    return fit(callbacks=[on_round]), times
