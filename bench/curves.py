"""Test loss against the time since `fit` was called."""

from collections.abc import Iterator

import numpy as np

from bench import libraries, workloads
from bench.clock import now
from bench.compare import warm_up
from bench.libraries import FITS
from bench.options import Options
from bench.trial import Record, loss_of
from bench.workloads import Data, Problem

_POINTS = 12


def trace_losses(options: Options) -> Iterator[Record]:
    """Only the clock is read during a fit. The losses come from predictions afterwards."""
    for problem in workloads.choose(options):
        data = problem.load().on(options.device)
        curves = {name: _trace(name, problem, data, options) for name in libraries.choose(options)}
        yield problem.describe() | {"libraries": curves}


def _trace(name: str, problem: Problem, data: Data, options: Options) -> Record:
    workload = problem.workload
    warm_up(name, problem, options)
    times = [now(options.device)]
    model = FITS[name](workload, data, options, lambda: times.append(now(options.device)))
    rounds = np.unique(np.geomspace(1, len(times) - 1, _POINTS).round().astype(int)).tolist()
    predictions = (model.predict(data.X_test, n_rounds) for n_rounds in rounds)
    return {
        "rounds": rounds,
        "seconds": [times[n_rounds] - times[0] for n_rounds in rounds],
        "losses": [loss_of(values, data.y_test, workload.n_classes) for values in predictions],
    }
