"""Eval sets, early stopping, callbacks, warm starts and progress, through the estimators."""

import logging
import threading

import numpy as np
import pytest
import scipy.sparse
from sklearn import metrics
from sklearn.base import clone

from gpugbm import EvalSet, GBMClassifier, GBMRegressor, Metric
from tests.training import awkward_columns, signal_of

rng = np.random.default_rng(0)
X, X_valid = rng.normal(size=(2, 300, 4))
y, y_valid = (rows[:, 0] + rng.normal(size=300) for rows in (X, X_valid))
VALID = [(X_valid, y_valid)]
OVERFITS = {"n_estimators": 60, "learning_rate": 0.3, "max_depth": 3}


def decay(event):
    event.learning_rate *= 0.9


def test_each_round_is_scored_on_each_set_as_predictions_would_be(device):
    labels = np.array(["low", "mid", "top"])
    weight, margin = rng.random(300), rng.normal(size=(300, 3))
    classes, valid_classes = (labels[np.digitize(each, [-1, 1])] for each in (y, y_valid))
    eval_set = [
        (X, classes),
        EvalSet(X_valid, valid_classes, sample_weight=weight, base_margin=margin, name="held"),
    ]
    model = GBMClassifier(
        n_estimators=3,
        max_depth=2,
        class_weight={"low": 5},
        eval_metric=["log_loss", Metric(metrics.log_loss, name="theirs")],
        device=device.kind,
    ).fit(X, classes, eval_set=eval_set)
    assert list(model.evals_result_) == ["validation_0", "held"]
    expected = [
        metrics.log_loss(
            valid_classes,
            model.predict_proba(X_valid, base_margin=margin, iteration_range=(0, rounds)),
            sample_weight=weight,
        )
        for rounds in (1, 2, 3)
    ]
    assert model.evals_result_["held"] == {
        "log_loss": pytest.approx(expected, rel=1e-12),
        "theirs": pytest.approx(expected, rel=1e-12),
    }
    on_cpu = clone(model).set_params(device="cpu").fit(X, classes, eval_set=eval_set)
    assert model.evals_result_ == on_cpu.evals_result_


@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
def test_eval_rows_get_the_very_bits_of_predictions(device, container):
    rng, seen = np.random.default_rng(0), []
    X = awkward_columns(rng, 1300)
    X[:, 6] = rng.integers(0, 40, len(X))
    y = signal_of(X, rng) + 3 * (X[:, 6] % 3)
    valid = X[:601].copy()  # with values that training never saw: gaps, and other categories
    valid[::5, 0], valid[::7, 6], valid[::11, 6] = np.nan, 99, np.nan
    model = GBMRegressor(n_estimators=3, max_depth=None, max_leaves=20, grow_policy="lossguide")
    keep = Metric(lambda _, predicted: seen.append(predicted) or 0.0)
    model.set_params(max_bin=32, categorical_features=[6], eval_metric=keep, device=device.kind)
    model.fit(container(X), y, eval_set=[(container(valid), y[:601])])
    assert model.booster_._model.trees[0].categories
    model.set_params(device="cpu")
    expected = [model.predict(valid, iteration_range=(0, rounds)) for rounds in (1, 2, 3)]
    np.testing.assert_array_equal(seen, expected)


@pytest.mark.parametrize(
    ("metric", "name", "pick"),
    [("rmse", "rmse", np.argmin), (Metric(metrics.r2_score, True), "r2_score", np.argmax)],
)
def test_early_stopping_follows_the_last_metric_on_the_last_set(metric, name, pick):
    model = GBMRegressor(**OVERFITS, early_stopping_rounds=4, eval_metric=["mae", metric])
    model.fit(X, y, eval_set=[(X, y), *VALID])
    scores = model.evals_result_["validation_1"][name]
    assert model.best_iteration_ == pick(scores)
    assert len(scores) == model.booster_.n_rounds == model.best_iteration_ + 5 < 60
    short = GBMRegressor(**OVERFITS | {"n_estimators": model.best_iteration_ + 1}).fit(X, y)
    np.testing.assert_array_equal(model.predict(X_valid), short.predict(X_valid))


def test_a_score_that_only_ties_is_no_improvement():
    model = GBMRegressor(early_stopping_rounds=2, eval_metric=Metric(lambda y_true, y_pred: 1))
    model.fit(X, y, eval_set=VALID)
    assert (model.best_iteration_, model.booster_.n_rounds) == (0, 3)


def test_a_custom_metric_cannot_harm_the_fit():
    def vandal(y_true, y_pred):
        y_true[:] = y_pred[:] = 0
        return 0.0

    plain, harmed = (
        GBMRegressor(n_estimators=3, eval_metric=chosen).fit(X, y, eval_set=VALID).evals_result_
        for chosen in ("rmse", [Metric(vandal), "rmse"])
    )
    assert harmed["validation_0"]["rmse"] == plain["validation_0"]["rmse"]
    with pytest.raises(TypeError, match="one number"):
        GBMRegressor(eval_metric=Metric(lambda *_: ("mine", 0.5))).fit(X, y, eval_set=VALID)


def test_an_eval_target_outside_the_objectives_domain_names_its_set():
    with pytest.raises(ValueError, match="validation_0"):
        GBMRegressor(objective="poisson").fit(X, abs(y), eval_set=VALID)


