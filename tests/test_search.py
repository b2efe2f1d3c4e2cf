"""The search, against `cv` on each candidate and against scikit-learn's conventions."""

import logging
import pickle
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    ParameterGrid,
    cross_val_score,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpugbm import (
    Dataset,
    GBMClassifier,
    GBMRanker,
    GBMRegressor,
    GBMSearchCV,
    Metric,
    Quantile,
    cv,
)
from gpugbm.estimators.handle import LocalHandle
from gpugbm.model_selection.candidates import list_candidates
from gpugbm.notices import warn
from gpugbm.pruning import has_converged, is_hopeless
from tests.test_cv import LABELS, X, y
from tests.test_estimators import EXEMPT

SMALL = {"n_estimators": 8, "learning_rate": 0.3, "device": "cpu", "n_jobs": 1}
LONG = SMALL | {"n_estimators": 300, "learning_rate": 0.5, "subsample": 0.8}
DEPTHS = {"max_depth": [1, 3]}
WEIGHT, QID = np.arange(len(y)) % 3, np.arange(len(y)) // 10
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(e=np.where(X[:, 2] > 0, "up", "down"))


def fingerprint(search):
    return search.best_estimator_.booster_.fingerprint


def squared_error(target, raw):
    return raw - target, np.ones_like(raw)


@pytest.fixture
def no_binning(monkeypatch):
    monkeypatch.setattr(LocalHandle, "__init__", lambda *_: pytest.fail("The data was read."))


# Name: estimator, the sign of its metric, X, y and the other arguments of `fit`.
CASES = {
    "weights": (GBMRegressor(**LONG), -1, FRAME, y, {"sample_weight": WEIGHT}),
    "margin": (GBMRegressor(**LONG), -1, scipy.sparse.csr_array(X), y, {"base_margin": X[:, 2]}),
    "quantile": (GBMRegressor(**LONG, objective=Quantile(0.8)), -1, X, y, {"groups": QID}),
    "classes": (GBMClassifier(**LONG, class_weight="balanced"), -1, X, LABELS, {}),
    "auc": (GBMClassifier(**LONG, eval_metric=["log_loss", "auc"]), 1, X, y > 0, {}),
    "ranking": (GBMRanker(**LONG), 1, X, np.digitize(y, [0, 2]), {"qid": QID}),
}


@pytest.mark.parametrize("name", CASES)
def test_each_row_of_the_results_is_what_cv_gives(name):
    estimator, sign, features, target, arguments = CASES[name]
    grid = [{"max_depth": [1, 3]}, {"max_depth": [2], "max_bin": [4]}]
    search = GBMSearchCV(estimator, grid, folds=3).fit(features, target, **arguments)
    table = pd.DataFrame(search.cv_results_)
    assert table.params.tolist() == list(ParameterGrid(grid)) and search.n_splits_ == 3
    for row in table.itertuples():
        candidate = clone(estimator).set_params(**row.params, n_estimators=row.n_rounds)
        twin = cv(candidate, features, target, 3, **arguments)
        *_, by_fold = (sign * scores[twin.best_iteration] for scores in twin.scores.values())
        assert row.best_iteration == twin.best_iteration
        assert row.mean_test_score == sign * twin.best_score
        assert [getattr(row, f"split{fold}_test_score") for fold in range(3)] == by_fold.tolist()
        assert row.std_test_score == pytest.approx(by_fold.std())
        for metric, scores in twin.scores.items():
            assert getattr(row, f"mean_{metric}") == scores[twin.best_iteration].mean()
    assert search.best_index_ == table.mean_test_score.argmax() == table.rank_test_score.argmin()
    assert search.best_score_ == table.mean_test_score.max()
    assert table.n_rounds.max() < LONG["n_estimators"]

    best = clone(estimator).set_params(**search.best_params_)
    assert search.best_estimator_.get_params() == best.get_params()
    twin = cv(best, features, target, 3, **arguments)
    assert fingerprint(search) == twin.estimator.booster_.fingerprint


