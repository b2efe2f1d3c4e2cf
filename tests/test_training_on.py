"""A model records its parameters, and training on from its file gives the uninterrupted fit."""

import datetime
import io
import json
import warnings
from dataclasses import fields
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import max_error

import gpugbm
from gpugbm import Booster, Dataset, GBMClassifier, GBMRanker, GBMRegressor, Metric, Quantile
from gpugbm.params import Params
from tests.matrix import FEATURES, lopsided

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:eval_metric has no effect")
ESTIMATORS = {"regression": GBMRegressor, "classification": GBMClassifier, "ranking": GBMRanker}

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(400, 2)), columns=["a", "b"]).assign(shop=np.arange(400) % 7)
y = (X.a + X.shop % 3 + rng.normal(size=400)).to_numpy()
TRAIN, VALID = (X[:300], y[:300]), [(X[300:], y[300:])]


def reloaded(booster):
    booster.save(file := io.StringIO())
    json.loads(file.getvalue(), parse_constant=pytest.fail, parse_int=exact_in_any_language)
    return Booster.load(io.StringIO(file.getvalue()))


def exact_in_any_language(digits):
    assert int(digits) == float(digits)


def document(model):
    return model.booster_.__getstate__()


def train_on(estimator, booster, n_rounds, **params):
    return estimator(**booster.params).set_params(
        warm_start=booster, n_estimators=n_rounds, **params
    )


@pytest.mark.parametrize("name", FEATURES)
def test_every_feature_goes_on_from_its_file(name):
    warnings.simplefilter("ignore")  # Some rows warn, as any fit of them does.
    feature = FEATURES[name]
    estimator, data, params = ESTIMATORS[feature.task], feature.data(), feature.all_params()
    whole = estimator(**params, device="cpu").fit(**data)
    booster = reloaded(clone(whole).set_params(n_estimators=1).fit(**data).booster_)
    functions = {name: params[name] for name in params if "function" in str(booster.params[name])}
    continued = train_on(estimator, booster, whole.n_estimators, device="cpu", **functions)
    assert document(continued.fit(**data)) == document(whole)


def decay(event):
    event.learning_rate *= 0.9


@pytest.mark.parametrize(
    "params",
    [
        {"early_stopping_rounds": 8},
        {"early_stopping_rounds": 2},
        {"early_stopping_rounds": 8, "validation_fraction": 0.3, "random_state": 2**63 - 1},
        {"callbacks": [decay], "eval_metric": ["mae", "rmse"]},
    ],
    ids=["after the best round", "stopped", "held out", "scheduled"],
)
def test_early_stopping_and_schedules_go_on_too(params):
    whole = GBMRegressor(n_estimators=30, learning_rate=0.5, **params).fit(*TRAIN, eval_set=VALID)
    first = clone(whole).set_params(n_estimators=8).fit(*TRAIN, eval_set=VALID)
    assert first.best_iteration_ is None or first.best_iteration_ < 7
    continued = train_on(GBMRegressor, reloaded(first.booster_), 30, callbacks=whole.callbacks)
    for model in continued, clone(continued), continued:  # Each fit starts from the booster.
        assert document(model.fit(*TRAIN, eval_set=VALID)) == document(whole)
        assert model.evals_result_ == whole.evals_result_


def test_a_callbacks_booster_a_checkpoint_and_a_slice_go_on(tmp_path):
    kept = []

    def interrupt(event):
        kept.append(event.booster)
        if event.round == 7:
            raise KeyboardInterrupt

    whole = GBMRegressor(learning_rate=0.5, subsample=0.8, early_stopping_rounds=9)
    with pytest.raises(KeyboardInterrupt):
        interrupted = clone(whole).set_params(callbacks=[interrupt], checkpoint_dir=tmp_path)
        interrupted.fit(*TRAIN, eval_set=VALID)
    whole.fit(*TRAIN, eval_set=VALID)
    for booster in kept[5], reloaded(kept[6]), Booster.load(tmp_path), whole.booster_[:6]:
        continued = GBMRegressor(**booster.params, warm_start=booster).fit(*TRAIN, eval_set=VALID)
        assert document(continued) == document(whole)


