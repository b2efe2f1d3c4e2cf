"""Users' objectives and metrics: base scores, outputs of their own, and queries."""

import pickle
from functools import partial, wraps

import numpy as np
import pytest
import xgboost
from scipy.stats import norm

from gpugbm import (
    Booster,
    Dataset,
    EvalSet,
    GBMClassifier,
    GBMRanker,
    GBMRegressor,
    GBMSearchCV,
    Metric,
    cv,
)
from gpugbm_kernels.device import to_host
from tests.matrix import adjacent_pairs
from tests.training import deal, fit, fit_on_ranks

N = 900
rng = np.random.default_rng(0)
X, X_valid = rng.integers(0, 8, (2, N, 3)).astype(float)  # Few values, so that XGBoost cuts alike.
y, y_valid = (rng.normal(50 + rows[:, 0], 1 + rows[:, 1] / 2) for rows in (X, X_valid))
WEIGHT, QID = rng.integers(0, 4, N), rng.integers(-20, 20, N)
RELEVANCE = np.digitize(y, [52, 55, 58])
SMALL = {"n_estimators": 5, "max_depth": 3, "device": "cpu"}


def starting_at(base_score, function):
    started = partial(function)
    started.gpugbm_base_score = base_score
    return started


def squared(y_true, raw):
    return raw - y_true, np.ones_like(raw)


def logistic(y_true, raw):
    chance = 1 / (1 + np.exp(-raw))
    return chance - y_true, chance * (1 - chance)


def normal(y_true, raw):
    """A mean and the log of a scale, with the expected hessians."""
    error, precision = raw[:, 0] - y_true, np.exp(-2 * raw[:, 1])
    gradient = np.stack([error * precision, 1 - error**2 * precision], axis=1)
    return gradient, np.stack([precision, np.full_like(error, 2)], axis=1)


normal.gpugbm_base_score = [53.0, 1.5]


def normal_loss(y_true, y_pred, sample_weight=None):
    each = -norm.logpdf(y_true, y_pred[:, 0], np.exp(y_pred[:, 1]))
    return np.average(each, weights=sample_weight)


def fingerprint(model):
    return model.booster_.fingerprint


def test_from_the_same_base_score_a_function_gives_the_built_in_model():
    built_in = GBMRegressor(**SMALL).fit(X, y, WEIGHT)
    objective = starting_at(built_in.booster_._model.base_score.item(), squared)
    for function in (objective, partial(objective)):
        custom = GBMRegressor(objective=function, **SMALL).fit(X, y, WEIGHT)
        assert fingerprint(custom) == fingerprint(built_in)

    labels = y > 56
    objective = starting_at(np.log(labels.mean() / (1 - labels.mean())), logistic)
    np.testing.assert_allclose(
        GBMClassifier(objective=objective, **SMALL).fit(X, labels).predict_proba(X),
        GBMClassifier(**SMALL).fit(X, labels).predict_proba(X),
        rtol=1e-5,
    )


def test_one_number_serves_every_target():
    model = GBMRegressor(objective=starting_at(50, squared), **SMALL).fit(X, np.c_[y, y + 1])
    assert model.predict(X[:1], iteration_range=(0, 1)).round(-1).tolist() == [[50, 50]]


def test_a_mean_and_a_scale_are_xgboosts_and_survive_a_file(tmp_path):
    model = GBMRegressor(objective=normal, **SMALL).fit(X, y)
    start = np.tile(normal.gpugbm_base_score, (N, 1))
    theirs = xgboost.train(
        {"eta": 0.1, "max_depth": 3, "nthread": 1},
        xgboost.DMatrix(X, np.c_[y, y], base_margin=start),
        num_boost_round=5,
        obj=lambda raw, _: normal(y, raw),
    )
    expected = theirs.predict(xgboost.DMatrix(X, base_margin=start))
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-5)

    model.booster_.save(tmp_path / "model.json")
    loaded = Booster.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_allclose(model.predict_contributions(X).sum(axis=2), model.predict(X))
    exported = model.booster_.to_xgboost().predict(xgboost.DMatrix(X))
    np.testing.assert_allclose(exported, expected, rtol=1e-5)


def test_an_attribute_of_the_objectives_own_is_left_alone():
    class Shifted:
        base_score = 50.0

        def __call__(self, y_true, raw):
            return raw + self.base_score - y_true, np.ones_like(raw)

    model = GBMRegressor(objective=Shifted(), n_estimators=1).fit([[0], [1]], [40, 60])
    assert model.predict([[0], [1]]).tolist() == pytest.approx([-0.5, 0.5])
    Shifted.gpugbm_base_score = 7
    model.set_params(objective=Shifted().__call__).fit([[0], [1]], [40, 60])
    assert model.booster_._model.base_score.tolist() == [7]


