"""Fits on clusters that start late, grow and shrink."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Client, Event, get_worker

from gpugbm import DaskGBMRegressor, Dataset, GBMRegressor, GBMSearchCV, WorkerLostError, cv
from gpugbm.cluster.scaling import Pace
from gpugbm.dask.resizing import Resizer
from tests.dask.clusters import (
    SMALL,
    chunked,
    eventually,
    fingerprint,
    local_cluster,
    make_rows,
    scattered,
    squared_error,
    threaded_client,
)
from tests.dask.scripts import (
    ENDLESS,
    Script,
    after,
    assert_has_grown_lost_and_drained,
    assert_is_the_local_model,
    grow_lose_and_drain,
    logged,
    next_round,
    trained_on,
    workers_of,
)

X, y = make_rows()


@pytest.fixture(autouse=True)
def scores_are_carried_over(monkeypatch):
    monkeypatch.setattr("gpugbm.training.carryover.COPY_SECONDS", 0.1)


def lazy_data():
    return [array + 0 for array in chunked(250, X, y)]


def grow(client, n_workers):
    joined = after(client, "join", n_workers - len(client.nthreads()))
    client.cluster.scale(n_workers)
    yield joined


def test_a_fit_grows_from_one_process_to_four_loses_one_and_is_drained_to_two():
    with local_cluster(1) as cluster, Client(cluster) as client:
        script = Script(grow_lose_and_drain(client))
        with pytest.warns(UserWarning, match="lost tcp://") as warned:
            model = DaskGBMRegressor(**ENDLESS, callbacks=[script]).fit(*lazy_data())
    assert_is_the_local_model(model, X, y)
    assert_has_grown_lost_and_drained(model)
    assert len(warned) == 1 and [worker.rows for worker in model.report_.workers] == [1500] * 2


def test_five_of_eight_workers_are_retired_before_a_round_is_complete(monkeypatch):
    def retire_and_begin(*arguments):  # just before the ranks start
        if len(client.nthreads()) > 3:
            client.retire_workers([max(client.nthreads())])
        begin(*arguments)

    begin = Resizer.begin
    monkeypatch.setattr(Resizer, "begin", retire_and_begin)
    with threaded_client(8) as client:
        model = DaskGBMRegressor(**SMALL, on_worker_loss="raise").fit(*lazy_data())
    assert_is_the_local_model(model, X, y)
    drains = [event["round"] for event in model.report_.events if event["kind"] == "drain"]
    assert (drains, len(model.report_.workers)) == ([0] * 5, 3)


@pytest.mark.parametrize("policy", ["raise", "drop"])
def test_scaling_down_is_no_failure_and_drops_no_row(policy):
    def shrink():
        drained = after(client, "drain", 2)
        client.cluster.scale(1)
        yield drained

    with threaded_client(3) as client:
        model = DaskGBMRegressor(**ENDLESS, callbacks=[Script(shrink())], on_worker_loss=policy)
        model.fit(*lazy_data())
    assert_is_the_local_model(model, X, y)
    assert (model.report_.rows, model.report_.recoveries) == (len(y), ())


def test_a_worker_that_is_shut_down_with_scattered_data_is_a_loss():
    def shrink():
        client.cluster.scale(2)
        yield lambda: False

    with threaded_client(3) as client:
        model = DaskGBMRegressor(**ENDLESS, callbacks=[Script(shrink())])
        with pytest.raises(WorkerLostError, match=r"shut down.*scattered") as raised:
            model.fit(scattered(client, X), scattered(client, y))
    assert raised.value.booster.n_rounds


def test_a_worker_that_stays_in_retirement_is_left():
    def retire():
        drained = after(client, "drain")
        client.retire_workers([min(client.nthreads())], remove=False, close_workers=False)
        yield drained

    with threaded_client(2) as client:
        model = DaskGBMRegressor(**ENDLESS, callbacks=[Script(retire())]).fit(*lazy_data())
        assert trained_on(model) == {max(client.nthreads())}
    assert_is_the_local_model(model, X, y)


def test_a_newcomer_is_not_taken_in_where_that_would_not_pay(monkeypatch):
    def add_one():
        client.cluster.scale(2)
        yield lambda: len(asked) > 1

    asked = []
    monkeypatch.setattr(Pace, "pays", lambda self, share: asked.append(share))
    with threaded_client(1) as client:
        model = DaskGBMRegressor(**ENDLESS, callbacks=[Script(add_one())]).fit(*lazy_data())
    assert (set(asked), len(model.report_.workers)) == ({0.5}, 1)


def test_a_newcomer_that_fails_is_left_out():
    def objective(y, raw):
        if get_worker().name == 1:
            raise ImportError("not installed here")
        return squared_error(y, raw)

    def add_one():
        excluded = after(client, "exclusion")
        client.cluster.scale(2)
        yield excluded

    with threaded_client(1) as client, pytest.warns(UserWarning, match="left out.*not installed"):
        model = DaskGBMRegressor(**ENDLESS, objective=objective, callbacks=[Script(add_one())])
        model.fit(*lazy_data())
    assert_is_the_local_model(model.set_params(objective=squared_error), X, y)


def test_a_callback_that_raises_in_a_newcomers_first_round_ends_the_fit():
    def add_one():
        yield from grow(client, 2)
        raise KeyError("mine")

    with threaded_client(1) as client, pytest.raises(KeyError, match="mine"):
        DaskGBMRegressor(**ENDLESS, callbacks=[Script(add_one())]).fit(*lazy_data())


def test_a_newcomer_waits_while_a_long_task_has_a_workers_only_thread(monkeypatch):
    def block_and_grow():
        [worker], release = client.cluster.scheduler.workers.values(), Event()
        blocker = client.submit(Event.wait, release)
        yield lambda: client.cluster.scheduler.tasks.get(blocker.key) in worker.executing
        yield lambda: worker.executing[client.cluster.scheduler.tasks[blocker.key]] > 0.6
        joined = after(client, "join")
        client.cluster.scale(2)
        yield lambda: answers
        release.set()
        yield joined

    answers, can_restart = [], Resizer._can_restart
    monkeypatch.setattr(Pace, "restart_seconds", 0.1)
    monkeypatch.setattr(
        Resizer, "_can_restart", lambda self: answers.append(can_restart(self)) or answers[-1]
    )
    with threaded_client(1) as client:
        DaskGBMRegressor(**ENDLESS, callbacks=[Script(block_and_grow())]).fit(*lazy_data())
    assert (answers[0], answers[-1]) == (False, True)


def test_a_worker_may_join_again_at_its_old_address():
    def come_and_go():
        yield from grow(client, 2)
        address, drained = client.cluster.workers[1].address, after(client, "drain")
        client.cluster.scale(1)
        yield lambda: drained() and 1 not in client.cluster.workers
        spec = client.cluster.new_spec
        client.cluster.new_spec = spec | {
            "options": spec["options"] | {"port": int(address.rpartition(":")[2])}
        }
        eventually(lambda: len(client.nthreads()) == 1)
        yield from grow(client, 2)

    with threaded_client(1) as client:
        model = DaskGBMRegressor(**ENDLESS, callbacks=[Script(come_and_go())]).fit(*lazy_data())
    first, second = workers_of(model, "join")
    assert first == second


def test_a_fit_waits_for_a_first_worker_that_is_later_than_the_timeout(caplog):
    model = DaskGBMRegressor(**SMALL, timeout=0.1)
    with threaded_client(0) as client, ThreadPoolExecutor() as pool:
        fitting = pool.submit(model.set_params(client=client).fit, *lazy_data())
        eventually(lambda: len(logged(client, "wait")) > 1)
        client.cluster.scale(1)
        fitting.result()
    assert_is_the_local_model(model, X, y)
    assert ("gpugbm", logging.WARNING) in {record[:2] for record in caplog.record_tuples}
    assert "a worker to join" in caplog.text


def test_an_adaptive_cluster_grows_for_a_fit_and_shrinks_after_it():
    def await_four():
        yield lambda: "on 4 workers" in str(logged(client, "phase"))
        yield next_round

    with threaded_client(0) as client:
        client.cluster.adapt(minimum=0, maximum=4, interval="50ms", wait_count=1)
        model = DaskGBMRegressor(**ENDLESS, callbacks=[Script(await_four())]).fit(*lazy_data())
        eventually(lambda: not client.nthreads())
    assert_is_the_local_model(model, X, y)
    assert len(model.report_.workers) == 4
    # Before the fit has named its workers, a decision to retire one may be on its way already.
    assert not [one for one in model.report_.events if one["kind"] == "drain" and one["round"]]


def test_a_dataset_follows_the_cluster_and_keeps_its_workers_between_fits():
    def n_retirable():
        return len(client.sync(client.scheduler.workers_to_close, target=0))

    with threaded_client(1) as client:
        with Dataset(*lazy_data()) as data:
            grown = DaskGBMRegressor(**ENDLESS, callbacks=[Script(grow(client, 3))]).fit(data)
            assert len(grown.report_.workers) == 3 and not n_retirable()
            client.retire_workers([min(client.nthreads())])
            drained = DaskGBMRegressor(**SMALL, on_worker_loss="raise").fit(data)
            assert trained_on(drained) == set(client.nthreads())
        eventually(lambda: n_retirable() == 2)
    assert_is_the_local_model(grown, X, y)
    assert_is_the_local_model(drained, X, y)


def test_a_dataset_that_cannot_be_read_again_stays_where_it_is():
    def add_one():
        client.cluster.scale(2)
        yield lambda: warned

    features, target = lazy_data()
    noise = target.map_blocks(lambda block: np.random.default_rng().random(250), meta=y[:0])
    with threaded_client(1) as client, Dataset(features, target + noise) as data:
        before = DaskGBMRegressor(**ENDLESS | {"n_estimators": 3}).fit(data)
        with pytest.warns(UserWarning, match="stays on its workers.*came back") as warned:
            DaskGBMRegressor(**ENDLESS, callbacks=[Script(add_one())]).fit(data)
        with pytest.raises(RuntimeError, match="came back"):
            DaskGBMRegressor(**SMALL, workers=[1]).fit(data)
        again = DaskGBMRegressor(**ENDLESS | {"n_estimators": 3}).fit(data)
    assert fingerprint(again) == fingerprint(before) and trained_on(again) == trained_on(before)


def test_cross_validation_grows_and_is_drained():
    def grow_and_drain():
        yield from grow(client, 3)
        drained = after(client, "drain")
        client.retire_workers([min(client.nthreads())])
        yield drained

    with threaded_client(1) as client:
        estimator = DaskGBMRegressor(**ENDLESS, callbacks=[Script(grow_and_drain())])
        result = cv(estimator, *lazy_data(), folds=2)
    n_rounds = len(next(iter(result.scores.values())))
    local = cv(GBMRegressor(**ENDLESS | {"n_estimators": n_rounds}), X, y, folds=2)
    assert fingerprint(result.estimator) == fingerprint(local.estimator)
    assert np.array_equal(result.predictions, local.predictions)
    assert len(result.estimator.report_.workers) == 2


def test_a_search_takes_in_a_worker_that_its_later_candidates_pay_for(monkeypatch):
    def add_one(event):
        if not logged(client, "join"):
            client.cluster.scale(2)
            client.wait_for_workers(2)

    grid = {"max_depth": [2, 3, 4]}
    parameters = ENDLESS | {"n_estimators": 12}
    monkeypatch.setattr(Pace, "pays", lambda self, share: self._later_seconds > 0)
    monkeypatch.setattr("gpugbm.dask.resizing._LOOK_SECONDS", 0)
    monkeypatch.setattr(Resizer, "_warm_up", lambda self, found: found)
    with threaded_client(1) as client:
        estimator = DaskGBMRegressor(**parameters, callbacks=[add_one])
        search = GBMSearchCV(estimator, grid, folds=2).fit(*lazy_data())
        assert len(logged(client, "join")) == 1
    local = GBMSearchCV(GBMRegressor(**parameters), grid, folds=2).fit(X, y)
    assert fingerprint(search.best_estimator_) == fingerprint(local.best_estimator_)
