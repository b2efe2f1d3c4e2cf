"""Fits on clusters whose workers die, freeze, pause, fail or lose their connections."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import dask
import numpy as np
import pytest
from distributed import Client, get_worker, wait

from gpugbm import (
    DaskGBMRanker,
    DaskGBMRegressor,
    EvalSet,
    GBMRegressor,
    Metric,
    Quantile,
    WorkerLostError,
    check_cluster,
)
from gpugbm.cluster.allreduce import HostCollective
from gpugbm.dask.attempt import run_ranks
from gpugbm.dask.connections import open_collective
from gpugbm.dask.supervisor import Supervisor
from gpugbm_kernels.cpu import CpuDevice
from tests.dask.clusters import (
    OVERFITS,
    SMALL,
    chunked,
    eventually,
    fingerprint,
    first_time,
    leftovers,
    local_cluster,
    local_twin,
    make_rows,
    scattered,
    squared_error,
    threaded_client,
    with_noise,
)
from tests.dask.scripts import trained_on

X, y = make_rows()


@pytest.fixture(scope="module")
def expected():
    return fingerprint(GBMRegressor(**SMALL).fit(X, y))


class SignalWorker:
    """A callback that sends a signal to a rank's process, after each round in `rank_by_round`."""

    def __init__(self, client, rank_by_round, signal_number=signal.SIGKILL):
        self.client, self.rank_by_round, self.signal = client, rank_by_round, signal_number
        self.victims = {}  # address -> process id

    def __call__(self, event):
        if event.round in self.rank_by_round:
            busy = sorted(at for at, keys in self.client.processing().items() if keys)
            address = busy[self.rank_by_round[event.round]]
            self.victims |= self.client.run(os.getpid, workers=[address])
            os.kill(self.victims[address], self.signal)


def wake(process):
    with suppress(ProcessLookupError):
        os.kill(process, signal.SIGCONT)


def test_killing_rank_zero_and_then_another_keeps_the_model(client, expected):
    signaller = SignalWorker(client, {1: 0, 3: -1})
    with pytest.warns(UserWarning, match="lost tcp://") as warned:
        model = DaskGBMRegressor(**SMALL, callbacks=[signaller]).fit(*chunked(500, X, y))
    assert fingerprint(model) == expected
    assert model.report_.rows == len(y) and len(warned) == 2
    recoveries = [(each.worker, each.round, each.dropped_rows) for each in model.report_.recoveries]
    assert recoveries == list(zip(signaller.victims, [2, 4], [0, 0], strict=True))


def test_a_ranker_survives_although_queries_straddle_the_lost_partitions(client):
    relevance, qid = np.digitize(y, [0, 1]), np.arange(len(y)) % 97
    *data, lazy_qid = chunked(500, X, relevance, qid)
    model = DaskGBMRanker(**SMALL, callbacks=[SignalWorker(client, {2: 1})])
    with pytest.warns(UserWarning, match="at round 3"):
        model.fit(*data, qid=lazy_qid, eval_set=[EvalSet(*data, qid=lazy_qid)])
    local = local_twin(model, X, relevance, qid=qid, eval_set=[EvalSet(X, relevance, qid=qid)])
    assert (fingerprint(model), model.evals_result_) == (fingerprint(local), local.evals_result_)


def test_quantile_leaves_survive(client):
    model = DaskGBMRegressor(**SMALL, objective=Quantile(0.9), subsample=0.8)
    with pytest.warns(UserWarning, match="at round 3"):
        model.set_params(callbacks=[SignalWorker(client, {2: 2})]).fit(*chunked(500, X, y))
    assert fingerprint(model) == fingerprint(local_twin(model, X, y))


