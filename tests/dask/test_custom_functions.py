"""A ranker's custom functions on worker processes, with every query's rows on several of them."""

import numpy as np

from gpugbm import DaskGBMRanker, EvalSet, GBMRanker, Metric
from tests.dask.clusters import SMALL, chunked, fingerprint, make_rows
from tests.matrix import adjacent_pairs


def test_queries_and_a_base_score_reach_the_workers(client, monkeypatch):
    X, y = make_rows()
    rows = X, np.digitize(y, [0, 1]), np.arange(len(y)) % 97 - 40
    # The workers import this function, and so do not see an attribute that is set here.
    monkeypatch.setattr(adjacent_pairs, "gpugbm_base_score", 3.0, raising=False)
    in_order = Metric(lambda y, predicted, qid: (qid * predicted * y).cumsum().mean())
    params = SMALL | {"objective": adjacent_pairs, "eval_metric": ["map@5", in_order]}

    def fit(estimator, X, y, qid):
        return estimator(**params).fit(X, y, qid=qid, eval_set=[EvalSet(X, y, qid=qid)])

    model, local = fit(DaskGBMRanker, *chunked(700, *rows)), fit(GBMRanker, *rows)
    assert len(model.report_.workers) == 3
    assert (fingerprint(model), model.evals_result_) == (fingerprint(local), local.evals_result_)
    assert model.booster_._model.base_score.tolist() == [3.0]