def test_the_table_has_scikit_learns_columns():
    grid = [DEPTHS, {"monotone_constraints": [[0, 0, 1, 0], [0, 0, -1, 0]]}]
    options = SMALL | {"n_estimators": 1, "max_bin": 2}  # so that the last round is the best
    features = np.sign(X)  # Any rows then give the same cuts.
    ours = GBMSearchCV(GBMRegressor(**options), grid, KFold(3)).fit(features, y)
    theirs = GridSearchCV(
        GBMRegressor(**options), grid, cv=KFold(3), scoring="neg_root_mean_squared_error"
    ).fit(features, y)
    names = [name for name in theirs.cv_results_ if not name.endswith("_time")]
    tables = (pd.DataFrame(search.cv_results_)[names] for search in (ours, theirs))
    pd.testing.assert_frame_equal(*tables, check_dtype=False)


def test_a_hopeless_candidate_is_pruned_but_a_slow_learner_is_not():
    grid = [{"learning_rate": [0.5]}, {"max_depth": [1]}, {"learning_rate": [0.02]}]
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1000, 8))
    target = 3 * (features[:, :2] > -0.5).all(axis=1) + features[:, 2:].sum(axis=1) * 0.3
    estimator = GBMRegressor(**LONG | {"n_estimators": 600, "learning_rate": 0.1}, max_depth=2)
    search = GBMSearchCV(estimator, grid, folds=2).fit(features, target)
    assert search.cv_results_["pruned"].tolist() == [False, True, False]
    in_full = cv(clone(estimator).set_params(max_depth=1), features, target, 2)
    assert search.cv_results_["n_rounds"][1] < in_full.best_iteration
    assert -in_full.best_score < search.best_score_


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([-3, -2, -1], False),
        ([-3, -1, -2], True),
        ([-3, -2, -1.999], True),
        ([-3000, -2, -1.99], False),  # The range is large, but not the score.
        ([0.9990, 0.9994, 0.9998], False),  # And the other way round.
        ([0.99, 0.99, 0.99], False),
        ([-3, -2, np.nan], True),
        ([np.nan, np.nan, -1], False),
        ([-np.inf, -np.inf, -np.inf], False),
    ],
)
def test_convergence(scores, expected):
    assert has_converged(np.array(scores, float)) == expected


def test_a_candidate_is_hopeless_if_twice_its_last_gain_falls_short():
    scores = np.array([-9.0, -5.0, -4.0])
    assert [is_hopeless(scores, to_beat) for to_beat in (-np.inf, -2, -1.9)] == [False, False, True]


def note_round(seen, event):
    seen.append(event.round)


def test_the_users_early_stopping_and_callbacks_end_a_candidate():
    patient = GBMRegressor(**LONG, early_stopping_rounds=70)
    results = GBMSearchCV(patient, {}, 2).fit(X, y).cv_results_
    assert results["n_rounds"] == results["best_iteration"] + 71 and not results["pruned"]
    seen = []
    patient.set_params(callbacks=[partial(note_round, seen), lambda event: event.round == 24])
    assert GBMSearchCV(patient, {}, 2).fit(X, y).cv_results_["n_rounds"] == 25
    assert seen == list(range(25))


def test_a_search_resumes_from_its_checkpoints(tmp_path):
    seen, last = [], [None]

    def watch(event):
        seen.append(event.round)
        if len(seen) == last[0]:
            raise KeyboardInterrupt

    estimator = GBMRegressor(**LONG, callbacks=[watch])
    expected = GBMSearchCV(estimator, DEPTHS, 2).fit(X, y)
    n_rounds, search = len(seen), clone(expected).set_params(estimator__checkpoint_dir=tmp_path)
    seen.clear()
    last[0] = n_rounds - 5
    with pytest.raises(KeyboardInterrupt):
        search.fit(X, y)
    assert not hasattr(search, "cv_results_")
    assert fingerprint(search.fit(X, y)) == fingerprint(expected)
    assert len(seen) == n_rounds + 1  # Only the interrupted round is grown twice.


