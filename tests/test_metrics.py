"""Each metric against scikit-learn's, and its bits on every device and layout."""

from functools import partial

import numpy as np
import pytest
from scipy import stats
from scipy.special import huber
from sklearn import metrics

from gpugbm import (
    AFT,
    Dataset,
    EvalSet,
    GBMClassifier,
    GBMRanker,
    GBMRegressor,
    GBMSearchCV,
    Huber,
    Metric,
    Quantile,
    Tweedie,
    cv,
)
from gpugbm.data.partition import Partition
from gpugbm.data.shard import read_training_shard
from gpugbm.metrics import EvalData, resolve_metrics
from gpugbm.objectives import resolve_objective
from gpugbm.params import Params
from gpugbm_kernels.cpu import CpuDevice
from tests.ranks import on_ranks

N = 240
rng = np.random.default_rng(0)
WEIGHT = rng.lognormal(size=N)
QID = rng.integers(20, size=N)
# Predictions are rounded, so that they tie.
REAL = rng.normal(size=N), rng.normal(size=N).round(1)
TWO_TARGETS = rng.normal(size=(N, 2)) * [1, 9], rng.normal(size=(N, 2))
COUNTS = rng.poisson(1.0, N), rng.lognormal(size=N)
POSITIVE = rng.lognormal(size=N), rng.lognormal(size=N)
BINARY = np.arange(N) // (N // 2), rng.random(N).round(1)  # a rank may see one class only
CLASSES = rng.integers(3, size=N), rng.dirichlet([1, 1, 1], 9)[rng.integers(9, size=N)]
RELEVANCE = rng.integers(4, size=N) * (QID > 0), rng.normal(size=N).round()
UNTIED = RELEVANCE[0], rng.normal(size=N)
TWO_AMOUNTS = rng.lognormal(size=(N, 2)) * [1, 900] - 0.9, rng.lognormal(size=(N, 2)) - 0.9
LEVELS = REAL[0], np.sort(rng.normal(size=(N, 3)))
SHARES = rng.random(N), rng.random(N)
LABELS = (rng.random((N, 3)) < [0.2, 0.5, 0.9]).astype(int), rng.random((N, 3)).round(1)
TIMES = np.c_[POSITIVE[0], np.where(np.arange(N) % 3, POSITIVE[0], np.inf)], POSITIVE[1]
TINY = POSITIVE[0] * 1e-12, POSITIVE[1] * 1e-12


def of_labels(metric):
    def on_probabilities(y, p, **weight):
        return metric(y, p > 0.5 if p.ndim == 1 else p.argmax(axis=1), **weight)

    return on_probabilities


def mean_huber(y, predicted, sample_weight):
    return np.average(huber(0.7, y - predicted), weights=sample_weight)


def mean_pinball(y, predicted, sample_weight=None):
    of_level = partial(metrics.mean_pinball_loss, y, sample_weight=sample_weight)
    return np.mean([of_level(predicted[:, i], alpha=a) for i, a in enumerate([0.1, 0.5, 0.8])])


def mean_log_logistic(bounds, predicted, sample_weight):
    """Each time is exact, or censored on the right."""
    times, (lower, upper) = stats.fisk(1 / 0.7, scale=predicted), bounds.T
    each = np.where(lower == upper, times.logpdf(lower), times.logsf(lower))
    return -np.average(each, weights=sample_weight)


def over_queries(of_query, y, scores, sample_weight, qid=QID):
    queries = [np.equal(qid, one) for one in np.unique(qid)]
    each = [of_query(y[rows], scores[rows]) for rows in queries]
    weights = None if sample_weight is None else [sample_weight[rows].mean() for rows in queries]
    return np.average(each, weights=weights)


def mean_ndcg(y, scores, sample_weight, k=None, exp=False):
    def ndcg(gains, scores):
        return metrics.ndcg_score([gains], [scores], k=k)

    return over_queries(ndcg, 2.0**y - 1 if exp else y, scores, sample_weight)


def average_precision(y, scores):
    return metrics.average_precision_score(y > 0, scores) if y.any() else 0.0


