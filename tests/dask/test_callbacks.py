"""Eval sets, callbacks, warm starts and checkpoints, on worker processes."""

import os
from contextlib import closing

import numpy as np
import pytest
from distributed import Client
from sklearn.metrics import average_precision_score, median_absolute_error, roc_auc_score

from gpugbm import DaskGBMClassifier, DaskGBMRegressor, GBMRegressor, Metric
from gpugbm.callbacks.progress_bar import Bar, Log, log_event
from gpugbm.cluster.events import EventLog
from tests.dask.clusters import (
    OVERFITS,
    SMALL,
    chunked,
    fingerprint,
    local_cluster,
    local_twin,
    make_rows,
    with_noise,
)

X, y = make_rows()
NOISY = with_noise(y)


@pytest.mark.parametrize("chunks", [1000, 300], ids=["in one partition", "spread"])
def test_all_ranks_stop_early_together(client, chunks):
    train, valid = (X[:2000], NOISY[:2000]), (X[2000:], NOISY[2000:])
    model = DaskGBMRegressor(**OVERFITS, eval_metric=[Metric(median_absolute_error), "rmse"])
    model.fit(*chunked(400, *train), eval_set=[chunked(chunks, *valid)])
    local = local_twin(model, *train, eval_set=[valid])
    assert len(model.report_.workers) == 3
    assert model.booster_.n_rounds == model.best_iteration_ + 1 + model.early_stopping_rounds
    assert (fingerprint(model), model.evals_result_) == (fingerprint(local), local.evals_result_)
    assert np.array_equal(model.predict(*chunked(700, X)).compute(), local.predict(X))


def test_auc_covers_the_whole_set_when_each_worker_sees_one_class(client):
    labels = np.sort(NOISY)[1999] < NOISY
    order = np.argsort(labels, kind="stable")
    data = chunked(1000, X[order], labels[order])
    model = DaskGBMClassifier(**SMALL, eval_metric=["auc", "average_precision"])
    values = model.fit(*data, eval_set=[data]).evals_result_["validation_0"]
    assert [worker.rows for worker in model.report_.workers] == [1000] * 3
    chance = model.predict_proba(X)[:, 1]
    assert values["auc"][-1] == pytest.approx(roc_auc_score(labels, chance))
    assert values["average_precision"][-1] == pytest.approx(average_precision_score(labels, chance))


def test_a_callback_sees_each_round_once_in_the_client(client):
    seen = []

    def watch(event):
        seen.append((os.getpid(), event.booster.n_rounds, event.metrics["validation_0"]["rmse"]))

    data = chunked(700, X, y)
    model = DaskGBMRegressor(**SMALL, callbacks=[watch]).fit(*data, eval_set=[data])
    values = model.evals_result_["validation_0"]["rmse"]
    assert len(seen) == SMALL["n_estimators"]
    assert seen == [(os.getpid(), n, value) for n, value in enumerate(values, 1)]


def test_a_callback_stops_all_workers_and_sets_their_learning_rate(client):
    def change_rate_then_stop(event):
        event.learning_rate = 0.5
        return event.round == 2

    model = DaskGBMRegressor(**SMALL, callbacks=[change_rate_then_stop]).fit(*chunked(700, X, y))
    assert model.booster_.n_rounds == 3
    assert fingerprint(model) == fingerprint(model.to_local().fit(X, y))


def test_the_bar_is_drawn_in_the_client(client, capsys):
    DaskGBMRegressor(**SMALL, verbose=True).fit(*chunked(700, X, y))
    assert "6/6" in capsys.readouterr().err


def test_a_warm_start_on_other_partitions_is_one_longer_fit(client):
    whole = GBMRegressor(**SMALL, subsample=0.7).fit(X, y, eval_set=[(X, NOISY)])
    model = DaskGBMRegressor(**SMALL, subsample=0.7, warm_start=True)
    for n_estimators, chunks in [(2, 700), (SMALL["n_estimators"], 1100)]:
        model.set_params(n_estimators=n_estimators)
        model.fit(*chunked(chunks, X, y), eval_set=[chunked(chunks, X, NOISY)])
    assert (fingerprint(model), model.evals_result_) == (fingerprint(whole), whole.evals_result_)


def test_the_same_call_resumes_after_the_cluster_is_gone(client, tmp_path):
    doomed = [local_cluster(2, processes=False, protocol="tcp://")]
    rounds = []

    def close_the_cluster(event):
        rounds.append(event.round)
        if event.round == 2 and doomed:
            doomed.pop().close()

    def call(on):
        model = DaskGBMRegressor(**SMALL, client=on, subsample=0.7, checkpoint_dir=tmp_path)
        model.set_params(callbacks=[close_the_cluster])
        return model.fit(*chunked(700, X, y), eval_set=[chunked(900, X, NOISY)])

    with Client(doomed[0], set_as_default=False) as first, pytest.raises(ConnectionError):
        call(first)
    model = call(client)
    whole = GBMRegressor(**SMALL, subsample=0.7).fit(X, y, eval_set=[(X, NOISY)])
    assert rounds == list(range(SMALL["n_estimators"]))
    assert "resumed after 3 rounds" in model.report_.notes[0]
    assert (fingerprint(model), model.evals_result_) == (fingerprint(whole), whole.evals_result_)


@pytest.mark.parametrize("has_bar", [False, True])
def test_whoever_watches_a_bar_is_told_of_a_join_on_a_line_of_its_own(capsys, has_bar):
    events = EventLog(lambda *_: None, log_event)
    with closing(Bar(0, 9) if has_bar else Log(0, 9)):
        events.record("phase", "growing trees")
        events.record("join", "b has joined")
    events.record("join", "c has joined")
    lines = [line for line in capsys.readouterr().err.splitlines() if "At round" in line]
    assert lines == ["At round 0: b has joined"] * has_bar
