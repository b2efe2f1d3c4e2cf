"""Cross-validation and held-out rows on worker processes, against the same calls in memory."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import StratifiedGroupKFold, TimeSeriesSplit

from gpugbm import (
    DaskGBMClassifier,
    DaskGBMRanker,
    DaskGBMRegressor,
    Dataset,
    GBMClassifier,
    GBMRanker,
    GBMRegressor,
    WorkerLostError,
    cv,
)
from tests.dask.clusters import OVERFITS, SMALL, chunked, make_rows, with_noise
from tests.dask.test_failures import SignalWorker
from tests.test_cv import assert_same

X, y = make_rows()
y = with_noise(y)
FRAME = pd.DataFrame(X, columns=[*"abcdef"]).assign(
    label=np.array(["low", "middle", "high"])[np.digitize(y, [0, 2])],
    shop=np.char.add("shop ", (np.arange(len(y)) * 7 % 53).astype(str)),
    weight=np.arange(len(y)) % 4,
    year=np.arange(len(y)) % 3 - 1,
)
FOLDS = {
    "stratified": lambda frame: (3, None),
    "by group": lambda frame: (3, frame["shop"]),
    "by a column": lambda frame: (frame["year"], None),
    "by a splitter": lambda frame: (StratifiedGroupKFold(2), frame["shop"]),
    "in time": lambda frame: (TimeSeriesSplit(2), None),
}


@pytest.mark.parametrize("name", FOLDS)
def test_any_folds_are_those_of_the_same_call_in_memory(client, name):
    def run(estimator, frame):
        folds, groups = FOLDS[name](frame)
        data = frame[[*"abcdef"]], frame["label"]
        return cv(estimator(**SMALL), *data, folds, groups, sample_weight=frame["weight"])

    result = run(DaskGBMClassifier, dd.from_pandas(FRAME, npartitions=7))
    assert_same(result, run(GBMClassifier, FRAME))
    assert isinstance(result.estimator, DaskGBMClassifier)
    assert len(result.estimator.report_.workers) == 3


def test_groups_beside_a_dataset_and_queries_across_partitions(client):
    relevance, qid = np.digitize(y, [0, 1]), np.arange(len(y)) % 97
    *data, lazy_qid = chunked(700, X, relevance, qid)
    with Dataset(*data, qid=lazy_qid) as dataset:
        for groups in (None, qid // 10):
            lazy_groups = None if groups is None else da.from_array(groups, 999)
            result = cv(DaskGBMRanker(**SMALL), dataset, folds=2, groups=lazy_groups)
            assert_same(result, cv(GBMRanker(**SMALL), X, relevance, 2, groups, qid=qid))


def test_groups_stay_with_their_rows_in_a_graph_that_shuffles(client):
    shuffled = dd.from_pandas(
        FRAME.assign(id=np.arange(len(y)) % 53), npartitions=5
    ).map_partitions(lambda rows: rows.sample(frac=1))
    target = shuffled["id"] * 37 % 53
    estimator = DaskGBMRegressor(**SMALL, learning_rate=1.0, categorical_features=["id"])
    result = cv(estimator, shuffled[["id"]], target, 2, shuffled["id"])
    # The id gives the target away, so any row of a held-out group in training would show.
    assert result.scores["rmse"].min() > 0.9 * np.std(np.arange(53))
    with Dataset(shuffled[["id"]], target) as dataset, pytest.raises(ValueError, match="be paired"):
        cv(estimator.set_params(categorical_features="auto"), dataset, groups=shuffled["id"])


def test_a_lost_worker_changes_nothing(client):
    expected = cv(GBMRegressor(**OVERFITS), X, y, 3)
    callbacks = [SignalWorker(client, {expected.best_iteration + 1: 0})]
    with pytest.warns(UserWarning, match="lost tcp://"):
        result = cv(DaskGBMRegressor(**OVERFITS, callbacks=callbacks), *chunked(500, X, y), 3)
    assert_same(result, expected)


def test_the_error_for_a_lost_worker_has_the_folds_mean(client):
    estimator = DaskGBMRegressor(
        **SMALL, on_worker_loss="raise", callbacks=[SignalWorker(client, {1: 1})]
    )
    with pytest.raises(WorkerLostError) as raised:
        cv(estimator, *chunked(500, X, y), 3)
    expected = cv(GBMRegressor(**SMALL | {"n_estimators": 2}), X, y, 3).estimator
    np.testing.assert_array_equal(raised.value.booster.predict(X), expected.predict(X))


def test_held_out_rows_cannot_be_dropped(client):
    estimator = DaskGBMRegressor(**OVERFITS, validation_fraction=0.2, on_worker_loss="drop")
    for run in (estimator.fit, lambda *data: cv(estimator, *data)):
        with pytest.raises(ValueError, match="on_worker_loss"):
            run(*chunked(500, X, y))