def average_precision_at(k, y, scores):
    """A slow twin, as scikit-learn has no k."""
    total = 0.0
    for score in scores[y > 0]:
        n_above, n_tied = (scores > score).sum(), (scores == score).sum()
        total += (y[scores >= score] > 0).mean() * np.clip((k - n_above) / n_tied, 0, 1)
    return total / max(1, min(k, (y > 0).sum()))


def mean_map(k=None):
    return partial(over_queries, partial(average_precision_at, k) if k else average_precision)


def map_by_hand(y_true, y_pred, qid, sample_weight=None):
    return over_queries(average_precision, y_true, y_pred, sample_weight, qid)


CASES = [
    ("squared_error", "rmse", REAL, metrics.root_mean_squared_error),
    ("squared_error", "rmse", TWO_TARGETS, metrics.root_mean_squared_error),
    ("squared_error", "mse", TWO_TARGETS, metrics.mean_squared_error),
    ("squared_error", "quantile", REAL, metrics.mean_pinball_loss),
    ("absolute_error", None, REAL, metrics.mean_absolute_error),
    (Quantile(0.9), None, REAL, partial(metrics.mean_pinball_loss, alpha=0.9)),
    (Huber(0.7), None, REAL, mean_huber),
    ("poisson", None, COUNTS, metrics.mean_poisson_deviance),
    ("gamma", None, POSITIVE, metrics.mean_gamma_deviance),
    (Tweedie(1.3), None, COUNTS, partial(metrics.mean_tweedie_deviance, power=1.3)),
    ("squared_error", "mape", REAL, metrics.mean_absolute_percentage_error),
    ("squared_error", "mape", TWO_TARGETS, metrics.mean_absolute_percentage_error),
    ("poisson", "rmsle", COUNTS, metrics.root_mean_squared_log_error),
    ("squared_error", "rmsle", TWO_AMOUNTS, metrics.root_mean_squared_log_error),
    ("gamma", "rmsle", TINY, metrics.root_mean_squared_log_error),
    (Quantile(0.9), Quantile(0.2), REAL, partial(metrics.mean_pinball_loss, alpha=0.2)),
    ("squared_error", Huber(0.7), REAL, mean_huber),
    (Tweedie(1.3), Tweedie(1.8), COUNTS, partial(metrics.mean_tweedie_deviance, power=1.8)),
    ("squared_error", Metric(metrics.r2_score), TWO_TARGETS, metrics.r2_score),
    *[
        ("log_loss", metric, data, oracle)
        for data in (BINARY, CLASSES)
        for metric, oracle in [
            (None, metrics.log_loss),
            ("error_rate", of_labels(metrics.zero_one_loss)),
            ("accuracy", of_labels(metrics.accuracy_score)),
            ("auc", partial(metrics.roc_auc_score, multi_class="ovr")),
            ("average_precision", metrics.average_precision_score),
            (Metric(metrics.brier_score_loss), metrics.brier_score_loss),
        ]
    ],
    ("log_loss", "error_rate", LABELS, lambda y, p, **w: metrics.zero_one_loss(y, p > 0.5, **w)),
    ("log_loss", "accuracy", LABELS, lambda y, p, **w: metrics.accuracy_score(y, p > 0.5, **w)),
    ("log_loss", "auc", LABELS, metrics.roc_auc_score),
    ("log_loss", "average_precision", LABELS, metrics.average_precision_score),
    ("log_loss", Metric(metrics.coverage_error), LABELS, metrics.coverage_error),
    (Quantile([0.1, 0.5, 0.8]), Quantile([0.1, 0.5, 0.8]), LEVELS, mean_pinball),
    (Quantile([0.1, 0.5, 0.8]), Metric(mean_pinball), LEVELS, mean_pinball),
    (AFT(), AFT("logistic", 0.7), TIMES, mean_log_logistic),
    ("cross_entropy", "mape", SHARES, metrics.mean_absolute_percentage_error),
    ("ndcg", "ndcg", RELEVANCE, mean_ndcg),
    ("ndcg", "ndcg@3", RELEVANCE, partial(mean_ndcg, k=3)),
    ("ndcg", "ndcg_exp@5", RELEVANCE, partial(mean_ndcg, k=5, exp=True)),
    ("ndcg", "map", RELEVANCE, mean_map()),
    ("ndcg", "map@999", RELEVANCE, mean_map()),
    ("ndcg", "map@4", RELEVANCE, mean_map(4)),
    ("ndcg", "map@10", UNTIED, mean_map(10)),
    ("ndcg", Metric(map_by_hand), RELEVANCE, mean_map()),
]


