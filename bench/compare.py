"""Every library on every workload, in this process."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from bench import libraries, memory, workloads
from bench.clock import median_seconds
from bench.libraries import FITS, FittedModel
from bench.options import Options
from bench.stages import seconds_per_stage
from bench.trial import Record, fit_in_turns, loss_of, report_error
from bench.workloads import Data, Problem, Workload

_ROW_CALLS = 200
_BUDGET_SECONDS = {"cpu": np.inf, "cuda": 200.0}
# A GPU is often rented by the minute, so it runs fewer workloads.
_WORKLOADS = {"cpu": workloads.USUAL, "cuda": workloads.HEADLINE}
_ROW_FACTORS = 1, 3, 10


def compare(options: Options) -> Iterator[Record]:
    """Yield a record for each workload. Each gets an equal share of the time that is left."""
    end = perf_counter() + (options.budget or _BUDGET_SECONDS[options.device])
    problems = workloads.choose(options, _WORKLOADS[options.device])
    for n_done, problem in enumerate(problems):
        share = (end - perf_counter()) / (len(problems) - n_done)
        yield from _measure([problem], options, perf_counter() + share)


def compare_at_limits(options: Options) -> Iterator[Record]:
    """Run the workloads that test a library's limits. The first needs 16 GB of memory."""
    for problem in workloads.choose(options, ("huge", "sparse")):
        yield from _measure([problem], replace(options, kernels=False))


def scale_rows(options: Options) -> Iterator[Record]:
    """Time and memory at up to ten times the rows."""
    options = replace(options, kernels=False)
    for problem in workloads.choose(options):
        if problem.workload.is_real:
            raise ValueError(f"{problem.workload.origin} cannot be made ten times as long")
        n_rows = problem.workload.n_rows
        yield from _measure([problem.resized(n_rows=n * n_rows) for n in _ROW_FACTORS], options)


def _measure(
    problems: Sequence[Problem], options: Options, deadline: float = np.inf
) -> Iterator[Record]:
    """Yield a record for each problem. The fits of all libraries on all problems take turns."""
    loaded = [problem.load().on(options.device) for problem in problems]
    results = [
        {
            name: _warm_up(name, problem, data, options)
            for name in libraries.choose(options, problem.workload)
        }
        for problem, data in zip(problems, loaded, strict=True)
    ]
    fits = {
        (at, name): partial(FITS[name], problem.workload, loaded[at], options)
        for at, problem in enumerate(problems)
        for name, result in results[at].items()
        if "error" not in result
    }
    for (at, name), trial in fit_in_turns(fits, options.device, options.repeats, deadline).items():
        workload, result = problems[at].workload, results[at][name]
        result |= trial.summarise(workload)
        if "error" in result:
            continue
        try:
            result |= _measure_predictions(trial.models[-1], workload, loaded[at], options)
            if name == "gpugbm" and options.kernels:
                result["kernel_seconds"] = seconds_per_stage(fits[at, name], options.device)
        except Exception as error:
            result["error"] = report_error(error)
    for problem, by_library in zip(problems, results, strict=True):
        yield problem.describe() | {"libraries": by_library}


def _warm_up(name: str, problem: Problem, data: Data, options: Options) -> Record:
    """Warm a library up. On a GPU, also measure its memory, for which two rounds are enough."""
    try:
        warm_up(name, problem, options)
        if options.device == "cpu":
            return {}
        brief = replace(problem.workload, n_rounds=2)
        return {"device_bytes": memory.device_peak(partial(FITS[name], brief, data, options))}
    except Exception as error:
        return {"error": report_error(error)}


def warm_up(name: str, problem: Problem, options: Options) -> None:
    """Fit and predict a tiny version of the problem, so that no timing includes compilation."""
    small = problem.miniature()
    data = small.load().on(options.device)
    FITS[name](small.workload, data, options).predict(data.X_test)


def _measure_predictions(
    model: FittedModel, workload: Workload, data: Data, options: Options
) -> Record:
    """The loss on the test rows, and the time to predict all of them, or one on the CPU."""
    batch, row = partial(model.predict, data.X_test), partial(model.predict, data.X_test[:1])
    return {
        "loss": loss_of(batch(), data.y_test, workload.n_classes),
        "predict_seconds": median_seconds(batch, options.device, options.repeats),
        "row_seconds": median_seconds(row, "cpu", _ROW_CALLS) if options.device == "cpu" else None,
    }
