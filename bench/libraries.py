"""Fits each library by its fastest usual path: float32 arrays straight into its own bins."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import gpugbm
from bench import settings
from bench.clock import timed
from bench.options import Options
from bench.workloads import Data, Workload
from gpugbm.report import Report

OnRound = Callable[[], None] | None


@dataclass(frozen=True)
class FittedModel:
    """Any library's model. `predict(X, n_rounds=0)` uses the first `n_rounds`, or all for 0."""

    predict: Callable[..., Any]
    phases: dict[str, float] = field(default_factory=dict)  # in seconds
    booster: gpugbm.Booster | None = None
    report: Report | None = None

    @property
    def fingerprint(self) -> str | None:
        return self.booster.fingerprint if self.booster else None


def fit_gpugbm(
    workload: Workload, data: Data, options: Options, on_round: OnRound = None
) -> FittedModel:
    kind = gpugbm.GBMClassifier if workload.n_classes else gpugbm.GBMRegressor
    estimator = kind(
        **settings.for_gpugbm(workload, options.device, options.threads),
        callbacks=[lambda _: on_round()] if on_round else None,
    )
    return fit_estimator(estimator, workload, data, options)


def fit_estimator(estimator: Any, workload: Workload, data: Data, options: Options) -> FittedModel:
    eval_set = [(data.X_test, data.y_test)] if workload.evaluates else None
    estimator.fit(data.X, data.y, sample_weight=data.weight, eval_set=eval_set)
    booster, report = estimator.booster_, estimator.report_

    def predict(X: Any, n_rounds: int = 0) -> Any:
        rounds = (0, n_rounds) if n_rounds else None
        return booster.predict(
            X, iteration_range=rounds, device=options.device, n_jobs=options.threads
        )

    return FittedModel(predict, report.seconds, booster, report)


def fit_xgboost(
    workload: Workload, data: Data, options: Options, on_round: OnRound = None
) -> FittedModel:
    import xgboost

    class RoundCallback(xgboost.callback.TrainingCallback):
        def after_iteration(self, *_: Any, **__: Any) -> bool:
            return bool(on_round and on_round())

    params = settings.for_xgboost(workload, options.device, options.threads)
    matrix = settings.for_xgboost_matrix(workload)
    to_bins = partial(xgboost.QuantileDMatrix, **matrix, nthread=options.threads)

    def bin_all() -> tuple[Any, list[Any]]:
        rows = to_bins(data.X, data.y, weight=data.weight)
        if not workload.evaluates:
            return rows, []
        return rows, [(to_bins(data.X_test, data.y_test, ref=rows), "test")]

    (rows, evals), binning = timed(bin_all, options.device)
    train = partial(xgboost.train, evals=evals, verbose_eval=False, callbacks=[RoundCallback()])
    booster, growing = timed(partial(train, params, rows, workload.n_rounds), options.device)
    return FittedModel(
        xgboost_predictor(booster, options.device), {"bin": binning, "trees": growing}
    )


def xgboost_predictor(booster: Any, device: str) -> Callable[..., Any]:
    used = json.loads(booster.save_config())["learner"]["generic_param"]["device"]
    if not used.startswith(device):  # XGBoost only warns, and carries on
        raise RuntimeError(f"XGBoost ran on {used}, not on {device}")
    return lambda X, n_rounds=0: booster.inplace_predict(X, iteration_range=(0, n_rounds))


def fit_lightgbm(
    workload: Workload, data: Data, options: Options, on_round: OnRound = None
) -> FittedModel:
    import lightgbm

    params = settings.for_lightgbm(workload, options.threads)

    def bin_all() -> tuple[Any, list[Any]]:
        categorical: Any = list(workload.categorical) or "auto"
        rows = lightgbm.Dataset(
            data.X, data.y, weight=data.weight, categorical_feature=categorical, params=params
        )
        rows.construct()
        if not workload.evaluates:
            return rows, []
        return rows, [rows.create_valid(data.X_test, data.y_test, params=params).construct()]

    (rows, evals), binning = timed(bin_all, options.device)
    callbacks = [lambda _: on_round()] if on_round else None
    train = partial(lightgbm.train, valid_sets=evals, callbacks=callbacks)
    booster, growing = timed(partial(train, params, rows, workload.n_rounds), options.device)
    return FittedModel(lightgbm_predictor(booster, options), {"bin": binning, "trees": growing})


def lightgbm_predictor(booster: Any, options: Options) -> Callable[..., Any]:
    return lambda X, n_rounds=0: booster.predict(
        X, num_iteration=n_rounds, num_threads=options.threads
    )


def fit_onedal(
    workload: Workload, data: Data, options: Options, on_round: OnRound = None
) -> FittedModel:
    """It has no callbacks, so `on_round` is never called."""
    import daal4py

    daal4py.daalinit(options.threads)
    task, n_classes = "classification" if workload.n_classes else "regression", workload.n_classes
    training = getattr(daal4py, f"gbt_{task}_training")(**settings.for_onedal(workload))
    model = training.compute(data.X, data.y[:, None]).model

    def predict(X: Any, n_rounds: int = 0) -> Any:
        shared = {"fptype": "float", "nIterations": n_rounds}
        if not n_classes:
            return daal4py.gbt_regression_prediction(**shared).compute(X, model).prediction[:, 0]
        wanted = {"resultsToEvaluate": "computeClassProbabilities"}
        prediction = daal4py.gbt_classification_prediction(n_classes, **shared, **wanted)
        return prediction.compute(X, model).probabilities

    return FittedModel(predict)


FITS = {
    "gpugbm": fit_gpugbm,
    "xgboost": fit_xgboost,
    "lightgbm": fit_lightgbm,
    "onedal": fit_onedal,
}


def choose(options: Options, plain_fits_of: Workload | None = None) -> list[str]:
    """The libraries asked for, or all installed ones. LightGBM's wheels cannot run on CUDA.

    oneDAL takes part only in plain local fits, and only of the workloads that suit it.
    """
    names = [name for name in FITS if find_spec("daal4py" if name == "onedal" else name)]
    if options.device != "cpu":
        names = [name for name in names if name not in ("lightgbm", "onedal")]
    suits = plain_fits_of is not None and settings.suits_onedal(plain_fits_of)
    return [name for name in options.libraries or names if name != "onedal" or suits]
