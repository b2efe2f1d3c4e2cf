"""Several fits on one cluster, and what operators see of each."""

import json
import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from distributed import Event, get_worker

from gpugbm import DaskGBMRegressor, Dataset, check_cluster, cv
from tests.dask.clusters import SMALL, chunked, eventually, make_rows, threaded_client
from tests.dask.scripts import after, assert_is_the_local_model, logged, trained_on

X, y = make_rows()


@pytest.fixture(scope="module")
def four():
    with threaded_client(4) as client:
        yield client


def addresses(client, *names):
    return {client.cluster.workers[name].address for name in names}


def test_workers_confines_a_fit_and_the_computing_of_its_data(four):
    def check_place(block):
        assert get_worker().name in (1, 3)
        return block

    features, target = chunked(250, X, y)
    features = features.map_blocks(check_place, meta=X[:0])
    [third] = addresses(four, 3)
    for workers in ([1, third], ("1", third.removeprefix("tcp://"))):
        model = DaskGBMRegressor(**SMALL, workers=workers).fit(features, target)
        assert trained_on(model) == addresses(four, 1, 3) and not model.report_.notes
    assert_is_the_local_model(model, X, y)
    by_keys = DaskGBMRegressor(workers=dict.fromkeys(workers).keys())
    assert pickle.loads(pickle.dumps(by_keys)).workers == list(workers)
    result = cv(model, features, target, folds=2)
    assert trained_on(result.estimator) == addresses(four, 1, 3)


@pytest.mark.parametrize("is_binned", [False, True])
def test_fits_on_separate_workers_run_at_the_same_time(four, is_binned):
    both = threading.Barrier(2, timeout=60)
    data = [Dataset(*chunked(250, X, y))] if is_binned else chunked(250, X, y)

    def fit(workers):
        meet = [lambda event: both.wait() is None]
        return DaskGBMRegressor(**SMALL, workers=workers, callbacks=meet, client=four).fit(*data)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(fit, [[0, 1], [2, 3]])
    assert (trained_on(first), trained_on(second)) == (addresses(four, 0, 1), addresses(four, 2, 3))
    assert_is_the_local_model(first, X, y)
    assert_is_the_local_model(second, X, y)
    if is_binned:
        data[0].close()


def test_a_waiting_fit_says_for_what_and_check_cluster_answers_meanwhile(four, capsys):
    is_stuck, is_released = threading.Event(), threading.Event()

    def get_stuck(event):
        is_stuck.set()
        assert is_released.wait(120)

    def fit(**parameters):
        return DaskGBMRegressor(**SMALL, client=four, **parameters).fit(*chunked(250, X, y))

    with ThreadPoolExecutor() as pool:
        try:
            stuck = pool.submit(fit, workers=[0, 1], callbacks=[get_stuck])
            assert is_stuck.wait(120)
            has_waited = after(four, "wait")
            waiting = pool.submit(fit, workers=[1, 2], timeout=2)
            eventually(has_waited)
            has_waited = after(four, "wait")
            last = pool.submit(fit, workers=[2], timeout=1)
            eventually(has_waited)
            found = check_cluster(four)
        finally:
            is_released.set()
        stuck.result()
        first = waiting.result().report_.events[0]
    assert first["kind"] == "wait" and first["message"].endswith("(growing trees)")
    assert last.result().report_.events[0]["message"].endswith("(waiting for its turn)")
    assert len(found.workers) == 4 and "by host" in found.trial
    assert len(found._fits) == 3 and "growing trees" in capsys.readouterr().out


def test_a_callback_may_start_a_fit_only_on_other_workers(four):
    def fit(workers, *callbacks):
        model = DaskGBMRegressor(**SMALL, workers=workers, callbacks=list(callbacks))
        return model.fit(*chunked(500, X, y))

    def nest(event):
        queued.append(pool.submit(fit, None))
        eventually(lambda: len(four.cluster.scheduler.plugins["gpugbm"].fits) == 2)
        return bool(fit([1]))

    with ThreadPoolExecutor() as pool:
        queued = []
        assert fit([0], nest).booster_.n_rounds == 1
        assert len(queued[0].result().report_.workers) == 4
    with pytest.raises(RuntimeError, match="would wait for each other"):
        fit([0], lambda event: fit([0, 1]))


def test_a_worker_whose_threads_are_taken_is_named(four):
    [address], release = addresses(four, 0), Event()
    blocker = four.submit(Event.wait, release, workers=[address])
    try:
        eventually(lambda: four.cluster.scheduler.workers[address].executing)
        with (
            dask.config.set({"gpugbm.wait-timeout": 2}),
            pytest.raises(TimeoutError, match=f"a free thread on {address}"),
        ):
            DaskGBMRegressor(**SMALL, workers=[0]).fit(*chunked(500, X, y))
        found = check_cluster(four, timeout=2)
    finally:
        release.set()
        blocker.result()
    assert f"{address} did not answer: all of its threads run other tasks" in found.problems


def test_names_that_no_worker_has_are_pointed_out(four):
    with pytest.warns(UserWarning, match=r"no workers \['typo'\]"):
        DaskGBMRegressor(**SMALL, workers=[0, "typo"]).fit(*chunked(500, X, y))
    with pytest.raises(ValueError, match=r"none of workers=\['typo'\]; it has '\d'"):
        DaskGBMRegressor(**SMALL, workers="typo", timeout=0.1).fit(*chunked(500, X, y))


@pytest.mark.parametrize(
    ("workers", "error"),
    [([], ValueError), (2, TypeError), ([1.0], TypeError), ([None], TypeError)],
)
def test_bad_workers_are_refused_without_a_cluster(workers, error):
    with pytest.raises(error, match="workers"):
        DaskGBMRegressor(workers=workers).fit(X, y)


def test_a_healthy_fit_is_quiet_and_its_phases_reach_all_three_logs(four, caplog):
    with caplog.at_level(logging.INFO, "gpugbm"):
        events = DaskGBMRegressor(**SMALL).fit(*chunked(500, X, y)).report_.events
    phases = ["loading the data", "binning on 4 workers", "growing trees", "finished"]
    assert [(event["kind"], event["message"]) for event in events] == [("phase", p) for p in phases]
    assert [event["round"] for event in events] == [0, 0, 0, SMALL["n_estimators"]]
    in_dask = logged(four, "phase")[-4:]
    assert [{"fit": in_dask[0]["fit"]} | event for event in events] == json.loads(
        json.dumps(in_dask)
    )
    ours = [record for record in caplog.records if record.name == "gpugbm"]
    assert {record.levelno for record in ours} == {logging.INFO}
    assert all(phase in caplog.text for phase in phases)