def measure(objective, metric, data, weight, device, layout):
    """Each rank's score. `layout` lists each rank's parts, which are quarters of the rows."""
    y, predicted = data
    task = {"log_loss": "classification", "ndcg": "ranking"}.get(objective, "regression")
    params = Params(task=task, objective=objective, eval_metric=metric)
    quarters = np.split(np.arange(N), 4)
    columns = (np.zeros((N, 1)), y, weight, None, QID if task == "ranking" else None)

    def on_rank(collective):
        mine = layout[collective.rank]
        parts = [
            Partition(*(None if each is None else each[quarters[index]] for each in columns), index)
            for index in mine
        ]
        kind = resolve_objective(params).target_kind
        shard = read_training_shard(parts, params, collective, [], kind=kind)
        (chosen,) = resolve_metrics(
            params, resolve_objective(params, shard.info.n_classes)
        ).values()
        rows = np.array(quarters)[mine].ravel()
        scorer = chosen.make_evaluator(EvalData("valid", shard.info, device, collective))
        return scorer(device.asarray(predicted.reshape(N, -1)[rows].T.copy()))

    return on_ranks(len(layout), on_rank)


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
@pytest.mark.parametrize(("objective", "metric", "data", "oracle"), CASES)
def test_a_metric_is_scikit_learns_and_has_the_same_bits_anywhere(
    objective, metric, data, oracle, weight, device
):
    score = partial(measure, objective, metric, data, weight)
    (alone,) = score(CpuDevice(1), [[0, 1, 2, 3]])
    assert alone == pytest.approx(oracle(*data, sample_weight=weight), rel=1e-12, abs=0)
    assert score(device, [[3], [], [2, 0], [1]]) == [alone] * 4


def test_auc_of_a_single_class_is_refused():
    weight = (BINARY[0] == 0).astype(float)
    X, y = np.zeros((N, 1)), BINARY[0]
    with pytest.raises(ValueError, match="'validation_0' has one class"):
        GBMClassifier(eval_metric="auc").fit(X, y, eval_set=[EvalSet(X, y, sample_weight=weight)])


X = rng.normal(size=(N, 2))
SMALL = {"n_estimators": 3, "max_depth": 2, "device": "cpu"}


def test_a_prediction_that_has_no_log_is_a_large_error(device):
    data = np.zeros(N), np.where(np.arange(N) < 60, -5.0, 0.0)
    (value,) = measure("squared_error", "rmsle", data, None, device, [[0, 1, 2, 3]])
    assert value == pytest.approx(-np.log(1e-6) / 2)


@pytest.mark.parametrize(
    ("metric", "bad", "message"), [("mape", 0, "y holds 0"), ("rmsle", -1, "above -1; y holds -1")]
)
def test_labels_that_do_not_suit_a_metric_are_refused_only_where_it_measures_them(
    metric, bad, message
):
    good = POSITIVE[0]
    spoiled = np.where(np.arange(N) == 7, bad, good)
    model = GBMRegressor(eval_metric=[metric, "rmse"], **SMALL)
    with pytest.raises(ValueError, match=f"eval set 'validation_1'.*'{metric}'.*{message}"):
        model.fit(X, good, eval_set=[(X, good), (X, spoiled)])
    with Dataset(X, spoiled) as dataset, pytest.raises(ValueError, match=f"held out.*{message}"):
        cv(model, dataset)
    model.fit(X, spoiled, eval_set=[EvalSet(X, spoiled, sample_weight=1.0 * (spoiled != bad))])
    assert np.isfinite(model.evals_result_["validation_0"][metric]).all()


def test_map_without_a_relevant_row_is_refused():
    with pytest.raises(ValueError, match="'validation_0' has no relevant row"):
        GBMRanker(eval_metric="map").fit(
            X, RELEVANCE[0], qid=QID, eval_set=[EvalSet(X, np.zeros(N), qid=QID)]
        )