def test_a_margin_has_a_column_for_each_output_and_replaces_the_base_score():
    plain = GBMRegressor(objective=normal, **SMALL).fit(X, y)
    margin = np.tile(normal.gpugbm_base_score, (N, 1))
    model = GBMRegressor(objective=starting_at([-7, 7], normal), **SMALL)
    predicted = model.fit(X, y, base_margin=margin).predict(X, base_margin=margin)
    np.testing.assert_array_equal(predicted, plain.predict(X))
    with pytest.raises(ValueError, match=r"base_margin has 1 column.*2 output"):
        model.fit(X, y, base_margin=margin[:, 0])


def test_fewer_outputs_than_y_has_columns():
    objective = starting_at([53], lambda bounds, raw: squared(bounds.mean(axis=1), raw))
    of_bounds = GBMRegressor(objective=objective, **SMALL).fit(X, np.c_[y, y])
    plain = GBMRegressor(objective=starting_at(53, squared), **SMALL).fit(X, y)
    assert fingerprint(of_bounds) == fingerprint(plain)


@pytest.mark.parametrize("metric", [None, "mae", [Metric(normal_loss), "rmse"]])
def test_outputs_of_its_own_need_a_metric_of_its_own(metric):
    model = GBMRegressor(objective=normal, eval_metric=metric, **SMALL)
    message = r"2 output\(s\) for the 1 column\(s\) of y.*Metric\(function\)"
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, eval_set=[(X_valid, y_valid)])
    with pytest.raises(ValueError, match=message):
        cv(model, X, y)


def test_outputs_of_its_own_in_early_stopping_cv_a_dataset_and_a_search():
    model = GBMRegressor(objective=normal, eval_metric=Metric(normal_loss), **SMALL)
    model.set_params(n_estimators=200, early_stopping_rounds=3, learning_rate=0.3)
    model.fit(X, y, eval_set=[(X_valid, y_valid)])
    assert model.best_score_ == normal_loss(y_valid, model.predict(X_valid))
    truth = np.c_[50 + X_valid[:, 0], np.log(1 + X_valid[:, 1] / 2)]
    assert model.best_score_ < 1.03 * normal_loss(y_valid, truth)

    with Dataset(X, y) as dataset:
        result = cv(model, dataset, folds=3)
    assert normal_loss(y, result.predictions) == pytest.approx(model.best_score_, rel=0.03)
    search = GBMSearchCV(model, {"min_split_loss": [1e9, 0]}, folds=2).fit(X, y)
    assert search.best_params_["min_split_loss"] == 0 and search.predict(X).shape == (N, 2)


def test_a_warm_start_keeps_its_outputs():
    model = GBMRegressor(objective=normal, warm_start=True, **SMALL | {"n_estimators": 2})
    model.fit(X, y).set_params(n_estimators=5).fit(X, y)
    assert fingerprint(model) == fingerprint(GBMRegressor(objective=normal, **SMALL).fit(X, y))
    with pytest.raises(ValueError, match=r"2 output.*1 output"):
        model.set_params(objective=squared, n_estimators=6).fit(X, y)


def test_a_saved_model_goes_on_once_it_is_given_its_function(tmp_path):
    model = GBMRegressor(objective=normal, **SMALL | {"n_estimators": 2}).fit(X, y)
    model.booster_.save(tmp_path / "model.json")
    booster = Booster.load(tmp_path / "model.json")
    more = GBMRegressor(**booster.params).set_params(warm_start=booster, n_estimators=5)
    with pytest.raises((TypeError, ValueError), match="normal"):
        more.fit(X, y)
    more.set_params(objective=normal).fit(X, y)
    assert fingerprint(more) == fingerprint(GBMRegressor(objective=normal, **SMALL).fit(X, y))


class SquaredError:
    gpugbm_base_score = None

    def __call__(self, y_true, raw):
        return squared(y_true, raw)


@pytest.mark.parametrize(
    ("objective", "holder"), [(squared, squared), (SquaredError(), SquaredError)]
)
def test_a_checkpoints_name_covers_the_base_score(objective, holder, tmp_path, monkeypatch):
    def run(base_score):
        monkeypatch.setattr(holder, "gpugbm_base_score", base_score, raising=False)
        return GBMRegressor(objective=objective, checkpoint_dir=tmp_path, **SMALL).fit(X, y)

    first, other, again = run(50), run(51), run(50.0)
    assert fingerprint(first) == fingerprint(again) != fingerprint(other)
    assert not other.report_.notes and "resumed after 5 rounds" in again.report_.notes[0]


def test_the_base_score_reaches_a_process_that_imports_the_function(monkeypatch):
    monkeypatch.setattr(squared, "gpugbm_base_score", 50, raising=False)
    sent = pickle.dumps(GBMRegressor(objective=squared)._check_params())
    monkeypatch.undo()
    booster = fit({"X": X, "y": y}, objective=pickle.loads(sent).objective, n_estimators=1)
    assert booster._model.base_score.tolist() == [50]


@pytest.mark.parametrize("bad", ["mean", [], [[1, 2]], True, np.mean, np.nan, [0, np.inf]])
def test_a_bad_base_score_is_refused_without_data(bad):
    with pytest.raises((TypeError, ValueError), match="objective's gpugbm_base_score must be"):
        GBMRegressor(objective=starting_at(bad, squared)).fit(None, None)


