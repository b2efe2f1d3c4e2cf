"""Compares a fit on GPUs with the same fit on the local CPU. Each difference is a line of text."""

import traceback
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

import gpugbm
from gpugbm_kernels.device import to_host
from tests.matrix import FEATURES

# Takes the name of a local estimator, its parameters and the arguments of `fit`, and fits on GPUs.
Fit = Callable[[str, dict[str, Any], dict[str, Any]], Any]

FRAME_PARAMS: dict[str, Any] = {"n_estimators": 5, "max_depth": 4}
_ESTIMATORS = {
    "regression": "GBMRegressor",
    "classification": "GBMClassifier",
    "ranking": "GBMRanker",
}
_N_QUICK_FEATURES = 1


def choose_features(quick: bool) -> list[str]:
    """Names from `tests/matrix.py`, which has a fit for each feature that gpugbm offers."""
    return list(islice(FEATURES, _N_QUICK_FEATURES if quick else None))


def compare_features(names: list[str], fit_on_gpus: Fit) -> Iterator[str]:
    """Fit each on GPUs and on the CPU, and yield the differences. An error stops only that one."""
    for name in names:
        print(f"Fitting {name!r}")  # for the report, should the process die here
        feature = FEATURES[name]
        kind, params, data = _ESTIMATORS[feature.task], feature.all_params(), feature.data()
        expected = getattr(gpugbm, kind)(**params, device="cpu").fit(**data)
        try:
            model = fit_on_gpus(kind, params, data)
            problems = list(compare_models(model, expected, data["X"], data["X"]))
        except Exception as error:
            problems = [traceback.format_exception_only(error)[0].splitlines()[0]]
        yield from (f"{name}: {problem}" for problem in problems)


def compare_models(model: Any, expected: Any, X: Any, X_host: Any) -> Iterator[str]:
    """`model` was fitted on GPUs and `expected` on the CPU. `X` holds the rows of `X_host`."""
    devices = [worker.device for worker in model.report_.workers]
    if not all(device.startswith("cuda") for device in devices):
        yield f"it ran on {devices}"
    ours, theirs = model.booster_, expected.booster_
    if ours.fingerprint != theirs.fingerprint:
        yield f"the fingerprint is {ours.fingerprint[:16]}, and the CPU's {theirs.fingerprint[:16]}"
        return
    for method in "predict", "predict_contributions", "predict_interactions":
        found = getattr(ours, method)(X, device="cuda")
        yield from compare_values(method, found, getattr(theirs, method)(X_host, device="cpu"))


def compare_values(method: str, found: Any, expected: Any) -> Iterator[str]:
    values = found.to_numpy() if hasattr(found, "to_numpy") else to_host(found)
    if not np.array_equal(values, expected):
        yield f"{method} differs from the CPU's"
