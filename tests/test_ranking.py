from itertools import combinations

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from gpugbm import EvalSet, GBMRanker
from gpugbm.data.partition import Partition
from gpugbm.data.shard import read_training_shard
from gpugbm.metrics.ndcg import mean_ndcg
from gpugbm.objectives.lambdamart import LambdaMart
from gpugbm.params import Params
from gpugbm_kernels.cpu import CpuDevice
from gpugbm_kernels.device import to_host
from gpugbm_kernels.ranking import TRUNCATION_LEVEL
from tests.ranks import on_ranks


def make_queries(n_queries, seed, largest=60):
    """Graded relevance that the columns explain in part, and each query shifts."""
    rng = np.random.default_rng(seed)
    qid = np.repeat(np.arange(n_queries), rng.integers(2, largest, n_queries))
    X = rng.normal(size=(len(qid), 8))
    merit = X[:, 0] + X[:, 1] * X[:, 2] + np.sin(2 * X[:, 3]) + rng.normal(0, 0.7, len(qid))
    return X, np.digitize(merit + rng.normal(0, 0.5, n_queries)[qid], [0, 1, 2, 3]), qid


def slow_gradients(y, qid, scores):
    gradient, hessian = np.zeros((2, len(y)))
    for query in np.unique(qid):
        rows = sorted(np.flatnonzero(qid == query), key=lambda row: -scores[row])
        gains, discounts = 2.0 ** y[rows] - 1, 1 / np.log2(np.arange(len(rows)) + 2)
        ideal = (np.sort(gains)[::-1] * discounts)[:TRUNCATION_LEVEL].sum()
        total = 0
        for i, j in combinations(range(len(rows)), 2):
            if i < TRUNCATION_LEVEL and gains[i] != gains[j]:
                better, worse = (rows[i], rows[j]) if gains[i] > gains[j] else (rows[j], rows[i])
                stake = abs(gains[i] - gains[j]) * (discounts[i] - discounts[j]) / ideal
                if np.ptp(scores[rows]):
                    stake /= abs(scores[better] - scores[worse]) + 0.01
                wrong = 1 / (1 + np.exp(scores[better] - scores[worse]))
                gradient[[better, worse]] += [-stake * wrong, stake * wrong]
                hessian[[better, worse]] += stake * wrong * (1 - wrong)
                total += 2 * stake * wrong
        if total:
            gradient[rows] *= np.log2(1 + total) / total
            hessian[rows] *= np.log2(1 + total) / total
    return gradient, hessian


def gradients(y, qid, scores, device, layout):
    """Gradients and hessians of all rows. `layout` lists the fifths that each rank holds."""
    fifths = np.array_split(np.arange(len(y)), 5)
    result = np.full((2, len(y)), np.nan)

    def on_rank(collective):
        mine = {index: fifths[index] for index in layout[collective.rank]}
        parts = [
            Partition(y[rows, None], y[rows], qid=qid[rows], index=i) for i, rows in mine.items()
        ]
        params = Params(task="ranking", objective="ndcg")
        shard = read_training_shard(parts, params, collective, [])
        rows = np.concatenate([np.arange(0), *mine.values()])
        lambdas = LambdaMart(shard.info, device, collective)
        lambdas(device.asarray(-scores[rows]))  # an earlier round must leave no trace
        result[:, rows] = [*map(to_host, lambdas(device.asarray(scores[rows])))]

    on_ranks(len(layout), on_rank)
    return result


@pytest.mark.parametrize("scattered", [False, True], ids=["adjacent", "scattered"])
@pytest.mark.parametrize("spread", [0, 2], ids=["first round", "later"])
def test_gradients_are_the_slow_twins_with_the_same_bits_anywhere(device, scattered, spread):
    rng = np.random.default_rng(1)
    _, y, qid = make_queries(12, seed=2, largest=3 * TRUNCATION_LEVEL)
    y, qid = y * (qid != 3) + 0.5 * (qid == 4), np.append(qid[:-1], 99)
    qid = rng.permutation(qid) if scattered else qid
    scores = (spread * rng.normal(size=len(y))).round(1)  # with ties, and zeros of both signs
    alone = gradients(y, qid, scores, CpuDevice(1), [range(5)])
    np.testing.assert_allclose(alone, slow_gradients(y, qid, scores), rtol=1e-9, atol=1e-14)
    np.testing.assert_array_equal(
        gradients(y, qid, scores, device, [[4, 0], [], [1], [2, 3]]), alone
    )