def test_only_a_regressor_chooses_its_number_of_outputs():
    with pytest.raises(ValueError, match=r"2 value\(s\), but this classification has 1 output"):
        GBMClassifier(objective=normal).fit(X, y > 56)
    with pytest.raises(ValueError, match=r"2 value\(s\), but this ranking has 1 output"):
        GBMRanker(objective=normal).fit(X, RELEVANCE, qid=QID)
    with pytest.raises(ValueError, match="give the function a gpugbm_base_score with a value"):
        GBMRegressor(objective=lambda y, raw: (np.c_[y, y], np.c_[y, y])).fit(X, y)


def test_an_objective_gets_whole_queries_in_the_order_of_the_data_on_every_rank(device):
    calls = []

    def objective(y_true, raw, qid):
        calls.append((to_host(y_true).copy(), to_host(qid).copy()))
        pair = adjacent_pairs(y_true, raw, qid)
        y_true[:], raw[:], qid[:] = 0, 0, 0  # They are copies.
        return pair

    qid = np.where(np.arange(N) < 300, 99, QID)  # Only the first rank has query 99.
    data = {"X": X, "y": y - 53, "sample_weight": WEIGHT, "qid": qid}
    params = {"task": "ranking", "n_estimators": 2, "max_depth": 2}
    parts = [*deal(data, [300, 250, 350], 2), []]
    booster = fit_on_ranks(parts, device.kind, objective=objective, **params)
    assert booster.fingerprint == fit(data, objective=adjacent_pairs, **params).fingerprint
    assert sorted(99 in seen for _, seen in calls) == [False, False, True, True]
    for y_true, seen in calls:
        rows = np.flatnonzero(np.isin(qid, seen) & (WEIGHT > 0))
        rows = rows[np.argsort(qid[rows], kind="stable")]
        np.testing.assert_array_equal([y_true, seen], [data["y"][rows], qid[rows]])


def test_each_row_gets_its_own_result_back():
    """Functions that ignore the queries give the regressor's model, however rows are sorted."""
    expected = fingerprint(GBMRegressor(objective=squared, **SMALL).fit(X, y, WEIGHT))
    names = np.char.add("query ", QID.astype(str))
    for objective in (
        squared,
        lambda y, raw, qid: squared(y, raw),
        lambda y, raw, qid=None: squared(y, raw + 0 * qid),
    ):
        ranker = GBMRanker(objective=objective, **SMALL).fit(X, y, WEIGHT, qid=names)
        assert fingerprint(ranker) == expected


def test_ndcg_refuses_the_labels_that_only_a_custom_objective_takes():
    ranker = GBMRanker(objective=adjacent_pairs, **SMALL)
    with pytest.raises(ValueError, match=r"metric 'ndcg'.*zero or more"):
        ranker.fit(X, -y, qid=QID, eval_set=[EvalSet(X, -y, qid=QID)])
    with pytest.raises(ValueError, match=r"metric 'ndcg_exp@3'.*from 0 to 31"):
        cv(ranker.set_params(eval_metric="ndcg_exp@3"), X, y, qid=QID)


def test_a_metric_gets_the_queries_of_held_out_rows():
    def n_rows_of_whole_queries(y_true, y_pred, *, qid):
        return np.isin(QID, qid).sum() / len(qid)

    ranker = GBMRanker(eval_metric=Metric(n_rows_of_whole_queries, name="whole"), **SMALL)
    assert np.all(cv(ranker, X, RELEVANCE, qid=QID, folds=3).scores["whole"] == 1)


def test_released_signatures_get_what_they_got():
    def with_queries(function):
        return wraps(function)(lambda y_true, raw: function(y_true, raw, QID))

    GBMRegressor(objective=with_queries(adjacent_pairs), **SMALL).fit(X, y)
    metrics = [
        Metric(lambda y, p, **more: len(more), name="any keyword"),
        Metric(lambda y, p, qid=7: qid, name="default"),
        Metric(partial(lambda y, p, qid: qid, qid=8), name="bound"),
        Metric(lambda y, p, qid=None: qid is None, name="none"),
    ]
    ranker = GBMRanker(eval_metric=metrics, **SMALL)
    with pytest.warns(UserWarning, match="'none' is not given the queries"):
        ranker.fit(X, RELEVANCE, qid=QID, eval_set=[EvalSet(X, RELEVANCE, qid=QID)])
    assert [values[0] for values in ranker.evals_result_["validation_0"].values()] == [0, 7, 8, 1]


@pytest.mark.parametrize(
    ("estimator", "function"),
    [
        (GBMRegressor, lambda y, p, qid: 0),
        (GBMRegressor, lambda y: 0),
        (GBMClassifier, lambda y, p, weight: 0),
        (GBMRanker, lambda y, p, weight, group: 0),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_without_data(estimator, function):
    with pytest.raises(TypeError, match=r"must take \(y_true, raw_prediction\)"):
        estimator(objective=function).fit(None, None)
    with pytest.raises(TypeError, match=r"must take \(y_true, y_pred\)"):
        estimator(eval_metric=Metric(function)).fit(None, None)