@pytest.mark.parametrize("task", ESTIMATORS)
def test_params_has_all_that_decides_the_model_and_can_be_changed_freely(task):
    queries = {"qid": np.arange(400) // 20} if task == "ranking" else {}
    model = ESTIMATORS[task](n_estimators=1, max_leaves=np.int8(4)).fit(X, (y > 1) * 1, **queries)
    names = {field.name for field in fields(Params)} & model.get_params().keys()
    expected = {name: getattr(model, name) for name in names} | {"max_depth": None}
    model.booster_.params.clear()
    assert json.loads(json.dumps(model.booster_.params)) == expected
    assert document(model)["task"] == task


@pytest.mark.parametrize(
    ("features", "given", "plain"),
    [
        (X, {"objective": Quantile(0.9)}, {"type": "Quantile", "alpha": 0.9}),
        (X, {"eval_metric": ("mae", "rmse")}, ["mae", "rmse"]),
        (X, {"random_state": 2**60}, {"type": "int", "value": str(2**60)}),
        (X, {"categorical_features": X.dtypes == "int64"}, ["shop"]),
        (X, {"categorical_features": None}, None),
        (X.to_numpy(), {"categorical_features": np.array([False, False, True])}, [2]),
        (X, {"monotone_constraints": pd.Series({"b": -1, "a": 1})}, {"a": 1, "b": -1}),
        (X.set_axis(["type", 0, 1], axis=1), {"monotone_constraints": [1, 0, 0]}, {"type": 1}),
        (X.to_numpy(), {"monotone_constraints": {1: -1}}, [0, -1, 0]),
        (X, {"interaction_constraints": [X.columns[:2], {2}]}, [["a", "b"], ["shop"]]),
        (X.set_axis([2, 0, 1], axis=1), {"interaction_constraints": [pd.Index([2])]}, [["2"]]),
    ],
)
def test_any_spelling_becomes_plain_json_that_trains_the_same(features, given, plain):
    model = GBMRegressor(n_estimators=2, subsample=0.7, **given).fit(features, y)
    params = reloaded(model.booster_).params
    assert params[next(iter(given))] == plain
    assert document(GBMRegressor(**params).fit(features, y)) == document(model)


def test_a_drawn_seed_and_a_datasets_choices_are_recorded():
    model = GBMRegressor(n_estimators=2, subsample=0.5, random_state=np.random.default_rng(1))
    model.fit(Dataset(X, y, categorical_features=["shop"]))
    assert document(GBMRegressor(**model.booster_.params).fit(X, y)) == document(model)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["type", "items", "1"]),
        np.array([1, 2, 2**60]),
        np.array(["2020-01-01", "2021-01-01", "2022-01-01T00:00:00.000000001"], "M8[ns]"),
        np.array([datetime.date(2020, month, 1) for month in (1, 2, 3)]),
    ],
    ids=lambda labels: labels.dtype.kind,
)
def test_class_weights_keep_their_labels(labels):
    target = labels[np.digitize(y, [0, 2])]
    model = GBMClassifier(n_estimators=2, class_weight={labels[0]: 0, labels[2]: 5}).fit(X, target)
    assert len(model.classes_) == 2
    again = GBMClassifier(**reloaded(model.booster_).params).fit(X, target)
    assert document(again) == document(model)


@pytest.mark.parametrize(
    ("estimator", "given", "message"),
    [
        (GBMRegressor, {"objective": lopsided}, "objective had the function lopsided"),
        (GBMRegressor, {"objective": partial(lopsided)}, "objective had the function lopsided"),
        (GBMRegressor, {"eval_metric": ["mae", Metric(max_error)]}, "function max_error"),
        (GBMClassifier, {"class_weight": {Decimal(1): 2}}, r"object Decimal\('1'\)"),
    ],
)
def test_what_a_file_cannot_hold_is_asked_for_by_name(estimator, given, message):
    whole = estimator(n_estimators=3, **given).fit(X, (y > 1) * 1)
    continued = train_on(estimator, reloaded(whole.booster_[:1]), 3)
    with pytest.raises(ValueError, match=rf"{message}.*set_params\({next(iter(given))}="):
        continued.fit(object(), y)
    assert document(continued.set_params(**given).fit(X, (y > 1) * 1)) == document(whole)


@pytest.mark.parametrize(
    ("objective", "advice"), [(lopsided, "objective=lopsided"), ("huber", r"\*\*booster.params")]
)
def test_the_default_objective_does_not_stand_in(objective, advice):
    booster = reloaded(GBMRegressor(n_estimators=1, objective=objective).fit(X, y).booster_)
    with pytest.raises(ValueError, match=f"cannot continue.*{advice}"):
        GBMRegressor(warm_start=booster).fit(X, y)


@pytest.mark.parametrize(
    "objective", [{"type": "Quantile", "level": 1}, {"type": "os.system"}, {"type": "dict"}]
)
def test_a_malformed_parameter_is_named(objective):
    with pytest.raises(ValueError, match="objective cannot be"):
        GBMRegressor(objective=objective).fit(X, y)


def test_forgotten_parameters_are_not_filled_in_but_named():
    first = GBMRegressor(n_estimators=2, max_depth=2, reg_lambda=5, learning_rate=0.3).fit(X, y)
    given = GBMRegressor(n_estimators=4, learning_rate=0.2, warm_start=first.booster_)
    assigned = clone(given).set_params(warm_start=True)
    assigned.booster_ = first.booster_
    # An estimator that goes on from its own fit has had its parameters changed on purpose.
    first.set_params(**assigned.get_params()).fit(X, y)
    for model in given, assigned:
        with pytest.warns(UserWarning, match=r"trained with max_depth=2, reg_lambda=5\.0\. Give"):
            assert document(model.fit(X, y)) == document(first)


