"""Fits each library on a cluster. The models predict on the client's CPU."""

import warnings
from dataclasses import replace
from typing import Any

from distributed import Client

import gpugbm
from bench import settings
from bench.libraries import FittedModel, fit_estimator, lightgbm_predictor, xgboost_predictor
from bench.options import Options
from bench.workloads import Data, Workload


def fit_gpugbm(
    client: Client, workload: Workload, data: Data, options: Options, **more: Any
) -> FittedModel:
    kind = gpugbm.DaskGBMClassifier if workload.n_classes else gpugbm.DaskGBMRegressor
    estimator = kind(client=client, **settings.for_gpugbm(workload, options.device, None), **more)
    return fit_estimator(estimator, workload, data, replace(options, device="cpu"))


def fit_xgboost(client: Client, workload: Workload, data: Data, options: Options) -> FittedModel:
    from xgboost import collective, dask

    params = settings.for_xgboost(workload, options.device, None)
    matrix = settings.for_xgboost_matrix(workload)
    rows, evals = dask.DaskQuantileDMatrix(client, data.X, data.y, **matrix), []
    if workload.evaluates:
        test = dask.DaskQuantileDMatrix(client, data.X_test, data.y_test, **matrix, ref=rows)
        evals.append((test, "test"))
    tracker = collective.Config(tracker_host_ip=None if options.scheduler else "127.0.0.1")
    booster = dask.train(
        client, params, rows, workload.n_rounds, evals=evals, verbose_eval=False, coll_cfg=tracker
    )["booster"]
    booster.set_param({"device": "cpu", "nthread": options.threads})
    return FittedModel(xgboost_predictor(booster, "cpu"))


def fit_lightgbm(client: Client, workload: Workload, data: Data, options: Options) -> FittedModel:
    from lightgbm import dask

    kind = dask.DaskLGBMClassifier if workload.n_classes else dask.DaskLGBMRegressor
    params = settings.for_lightgbm(workload, None)
    estimator = kind(client=client, n_estimators=workload.n_rounds, tree_learner="data", **params)
    eval_set = [(data.X_test, data.y_test)] if workload.evaluates else None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Parameter n_jobs will be ignored")  # It always warns.
        categorical: Any = list(workload.categorical) or "auto"
        estimator.fit(data.X, data.y, eval_set=eval_set, categorical_feature=categorical)
    return FittedModel(lightgbm_predictor(estimator.booster_, options))


FITS: dict[str, Any] = {"gpugbm": fit_gpugbm, "xgboost": fit_xgboost, "lightgbm": fit_lightgbm}