def test_the_data_is_binned_once_and_a_dataset_gives_the_same_search(monkeypatch):
    search, calls, bin_ = GBMSearchCV(GBMClassifier(**SMALL)), [], LocalHandle.__init__
    monkeypatch.setattr(LocalHandle, "__init__", lambda *given: calls.append(bin_(*given)))
    expected = fingerprint(search.fit(FRAME, LABELS, WEIGHT, groups=QID))
    assert len(calls) == 1
    with Dataset(FRAME, LABELS, WEIGHT) as data:
        assert fingerprint(search.fit(data, groups=QID)) == expected
        search.set_params(param_grid={"max_bin": [256, 16]}, estimator__callbacks=[pytest.fail])
        with pytest.raises(ValueError, match="max_bin is 16, but the Dataset"):
            search.fit(data)


@pytest.mark.gpu
def test_a_gpu_finds_the_same_model():
    estimator = GBMRegressor(n_estimators=21, learning_rate=0.5, subsample=0.8)
    on_cpu, on_gpu = (
        GBMSearchCV(estimator.set_params(device=device), {"max_depth": [1]}, 2).fit(X, y)
        for device in ("cpu", "cuda")
    )
    assert (fingerprint(on_gpu), on_gpu.best_score_) == (fingerprint(on_cpu), on_cpu.best_score_)


def test_all_candidates_get_the_same_folds_and_held_out_weights():
    grid = {"random_state": [1, 2], "class_weight": [{True: 9}, None]}
    results = GBMSearchCV(GBMClassifier(**SMALL), grid).fit(X, y > 1).cv_results_
    unweighted = -cv(GBMClassifier(**SMALL), X, y > 1).best_score
    assert results["mean_test_score"][2:].tolist() == [unweighted] * 2
    assert results["rank_test_score"].tolist() == [3, 3, 1, 1]


def test_a_generator_as_the_seed_gives_every_candidate_the_same_one():
    estimator = GBMRegressor(**LONG, random_state=np.random.default_rng(0))
    search = GBMSearchCV(estimator, {"max_depth": [2]}, 2).fit(X, y)
    twin = cv(clone(estimator).set_params(**search.best_params_), X, y, 2)
    assert fingerprint(search) == twin.estimator.booster_.fingerprint


# The built-in candidates.


def built_in(estimator):
    return [candidate.changes for candidate in list_candidates(estimator, None)]


@pytest.mark.parametrize(
    ("given", "also_kept"),
    [
        ({"n_estimators": 30, "learning_rate": 0.05, "subsample": 0.5}, []),
        ({"max_leaves": 8}, ["max_depth"]),
        ({"max_depth": 6, "colsample_bytree": 0.5}, ["colsample_bynode"]),
    ],
)
def test_built_in_candidates_keep_what_the_user_has_set(given, also_kept):
    changed = set().union(*built_in(GBMRegressor(**given)))
    assert changed == set().union(*built_in(GBMRegressor())) - {*given, *also_kept}


def test_no_built_in_candidate_is_tried_twice():
    values = {"max_depth": 2, "n_estimators": 5}
    everything = {name: values.get(name, 0.25) for name in set().union(*built_in(GBMRegressor()))}
    assert built_in(GBMRegressor(**everything)) == [{}]


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (GBMRegressor(), y),
        (GBMRegressor(objective="poisson"), np.floor(np.exp(y / 3))),
        (GBMClassifier(), y > np.quantile(y, 0.95)),
    ],
    ids=["squared_error", "poisson", "rare class"],
)
def test_built_in_candidates_beat_the_defaults(estimator, target):
    estimator = clone(estimator).set_params(device="cpu", n_jobs=1)
    search = GBMSearchCV(estimator, folds=3).fit(X, target)
    (of_defaults,) = cv(estimator, X, target, 3).scores.values()
    assert -search.best_score_ < of_defaults[-1].mean()


@pytest.mark.parametrize(("n_rows", "depths"), [(49_999, [6, 3]), (50_000, [6, 3, 10])])
def test_only_a_large_table_tries_deep_trees(n_rows, depths):
    features = np.arange(n_rows)[:, None] % 7
    search = GBMSearchCV(GBMRegressor(**SMALL | {"n_estimators": 1}), folds=2)
    assert search.fit(features, features[:, 0]).cv_results_["param_max_depth"].tolist() == depths


