"""Early stopping without an eval set: `validation_fraction`, the least gain, and `best_score_`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpugbm import Dataset, GBMClassifier, GBMRanker, GBMRegressor, Metric
from tests.test_cv import LABELS, OVERFITS, SMALL, X, y

HOLDS_OUT = OVERFITS | {"validation_fraction": 0.25}


def held_out_labels(estimator, labels, features=X, **arguments):
    """The labels of the rows that a fit holds out, as its metric is given them."""
    seen = []
    metric = Metric(lambda y_true, y_pred, sample_weight=None: seen.append(y_true) or -len(seen))
    estimator.set_params(eval_metric=metric, n_estimators=2).fit(features, labels, **arguments)
    return seen[0]


def test_it_equals_a_split_by_hand():
    few_values, estimator = np.sign(X), GBMRegressor(**HOLDS_OUT)
    is_held_out = np.isin(y, held_out_labels(GBMRegressor(**HOLDS_OUT), y))
    assert is_held_out.sum() == 150
    twin = GBMRegressor(**OVERFITS).fit(
        few_values[~is_held_out],
        y[~is_held_out],
        eval_set=[(few_values[is_held_out], y[is_held_out])],
    )
    estimator.fit(few_values, y)
    assert estimator.booster_.fingerprint == twin.booster_.fingerprint
    assert estimator.evals_result_ == {"held_out": twin.evals_result_["validation_0"]}
    assert estimator.best_score_ == min(twin.evals_result_["validation_0"]["rmse"])


def test_it_works_in_a_pipeline_and_on_a_dataset():
    estimator = GBMClassifier(**HOLDS_OUT, class_weight="balanced")
    make_pipeline(StandardScaler(), estimator).fit(X, LABELS)
    expected = estimator.booster_.fingerprint
    assert estimator.booster_.n_rounds == estimator.best_iteration_ + 4
    with Dataset(StandardScaler().fit_transform(X), LABELS) as dataset:
        assert estimator.fit(dataset).booster_.fingerprint == expected


def test_each_class_gives_its_share_and_keeps_a_row():
    labels = np.repeat(["a", "b", "c", "d"], [557, 40, 2, 1])
    held_out = held_out_labels(GBMClassifier(**HOLDS_OUT), labels)
    assert pd.Series(held_out).value_counts().to_dict() == {"a": 139, "b": 10}
    rare = held_out_labels(GBMClassifier(**HOLDS_OUT, min_child_weight=0), np.arange(600) < 2)
    assert rare.sum() == 1


def test_a_ranker_holds_out_whole_queries():
    qid = np.arange(len(y)) % 20
    relevance = qid + (y > 0) / 2
    held_out = held_out_labels(GBMRanker(**HOLDS_OUT), relevance, qid=qid)
    assert pd.Series(held_out // 1).value_counts().tolist() == [30] * 5


def test_the_held_out_rows_decide_beside_other_eval_sets():
    expected = GBMRegressor(**HOLDS_OUT).fit(X, y)
    estimator = GBMRegressor(**HOLDS_OUT).fit(X, y, eval_set=[(X, y)])
    assert list(estimator.evals_result_) == ["validation_0", "held_out"]
    assert estimator.booster_.fingerprint == expected.booster_.fingerprint


@pytest.mark.parametrize(
    "earlier",
    [SMALL, HOLDS_OUT | {"random_state": 1}],
    ids=["none", "others"],
)
def test_a_warm_start_warns_if_it_holds_out_rows_that_were_trained_on(earlier):
    estimator = GBMRegressor(**earlier, warm_start=True).fit(X, y)
    with pytest.warns(UserWarning, match="trained on rows that are held out now"):
        estimator.set_params(**HOLDS_OUT | {"random_state": 2}).fit(X, y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", [int, np.random.RandomState, np.random.default_rng])
def test_a_warm_start_holds_out_the_same_rows(seed):
    expected = GBMRegressor(**HOLDS_OUT, random_state=seed(0)).fit(X, y)
    estimator = GBMRegressor(**HOLDS_OUT, random_state=seed(0), warm_start=True)
    estimator.set_params(n_estimators=3).fit(X, y)
    estimator.set_params(n_estimators=200).fit(X, y)
    assert estimator.booster_.fingerprint == expected.booster_.fingerprint
    assert estimator.evals_result_ == expected.evals_result_


def test_a_warm_start_may_lack_one_of_the_models_classes():
    estimator = GBMClassifier(**HOLDS_OUT | {"n_estimators": 2}, warm_start=True).fit(X, LABELS)
    estimator.set_params(n_estimators=4).fit(X[LABELS != "high"], LABELS[LABELS != "high"])
    assert len(estimator.classes_) == 3 and estimator.booster_.n_rounds == 4


@pytest.mark.parametrize("greater_is_better", [False, True])
def test_a_round_must_beat_the_best_by_the_least_gain(greater_is_better):
    sign = -1 if greater_is_better else 1
    losses = [10, 9.5, 9.25, 8.75, 7.75, 8, 8, 7.875, 0]

    def fit(**params):
        values = iter(losses)
        metric = Metric(lambda y_true, y_pred: sign * next(values), greater_is_better)
        return GBMRegressor(**HOLDS_OUT, eval_metric=metric, **params).fit(X, y)

    # Small gains add up, as each is measured from the best. One of exactly the delta is too small.
    estimator = fit(early_stopping_min_delta=1.0)
    assert (estimator.best_iteration_, estimator.booster_.n_rounds) == (3, 7)
    assert estimator.best_score_ == sign * 8.75
    assert fit().best_score_ == sign * 7.75


def test_a_warm_start_keeps_the_least_gain():
    params = HOLDS_OUT | {"learning_rate": 0.05, "early_stopping_min_delta": 0.02}
    expected = GBMRegressor(**params).fit(X, y)
    n_rounds = expected.booster_.n_rounds
    estimator = GBMRegressor(**params | {"n_estimators": n_rounds - 1}, warm_start=True).fit(X, y)
    estimator.set_params(n_estimators=200).fit(X, y)
    assert estimator.booster_.fingerprint == expected.booster_.fingerprint


def test_there_is_no_best_score_without_early_stopping():
    assert GBMRegressor(**SMALL).fit(X, y, eval_set=[(X, y)]).best_score_ is None
    assert not hasattr(GBMRegressor(), "best_score_")


def test_an_assigned_booster_brings_its_own_best_score():
    estimator = GBMRegressor(**HOLDS_OUT).fit(X, y)
    other = GBMRegressor(**HOLDS_OUT | {"learning_rate": 0.05}).fit(X, y)
    estimator.booster_ = other.booster_
    assert estimator.best_score_ == min(other.evals_result_["held_out"]["rmse"])


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({"validation_fraction": 0.1}, "validation_fraction holds rows out"),
        ({"early_stopping_min_delta": 0.1}, "early_stopping_min_delta has no effect"),
        (HOLDS_OUT | {"objective": lambda y, raw: (raw - y, y * 0 + 1)}, "no metric of its own"),
    ],
)
def test_what_would_mislead_warns(params, text):
    with pytest.warns(UserWarning, match=text):
        GBMRegressor(**SMALL | params).fit(X, y)


@pytest.mark.parametrize("fraction", [0, 1, 1.0, 20, -0.1, float("nan"), True, "0.1"])
def test_a_fraction_lies_between_zero_and_one(fraction):
    with pytest.raises((TypeError, ValueError), match="validation_fraction must be"):
        GBMRegressor(validation_fraction=fraction).fit(X, y)


def test_too_little_to_hold_out_is_refused():
    with pytest.raises(ValueError, match="only one query"):
        GBMRanker(**HOLDS_OUT).fit(X, y > 0, qid=np.zeros(len(y)))


def test_the_error_for_a_regressors_only_row_names_no_classes():
    with pytest.raises(ValueError, match=r"only one row \(n_samples=1\)"):
        GBMRegressor(**HOLDS_OUT).fit(X[:1], y[:1])
