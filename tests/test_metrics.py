"""Each metric against scikit-learn's, and its bits on every device and layout."""

from functools import partial

import numpy as np
import pytest
from scipy.special import huber
from sklearn import metrics

from gpugbm import EvalSet, GBMClassifier, Huber, Metric, Quantile, Tweedie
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


def of_labels(metric):
    def on_probabilities(y, p, **weight):
        return metric(y, p > 0.5 if p.ndim == 1 else p.argmax(axis=1), **weight)

    return on_probabilities


def mean_huber(y, predicted, sample_weight):
    return np.average(huber(0.7, y - predicted), weights=sample_weight)


def mean_ndcg(y, scores, sample_weight, k=None, exp=False):
    queries = [np.equal(QID, qid) for qid in np.unique(QID)]
    gains = 2.0**y - 1 if exp else y
    each = [metrics.ndcg_score([gains[rows]], [scores[rows]], k=k) for rows in queries]
    weights = None if sample_weight is None else [sample_weight[rows].mean() for rows in queries]
    return np.average(each, weights=weights)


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
    ("ndcg", "ndcg", RELEVANCE, mean_ndcg),
    ("ndcg", "ndcg@3", RELEVANCE, partial(mean_ndcg, k=3)),
    ("ndcg", "ndcg_exp@5", RELEVANCE, partial(mean_ndcg, k=5, exp=True)),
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
        shard = read_training_shard(parts, params, collective, [])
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
    assert alone == pytest.approx(oracle(*data, sample_weight=weight), rel=1e-12)
    assert score(device, [[3], [], [2, 0], [1]]) == [alone] * 4


def test_auc_of_a_single_class_is_refused():
    weight = (BINARY[0] == 0).astype(float)
    X, y = np.zeros((N, 1)), BINARY[0]
    with pytest.raises(ValueError, match="'validation_0' has one class"):
        GBMClassifier(eval_metric="auc").fit(X, y, eval_set=[EvalSet(X, y, sample_weight=weight)])