def test_early_stopping_survives_a_death_between_the_best_round_and_the_last(client, tmp_path):
    """With no callback the ranks run ahead of the client, so some rounds die with rank 0."""

    def error(y, predicted):
        value = np.mean((y - predicted) ** 2)
        if value == fatal and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return value

    noisy, fatal = with_noise(y), None
    train, valid = (X[:2000], noisy[:2000]), (X[2000:], noisy[2000:])
    model = DaskGBMRegressor(**OVERFITS, eval_metric=Metric(error))
    local = local_twin(model, *train, eval_set=[valid])
    fatal = local.evals_result_["validation_0"]["error"][local.best_iteration_ + 2]
    with pytest.warns(UserWarning, match="lost tcp://"):
        model.fit(*chunked(400, *train), eval_set=[chunked(400, *valid)])
    assert (fingerprint(model), model.evals_result_) == (fingerprint(local), local.evals_result_)


def test_a_worker_that_is_killed_while_binning(client, expected, tmp_path):
    def arm(marker):
        def allreduce(self, array, reduction):
            HostCollective._allreduce = original
            if first_time(marker):
                os.kill(os.getpid(), signal.SIGKILL)
            original(self, array, reduction)

        original, HostCollective._allreduce = HostCollective._allreduce, allreduce

    client.run(arm, tmp_path / "killed", workers=[max(client.nthreads())])
    with pytest.warns(UserWarning, match="at round 0"):
        model = DaskGBMRegressor(**SMALL).fit(*chunked(500, X, y))
    assert fingerprint(model) == expected


def test_a_frozen_worker_is_evicted_and_replaced(client, expected):
    signaller = SignalWorker(client, {2: 1}, signal.SIGSTOP)
    try:
        with pytest.warns(UserWarning, match="silent"):
            model = DaskGBMRegressor(**SMALL, callbacks=[signaller], timeout=3)
            model.fit(*chunked(500, X, y))
    finally:
        for process in signaller.victims.values():
            wake(process)
    assert fingerprint(model) == expected
    assert [each.worker for each in model.report_.recoveries] == list(signaller.victims)
    client.wait_for_workers(3, timeout=120)


def test_a_worker_that_freezes_while_partitions_are_computed(client, expected, tmp_path):
    def freeze_once(block):
        if first_time(tmp_path / "frozen"):
            (tmp_path / "frozen").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        return block

    features, target = chunked(500, X, y)
    features = features.map_blocks(freeze_once, meta=X[:0])
    try:
        with pytest.warns(UserWarning, match="at round 0 .*silent"):
            model = DaskGBMRegressor(**SMALL, timeout=3).fit(features, target)
    finally:
        wake(int((tmp_path / "frozen").read_text()))
    assert fingerprint(model) == expected


def test_a_worker_that_is_replaced_between_persist_and_fit(client, expected):
    data = client.persist(chunked(500, X, y))
    wait(data)
    holder = next(address for address, keys in client.has_what().items() if keys)
    os.kill(client.run(os.getpid)[holder], signal.SIGKILL)
    eventually(lambda: holder not in client.nthreads())
    assert fingerprint(DaskGBMRegressor(**SMALL).fit(*data)) == expected


def test_a_slow_worker_is_not_lost(client, tmp_path):
    def slow_once(y, raw):
        if first_time(tmp_path / "slow"):
            time.sleep(4)
        return squared_error(y, raw)

    model = DaskGBMRegressor(**SMALL, objective=slow_once, timeout=2.5).fit(*chunked(500, X, y))
    assert not model.report_.recoveries and model.booster_.n_rounds == SMALL["n_estimators"]


def test_an_error_on_one_worker_arrives_as_itself(client, expected):
    culprit = max(client.nthreads())

    def out_of_memory(y, raw):
        if get_worker().address == culprit:
            raise MemoryError("no room")
        return squared_error(y, raw)

    with pytest.raises(MemoryError, match="no room") as raised:
        DaskGBMRegressor(**SMALL, objective=out_of_memory).fit(*chunked(500, X, y))
    assert culprit in raised.value.__notes__[-1]
    assert raised.traceback[-1].name == "out_of_memory"
    assert fingerprint(DaskGBMRegressor(**SMALL).fit(*chunked(500, X, y))) == expected


