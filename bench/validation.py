"""Five-fold cross-validation, by each library's own `cv`, from raw arrays to each round's loss.

Each draws its own folds, stratified if there are classes. `xgboost.cv` also measures the training
rows in every round, which cannot be turned off.
"""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import gpugbm
from bench import libraries, memory, settings, workloads
from bench.clock import timed
from bench.options import Options
from bench.trial import Record
from bench.workloads import Data, Workload

_N_FOLDS = 5
_WORKLOADS = ("tall", "wide", "classes", "small")


def _cv_gpugbm(workload: Workload, data: Data, options: Options) -> float:
    kind = gpugbm.GBMClassifier if workload.n_classes else gpugbm.GBMRegressor
    estimator = kind(**settings.for_gpugbm(workload, options.device, options.threads))
    [scores] = gpugbm.cv(estimator, data.X, data.y, _N_FOLDS).scores.values()
    return float(scores[-1].mean())


def _cv_xgboost(workload: Workload, data: Data, options: Options) -> float:
    import xgboost

    matrix = settings.for_xgboost_matrix(workload)
    del matrix["max_bin"]  # `xgboost.cv` cannot slice a QuantileDMatrix, so it gets raw rows.
    history: Any = xgboost.cv(
        settings.for_xgboost(workload, options.device, options.threads),
        xgboost.DMatrix(data.X, data.y, nthread=options.threads, **matrix),
        workload.n_rounds,
        nfold=_N_FOLDS,
        stratified=bool(workload.n_classes),
        as_pandas=False,
    )
    [losses] = (history[key] for key in history if key.startswith("test") and key.endswith("mean"))
    return float(losses[-1])


def _cv_lightgbm(workload: Workload, data: Data, options: Options) -> float:
    import lightgbm

    params = settings.for_lightgbm(workload, options.threads)
    history: Any = lightgbm.cv(
        params,
        lightgbm.Dataset(data.X, data.y, categorical_feature=list(workload.categorical) or "auto"),
        workload.n_rounds,
        nfold=_N_FOLDS,
        stratified=bool(workload.n_classes),
        metrics=None if workload.n_classes else "rmse",
    )
    [losses] = (history[key] for key in history if key.endswith("mean"))
    return float(losses[-1])


_CROSS_VALIDATIONS = {"gpugbm": _cv_gpugbm, "xgboost": _cv_xgboost, "lightgbm": _cv_lightgbm}


def time_cross_validation(options: Options) -> Iterator[Record]:
    """Yield a record for each workload. One plain fit of gpugbm takes its turn with the others."""
    for problem in workloads.choose(options, _WORKLOADS):
        if problem.workload.weight_bits:
            raise ValueError("The cv study takes no workload that has weights.")
        runs: dict[str, Callable[[Workload, Data, Options], object]]
        runs = {name: _CROSS_VALIDATIONS[name] for name in libraries.choose(options)}
        runs["one fit"] = libraries.fit_gpugbm
        small, data = problem.miniature(), problem.load()
        for run in runs.values():
            run(small.workload, small.load().on(options.device), options)  # loads its code
        arguments = problem.workload, data.on(options.device), options
        turns = [
            {name: _measure(partial(run, *arguments), options.device) for name, run in runs.items()}
            for _ in range(options.repeats)
        ]
        results = {name: _medians([turn[name] for turn in turns]) for name in runs}
        sizes = {"n_folds": _N_FOLDS, "input_bytes": getattr(data.X, "data", data.X).nbytes}
        yield problem.describe() | sizes | {"one_fit": results.pop("one fit"), "libraries": results}


def _measure(run: Callable[[], object], device: str) -> dict[str, float | None]:
    read_peak = memory.watch_host()
    result, seconds = timed(run, device)
    loss = result if isinstance(result, float) else None
    return {"fit_seconds": seconds, "host_bytes": read_peak(), "loss": loss}


def _medians(measured: list[dict[str, float | None]]) -> Record:
    known = {
        key: [value for one in measured if (value := one[key]) is not None] for key in measured[0]
    }
    return {key: median(values) for key, values in known.items() if values}
