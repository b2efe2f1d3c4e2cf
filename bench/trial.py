"""Times several fits in turns, so that changes in the machine's speed affect them all alike."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from bench import memory
from bench.clock import timed
from bench.libraries import FittedModel
from bench.workloads import Workload
from gpugbm_kernels.device import to_host

Record = dict[str, Any]  # as it goes into the JSON file
# Starts to watch memory, and returns a function that gives the peak since then, in bytes.
MemoryWatcher = Callable[[], Callable[[], int | None]]
Name = TypeVar("Name")
_GROWING_PHASES = ("trees", "evaluate")


@dataclass
class Trial:
    """The repeated fits of one library, or of one setting: their times, memory and models."""

    seconds: list[float] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)
    models: list[FittedModel] = field(default_factory=list)
    error: str | None = None

    def summarise(self, workload: Workload) -> Record:
        if self.error:
            return {"error": self.error}
        models = self.models
        phases = {name: median(m.phases[name] for m in models) for name in models[0].phases}
        growing = sum(phases.get(name, 0) for name in _GROWING_PHASES)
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


def fit_in_turns(
    fits: Mapping[Name, Callable[[], FittedModel]],
    device: str,
    repeats: int,
    deadline: float = np.inf,
    watch:
    # Starts to watch memory, and returns a function that gives the peak since then, in bytes.
    MemoryWatcher = memory.watch_host,
    earlier: Mapping[Name, Trial] | None = None,
) -> dict[Name, Trial]:
    """Run each fit once, then each again, up to `repeats` times, and return a trial for each.

    It stops early if another turn would end after `deadline`, a `perf_counter` time. A fit that
    fails is left out of later turns, while the others go on. The results join those of any
    `earlier` trials.
    """
    trials = {name: earlier[name] if earlier else Trial() for name in fits}
    for _ in range(repeats):
        start = perf_counter()
        for name, trial in trials.items():
            if trial.error is None:
                _add_fit(trial, fits[name], device, watch)
        if 2 * perf_counter() - start > deadline:
            break
    return trials


def _add_fit(
    trial: Trial, fit: Callable[[], FittedModel], device: str, watch: MemoryWatcher
) -> None:
    read_peak = watch()
    try:
        model, seconds = timed(fit, device)
    except Exception as error:
        trial.error = report_error(error)
        return
    if (peak := read_peak()) is not None:
        trial.peaks.append(peak)
    trial.seconds.append(seconds)
    trial.models.append(model)


def report_error(error: Exception) -> str:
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