def test_errors_in_the_data_arrive_as_themselves(client):
    with pytest.raises(ValueError, match="partition 2"):
        DaskGBMRegressor(**SMALL).fit(*chunked(500, X, np.where(y == y[1200], np.nan, y)))
    unreadable = chunked(500, y)[0].map_blocks(lambda _: Path("/no/such").read_text(), meta=y[:0])
    with pytest.raises(FileNotFoundError):
        DaskGBMRegressor(**SMALL).fit(*chunked(500, X), unreadable)


def test_ranks_that_all_wait_for_each_other_are_an_error(client):
    def listen(channel, blocks):
        with open_collective(channel, CpuDevice(1), may_fall_back=False) as (collective, _):
            collective._neighbours[0].exchange(None, receive=True)

    with (
        Supervisor(client, 1.5) as supervisor,
        pytest.raises(ConnectionError, match="waited for each"),
    ):
        run_ranks(supervisor, dict.fromkeys(sorted(client.nthreads())[:2], listen))


def test_an_interrupt_stops_all_ranks(client, request):
    # A process that a shell started in the background ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def interrupt():
        try:
            eventually(lambda: any(client.processing().values()) and leftovers(client))
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    data = client.persist(chunked(500, X, y))
    wait(data)
    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
        interrupting = pool.submit(interrupt)
        DaskGBMRegressor(n_estimators=10**6, device="cpu").fit(*data)
    interrupting.result()
    eventually(lambda: not leftovers(client))


def test_the_death_of_a_client_frees_the_cluster(client, expected, monkeypatch):
    monkeypatch.setattr("gpugbm.dask.scheduler_plugin._RECONNECTION_SECONDS", 0.1)
    script = (
        "import sys, distributed, dask.array as da, gpugbm\n"
        "client, X = distributed.Client(sys.argv[1]), da.random.random((900, 2), chunks=(100, 2))\n"
        "stop = lambda event: print('training', flush=True) or sys.stdin.read()\n"
        "gpugbm.DaskGBMRegressor(device='cpu', callbacks=[stop]).fit(X, X[:, 0])\n"
    )
    command = [sys.executable, "-c", script, client.scheduler.address]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as other, ThreadPoolExecutor() as pool:
        try:
            assert other.stdout.readline() == b"training\n"
            queued = pool.submit(DaskGBMRegressor(**SMALL).fit, *chunked(500, X, y))
            eventually(lambda: len(client.cluster.scheduler.plugins["gpugbm"].fits) == 2)
        finally:
            other.kill()
        assert fingerprint(queued.result()) == expected


def test_fits_from_tasks_and_threads_queue(client, expected):
    def fit(_):
        return fingerprint(DaskGBMRegressor(**SMALL).fit(*chunked(500, X, y)))

    in_tasks = client.map(fit, range(4))
    with ThreadPoolExecutor() as pool:
        assert [*pool.map(fit, range(2)), *client.gather(in_tasks)] == [expected] * 6


def test_adaptive_scaling_would_retire_no_rank(client):
    retirable = []

    def ask(event):
        retirable.extend(client.sync(client.scheduler.workers_to_close, target=0))

    DaskGBMRegressor(**SMALL, callbacks=[ask]).fit(*chunked(500, X, y))
    assert not retirable
    eventually(lambda: len(client.sync(client.scheduler.workers_to_close, target=0)) == 3)


def test_check_cluster_tries_an_allreduce(client, capsys):
    found = check_cluster(client)
    printed = capsys.readouterr().out
    assert all(address in printed for address in client.nthreads())
    assert f"numpy {np.__version__}" in printed and "GB free" in printed and "MB by" in printed
    assert not any("trial" in problem or "versions" in problem for problem in found.problems)


