"""Every library on every workload, in this process."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from bench import libraries, memory, workloads
from bench.clock import median_seconds
from bench.libraries import FITS, Model
from bench.options import Options
from bench.stages import seconds_per_stage
from bench.trial import Record, explain, loss_of, take_turns
from bench.workloads import Data, Problem, Workload

_ROW_CALLS = 200
_BUDGET_SECONDS = {"cpu": np.inf, "cuda": 200.0}
_WORKLOADS = {"cpu": workloads.USUAL, "cuda": workloads.HEADLINE}  # a GPU is hired by the minute
_ROW_FACTORS = 1, 3, 10


def compare(options: Options) -> Iterator[Record]:
    """Each workload has an equal share of what is left of the time budget."""
    end = perf_counter() + (options.budget or _BUDGET_SECONDS[options.device])
    problems = workloads.choose(options, _WORKLOADS[options.device])
    for n_done, problem in enumerate(problems):
        share = (end - perf_counter()) / (len(problems) - n_done)
        yield from _measure([problem], options, perf_counter() + share)


def stretch(options: Options) -> Iterator[Record]:
    """The workloads that try a library's limits. The first needs 16 GB."""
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
    """All libraries on all of these problems take turns."""
    loaded = [problem.load().on(options.device) for problem in problems]
    results = [
        {name: _warm_up(name, problem, data, options) for name in libraries.choose(options)}
        for problem, data in zip(problems, loaded, strict=True)
    ]
    fits = {
        (at, name): partial(FITS[name], problem.workload, loaded[at], options)
        for at, problem in enumerate(problems)
        for name, result in results[at].items()
        if "error" not in result
    }
    for (at, name), trial in take_turns(fits, options.device, options.repeats, deadline).items():
        workload, result = problems[at].workload, results[at][name]
        result |= trial.summarise(workload)
        if "error" in result:
            continue
        try:
            result |= _try_out(trial.models[-1], workload, loaded[at], options)
            if name == "gpugbm" and options.kernels:
                result["kernel_seconds"] = seconds_per_stage(fits[at, name], options.device)
        except Exception as error:
            result["error"] = explain(error)
    for problem, by_library in zip(problems, results, strict=True):
        yield problem.describe() | {"libraries": by_library}


def _warm_up(name: str, problem: Problem, data: Data, options: Options) -> Record:
    """On a GPU, two rounds on all rows are cheap, and show the memory that a fit takes."""
    try:
        warm_up(name, problem, options)
        if options.device == "cpu":
            return {}
        brief = replace(problem.workload, n_rounds=2)
        return {"device_bytes": memory.device_peak(partial(FITS[name], brief, data, options))}
    except Exception as error:
        return {"error": explain(error)}


def warm_up(name: str, problem: Problem, options: Options) -> None:
    small = problem.miniature()
    data = small.load().on(options.device)
    FITS[name](small.workload, data, options).predict(data.X_test)


def _try_out(model: Model, workload: Workload, data: Data, options: Options) -> Record:
    """The loss on the test rows, and the time to predict all of them, or one on the CPU."""
    batch, row = partial(model.predict, data.X_test), partial(model.predict, data.X_test[:1])
    return {
        "loss": loss_of(batch(), data.y_test, workload.n_classes),
        "predict_seconds": median_seconds(batch, options.device, options.repeats),
        "row_seconds": median_seconds(row, "cpu", _ROW_CALLS) if options.device == "cpu" else None,
    }
