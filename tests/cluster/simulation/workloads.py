"""What the user runs. Each function returns all that must be equal on a cluster and off it."""

from dataclasses import dataclass, field
from functools import cache

import dask.array as da
import numpy as np

import gpugbm
from gpugbm.data.partition import Partition
from gpugbm.estimators.dataset import make_dataset
from gpugbm.notices import redirecting_warnings
from gpugbm.params import Params

_rng = np.random.default_rng(0)
_X = _rng.normal(size=(240, 3))
_y = _X[:, 0] * _X[:, 1] + np.sin(3 * _X[:, 2]) + _rng.normal(0, 0.1, len(_X))
_X[_rng.random(_X.shape) < 0.05] = np.nan
_ARRAYS = {"X": _X, "y": _y, "labels": np.digitize(_y, [-0.5, 0.5]), "other": _y + _X[::-1, 0]}
_ARRAYS["other"] = np.nan_to_num(_ARRAYS["other"])
_TINY = {"n_estimators": 8, "max_depth": 2, "max_bin": 16, "device": "cpu", "n_jobs": 1}
LAYOUTS = ["even", "uneven", "unknown lengths"]


@cache
def collections_in(layout):
    """With "uneven", X has an empty partition, and the targets' blocks end at other rows."""
    is_uneven = layout == "uneven"
    rows = dict.fromkeys(_ARRAYS, 60) | ({"X": (70, 0, 30, 50, 40, 50)} if is_uneven else {})
    collections = {
        name: da.from_array(array, (rows[name], -1)[: array.ndim], name=f"{name} {layout}")
        for name, array in _ARRAYS.items()
    }
    if layout == "unknown lengths":
        everything = da.ones(len(_X), dtype=bool, chunks=60)
        return {name: collection[everything] for name, collection in collections.items()}
    return collections


@dataclass
class User:
    """Has the data, and makes estimators. `options` are a Dask estimator's own parameters."""

    data: dict
    options: dict | None = None
    reports: list = field(default_factory=list)

    def estimator(self, name="GBMRegressor", **parameters):
        name = f"Dask{name}" if self.options else name
        return getattr(gpugbm, name)(**_TINY | parameters | (self.options or {}))

    def fit(self, model, target="y", dataset=None, *, has_eval_set=False):
        X = self.data["X"]
        eval_set = [(X, self.data["other"])] if has_eval_set else None
        return self.outcome(
            model.fit(*[dataset] if dataset else [X, self.data[target]], eval_set=eval_set)
        )

    def outcome(self, model):
        self.reports.append(model.report_)
        return model.booster_.fingerprint, model.evals_result_


def sampled(user):
    return user.fit(user.estimator(subsample=0.7, colsample_bynode=0.7))


def classes(user):
    return user.fit(user.estimator("GBMClassifier", n_estimators=4), "labels")


def early_stopping(user):
    model = user.estimator(n_estimators=20, learning_rate=0.9, early_stopping_rounds=3)
    return user.fit(model, has_eval_set=True)


def callbacks(user):
    seen = []

    def slow_down_then_stop(event):
        seen.append((event.round, event.learning_rate, event.metrics))
        event.learning_rate *= 0.9
        return event.round == 6

    return user.fit(user.estimator(callbacks=[slow_down_then_stop]), has_eval_set=True), seen


def dataset(user):
    """Two fits. `Dataset` itself would take the default timeout."""
    model, data = user.estimator(n_estimators=5), Partition(user.data["X"], user.data["y"])
    with make_dataset(data, Params(max_bin=16), model._execution) as binned:
        return user.fit(model, dataset=binned), user.fit(model, dataset=binned, has_eval_set=True)


def cross_validation(user):
    result = gpugbm.cv(user.estimator(n_estimators=5), user.data["X"], user.data["y"], folds=2)
    scores = {name: values.tolist() for name, values in result.scores.items()}
    return user.outcome(result.estimator), scores, result.predictions.tolist()


WORKLOADS = [sampled, classes, early_stopping, callbacks, dataset, cross_validation]


@cache
def local_outcome(workload):
    with redirecting_warnings(lambda text: None):
        return workload(User(_ARRAYS))