def test_check_cluster_flags_another_version_and_a_frozen_worker(client):
    def set_version(version):
        import gpugbm

        gpugbm.__version__ = version

    (odd, _), (frozen, process), _ = client.run(os.getpid).items()
    real = sys.modules["gpugbm"].__version__
    client.run(set_version, "0.0.0", workers=[odd])
    os.kill(process, signal.SIGSTOP)
    try:
        problems = "\n".join(check_cluster(client, timeout=2.5).problems)
    finally:
        os.kill(process, signal.SIGCONT)
        client.run(set_version, real, workers=[odd])
    assert f"0.0.0 on {odd}" in problems and f"{frozen} did not answer" in problems
    assert frozen in client.nthreads()


@pytest.fixture
def threads():
    with threaded_client(3) as client:
        yield client


class RemoveWorker:
    """A callback that takes the first worker out of the cluster after the third round."""

    def __init__(self, client):
        self.client, self.victim = client, min(client.nthreads())

    def __call__(self, event):
        if event.round == 2:
            self.client.sync(self.client.scheduler.unregister, address=self.victim, stimulus_id="t")


def test_a_retired_worker_hands_over_even_scattered_data(threads, expected):
    def retire(event):
        if event.round == 2:
            threads.retire_workers([min(threads.nthreads())])

    data = scattered(threads, X), scattered(threads, y)
    model = DaskGBMRegressor(**SMALL, callbacks=[retire], on_worker_loss="raise").fit(*data)
    assert (fingerprint(model), model.report_.recoveries) == (expected, ())


def test_raise_carries_the_trees_so_far(threads):
    remover, events = RemoveWorker(threads), []
    model = DaskGBMRegressor(
        **SMALL, callbacks=[remover], on_worker_loss=lambda event: events.append(event) or "raise"
    )
    with pytest.raises(WorkerLostError, match=remover.victim) as raised:
        model.fit(*chunked(500, X, y))
    (event,) = events
    assert (raised.value.worker, event.worker, event.rows) == (remover.victim, remover.victim, 1000)
    shorter = GBMRegressor(**SMALL | {"n_estimators": event.round}).fit(X, y)
    assert event.round >= 3 and raised.value.booster.fingerprint == fingerprint(shorter)


def test_scattered_data_cannot_be_resumed(threads):
    model = DaskGBMRegressor(**SMALL, callbacks=[RemoveWorker(threads)])
    with pytest.raises(WorkerLostError, match="scattered") as raised:
        model.fit(scattered(threads, X), scattered(threads, y))
    assert raised.value.booster.n_rounds >= 3


@pytest.mark.parametrize("change", ["values", "lengths"])
def test_data_that_comes_back_different_is_an_error(threads, change):
    features, target = chunked(500, X, y)
    noise = target.map_blocks(lambda block: np.random.default_rng().random(500), meta=y[:0])
    kept = noise < 0.5
    data = (features + noise[:, None], y) if change == "values" else (features[kept], target[kept])
    with pytest.raises(WorkerLostError, match="came back different"):
        DaskGBMRegressor(**SMALL, callbacks=[RemoveWorker(threads)]).fit(*data)


def test_drop_goes_on_without_the_lost_rows(threads):
    model = DaskGBMRegressor(**SMALL, callbacks=[RemoveWorker(threads)], on_worker_loss="drop")
    data = scattered(threads, X), scattered(threads, y)
    with pytest.warns(UserWarning, match="1,000 rows"):
        model.fit(*data)
    (recovery,) = model.report_.recoveries
    assert (model.report_.rows, recovery.dropped_rows) == (2000, 1000)
    roots = model.booster_.trees_to_dataframe().groupby("tree")["count"].first().tolist()
    assert roots == [3000] * recovery.round + [2000] * (SMALL["n_estimators"] - recovery.round)


def break_connection(monkeypatch, is_due):
    """Break the connection of ranks 1 and 0 at an allreduce for which `is_due()` is true.

    Rank 0 then closes its connection to rank 2, whose report may be the first to reach the client.
    """
    allreduce = HostCollective._allreduce

    def breaking(self, array, reduction):
        if self.rank == 1 and is_due():
            self._neighbours[0]._socket.shutdown(socket.SHUT_RDWR)
        allreduce(self, array, reduction)

    monkeypatch.setattr(HostCollective, "_allreduce", breaking)