@pytest.mark.parametrize(
    ("estimator", "metric"),
    [
        (GBMRegressor, Tweedie(1.5)),  # Squared error may predict a negative amount.
        (GBMRegressor, "map"),
        (GBMRegressor, "rmse@3"),
        (GBMClassifier, "mape"),
        (GBMClassifier, Huber(1.0)),
        (GBMRanker, "rmsle"),
        (GBMRanker, "map@0"),
        (GBMRanker, Quantile(0.5)),
    ],
)
def test_a_metric_that_does_not_suit_the_objective_is_refused_without_data(estimator, metric):
    with pytest.raises(ValueError, match=r"is not a metric for .* Choose from"):
        estimator(eval_metric=metric).fit(None, None)


@pytest.mark.parametrize("objective", [AFT(), Quantile([0.1, 0.9])], ids=str)
@pytest.mark.parametrize(
    "metric", ["rmse", "mape", "rmsle", "mae", "poisson", Quantile(0.9), Quantile([0.2, 0.8])]
)
def test_predictions_that_are_not_ys_columns_have_no_other_metric(objective, metric):
    with pytest.raises(ValueError, match=r"Choose from (aft|quantile), or pass a Metric"):
        GBMRegressor(objective=objective, eval_metric=metric).fit(None, None)


def test_auc_leaves_out_a_label_that_the_eval_set_lacks():
    y, predicted = LABELS[0] * [1, 0, 1], LABELS[1]
    model = GBMClassifier(eval_metric="auc", **SMALL).fit(
        predicted, LABELS[0], eval_set=[(predicted, y)]
    )
    expected = metrics.roc_auc_score(y[:, ::2], model.predict_proba(predicted)[:, ::2])
    assert model.evals_result_["validation_0"]["auc"][-1] == pytest.approx(expected, rel=1e-12)


def test_a_setting_is_named_as_it_is_written():
    settings = [Tweedie(1.5), Tweedie(np.float32(1.25)), Quantile(), Huber(2)]
    model = GBMRegressor(objective="poisson", eval_metric=settings, **SMALL)
    model.fit(X, COUNTS[0], eval_set=[(X, COUNTS[0])])
    names = ["Tweedie(1.5)", "Tweedie(1.25)", "Quantile(0.5)", "Huber(2.0)"]
    assert list(model.evals_result_["validation_0"]) == names


def test_in_a_fit_the_means_are_replayed_for_each_round(device):
    y, names = POSITIVE[0], ["mape", "rmsle", Tweedie(1.5)]
    model = GBMRegressor(objective="gamma", eval_metric=names, **SMALL | {"device": device.kind})
    model.fit(X, y, eval_set=[(X, y)]).set_params(device="cpu")
    oracles = (
        metrics.mean_absolute_percentage_error,
        metrics.root_mean_squared_log_error,
        partial(metrics.mean_tweedie_deviance, power=1.5),
    )
    by_round = [model.predict(X, iteration_range=(0, n)) for n in (1, 2, 3)]
    expected = [[oracle(y, predicted) for predicted in by_round] for oracle in oracles]
    np.testing.assert_allclose([*model.evals_result_["validation_0"].values()], expected, 1e-12)


def test_a_search_over_powers_is_judged_by_one_power():
    grid = {"objective": ["poisson", Tweedie(1.2), Tweedie(1.8)]}
    model = GBMRegressor(eval_metric=Tweedie(1.5), **SMALL)
    search = GBMSearchCV(model, grid, folds=2).fit(X, COUNTS[0])
    assert search.best_params_["objective"] in grid["objective"]
    with pytest.raises(ValueError, match="cannot be compared"):
        GBMSearchCV(model.set_params(eval_metric="tweedie"), grid, folds=2).fit(X, COUNTS[0])


def test_early_stopping_looks_for_the_highest_map():
    y = X[:, 0] + REAL[0] > 1
    model = GBMRanker(eval_metric="map@5", early_stopping_rounds=3, device="cpu")
    model.fit(X[::2], y[::2], qid=QID[::2], eval_set=[EvalSet(X[1::2], y[1::2], qid=QID[1::2])])
    values = model.evals_result_["validation_0"]["map@5"]
    assert model.best_score_ == max(values) > min(values)
