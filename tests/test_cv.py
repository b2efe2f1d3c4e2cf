"""Cross-validation, against plain fits of each fold's rows and against scikit-learn."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    RepeatedKFold,
    StratifiedKFold,
    TimeSeriesSplit,
)
from sklearn.pipeline import make_pipeline
from sklearn.utils.class_weight import compute_sample_weight

from gpugbm import Booster, Dataset, EvalSet, GBMClassifier, GBMRanker, GBMRegressor, Metric, cv
from gpugbm.data.partition import Partition
from gpugbm.fold_plan import DealFolds, FoldPlan, NumberedFolds
from gpugbm.model.fold_models import unstack
from gpugbm.objectives.registry import OBJECTIVES
from tests.matrix import FEATURES, N_ROWS, lopsided
from tests.training import deal, train_on_ranks

ESTIMATORS = {"regression": GBMRegressor, "classification": GBMClassifier, "ranking": GBMRanker}
FOLDED = [name for name in FEATURES if "validation_fraction" not in FEATURES[name].params]
SMALL = {"n_estimators": 8, "max_depth": 3, "device": "cpu"}
OVERFITS = SMALL | {"n_estimators": 200, "learning_rate": 0.5, "early_stopping_rounds": 3}


def make_rows(n_rows=600):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 4))
    return X, X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(size=n_rows)


X, y = make_rows()
LABELS = np.array(["low", "middle", "high"])[np.digitize(y, [0, 2])]


def fingerprint(result):
    return result.estimator.booster_.fingerprint


def assert_same(one, other):
    assert fingerprint(one) == fingerprint(other) and one.best_iteration == other.best_iteration
    np.testing.assert_equal(one.scores, other.scores)
    np.testing.assert_array_equal(one.predictions, other.predictions)
    np.testing.assert_array_equal(one.folds, other.folds)


def grow_folds(name, parts, rule, devices="cpu", n_jobs=1):
    """Each fold's booster with all of its rounds, and the history."""
    feature = FEATURES[name]
    params = {"task": feature.task, **feature.all_params()}
    plan = FoldPlan(rule, params.get("class_weight"))
    progress = train_on_ranks(parts, devices, n_jobs, plan, **params)
    models = unstack(progress.model, progress.n_folds)
    return [Booster(model.with_trees(model.trees, None)) for model in models], progress.history


def with_shared_cuts(name):
    """Data of few values, and fold numbers under which every fold trains on every value.

    A plain fit on one fold's training rows then has the cuts that the folds share.
    """
    data, rng = FEATURES[name].data(), np.random.default_rng(1)
    data["X"] = np.round(data["X"].clip(-50, 60) * 2) / 2
    numbers = rng.integers(0, 3, N_ROWS)
    kept = np.flatnonzero(data.get("sample_weight", np.ones(N_ROWS)))
    for column in data["X"][kept].T:
        numbers[kept[np.unique(column, return_index=True)[1]]] = -1
    return data, numbers


# A plain fit would number its rows anew, and so draw others.
@pytest.mark.parametrize("name", [one for one in FOLDED if "subsample" not in FEATURES[one].params])
def test_a_fold_is_a_fit_on_its_training_rows(name):
    feature, (data, numbers) = FEATURES[name], with_shared_cuts(name)
    boosters, history = grow_folds(name, [[Partition(**data)]], NumberedFolds(numbers))
    for fold, booster in enumerate(boosters):
        train, test = (
            {field: values[rows] for field, values in data.items()}
            for rows in (numbers != fold, numbers == fold)
        )
        if "class_weight" in feature.params:
            weight = test["sample_weight"]
            test["sample_weight"] = weight / np.bincount(test["y"], weight)[test["y"]]
        twin = ESTIMATORS[feature.task](**feature.all_params(), device="cpu", random_state=fold)
        twin.fit(**train, eval_set=[EvalSet(**test)])
        assert booster.fingerprint == twin.booster_.fingerprint
        assert booster.trees_to_dataframe().equals(twin.booster_.trees_to_dataframe())
        for metric, values in twin.evals_result_["validation_0"].items():
            # Balanced weights are computed in another order here.
            assert history[f"fold_{fold}"][metric] == pytest.approx(values, rel=1e-12)


