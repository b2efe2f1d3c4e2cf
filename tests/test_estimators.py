"""The estimators as scikit-learn and its users expect them."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpugbm import Booster, GBMClassifier, GBMRanker, GBMRegressor, Huber, Quantile, Tweedie
from gpugbm_kernels.device import is_on_gpu, to_host

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 3))
y = 3 * X[:, 0] + rng.normal(size=300)
SMALL = {"n_estimators": 20, "learning_rate": 0.3, "max_depth": 3}

EXEMPT = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")],
    "A weighted gradient is rounded to fixed point once, and a repeated row's once for each copy. "
    "Predictions differ by about 1e-6 and the check allows 1e-7; the next test allows 1e-4.",
)


@parametrize_with_checks(
    [GBMRegressor(**SMALL), GBMClassifier(**SMALL)], expected_failed_checks=lambda _: EXEMPT
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", [GBMRegressor, GBMClassifier])
def test_a_whole_weight_is_as_good_as_repeating_the_row(estimator):
    target, weight = np.digitize(y, [-2, 2]), np.arange(300) % 4
    weighted = estimator(**SMALL).fit(X, target, weight).booster_
    repeated = estimator(**SMALL).fit(X.repeat(weight, axis=0), target.repeat(weight)).booster_
    seen = X[weight > 0]
    np.testing.assert_allclose(weighted.predict(seen), repeated.predict(seen), atol=1e-4)


def test_fitted_attributes():
    model = GBMClassifier(**SMALL, device="cpu", n_jobs=1)
    for name in ("classes_", "n_features_in_", "feature_importances_", "best_iteration_"):
        with pytest.raises(NotFittedError):
            getattr(model, name)
    model.fit(pd.DataFrame(X, columns=[*"abc"]), np.where(y > 0, "up", "down"))
    assert model.classes_.tolist() == ["down", "up"]
    assert (model.n_features_in_, model.feature_names_in_.tolist()) == (3, [*"abc"])
    assert model.feature_importances_.argmax() == 0
    assert (model.evals_result_, model.best_iteration_) == ({}, None)
    assert [(w.address, w.device, w.rows) for w in model.report_.workers] == [
        ("local", "cpu (1 thread)", 300)
    ]
    assert not hasattr(model.fit(X, y > 0), "feature_names_in_")


def test_a_new_estimator_takes_a_loaded_booster(tmp_path):
    labels = np.array(["low", "middle", "high"])[np.digitize(y, [-2, 2])]
    shorter = GBMClassifier(n_estimators=3).fit(X, labels)
    shorter.booster_.save(tmp_path / "model.json")
    model = GBMClassifier(n_estimators=5, warm_start=True)
    model.booster_ = Booster.load(tmp_path / "model.json")
    assert model.predict(X).tolist() == shorter.predict(X).tolist()
    whole = GBMClassifier(n_estimators=5).fit(X, labels)
    assert model.fit(X, labels).booster_.fingerprint == whole.booster_.fingerprint

    model.booster_ = GBMRegressor(n_estimators=1).fit(X, y).booster_
    with pytest.raises(TypeError, match="not a classifier's"):
        model.predict(X)


@pytest.mark.parametrize("warm_start", [False, True])
def test_a_failed_fit_leaves_the_earlier_one_whole(warm_start):
    def fail(event):
        if event.round == 25:
            raise KeyboardInterrupt

    model = GBMRegressor(**SMALL, warm_start=warm_start).fit(X, y, eval_set=[(X, y)])
    before = pickle.dumps(model)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(n_estimators=30, callbacks=[fail]).fit(X, -y, eval_set=[(X, y)])
    assert pickle.dumps(model.set_params(n_estimators=20, callbacks=None)) == before


@pytest.mark.parametrize("labels", [[3, 7], [False, True], [-1.0, 0.0, 2.0], ["a", "b", "c"]])
def test_predictions_agree_and_stay_where_the_rows_are(device, labels):
    target = np.array(labels)[np.digitize(y, [0, 2][: len(labels) - 1])]
    model = GBMClassifier(n_estimators=2, max_depth=2, device=device.kind).fit(X, target)
    rows = device.asarray(X)
    probabilities, predicted = model.predict_proba(rows), model.predict(rows)
    assert is_on_gpu(probabilities) == is_on_gpu(rows)
    assert is_on_gpu(predicted) == (is_on_gpu(rows) and target.dtype.kind != "U")
    assert to_host(predicted).tolist() == [labels[i] for i in to_host(probabilities).argmax(axis=1)]
    assert model.score(rows, target) == np.mean(to_host(predicted) == target)
    np.testing.assert_allclose(
        to_host(model.predict_contributions(rows[:5])).sum(axis=-1), model.decision_function(X[:5])
    )


@pytest.mark.parametrize("class_weight", ["balanced", {0: 4.0, 2: 0.5}])
def test_class_weights_are_scikit_learns(class_weight):
    target = np.digitize(y, [-4, 3])
    weighted = GBMClassifier(**SMALL, class_weight=class_weight).fit(X, target)
    by_hand = GBMClassifier(**SMALL).fit(X, target, compute_sample_weight(class_weight, target))
    np.testing.assert_allclose(weighted.predict_proba(X), by_hand.predict_proba(X), atol=1e-6)


def test_a_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), GBMRegressor(max_depth=2))
    search = GridSearchCV(pipeline, {"gbmregressor__n_estimators": np.array([1, 30])}, cv=2)
    assert search.fit(X, y).best_params_ == {"gbmregressor__n_estimators": 30}
    assert search.best_score_ > 0.8


def test_cross_validation_and_calibration():
    model = GBMClassifier(**SMALL)
    assert cross_val_score(model, X, y > 0, cv=2, scoring="roc_auc").min() > 0.9
    assert CalibratedClassifierCV(model, cv=2).fit(X, y > 0).score(X, y > 0) > 0.85


def test_a_ranker_is_cross_validated_by_routing_its_qid():
    qid = np.arange(300) // 10
    with sklearn.config_context(enable_metadata_routing=True):
        model = GBMRanker(**SMALL).set_fit_request(qid=True).set_score_request(qid=True)
        routed = {"qid": qid, "groups": qid}
        scores = cross_val_score(model, X, np.digitize(y, [0, 3]), cv=GroupKFold(2), params=routed)
    assert scores.min() > 0.9


@pytest.mark.parametrize("estimator", [GBMRegressor, GBMClassifier, GBMRanker])
def test_a_score_refuses_rows_in_another_order(estimator):
    frame, target = pd.DataFrame(X), pd.Series(np.digitize(y, [0, 3]))
    extra = {"qid": np.arange(300) // 10} if estimator is GBMRanker else {}
    model = estimator(n_estimators=2).fit(frame, target, **extra)
    with pytest.raises(ValueError, match="index of y"):
        model.score(frame, target.sort_values(), **extra)
    with pytest.raises(ValueError, match="index of sample_weight"):
        model.score(frame, target, target.sort_values(), **extra)


DAYS = pd.Series(pd.to_datetime((y > 0) * 1, unit="D"))
ODD_LABELS = {
    "boolean objects": pd.Series(y > 0, dtype=object),
    "integer objects": pd.Series((y > 0) * 7, dtype=object),
    "intervals": pd.Series(pd.cut(y, [-99, 0, 99])),
    "bytes": np.where(y > 0, b"up", b"down"),
    "dates": DAYS.dt.date,
    "zoned times": DAYS.dt.tz_localize("Europe/Oslo"),
    "times of day": [datetime.time(int(up), 0, 0, 5) for up in y > 0],
    "durations": [datetime.timedelta(int(up) - 1, 0, 5) for up in y > 0],
    "pandas durations": (DAYS - DAYS.min()).astype(object),
    "NumPy times": np.array(list(DAYS.to_numpy("M8[ns]")), object),
}


@pytest.mark.parametrize("kind", ODD_LABELS)
def test_labels_that_train_can_be_scored(kind):
    plain = GBMClassifier(n_estimators=2).fit(X, y > 0)
    model = GBMClassifier(n_estimators=2).fit(X, ODD_LABELS[kind])
    assert model.score(X, ODD_LABELS[kind]) == np.mean(plain.predict(X) == (y > 0))


@pytest.mark.parametrize("kind", ODD_LABELS)
def test_labels_that_train_can_be_stored(kind):
    model = GBMClassifier(n_estimators=2).fit(X, ODD_LABELS[kind])
    again = pickle.loads(pickle.dumps(model))
    assert list(again.classes_) == list(model.classes_)
    assert again.booster_.fingerprint == model.booster_.fingerprint
    assert again.score(X, ODD_LABELS[kind]) == model.score(X, ODD_LABELS[kind])


@pytest.mark.parametrize(
    "labels", [DAYS.dt.to_period("D"), DAYS.dt.tz_localize("UTC") + pd.Timedelta(1, "ns")]
)
def test_labels_that_cannot_be_stored_are_refused_before_training(labels):
    with pytest.raises(TypeError, match=r"cannot be stored.*Convert y"):
        GBMClassifier(callbacks=[pytest.fail]).fit(X, labels)


def test_a_score_counts_an_unseen_label_as_wrong():
    model = GBMClassifier(n_estimators=2).fit(X, (y > 0) * 1)
    assert model.score(X, np.where(np.arange(300) < 75, -1, model.predict(X))) == 0.75


def test_a_score_leaves_out_rows_of_weight_zero(device):
    model = GBMRegressor(n_estimators=2, device="cpu").fit(X, y)
    kept = np.arange(300) % 3 > 0
    target, weight = device.asarray(np.where(kept, y, np.nan)), device.asarray(kept * 1.0)
    assert model.score(X, target, weight) == pytest.approx(
        r2_score(y[kept], model.predict(X[kept]))
    )
    with pytest.raises(ValueError, match="no row of nonzero weight"):
        model.score(X, y, np.zeros(300))
    with pytest.raises(ValueError, match="y has 2 column"):
        model.score(X, np.c_[y, y])


@pytest.mark.parametrize(("kind", "setting"), [(Quantile, 0.9), (Huber, 2.5), (Tweedie, 1.2)])
def test_a_loaded_model_knows_its_objectives_setting(kind, setting, tmp_path):
    GBMRegressor(n_estimators=1, objective=kind(setting)).fit(X, abs(y)).booster_.save(
        tmp_path / "m"
    )
    model = GBMRegressor(n_estimators=2, objective=kind.__name__.lower(), warm_start=True)
    model.booster_ = Booster.load(tmp_path / "m")
    with pytest.raises(ValueError, match=rf"cannot continue.*{kind.__name__}\({setting}\)"):
        model.fit(X, abs(y))
    model.set_params(objective=kind(setting)).fit(X, abs(y))
    assert f"objective={kind.__name__}({setting}), n_rounds=2" in repr(model.booster_)
