"""Fits several contenders in turn, so that a machine's drift touches them alike."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from bench import memory
from bench.clock import timed
from bench.libraries import Model
from bench.workloads import Workload
from gpugbm_kernels.device import to_host

Record = dict[str, Any]  # as it goes into the JSON file
Watch = Callable[[], Callable[[], int | None]]
Name = TypeVar("Name")
_GROWING = ("trees", "evaluate")


@dataclass
class Trial:
    """One contender's fits."""

    seconds: list[float] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    error: str | None = None

    def summarise(self, workload: Workload) -> Record:
        if self.error:
            return {"error": self.error}
        models = self.models
        phases = {name: median(m.phases[name] for m in models) for name in models[0].phases}
        growing = sum(phases.get(name, 0) for name in _GROWING)
        fingerprints = {model.fingerprint for model in models}
        if len(fingerprints) > 1:
            return {"error": f"equal fits gave different models: {fingerprints}"}
        return {
            "fit_seconds": median(self.seconds),
            "all_fit_seconds": self.seconds,
            "tree_seconds": growing / workload.n_trees if phases else None,
            "phase_seconds": phases,
            "host_bytes": median(self.peaks) if self.peaks else None,
            "fingerprint": fingerprints.pop(),
        }


def take_turns(
    fits: Mapping[Name, Callable[[], Model]],
    device: str,
    repeats: int,
    deadline: float = np.inf,
    watch: Watch = memory.watch_host,
    earlier: Mapping[Name, Trial] | None = None,
) -> dict[Name, Trial]:
    """Repeats end early if the next would pass the deadline. A fit that fails ends only its own."""
    trials = {name: earlier[name] if earlier else Trial() for name in fits}
    for _ in range(repeats):
        start = perf_counter()
        for name, trial in trials.items():
            if trial.error is None:
                _add_fit(trial, fits[name], device, watch)
        if 2 * perf_counter() - start > deadline:
            break
    return trials


def _add_fit(trial: Trial, fit: Callable[[], Model], device: str, watch: Watch) -> None:
    read_peak = watch()
    try:
        model, seconds = timed(fit, device)
    except Exception as error:
        trial.error = explain(error)
        return
    if (peak := read_peak()) is not None:
        trial.peaks.append(peak)
    trial.seconds.append(seconds)
    trial.models.append(model)


def explain(error: Exception) -> str:
    """Print the traceback, and return a line for the results."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}".splitlines()[0]


def loss_of(predictions: Any, y: Any, n_classes: int) -> float:
    """Log loss, or RMSE for regression."""
    predictions, y = to_host(predictions).astype(np.float64), to_host(y)
    if not n_classes:
        return float(np.sqrt(np.mean((predictions - y) ** 2)))
    if predictions.ndim == 1:
        predictions = np.column_stack([1 - predictions, predictions])
    return float(-np.log(predictions[np.arange(len(y)), y.astype(int)].clip(1e-15)).mean())