def test_built_in_candidates_learn_from_a_tiny_table():
    features, labels = [[0], [1]] * 10, ["no", "yes"] * 10
    search = GBMSearchCV(GBMClassifier(device="cpu", n_jobs=1), folds=2).fit(features, labels)
    assert search.predict([[0], [1]]).tolist() == ["no", "yes"]


# Errors, warnings and progress.


@pytest.mark.parametrize(
    ("grid", "error", "message"),
    [
        ({"max_depth": [3, 0]}, ValueError, r"max_depth(?s:.*)candidate {'max_depth': 0}"),
        ({"num_leaves": [3]}, ValueError, "use max_leaves"),
        ({"max_depth": 3}, TypeError, "needs to be a list"),
        ({"max_depth": []}, ValueError, "non-empty"),
        ([], ValueError, "no candidate"),
        ({"objective": ["squared_error", "huber"]}, ValueError, r"\['rmse'\] and \['huber'\]"),
        ({"objective": [Quantile(0.1), Quantile(0.9)]}, ValueError, "cannot be compared"),
        ({"eval_metric": ["rmse", "mae"]}, ValueError, "cannot be compared"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(grid, error, message, no_binning):
    with pytest.raises(error, match=message):
        GBMSearchCV(GBMRegressor(), grid).fit(X, y)


def test_bad_arguments_are_refused_before_any_work(no_binning):
    with pytest.raises(TypeError, match="must be one of gpugbm's"):
        GBMSearchCV(make_pipeline(GBMRegressor())).fit(X, y)
    with pytest.raises(ValueError, match="qid"):
        GBMSearchCV(GBMRanker()).fit(X, y > 0)
    with pytest.raises(ValueError, match="qid"):
        GBMSearchCV(GBMRegressor()).fit(X, y, qid=QID)
    with pytest.raises(ValueError, match="folds"):
        GBMSearchCV(GBMRegressor(), folds=1).fit(X, y)
    with pytest.raises(TypeError, match="no parameter 'eval_set'"):
        GBMSearchCV(GBMRegressor()).fit(X, y, eval_set=[(X, y)])


@pytest.mark.parametrize("metric", ["mae", "quantile", Metric(lambda a, b: abs(a - b).mean())])
def test_objectives_are_compared_by_one_metric(metric):
    grid = {"objective": [squared_error, "squared_error", "absolute_error", "quantile"]}
    search = GBMSearchCV(GBMRegressor(**SMALL, eval_metric=metric), grid, 2).fit(X, y)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()


def test_a_custom_objective_without_a_metric_is_warned_of():
    with pytest.warns(UserWarning, match="judges by 'rmse'"):
        GBMSearchCV(GBMRegressor(**SMALL, objective=squared_error), DEPTHS, 2).fit(X, y)


def test_a_candidate_without_a_score_ranks_last():
    metric = Metric(lambda _, predicted: predicted.std() if np.ptp(predicted) else np.nan)
    search = GBMSearchCV(GBMRegressor(**SMALL, eval_metric=metric), {"min_split_loss": [1e9, 0]})
    assert search.fit(X, y).cv_results_["rank_test_score"].tolist() == [2, 1]
    with pytest.raises(ValueError, match="none has a finite"):
        search.set_params(param_grid={"min_split_loss": [1e9]}).fit(X, y)


def test_only_the_winner_warns_and_only_once():
    estimator = GBMRegressor(**SMALL | {"n_estimators": 50})
    with warnings.catch_warnings(action="error"):
        GBMSearchCV(estimator, {"min_split_loss": [1e9, 0]}, 2).fit(X, y)
    with pytest.warns(UserWarning, match="ruled out by min_split_loss") as caught:
        GBMSearchCV(estimator, {"min_split_loss": [1e9, 1e8]}, 2).fit(X, y)
    assert [one.filename for one in caught] == [__file__]


def test_one_bar_shows_the_whole_search(capsys, caplog):
    search = GBMSearchCV(GBMRegressor(**LONG, verbose=True), DEPTHS, 2).fit(X, y)
    (line,) = capsys.readouterr().err.rstrip("\n").split("\n")
    assert "2/2" in line and f"round {search.cv_results_['n_rounds'][-1]}, rmse" in line
    with caplog.at_level(logging.INFO, "gpugbm"):
        search.set_params(estimator__verbose=False).fit(X, y)
    assert "{'max_depth': 3} ended after" in caplog.text and not capsys.readouterr().err


# As a scikit-learn estimator.

TINY = SMALL | {"n_estimators": 5, "learning_rate": 0.5}
UNMET = dict.fromkeys(EXEMPT, "A repeated row is held out by several folds.")


@parametrize_with_checks(
    [GBMSearchCV(kind(**TINY), {"max_depth": [3]}, 2) for kind in (GBMRegressor, GBMClassifier)],
    expected_failed_checks=lambda _: UNMET,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_methods_and_attributes_are_those_of_the_best_estimator():
    search = GBMSearchCV(GBMClassifier(**SMALL), DEPTHS)
    with pytest.raises(NotFittedError):
        search.predict(FRAME)
    best = search.fit(FRAME, LABELS).best_estimator_
    search = pickle.loads(pickle.dumps(search))
    assert not hasattr(search.estimator, "booster_")
    for name in ("predict", "predict_proba", "decision_function", "predict_contributions", "apply"):
        ours, theirs = (getattr(one, name)(FRAME, iteration_range=(0, 5)) for one in (search, best))
        np.testing.assert_array_equal(ours, theirs)
    assert search.score(FRAME, LABELS, WEIGHT) == best.score(FRAME, LABELS, WEIGHT)
    assert search.classes_.tolist() == ["high", "low", "middle"]
    assert (search.n_features_in_, search.feature_names_in_.tolist()) == (5, list("abcde"))
    assert is_classifier(search)

    regression = GBMSearchCV(GBMRegressor(**SMALL), DEPTHS).fit(X, y)
    assert is_regressor(regression)
    assert not any(hasattr(regression, name) for name in ("predict_proba", "classes_"))
    ranking = GBMSearchCV(GBMRanker(**SMALL), DEPTHS).fit(X, y > 0, qid=QID)
    assert ranking.score(X, y > 0, qid=QID) == ranking.best_estimator_.score(X, y > 0, qid=QID)


def test_a_search_is_cross_validated_inside_a_pipeline():
    search = GBMSearchCV(GBMClassifier(**SMALL), DEPTHS, 2)
    scores = cross_val_score(make_pipeline(StandardScaler(), search), X, y > 0, scoring="roc_auc")
    assert scores.min() > 0.7


def test_metadata_routing_passes_groups_and_margins():
    search, params = GBMSearchCV(GBMRegressor(**SMALL), DEPTHS, 2), {"groups": QID}
    params["base_margin"] = X[:, 2]
    with sklearn.config_context(enable_metadata_routing=True):
        outer = cross_validate(search, X, y, cv=GroupKFold(2), params=params, return_estimator=True)
    rows, _ = next(GroupKFold(2).split(X, y, QID))
    search.fit(X[rows], y[rows], groups=QID[rows], base_margin=X[rows, 2])
    assert fingerprint(outer["estimator"][0]) == fingerprint(search)


def test_a_losing_candidates_warning_about_the_cluster_is_not_hidden(monkeypatch):
    train, texts = LocalHandle.train, ["The fit goes on: it lost a worker"]

    def lose_a_worker_once(*arguments):
        while texts:
            warn(texts.pop())
        return train(*arguments)

    monkeypatch.setattr(LocalHandle, "train", lose_a_worker_once)
    search = GBMSearchCV(GBMRegressor(n_estimators=3), {"min_split_loss": [1e9, 0]}, folds=2)
    with pytest.warns(UserWarning) as caught:
        search.fit([[0], [1]] * 10, [0, 8] * 10)
    assert [str(one.message) for one in caught] == ["The fit goes on: it lost a worker"]