def test_an_assigned_booster_stops_early_as_it_did_before_it_had_a_record():
    first = GBMRegressor(learning_rate=0.5, early_stopping_rounds=2).fit(*TRAIN, eval_set=VALID)
    assigned = clone(first).set_params(warm_start=True)
    assigned.booster_ = first.booster_
    (values,) = assigned.fit(*TRAIN, eval_set=VALID).evals_result_["validation_0"].values()
    assert np.isnan(values).sum() == first.best_iteration_ + 1 <= assigned.best_iteration_


def test_a_warm_start_that_does_not_read_categorical_features_records_the_models():
    first = GBMRegressor(n_estimators=1, categorical_features=[2]).fit(X.to_numpy(), y)
    first.set_params(n_estimators=2, warm_start=True, categorical_features=["shop"]).fit(X, y)
    assert first.booster_.params["categorical_features"] == [2]


def test_cross_validation_records_its_parameters_and_refuses_a_booster():
    model = GBMRegressor(n_estimators=2, max_depth=2)
    mean = reloaded(gpugbm.cv(model, X, y, folds=2).estimator.booster_)
    assert mean.params == model.fit(X, y).booster_.params
    with pytest.raises(ValueError, match="cannot start from the Booster"):
        gpugbm.cv(GBMRegressor(warm_start=mean), object(), y)


def test_a_slice_is_the_model_of_the_first_rounds():
    labels = np.digitize(y, [0, 2])
    model = GBMClassifier(learning_rate=0.8, early_stopping_rounds=4)
    booster = model.fit(X[:300], labels[:300], eval_set=[(X[300:], labels[300:])]).booster_
    total = booster.n_rounds
    for stop, n_rounds in (0, 0), (np.int64(2), 2), (-1, total - 1), (None, total), (999, total):
        first = reloaded(booster[:stop])
        assert (first.n_rounds, first.best_iteration) == (n_rounds, None)
        assert first.params == booster.params
        if n_rounds:
            expected = booster.predict(X, iteration_range=(0, n_rounds))
            np.testing.assert_array_equal(first.predict(X), expected)
    shorter = GBMClassifier(learning_rate=0.8, n_estimators=2).fit(X[:300], labels[:300])
    assert booster[:2].fingerprint == shorter.booster_.fingerprint
    assert booster[:0].predict(X[:1])[0] == pytest.approx(np.bincount(labels[:300]) / 300)
    for rounds in slice(1, 3), slice(None, None, 2), slice(None, None, -1):
        with pytest.raises(ValueError, match="iteration_range"):
            booster[rounds]
    with pytest.raises(TypeError, match="slice of rounds"):
        booster[0]
    with pytest.raises(TypeError, match="not iterable"):
        list(booster)


def test_a_schedule_goes_on_from_a_booster_that_a_later_callback_kept():
    kept = []
    whole = GBMRegressor(
        n_estimators=8, callbacks=[decay, lambda event: kept.append(event.booster)]
    )
    expected = whole.fit(X, y).booster_
    model = GBMRegressor(n_estimators=8, callbacks=[decay], warm_start=reloaded(kept[3]))
    assert model.fit(X, y).booster_.fingerprint == expected.fingerprint
    with pytest.warns(UserWarning, match="does not know the rate of its last round"):
        model.set_params(warm_start=expected[:4]).fit(X, y)
    model.set_params(warm_start=GBMRegressor(n_estimators=6).fit(X, y).booster_[:4]).fit(X, y)


def test_a_regressor_does_not_continue_a_classifier_of_the_same_function():
    booster = GBMClassifier(objective=lopsided, n_estimators=1).fit(X, y > 1).booster_
    with pytest.raises(ValueError, match="link 'logistic' as one with 'identity'"):
        GBMRegressor(objective=lopsided, warm_start=booster).fit(X, y)


def test_an_assigned_booster_is_not_given_the_history_of_an_earlier_fit():
    model = GBMRegressor(n_estimators=3, warm_start=True).fit(*TRAIN, eval_set=VALID)
    model.booster_ = GBMRegressor(n_estimators=8).fit(*TRAIN).booster_
    model.set_params(n_estimators=10).fit(*TRAIN, eval_set=VALID)
    assert np.isnan(model.evals_result_["validation_0"]["rmse"]).tolist() == [1] * 8 + [0] * 2
    assert reloaded(model.booster_).fingerprint == model.booster_.fingerprint


def test_the_folds_mean_records_its_best_round():
    search = gpugbm.GBMSearchCV(GBMRegressor(learning_rate=0.9), {"max_depth": [5]}).fit(X, y)
    params = search.best_estimator_.booster_.params
    assert params["n_estimators"] == search.best_params_["n_estimators"] < 20
