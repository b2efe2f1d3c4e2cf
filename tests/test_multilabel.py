"""The logistic loss beyond two classes: several labels for each row, and shares as targets."""

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from scipy.special import expit, xlogy
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from gpugbm import Booster, Dataset, EvalSet, GBMClassifier, GBMRegressor, GBMSearchCV, cv
from gpugbm.data.partition import Partition
from gpugbm.fold_plan import DealFolds, FoldPlan
from tests import real_data
from tests.training import deal, train_on_ranks

rng = np.random.default_rng(0)
X = rng.integers(-4, 5, (600, 3)).astype(float)
SHARES = expit(X @ rng.normal(size=(3, 3)) / 2)
LABELS = (rng.random((600, 3)) < SHARES).astype(int)
WEIGHT = rng.integers(0, 4, 600)
SMALL = {"n_estimators": 8, "learning_rate": 0.5, "max_depth": 3, "device": "cpu"}


def cross_entropy(y, predicted):
    return -np.mean(xlogy(y, predicted) + xlogy(1 - y, 1 - predicted))


@pytest.mark.parametrize("n_labels", [2, 3])
@pytest.mark.parametrize("has_margin", [False, True])
def test_each_label_is_fitted_as_it_would_be_alone(n_labels, has_margin):
    y, margins = LABELS[:, :n_labels], X[:, :n_labels] / 3 if has_margin else None
    model = GBMClassifier(**SMALL).fit(X, y, WEIGHT, base_margin=margins)
    assert model.classes_.tolist() == list(range(n_labels))
    for label in range(n_labels):
        own = {"base_margin": margins[:, label] if has_margin else None}
        alone = GBMClassifier(**SMALL).fit(X, y[:, label], WEIGHT, **own)
        for method in ("predict", "predict_proba", "decision_function"):
            expected = getattr(alone, method)(X, **own).reshape(600, -1)[:, -1]
            found = getattr(model, method)(X, base_margin=margins)[:, label]
            np.testing.assert_array_equal(found, expected)


def test_labels_in_any_container_give_one_model_that_can_be_saved(tmp_path):
    model, frame = GBMClassifier(**SMALL).fit(X, LABELS), pd.DataFrame(LABELS, columns=[*"abc"])
    predicted = model.predict(X)
    np.testing.assert_array_equal(model.predict(X[:1]), predicted[:1])
    for held in (
        LABELS > 0,
        frame.astype({"a": "boolean", "b": "int8[pyarrow]", "c": "category"}),
        pl.from_pandas(frame),
    ):
        assert (
            GBMClassifier(**SMALL).fit(X, held).booster_.fingerprint == model.booster_.fingerprint
        )
    with Dataset(X, frame) as data:
        assert GBMClassifier(**SMALL).fit(data).booster_.fingerprint == model.booster_.fingerprint

    model.booster_.save(tmp_path / "model.json")
    loaded = GBMClassifier()
    loaded.booster_ = Booster.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict(X), predicted)


def test_the_metrics_and_the_score_are_scikit_learns(device):
    model = GBMClassifier(**SMALL, eval_metric=["accuracy", "roc_auc", "log_loss"])
    model.set_params(n_estimators=2, device=device.kind, early_stopping_rounds=5)
    test, weight = (X[:300], LABELS[:300]), WEIGHT[:300]
    model.fit(X, LABELS, WEIGHT, eval_set=[EvalSet(*test, sample_weight=weight, name="test")])
    found = {name: values[-1] for name, values in model.evals_result_["test"].items()}
    y, chances = test[1], model.predict_proba(test[0])
    losses = [log_loss(y[:, at], chances[:, at], sample_weight=weight) for at in range(3)]
    accuracy = accuracy_score(y, model.predict(test[0]), sample_weight=weight)
    auc = roc_auc_score(y, chances, sample_weight=weight)
    assert found == pytest.approx(
        {"accuracy": accuracy, "roc_auc": auc, "log_loss": np.mean(losses)}
    )
    assert model.score(*test, weight) == pytest.approx(accuracy)
    with pytest.raises(ValueError, match=r"y has 1 column.* 3 target"):
        model.score(X, LABELS[:, 0])


def test_labels_agree_with_xgboost():
    theirs = xgboost.XGBClassifier(**SMALL, base_score=LABELS.mean(axis=0).tolist(), n_jobs=1)
    ours = GBMClassifier(**SMALL).fit(X, LABELS).predict_proba(X)
    np.testing.assert_allclose(ours, theirs.fit(X, LABELS).predict_proba(X), atol=1e-5)


@pytest.mark.filterwarnings("ignore:No tree of this fit for the labels")
def test_folds_share_out_a_rare_label_and_survive_its_absence():
    y = np.column_stack([LABELS, np.arange(600) % 100 == 0])
    result = cv(GBMClassifier(**SMALL), X, y, 3)
    assert np.bincount(result.folds[y[:, 3] == 1]).tolist() == [2, 2, 2]
    assert (
        result.predictions.shape == y.shape
        and roc_auc_score(LABELS, result.predictions[:, :3]) > 0.7
    )

    # The second fold holds out all of the rare label. Its half a row pulls the mean down gently.
    chances = cv(GBMClassifier(**SMALL), X, y, y[:, 3] | LABELS[:, 0]).estimator.predict_proba(X)
    assert 1e-4 < chances[:, 3].mean() < 0.01

    model = GBMClassifier(**SMALL, validation_fraction=0.3, early_stopping_rounds=2).fit(X, y)
    assert model.best_score_ < np.log(2)
    assert GBMSearchCV(model, {"max_depth": [1, 2]}, 3).fit(X, y).predict(X).shape == y.shape