def test_a_fit_connects_anew_when_a_connection_breaks(threads, expected, monkeypatch):
    addresses, faults = set(threads.nthreads()), []
    break_connection(monkeypatch, lambda: faults and faults.pop())
    model = DaskGBMRegressor(
        **SMALL, callbacks=[lambda event: faults.extend([1] * (event.round == 2))]
    )
    with pytest.warns(UserWarning, match="connected anew at round 3"):
        model.fit(*chunked(500, X, y))
    assert (fingerprint(model), trained_on(model)) == (expected, addresses)
    (note,) = model.report_.notes
    assert all(f"{address} had to stop" in note for address in addresses)


@pytest.mark.parametrize(
    ("policy", "n_sound_rounds", "n_tries"), [("resume", 0, 3), ("resume", 2, 3), ("raise", 2, 0)]
)
def test_a_connection_that_stays_broken_is_named(
    threads, monkeypatch, policy, n_sound_rounds, n_tries
):
    addresses, rounds = sorted(threads.nthreads()), []
    break_connection(monkeypatch, lambda: len(rounds) >= n_sound_rounds)
    model = DaskGBMRegressor(**SMALL, on_worker_loss=policy, callbacks=[rounds.append])
    with warnings.catch_warnings(record=True) as warned, pytest.raises(ConnectionError) as raised:
        warnings.simplefilter("always")
        model.fit(*chunked(500, X, y))
    for rank, peer in [(0, 1), (1, 0), (2, 0)]:
        raised.match(f"{addresses[rank]} had to stop, as its link to {addresses[peer]} broke")
    assert sum("connected anew" in str(warning.message) for warning in warned) == n_tries
    assert sorted(threads.nthreads()) == addresses


def pause(client, addresses):
    """Have Dask pause these workers, as it does when they are short of memory."""

    def lower_threshold(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-9

    client.run(lower_threshold, workers=addresses)
    eventually(lambda: {w.address for w in client.cluster.scheduler.running}.isdisjoint(addresses))


@pytest.mark.parametrize("holds_data", [False, True])
def test_a_worker_that_is_paused_at_the_start_is_left_out(threads, expected, holds_data):
    paused, *others = sorted(threads.nthreads())
    data = (scattered(threads, X), scattered(threads, y)) if holds_data else chunked(500, X, y)
    if holds_data:
        data = threads.persist(data)
        wait(data)
    pause(threads, [paused])
    model = DaskGBMRegressor(**SMALL).fit(*data)
    assert (fingerprint(model), trained_on(model)) == (expected, set(others))
    assert model.report_.notes == (f"{paused} was left out, as it was paused",)


def test_a_cluster_that_stays_paused_is_an_error(threads):
    pause(threads, list(threads.nthreads()))
    with pytest.raises(MemoryError, match=r"tcp://\S+ has been paused"):
        DaskGBMRegressor(**SMALL, timeout=0.5).fit(*chunked(500, X, y))


def test_data_that_no_worker_may_compute_is_an_error(threads):
    data = threads.persist(chunked(500, X + 1), workers="absent")[0] + 1, chunked(500, y)[0]
    with pytest.raises(RuntimeError, match="restrictions"):
        DaskGBMRegressor(**SMALL, timeout=0.5).fit(*data)


def test_a_cluster_without_workers_is_an_error():
    with (
        local_cluster(0) as cluster,
        Client(cluster),
        dask.config.set({"gpugbm.wait-timeout": "500ms"}),
        pytest.raises(RuntimeError, match=r"no worker.*cluster.scale.*wait-timeout") as raised,
    ):
        DaskGBMRegressor().fit(*chunked(500, X, y))
    assert type(raised.value) is RuntimeError
