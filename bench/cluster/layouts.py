"""The same fit on clusters of several shapes: what it costs, and how far its predictions move."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from distributed import Client

from bench import libraries, workloads
from bench.cluster.connect import connect, persist, watch_workers
from bench.cluster.libraries import FITS
from bench.compare import warm_up
from bench.libraries import FittedModel
from bench.options import Options
from bench.trial import Record, Trial, fit_in_turns, loss_of
from bench.workloads import Problem
from gpugbm_kernels.device import to_host

Predictions = dict[str, np.ndarray]  # of the test rows, by library


def compare(options: Options) -> Iterator[Record]:
    """Every library on every workload, on one cluster."""
    with connect(options, options.workers or 0) as client:
        for problem in workloads.choose(options, workloads.USUAL):
            layout = _Layout(problem, options)
            layout.fit_on_cluster(client, options.repeats)
            yield layout.summarise()[0]


def time_overhead(options: Options) -> Iterator[Record]:
    """Time a local fit, one worker with all the threads, and several workers that share them."""
    return _vary_workers(options, sorted({1, options.workers or 2}), beside_idle=True)


def measure_drift(options: Options) -> Iterator[Record]:
    """Measure how far predictions move with the number of workers.

    Nothing here is about time, so each layout is fitted once, on a tenth of the rows.
    """
    options = replace(options, repeats=1, scale=options.scale / 10)
    return _vary_workers(options, range(2, (options.workers or 4) + 1))


def _vary_workers(
    options: Options, counts: Sequence[int], beside_idle: bool = False
) -> Iterator[Record]:
    """The layouts take turns, and each cluster starts anew for its turn.

    Even an idle cluster takes a share of the cores. `beside_idle` also times a local fit of
    gpugbm's while each is up, which tells Dask's own cost from ours.
    """
    counts = counts[:1] if options.scheduler else counts
    for problem in workloads.choose(options):
        local = _Layout(problem, options)
        clusters = {n: _Layout(problem, options) for n in counts}
        beside_idle_cluster = {
            n: _Layout(problem, replace(options, libraries=("gpugbm",))) for n in counts
        }
        for _ in range(options.repeats):
            local.fit_locally()
            for n_workers in counts:
                with connect(options, n_workers) as client:
                    clusters[n_workers].fit_on_cluster(client, 1)
                    if beside_idle and "gpugbm" in local.trials and not options.scheduler:
                        beside_idle_cluster[n_workers].fit_locally()
        record, expected = local.summarise()
        yield record
        for n_workers, layout in clusters.items():
            record, predictions = layout.summarise()
            for name in predictions.keys() & expected.keys():
                moves = abs(predictions[name] - expected[name])
                record["libraries"][name] |= {
                    "over_local": layout.time_ratio(local, name),
                    "over_beside_idle": layout.time_ratio(beside_idle_cluster[n_workers], name),
                    "mean_move": float(moves.mean()),
                    "largest_move": float(moves.max()),
                }
            yield record


@dataclass
class _Layout:
    """The fits of one problem on one shape of cluster. With no workers, they are local."""

    problem: Problem
    options: Options
    n_workers: int = 0
    n_threads: int = 0
    trials: dict[str, Trial] = field(default_factory=dict)

    def fit_locally(self) -> None:
        problem, options = self.problem, self.options
        data, fits = problem.load().on(options.device), {}
        for name in libraries.choose(options):
            warm_up(name, problem, options)
            fits[name] = partial(libraries.FITS[name], problem.workload, data, options)
        self.trials = fit_in_turns(fits, options.device, 1, earlier=self.trials)
        self.n_threads = options.threads

    def fit_on_cluster(self, client: Client, repeats: int) -> None:
        def fits_of(problem: Problem) -> dict[str, Callable[[], FittedModel]]:
            data = persist(client, problem, self.options.device)
            return {
                name: partial(FITS[name], client, problem.workload, data, self.options)
                for name in libraries.choose(self.options)
            }

        fit_in_turns(fits_of(self.problem.miniature()), "cpu", 1)
        fits, watch = fits_of(self.problem), partial(watch_workers, client)
        self.trials = fit_in_turns(fits, "cpu", repeats, watch=watch, earlier=self.trials)
        threads = client.nthreads().values()
        self.n_workers, self.n_threads = len(threads), sum(threads)

    def time_ratio(self, other: Self, name: str) -> float | None:
        """The median, over the turns, of a library's time here over its time there."""
        if name not in other.trials:
            return None
        return float(np.median(np.divide(self.trials[name].seconds, other.trials[name].seconds)))

    def summarise(self) -> tuple[Record, Predictions]:
        workload, (X, y) = self.problem.workload, self.problem.test_rows()
        results = {name: trial.summarise(workload) for name, trial in self.trials.items()}
        predictions = {}
        for name, result in results.items():
            if "error" in result:
                continue
            model = self.trials[name].models[-1]
            predictions[name] = to_host(model.predict(X))
            result["loss"] = loss_of(predictions[name], y, workload.n_classes)
            if model.report and self.n_workers:
                result["transport"] = model.report.transport
                result["devices"] = [worker.device for worker in model.report.workers]
                result["tree_collectives"] = model.report.collective_calls / workload.n_trees
                result["tree_bytes"] = model.report.collective_bytes / workload.n_trees
        shape = {"workers": self.n_workers, "threads": self.n_threads}
        return self.problem.describe() | shape | {"libraries": results}, predictions