@pytest.mark.parametrize("groups", [None, np.arange(600) // 4], ids=["rows", "groups"])
def test_ranks_deal_the_same_folds(device, groups):
    params = {"task": "classification", "objective": "log_loss", "n_estimators": 1, "max_depth": 2}
    plan, data = FoldPlan(DealFolds(2, 0, groups)), {"X": X, "y": LABELS}
    alone = train_on_ranks([[Partition(**data)]], plan=plan, **params)
    parts = [*deal(data, [1, 400, 199], 2), []]
    spread = train_on_ranks(parts, [device.kind, "cpu", device.kind], plan=plan, **params)
    assert (spread.model.fingerprint, spread.history) == (alone.model.fingerprint, alone.history)


def test_labels_are_continued_only_as_labels():
    model = GBMClassifier(**SMALL, warm_start=True).fit(X, LABELS).set_params(n_estimators=12)
    with pytest.raises(ValueError, match="cannot continue"):
        model.fit(X, LABELS.sum(axis=1) % 3)
    longer = GBMClassifier(**SMALL | {"n_estimators": 12}).fit(X, LABELS)
    assert model.fit(X, LABELS).booster_.fingerprint == longer.booster_.fingerprint


def test_doubtful_labels_get_a_warning():
    with pytest.warns(UserWarning, match="each row has exactly one"):
        GBMClassifier(**SMALL).fit(X, np.eye(3)[X.argmax(axis=1)])
    with pytest.warns(UserWarning, match="No tree of this fit for the labels 1 has a split"):
        model = GBMClassifier(**SMALL).fit(X, LABELS * [1, 0, 1])
    assert 0 < model.predict_proba(X)[:, 1].max() < 1 / 600


@pytest.mark.parametrize(
    ("y", "params", "message"),
    [
        (LABELS * 2, {}, "but it holds 2"),
        (SHARES, {}, "objective='cross_entropy'"),
        (LABELS.astype(str), {}, "but it holds text"),
        (np.where(LABELS, np.nan, 0), {}, "missing, NaN or infinite at row"),
        (LABELS, {"class_weight": "balanced"}, "class_weight cannot be used with 3 labels"),
        (LABELS, {"class_weight": {1: 5}}, "class_weight cannot be used with 3 labels"),
    ],
)
def test_bad_labels_or_settings(y, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GBMClassifier(**SMALL, **params).fit(X, y)
    with pytest.raises((TypeError, ValueError), match=message):
        cv(GBMClassifier(**SMALL, **params), X, y)


@pytest.mark.parametrize("margin", [None, X[:, 1] / 3], ids=["plain", "margin"])
def test_a_share_is_as_good_as_a_weighted_one_and_a_weighted_zero(margin):
    y, twice = SHARES[:, 0], None if margin is None else np.tile(margin, 2)
    ours = GBMRegressor(objective="cross_entropy", **SMALL).fit(X, y, WEIGHT, base_margin=margin)
    weight = np.concatenate([WEIGHT * (1 - y), WEIGHT * y])
    twin = GBMClassifier(**SMALL)
    twin.fit(np.vstack([X, X]), np.repeat([0, 1], 600), weight, base_margin=twice)
    expected = twin.predict_proba(X, base_margin=margin)[:, 1]
    np.testing.assert_allclose(ours.predict(X, base_margin=margin), expected, atol=1e-5)


def test_the_cross_entropy_is_its_metric(device):
    y = SHARES.round(1)  # with exact zeros and ones
    model = GBMRegressor(objective="cross_entropy", eval_metric=["mae", "cross_entropy"], **SMALL)
    model.set_params(n_estimators=2, device=device.kind).fit(X, y, eval_set=[(X, y)])
    found = {name: values[-1] for name, values in model.evals_result_["validation_0"].items()}
    predicted = model.predict(X)
    expected = {"mae": abs(predicted - y).mean(), "cross_entropy": cross_entropy(y, predicted)}
    assert found == pytest.approx(expected)


def test_real_shares_are_fitted_as_by_lightgbm():
    (X_train, y_train), (X_test, y_test) = real_data.load("lectures")
    # Without the ids of students and lecturers, both libraries have a bin for every value.
    X_train, X_test = (rows.drop(columns=["s", "d"]).to_numpy(float) for rows in (X_train, X_test))
    y_train, y_test = (y_train - 1) / 4, (y_test - 1) / 4  # from ratings of 1 to 5
    shared = {"objective": "cross_entropy", "n_estimators": 10, "max_depth": 4, "reg_lambda": 1}
    ours = GBMRegressor(**shared, device="cpu")
    theirs = lightgbm.LGBMRegressor(**shared, min_child_samples=0, n_jobs=1, verbose=-1)
    found, expected = (one.fit(X_train, y_train).predict(X_test) for one in (ours, theirs))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("bad", [-0.01, 1.01])
def test_a_share_outside_its_range(bad):
    model = GBMRegressor(objective="cross_entropy")
    with pytest.raises(ValueError, match=f"needs targets from 0 to 1.*{bad}"):
        model.fit(np.eye(3), [0, bad, 1])
    with pytest.raises(ValueError, match="'cross_entropy' is not a metric"):
        GBMRegressor(eval_metric="cross_entropy").fit(np.eye(3), [0, bad, 1])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("estimator", [GBMClassifier, GBMRegressor])
def test_the_columns_of_y_in_another_order_are_refused(estimator, frame):
    y, model = frame(dict(zip("abc", LABELS.T, strict=True))), estimator(**SMALL)
    with pytest.raises(ValueError, match="'validation_0' has the columns of y in another order"):
        model.fit(X, y, eval_set=[(X, y[["c", "a", "b"]])])
    with pytest.raises(ValueError, match="score has the columns of y in another order"):
        model.fit(X, y).score(X, y[["c", "a", "b"]])
    assert model.score(X, y) == model.score(X, LABELS)
