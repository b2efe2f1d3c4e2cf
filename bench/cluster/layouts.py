"""The same fit on clusters of several shapes: what it costs, and how far its predictions move."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from distributed import Client

from bench import libraries, workloads
from bench.cluster.connect import connect, persist, watch_workers
from bench.cluster.libraries import FITS
from bench.compare import warm_up
from bench.options import Options
from bench.trial import Record, Trial, loss_of, take_turns
from bench.workloads import Problem
from gpugbm_kernels.device import to_host

Predictions = dict[str, np.ndarray]  # of the test rows, by library


def compare(options: Options) -> Iterator[Record]:
    """Every library on every workload, on one cluster."""
    with connect(options, options.workers or 0) as client:
        for problem in workloads.choose(options, workloads.USUAL):
            yield _measure_cluster(client, problem, options)[0]


def time_overhead(options: Options) -> Iterator[Record]:
    """One process, then one worker with all the threads, then several that share them."""
    return _vary_workers(options, sorted({1, options.workers or 2}))


def measure_drift(options: Options) -> Iterator[Record]:
    """One fit for each number of workers, on a tenth of the rows, as nothing here is about time."""
    options = replace(options, repeats=1, scale=options.scale / 10)
    return _vary_workers(options, range(2, (options.workers or 4) + 1))


def _vary_workers(options: Options, counts: Sequence[int]) -> Iterator[Record]:
    """Clusters come one after another, as an idle one would still slow the local fit."""
    for problem in workloads.choose(options):
        local, expected = _measure_local(problem, options)
        yield local
        for n_workers in counts[:1] if options.scheduler else counts:
            with connect(options, n_workers) as client:
                record, predictions = _measure_cluster(client, problem, options)
            for name in predictions.keys() & expected.keys():
                result, moves = record["libraries"][name], abs(predictions[name] - expected[name])
                result["over_local"] = (
                    result["fit_seconds"] / local["libraries"][name]["fit_seconds"]
                )
                result |= {"mean_move": float(moves.mean()), "largest_move": float(moves.max())}
            yield record


def _measure_local(problem: Problem, options: Options) -> tuple[Record, Predictions]:
    data, fits = problem.load().on(options.device), {}
    for name in libraries.choose(options):
        warm_up(name, problem, options)
        fits[name] = partial(libraries.FITS[name], problem.workload, data, options)
    trials = take_turns(fits, options.device, options.repeats)
    return _summarise(problem, trials, {"workers": 0, "threads": options.threads})


def _measure_cluster(
    client: Client, problem: Problem, options: Options
) -> tuple[Record, Predictions]:
    def take_turns_at(problem: Problem, repeats: int) -> dict[str, Trial]:
        data = persist(client, problem, options.device)
        fits = {
            name: partial(FITS[name], client, problem.workload, data, options)
            for name in libraries.choose(options)
        }
        return take_turns(fits, "cpu", repeats, watch=partial(watch_workers, client))

    take_turns_at(problem.miniature(), 1)
    trials = take_turns_at(problem, options.repeats)
    threads = client.nthreads().values()
    return _summarise(problem, trials, {"workers": len(threads), "threads": sum(threads)})


def _summarise(
    problem: Problem, trials: dict[str, Trial], layout: Record
) -> tuple[Record, Predictions]:
    workload, (X, y) = problem.workload, problem.test_rows()
    results = {name: trial.summarise(workload) for name, trial in trials.items()}
    predictions = {}
    for name, result in results.items():
        if "error" in result:
            continue
        model = trials[name].models[-1]
        predictions[name] = to_host(model.predict(X))
        result["loss"] = loss_of(predictions[name], y, workload.n_classes)
        if model.report and layout["workers"]:
            result["transport"] = model.report.transport
            result["devices"] = [worker.device for worker in model.report.workers]
            result["tree_collectives"] = model.report.collective_calls / workload.n_trees
            result["tree_bytes"] = model.report.collective_bytes / workload.n_trees
    return problem.describe() | layout | {"libraries": results}, predictions