@pytest.mark.parametrize("name", FOLDED)
def test_held_out_labels_change_nothing_in_their_fold(name):
    data, numbers = FEATURES[name].data(), np.random.default_rng(1).integers(0, 3, N_ROWS)
    changed, is_held_out = data["y"].copy(), numbers == 1
    is_unbounded = FEATURES[name].task == "regression" and FEATURES[name].target != "share"
    changed[is_held_out] = 1e4 if is_unbounded else changed.max()
    before, after = (
        grow_folds(name, [[Partition(**data | {"y": labels})]], NumberedFolds(numbers))[0]
        for labels in (data["y"], changed)
    )
    assert before[1].trees_to_dataframe().equals(after[1].trees_to_dataframe())
    are_same = [
        one.fingerprint == other.fingerprint for one, other in zip(before, after, strict=True)
    ]
    assert are_same == [False, True, False]


def test_that_proof_covers_every_objective():
    used = {FEATURES[name].all_params()["objective"] for name in FOLDED}
    names = {one if isinstance(one, str) else type(one).__name__.lower() for one in used}
    assert {objective.name for objective in OBJECTIVES} <= names


@pytest.mark.parametrize("class_weight", ["balanced", {"low": 0.1, "high": 30.0}])
def test_held_out_labels_do_not_move_the_cuts(class_weight):
    estimator = GBMClassifier(**SMALL, max_bin=8, class_weight=class_weight)
    numbers = np.where(np.arange(len(X)) % 3, -1, 0)
    changed = np.where(numbers == 0, "high", LABELS)
    before, after = (
        cv(estimator.set_params(n_estimators=1), X, labels, numbers) for labels in (LABELS, changed)
    )
    assert fingerprint(before) == fingerprint(after) and before.best_score != after.best_score


def test_a_custom_objective_sees_only_training_rows():
    seen = []

    def objective(y_true, raw):
        seen.append(y_true)
        return lopsided(y_true, raw)

    result = cv(GBMRegressor(n_estimators=1, objective=objective, eval_metric="rmse"), X, y, 3)
    np.testing.assert_equal(seen, [y[result.folds != fold] for fold in range(3)])


def assert_same_folds(name, parts, devices, n_jobs=1):
    rule, data = DealFolds(3, 7), FEATURES[name].data()
    expected, history = grow_folds(name, [[Partition(**data)]], rule)
    found, found_history = grow_folds(name, parts, rule, devices, n_jobs)
    assert found_history == history
    for one, other in zip(found, expected, strict=True):
        assert one.fingerprint == other.fingerprint
        assert one.trees_to_dataframe().equals(other.trees_to_dataframe())


@pytest.mark.parametrize("name", FOLDED)
def test_any_ranks_and_threads_give_the_same_folds(name):
    parts = deal(FEATURES[name].data(), [1, 100, 0, 2200, 99], 2)
    assert_same_folds(name, [parts[0][::-1], [], parts[1]], "cpu", 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["binary with margin", "class weights", "quantile", "ranking", "counts of targets"]
)
def test_a_gpu_beside_a_cpu_and_an_idle_gpu_gives_the_same_folds(name):
    parts = deal(FEATURES[name].data(), [1, 700, 0, 1200, 499], 2)
    assert_same_folds(name, [*parts, []], ["cuda", "cpu", "cuda"])


