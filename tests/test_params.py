import inspect
import re
from dataclasses import fields

import numpy as np
import pytest

import gpugbm
from gpugbm import EvalSet, GBMClassifier, GBMRanker, GBMRegressor
from gpugbm.params import Params

X, y = np.arange(20.0).reshape(10, 2), np.arange(10) % 2


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("n_estimators", 0, ValueError),
        ("n_estimators", 10.0, TypeError),
        ("n_estimators", True, TypeError),
        ("learning_rate", 0, ValueError),
        ("learning_rate", float("nan"), ValueError),
        ("learning_rate", float("inf"), ValueError),
        ("learning_rate", "0.1", TypeError),
        ("max_depth", -1, ValueError),
        ("max_depth", "deep", TypeError),
        ("max_leaves", 1, ValueError),
        ("grow_policy", "leafwise", ValueError),
        ("max_bin", 1, ValueError),
        ("max_bin", 10**6, ValueError),
        ("min_child_weight", -1, ValueError),
        ("reg_lambda", None, TypeError),
        ("reg_alpha", np.True_, TypeError),
        ("max_delta_step", 0, ValueError),
        ("subsample", 1.01, ValueError),
        ("colsample_bynode", 0, ValueError),
        ("random_state", -1, ValueError),
        ("objective", "binary:logistic", ValueError),
        ("class_weight", {0: -1}, ValueError),
        ("class_weight", "even", ValueError),
        ("eval_metric", "logloss", ValueError),
        ("eval_metric", ["auc", "auc"], ValueError),
        ("eval_metric", [], ValueError),
        ("eval_metric", len, TypeError),
        ("early_stopping_rounds", 0, ValueError),
        ("callbacks", print, TypeError),
        ("verbose", -1, ValueError),
        ("warm_start", "yes", TypeError),
        ("device", "gpu", ValueError),
        ("n_jobs", 0, ValueError),
        ("n_jobs", 1.5, TypeError),
        ("checkpoint_dir", 3, TypeError),
    ],
)
def test_a_bad_parameter_is_named_before_the_data_is_read(name, value, error):
    unreadable = object()
    with pytest.raises(error, match=name):
        GBMClassifier(**{name: value}).fit(unreadable, y, eval_set=[(unreadable, y)])


def test_numpy_scalars_become_plain_values():
    params = Params(n_estimators=np.int16(7), learning_rate=np.float32(0.5), reg_lambda=np.int64(2))
    assert repr(params) == repr(Params(n_estimators=7, learning_rate=0.5, reg_lambda=2.0))


def test_depth_is_unlimited_by_default_once_leaves_are_limited():
    assert GBMRegressor(max_leaves=31)._make_params().max_depth is None
    assert GBMRegressor(max_leaves=31, max_depth=3)._make_params().max_depth == 3


def test_the_estimators_defaults_are_those_of_the_trainer():
    assert GBMRegressor()._make_params() == Params()
    assert {field.name for field in fields(Params)} - {*GBMClassifier().get_params()} == {"task"}


@pytest.mark.parametrize("name", [name for name in gpugbm.__all__ if re.search("GBM[RC]", name)])
def test_each_parameter_is_keyword_only_and_documented_with_its_default(name):
    estimator = getattr(gpugbm, name)
    section = estimator.__doc__.partition("Parameters\n---")[2].partition("\nAttributes")[0]
    documented = dict(re.findall(r"^(\w+) : .*default=(.*)$", section, re.MULTILINE))
    parameters = inspect.signature(estimator).parameters.values()
    assert documented == {each.name: repr(each.default).replace("'", '"') for each in parameters}
    assert all(each.kind is each.KEYWORD_ONLY for each in parameters)


def test_nothing_is_silently_ignored():
    with pytest.raises(ValueError, match="early_stopping_rounds needs an eval set"):
        GBMRegressor(early_stopping_rounds=3).fit(X, y)
    with pytest.warns(UserWarning, match="eval_metric has no effect"):
        GBMRegressor(n_estimators=1, eval_metric="mae").fit(X, y)
    with pytest.raises(ValueError, match="only a ranker"):
        GBMRegressor().fit(X, y, eval_set=[EvalSet(X, y, qid=y)])
    with pytest.raises(ValueError, match="pass qid"):
        GBMRanker().fit(X, y)
    with pytest.raises(ValueError, match=r"'validation_0' needs each row's query"):
        GBMRanker().fit(X, y, qid=y, eval_set=[(X, y)])


def test_eval_sets_must_be_a_list_with_distinct_names():
    with pytest.raises(TypeError, match="list of"):
        GBMRegressor().fit(X, y, eval_set=(X, y))
    with pytest.raises(ValueError, match="two eval sets are named 'validation_0'"):
        GBMRegressor().fit(X, y, eval_set=[(X, y), EvalSet(X, y, name="validation_0")])