def test_callbacks_see_each_round_once_and_can_stop():
    seen = []
    model = GBMRegressor(callbacks=[lambda event: event.round == 2, seen.append])
    model.fit(X, y, eval_set=VALID)
    assert [(event.round, event.booster.n_rounds) for event in seen] == [(0, 1), (1, 2), (2, 3)]
    ((name, scores),) = model.evals_result_["validation_0"].items()
    assert [event.metrics["validation_0"][name] for event in seen] == scores
    assert model.booster_.fingerprint == seen[-1].booster.fingerprint


def test_a_callback_sets_the_rate_of_the_rounds_that_follow(device):
    settings = {"max_depth": 2, "device": device.kind}
    scheduled = GBMRegressor(n_estimators=3, callbacks=[decay], **settings).fit(X, y)
    by_hand = GBMRegressor(n_estimators=1, warm_start=True, **settings).fit(X, y)
    for rounds in (2, 3):
        by_hand.set_params(n_estimators=rounds, learning_rate=by_hand.learning_rate * 0.9).fit(X, y)
    assert scheduled.booster_.fingerprint == by_hand.booster_.fingerprint


def test_training_with_a_margin_needs_one_in_each_eval_set():
    eval_set = [EvalSet(X, y, base_margin=y / 2), *VALID]
    with pytest.raises(ValueError, match=r"'validation_1'.*EvalSet\(X, y, base_margin="):
        GBMRegressor().fit(X, y, base_margin=y / 2, eval_set=eval_set)


def test_a_callbacks_bad_rate_is_refused():
    with pytest.raises(ValueError, match="callback's learning_rate"):
        GBMRegressor(callbacks=[lambda event: setattr(event, "learning_rate", -1)]).fit(X, y)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"subsample": 0.7, "colsample_bynode": 0.7},
        {"callbacks": [decay]},
        {"early_stopping_rounds": 25},
        {"early_stopping_rounds": 2},
        {"objective": "absolute_error"},
    ],
    ids=["plain", "sampled", "scheduled", "patient", "stopped early", "absolute error"],
)
def test_forty_rounds_continued_to_a_hundred_are_a_hundred(settings):
    whole = GBMRegressor(max_depth=3, **settings).fit(X, y, eval_set=VALID)
    continued = clone(whole).set_params(n_estimators=40).fit(X, y, eval_set=VALID)
    continued.set_params(n_estimators=100, warm_start=True).fit(X, y, eval_set=VALID)
    assert continued.booster_.__getstate__() == whole.booster_.__getstate__()
    assert continued.evals_result_ == whole.evals_result_


def test_a_warm_start_does_not_compare_scores_of_different_data():
    model = GBMRegressor(**OVERFITS, early_stopping_rounds=3, warm_start=True)
    earlier = model.fit(X, y, eval_set=VALID).best_iteration_ + 1
    model.fit(X, y, eval_set=[(X_valid, y_valid + 100)])
    (scores,) = model.evals_result_["validation_0"].values()
    assert np.isnan(scores[:earlier]).all()
    assert earlier <= model.best_iteration_ == np.nanargmin(scores)


def test_a_warm_start_refuses_a_model_that_does_not_suit():
    model = GBMRegressor(n_estimators=3, warm_start=True).fit(X, abs(y)).set_params(n_estimators=4)
    with pytest.raises(ValueError, match="features"):
        model.fit(X[:, :2], y)
    with pytest.raises(ValueError, match="2 output"):
        model.fit(X, np.c_[y, y])
    with pytest.raises(ValueError, match=r"squared_error.*poisson"):
        model.set_params(objective="poisson").fit(X, abs(y))
    with pytest.raises(ValueError, match="n_estimators is the total"):
        model.set_params(n_estimators=2).fit(X, abs(y))
    classifier = GBMClassifier(n_estimators=2, warm_start=True).fit(X, np.arange(300) % 2)
    with pytest.raises(ValueError, match="2"):
        classifier.set_params(n_estimators=3).fit(X, np.arange(300) % 3)


@pytest.mark.filterwarnings("error")
def test_a_warm_start_with_no_round_left_warns_but_a_finished_checkpoint_does_not(tmp_path):
    for _ in range(2):
        model = GBMRegressor(n_estimators=2, warm_start=True, checkpoint_dir=tmp_path).fit(X, y)
        model.set_params(n_estimators=3).fit(X, y)
    assert model.report_.notes[0].startswith("resumed after 3 rounds")
    with pytest.warns(UserWarning, match="adds no trees") as caught:
        model.fit(X, y)
    assert caught[0].filename == __file__


def test_without_a_terminal_progress_is_logged(caplog, capsys):
    with caplog.at_level(logging.INFO, "gpugbm"):
        GBMRegressor(n_estimators=5, eval_metric="mae").fit(X, y, eval_set=VALID)
    assert caplog.messages[0].startswith("round 1 of 5: validation_0 mae ")
    assert caplog.messages[-1].startswith("round 5 of 5")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("verbose", "drawn"), [("auto", True), (True, True), (False, False)])
def test_a_terminal_gets_a_bar_that_leaves_no_thread(verbose, drawn, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    threads = set(threading.enumerate())
    GBMRegressor(n_estimators=5, verbose=verbose).fit(X, y)
    assert ("5/5" in capsys.readouterr().err) == drawn
    assert set(threading.enumerate()) <= threads