@pytest.mark.gpu
def test_a_gpu_gives_the_same_result():
    import cupy

    data = {"X": X, "y": y > 0, "groups": np.arange(len(y)) // 7, "sample_weight": y > -2}
    estimator = GBMClassifier(**OVERFITS, subsample=0.7).set_params(learning_rate=0.9)
    expected = cv(estimator, **data, folds=2)
    on_gpu = {name: cupy.asarray(values) for name, values in data.items()}
    assert_same(cv(estimator.set_params(device="cuda"), **on_gpu, folds=2), expected)


@pytest.mark.parametrize("settings", [SMALL, OVERFITS], ids=["last round", "stopped"])
def test_scores_predictions_and_the_best_round_agree(settings):
    weight = np.arange(len(y)) % 4
    estimator = GBMRegressor(**settings, eval_metric=["mae", "rmse"])
    result = cv(estimator, X, y, sample_weight=weight)
    assert not hasattr(estimator, "booster_") and list(result.scores) == ["mae", "rmse"]
    means, best = result.scores["rmse"].mean(axis=1), result.best_iteration
    assert best == means.argmin() and result.best_score == pytest.approx(means.min())
    assert len(means) == best + 1 + settings.get("early_stopping_rounds", 0)
    for fold, score in enumerate(result.scores["rmse"][best]):
        rows = result.folds == fold
        expected = root_mean_squared_error(
            y[rows], result.predictions[rows], sample_weight=weight[rows]
        )
        assert score == pytest.approx(expected)
    np.testing.assert_array_equal(np.isnan(result.predictions), weight == 0)
    np.testing.assert_array_equal(result.folds == -1, weight == 0)


@pytest.mark.parametrize("labels", [LABELS, y > 0], ids=["three classes", "two"])
def test_a_classifier_predicts_probabilities(labels):
    result = cv(GBMClassifier(**OVERFITS, eval_metric=["log_loss", "roc_auc"]), X, labels)
    assert result.best_iteration == result.scores["roc_auc"].mean(axis=1).argmax()
    truth, predicted = labels[result.folds == 2], result.predictions[result.folds == 2]
    assert predicted.shape[1] == len(result.estimator.classes_)
    found = [values[result.best_iteration, 2] for values in result.scores.values()]
    auc = roc_auc_score(
        truth, predicted[:, 1] if labels.dtype == bool else predicted, multi_class="ovr"
    )
    assert found == pytest.approx([log_loss(truth, predicted), auc])


@pytest.mark.parametrize("name", ["regression", "multiclass", "poisson with exposure", "ranking"])
def test_the_estimator_is_the_mean_of_the_folds_and_an_ordinary_model(name, tmp_path):
    feature, data = FEATURES[name], FEATURES[name].data()
    result = cv(ESTIMATORS[feature.task](**feature.all_params(), random_state=7), **data, folds=3)
    folds, _ = grow_folds(name, [[Partition(**data)]], DealFolds(3, 7))
    options = {"base_margin": data.get("base_margin"), "raw": True}
    rounds = (0, result.best_iteration + 1)
    scores = [fold.predict(data["X"], **options, iteration_range=rounds) for fold in folds]
    booster = result.estimator.booster_
    np.testing.assert_allclose(
        booster.predict(data["X"], **options), np.mean(scores, 0), atol=1e-12
    )
    shap = booster.predict_contributions(
        data["X"][:9], base_margin=np.zeros(9) if feature.margin else None
    )
    margin = data["base_margin"][:9] if feature.margin else 0
    np.testing.assert_allclose(shap.sum(-1) + margin, np.mean(scores, 0)[:9], atol=1e-9)
    booster.save(tmp_path / "mean.json")
    assert Booster.load(tmp_path / "mean.json").fingerprint == booster.fingerprint
    assert_same(pickle.loads(pickle.dumps(result)), result)


def test_a_dataset_and_any_container_give_the_same_result():
    groups, estimator = np.arange(len(y)) // 7, GBMClassifier(**OVERFITS, class_weight="balanced")
    weight = np.arange(len(y)) % 5
    for folds, of_rows in [(4, groups), (groups % 3, None), (GroupKFold(3), groups)]:
        expected = cv(estimator, X, LABELS, folds, of_rows, sample_weight=weight)
        with Dataset(X, LABELS, weight) as dataset:
            assert_same(cv(estimator, dataset, folds=folds, groups=of_rows), expected)
        column = pd.Series(folds, dtype=float) if of_rows is None else folds
        sparse, labels = scipy.sparse.csr_array(X), pd.Series(LABELS, dtype="category")
        assert_same(cv(estimator, sparse, labels, column, of_rows, sample_weight=weight), expected)


def test_rows_of_weight_zero_are_as_if_absent():
    is_kept = np.arange(len(y)) % 3 > 0
    estimator = GBMRegressor(**SMALL)
    weighted = cv(estimator, X, np.where(is_kept, y, np.nan), sample_weight=is_kept)
    plain = cv(estimator, X[is_kept], y[is_kept])
    assert fingerprint(weighted) == fingerprint(plain)
    np.testing.assert_array_equal(weighted.predictions[is_kept], plain.predictions)


@pytest.mark.parametrize("seed", range(8))
def test_each_fold_gets_its_share_of_each_class(seed):
    rng = np.random.default_rng(seed)
    n_folds, labels = rng.integers(2, 9), np.repeat(np.arange(5), rng.integers(2, 40, 5))
    estimator = GBMClassifier(n_estimators=1, random_state=seed, min_child_weight=0)
    folds = cv(estimator, labels[:, None], labels, n_folds).folds
    counts = pd.crosstab(labels, folds).to_numpy()
    assert counts.shape == (5, n_folds)
    assert np.ptp(counts, axis=1).max() <= 1 and np.ptp(counts.sum(axis=0)) <= 1


def test_folds_are_random_and_follow_the_seed():
    one, other = (
        cv(GBMRegressor(n_estimators=1, random_state=seed), X, y).folds for seed in (0, 1)
    )
    # By chance, a fifth agree, with a standard error of 0.016.
    for pair in [(one, other), (one, other[np.arange(len(y)) ^ 1]), (one[1:], one[:-1])]:
        assert 0.13 < np.mean(np.equal(*pair)) < 0.27


@pytest.mark.parametrize("seed", range(4))
def test_groups_stay_whole_and_spread_the_rare_class(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(60), rng.integers(1, 20, 60))[: len(y)]
    labels = np.isin(groups, rng.choice(40, 4, replace=False)) & (np.diff(groups, prepend=-1) > 0)
    order = rng.permutation(len(groups))
    names, labels = np.char.add("shop ", groups.astype(str))[order], labels[order]
    estimator = GBMClassifier(n_estimators=1, min_child_weight=0, random_state=seed)
    folds = cv(estimator, X[: len(groups)], labels, 4, names).folds
    assert pd.Series(folds).groupby(names).nunique().max() == 1
    assert sorted(folds[labels]) == [0, 1, 2, 3]
    assert np.ptp(np.bincount(folds)) < 40  # twice the largest group


def test_groups_of_any_sizes_give_even_folds_that_follow_the_seed():
    def folds_of(sizes, seed):
        groups = np.repeat(np.arange(len(sizes)), sizes)
        return cv(GBMRegressor(n_estimators=1, random_state=seed), X, y, 3, groups).folds

    sizes = np.bincount(folds_of([300, 100, 60, 40, 30, 20, 20, 10, 10, 10], 0))
    assert sorted(sizes) == [150, 150, 300]
    assert (folds_of(np.arange(33, 48), 0) != folds_of(np.arange(33, 48), 1)).any()


@pytest.mark.parametrize("name", ["groups", "folds"])
def test_a_column_beside_a_dataset_must_have_its_order(name):
    frame = pd.DataFrame(X, index=np.random.default_rng(0).permutation(len(y)))
    column = pd.Series(np.arange(len(y)) % 7, frame.index)
    with Dataset(frame, y) as dataset:
        cv(GBMRegressor(n_estimators=1), dataset, **{name: column})
        with pytest.raises(ValueError, match=f"index of {name} has the labels of X's index in"):
            cv(GBMRegressor(n_estimators=1), dataset, **{name: column.sort_index()})


@pytest.mark.parametrize("how", [{"folds": KFold(2)}, {"groups": np.arange(len(y)) // 9}])
def test_folds_that_divide_a_query_warn(how):
    with pytest.warns(UserWarning, match="some rows of a query"):
        cv(GBMRanker(n_estimators=1), X, y > 0, qid=np.arange(len(y)) % 41, **how)


@pytest.mark.filterwarnings("error")
def test_a_rankers_queries_stay_whole():
    qid = np.arange(len(y)) % 41
    result = cv(GBMRanker(**SMALL), X, np.digitize(y, [0, 1]), qid=qid)
    assert pd.Series(result.folds).groupby(qid).nunique().max() == 1
    assert result.best_iteration == result.scores["ndcg"].mean(axis=1).argmax()
    assert_same(cv(GBMRanker(**SMALL), X, np.digitize(y, [0, 1]), result.folds, qid=qid), result)


def test_the_only_row_of_a_class_always_trains():
    labels = np.append("alone", LABELS[1:])
    with pytest.warns(UserWarning, match=r"Every fold trains on 1 row\(s\)"):
        result = cv(GBMClassifier(**SMALL), X, labels)
    assert np.flatnonzero(result.folds == -1).tolist() == [0]
    assert np.isnan(result.predictions).any(axis=1).sum() == 1


@pytest.mark.parametrize(
    "splitter", [TimeSeriesSplit(3, gap=20), RepeatedKFold(n_splits=2, n_repeats=2, random_state=0)]
)
def test_a_splitter_is_followed(splitter):
    few_values, estimator = np.sign(X), GBMRegressor(**OVERFITS)
    result = cv(estimator, few_values, y, splitter)
    twin = GBMRegressor(**SMALL).set_params(
        n_estimators=result.best_iteration + 1, learning_rate=0.5
    )
    by_fold = pd.DataFrame(
        pd.Series(twin.fit(few_values[train], y[train]).predict(few_values[test]), test)
        for train, test in splitter.split(X)
    )
    np.testing.assert_allclose(
        result.predictions, by_fold.mean().reindex(range(len(y))), atol=1e-12
    )
    assert_same(cv(estimator, few_values, y, list(splitter.split(X))), result)
    assert_same(cv(estimator, few_values, y, splitter.split(X)), result)


def test_a_splitter_is_given_the_users_frame_and_labels():
    class ByYear(StratifiedKFold):
        def split(self, X, y, groups):
            assert set(y) == set(LABELS)
            yield (X["year"] < 2020).to_numpy(), (X["year"] == 2020).to_numpy()

    frame = pd.DataFrame({"x": X[:, 2], "year": 2018 + np.arange(len(y)) % 4})
    result = cv(GBMClassifier(**SMALL), frame, LABELS, ByYear())
    np.testing.assert_array_equal(result.folds == 0, frame["year"] == 2020)


def test_fold_numbers_need_not_start_at_zero():
    years = np.resize([2021, -1, 2019], len(y))
    result = cv(GBMRegressor(**SMALL), X, y, years)
    np.testing.assert_array_equal(result.folds, np.resize([1, -1, 0], len(y)))


def test_class_weights_apply_to_the_held_out_rows():
    result = cv(GBMClassifier(**SMALL, class_weight={"high": 5.0}), X, LABELS)
    truth, predicted = LABELS[result.folds == 0], result.predictions[result.folds == 0]
    weight = compute_sample_weight({"high": 5.0, "low": 1.0, "middle": 1.0}, truth)
    expected = log_loss(truth, predicted, sample_weight=weight)
    assert result.scores["log_loss"][result.best_iteration, 0] == pytest.approx(expected)


class Interrupts:
    """Fails in one round, once. It also keeps the rounds that it sees."""

    def __init__(self, round_):
        self.round, self.seen = round_, []

    def __call__(self, event):
        self.seen.append(event.round)
        if self.seen.count(self.round) == 1 and event.round == self.round:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    "params", [{}, {"objective": lopsided, "eval_metric": Metric(root_mean_squared_error)}]
)
def test_a_checkpoint_resumes_only_the_same_folds(params, tmp_path):
    callback = Interrupts(4)
    estimator = GBMRegressor(**SMALL, **params, checkpoint_dir=tmp_path, callbacks=[callback])
    with pytest.raises(KeyboardInterrupt):
        cv(estimator, X, y, 3)
    assert Booster.load(tmp_path).n_rounds == 4 * 3
    assert_same(cv(estimator, X, y, 3), cv(GBMRegressor(**SMALL, **params), X, y, 3))
    assert callback.seen == [0, 1, 2, 3, 4, 4, 5, 6, 7]
    cv(estimator, X, y, KFold(3))
    assert callback.seen[9:] == list(range(8))


def test_callbacks_see_the_mean_and_can_stop_the_folds():
    events = []

    def callback(event):
        events.append(event)
        return event.round == 2

    result = cv(GBMRegressor(**SMALL, callbacks=[callback]), X, y, 2)
    assert len(result.scores["rmse"]) == 3
    assert list(events[2].metrics) == ["fold_0", "fold_1", "held_out"]
    assert events[2].booster.fingerprint == fingerprint(result)


def test_a_fit_that_learns_nothing_warns():
    with pytest.warns(
        UserWarning, match="min_child_weight=1000 in hessians, of which all rows have 480"
    ):
        cv(GBMRegressor(**SMALL, min_child_weight=1000), X, y)


def test_five_folds_take_under_half_as_much_memory_again_as_one_fit():
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(300_000, 28)).astype(np.float32)
    labels, estimator = wide[:, 0] > rng.normal(size=len(wide)), GBMClassifier(**SMALL, n_jobs=1)

    def peak(function, n_rows):
        tracemalloc.start()
        try:
            function(wide[:n_rows], labels[:n_rows])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(lambda *data: cv(estimator.set_params(n_estimators=2), *data), 1000)  # loads the kernels
    of_folds, of_one = peak(lambda *data: cv(estimator, *data), None), peak(estimator.fit, None)
    assert of_folds + wide.nbytes < 1.5 * (of_one + wide.nbytes)
    # Four more raw scores take 32, and the rest is for the held-out rows and their metric.
    assert (of_folds - of_one) / len(wide) < 64


EVERY = np.arange(len(y))
REFUSED = {
    "from 2 to 256, not 1": {"folds": 1},
    "must be an integer, not 0.2": {"folds": 0.2},
    "must be a number, each row's fold": {"folds": None},
    "not 'year'": {"folds": "year"},
    "not <class": {"folds": KFold},
    "600 folds are more than the limit": {"folds": EVERY},
    "folds holds 0.5": {"folds": EVERY / 2},
    "holds no row out": {"folds": np.full(len(y), -1)},
    "Fold 0 has no row of nonzero weight to train on": {"folds": np.zeros(len(y))},
    "to hold out": {"folds": KFold(2), "sample_weight": EVERY > 400},
    "but folds has 10": {"folds": EVERY[:10]},
    "groups has no use": {"folds": EVERY % 2, "groups": EVERY},
    "5 folds need at least as many groups to hold out, but there are 3": {"groups": EVERY % 3},
    "as many rows": {"X": X[:3], "y": y[:3]},
    "groups is missing or NaN": {"groups": np.where(EVERY, EVERY, np.nan)},
    "lists a row twice": {"folds": [(EVERY, EVERY[:5])]},
    "must list positions": {"folds": [(EVERY[5:], [600])]},
    "Put it in a list": {"folds": (EVERY[5:], EVERY[:5])},
    "folds holds -2": {"folds": pd.DataFrame({"split": EVERY % 3 - 2})},
    "use fewer folds": {"estimator": GBMClassifier(eval_metric="auc"), "y": EVERY < 4},
    "has no split": {"folds": iter([])},
    "requires y": {"y": None},
    "only a ranker can use": {"qid": EVERY},
    "needs each row's query": {"estimator": GBMRanker()},
    "must be one of gpugbm's": {"estimator": make_pipeline(GBMRegressor())},
    "max_depth must be": {"estimator": GBMRegressor(max_depth=-1)},
    "no training row of the class 'high'": {
        "estimator": GBMClassifier(),
        "y": np.sort(LABELS),
        "folds": KFold(3),
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused(message):
    with warnings.catch_warnings(action="error"), pytest.raises((TypeError, ValueError)) as raised:
        cv(**{"estimator": GBMRegressor(), "X": X, "y": y} | REFUSED[message])
    assert message in str(raised.value)


def test_a_dataset_refuses_what_contradicts_it():
    with Dataset(X, y, max_bin=64) as dataset:
        with pytest.raises(ValueError, match="max_bin"):
            cv(GBMRegressor(), dataset)
        with pytest.raises(ValueError, match="The Dataset has 600 rows, but groups has 10"):
            cv(GBMRegressor(max_bin=64), dataset, groups=EVERY[:10])
        assert cv(GBMRegressor(**SMALL, max_bin=64), dataset).best_iteration == 7


def test_earlier_folds_are_waited_for_before_the_users_objective_runs(monkeypatch):
    """On a GPU that call waits for the device too, but in a way that notices no silent peer."""
    calls, rows = [], np.arange(40.0)
    monkeypatch.setattr(
        "gpugbm.training.round_grower.wait_for_device", lambda *_: calls.append("wait")
    )

    def objective(y, raw):
        calls.append("objective")
        return raw - y, np.ones_like(y)

    cv(GBMRegressor(objective=objective, n_estimators=1, device="cpu"), rows[:, None], rows, 3)
    assert calls[:5] == ["objective", "wait", "objective", "wait", "objective"]


@pytest.mark.filterwarnings("error")
def test_an_iterator_of_columns_is_not_taken_for_used_up():
    rows = np.arange(40.0)[:, None] % 4
    model = GBMRegressor(n_estimators=2, categorical_features=iter([0]))
    assert cv(model, rows, rows[:, 0]).estimator.booster_.columns[0].categories == (0, 1, 2, 3)