@pytest.mark.gpu
@pytest.mark.parametrize("longest", [40, 2500], ids=["counted", "sorted"])
def test_a_gpu_orders_queries_of_any_length(longest):
    import cupy as cp

    from gpugbm_kernels.cuda.ranking import sort_queries

    sizes = [1, 33, longest, 2]
    query, starts = np.repeat(range(4), sizes), np.cumsum([0, *sizes])
    scores = np.random.default_rng(0).normal(size=len(query)).round()  # with zeros of both signs
    order = cp.zeros(len(query), np.int64)
    sort_queries(*map(cp.asarray, (scores, starts, query)), order)
    np.testing.assert_array_equal(order.get(), np.lexsort((-scores, query)))


def test_a_huge_query_is_not_quadratic():
    rng = np.random.default_rng(0)
    n = 300_000  # all its pairs would take minutes
    y, scores = rng.integers(3, size=n), rng.normal(size=n)
    gradient, hessian = gradients(y, np.zeros(n, int), scores, CpuDevice(2), [range(5)])
    assert abs(gradient.sum()) < 1e-9 * abs(gradient).sum()
    assert (hessian > 0).all()


def test_the_ranker_is_the_same_on_each_device_and_scores_as_scikit_learn(device):
    X, y, qid = make_queries(15, seed=3)
    names = np.array([f"query {number}" for number in qid])
    model = GBMRanker(n_estimators=3, max_depth=3, min_child_weight=0.1, device=device.kind)
    model.fit(X, y, qid=names, eval_set=[EvalSet(X, y, qid=qid, name="train")])
    scores = model.predict(X)
    expected = np.mean([ndcg_score([y[qid == q]], [scores[qid == q]]) for q in range(15)])
    assert model.score(X, y, qid=names) == model.evals_result_["train"]["ndcg"][-1]
    assert model.score(X, y, qid=qid) == pytest.approx(expected, rel=1e-12)
    fingerprint = model.booster_.fingerprint
    assert model.set_params(device="cpu").fit(X, y, qid=qid).booster_.fingerprint == fingerprint


@pytest.mark.parametrize("relevance", [-1, 32])
def test_relevance_outside_its_range_is_refused(relevance):
    with pytest.raises(ValueError, match="from 0 to 31"):
        GBMRanker().fit([[0], [1]], [0, relevance], qid=[7, 7])


def test_ndcg_is_within_a_percent_of_the_better_peer():
    from lightgbm import LGBMRanker
    from xgboost import XGBRanker

    (X, y, qid), (X_test, y_test, qid_test) = make_queries(600, 0), make_queries(600, 1)
    settings = {"n_estimators": 60, "learning_rate": 0.1, "max_depth": 5, "n_jobs": 1}

    def ndcg(model):
        scores = model.predict(X_test)
        return mean_ndcg(2.0**y_test - 1, scores, np.ones(len(scores)), qid_test)

    peers = [
        XGBRanker(**settings).fit(X, y, qid=qid),
        LGBMRanker(**settings, verbose=-1).fit(X, y, group=np.bincount(qid)),
    ]
    assert ndcg(GBMRanker(**settings).fit(X, y, qid=qid)) > 0.99 * max(map(ndcg, peers))


def test_the_model_names_its_objective_as_users_do():
    ranker = GBMRanker(n_estimators=1, device="cpu").fit([[0], [1]], [0, 1], qid=[0, 0])
    assert ranker.booster_.__getstate__()["objective"] == ranker.objective == "ndcg"


def test_score_refuses_a_negative_relevance():
    X, y, qid = np.arange(40.0)[:, None], np.arange(40) % 4, np.arange(40) // 8
    with pytest.raises(ValueError, match="NDCG needs a relevance of zero or more"):
        GBMRanker(n_estimators=1, min_child_weight=0).fit(X, y, qid=qid).score(X, y - 1, qid=qid)
