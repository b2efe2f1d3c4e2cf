"""Fits whose connections break, fall silent, or cannot be opened."""

import asyncio
import socket
from contextlib import ExitStack

import pytest
from distributed import wait

from gpugbm import DaskGBMRegressor, Dataset, check_cluster
from gpugbm.cluster.allreduce import HostCollective
from gpugbm.dask import connections, scheduler_link, scheduler_plugin, scheduler_requests
from tests.dask.clusters import SMALL, chunked, eventually, make_rows, threaded_client
from tests.dask.scripts import assert_is_the_local_model, logged, trained_on, workers_of

X, y = make_rows()
pytestmark = pytest.mark.filterwarnings("ignore:The fit goes on")


@pytest.fixture(scope="module")
def three():
    with threaded_client(3) as client:
        yield client


@pytest.fixture
def closed_port():
    """An address on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{reserved.getsockname()[1]}"


def at_round(number, action):
    return [lambda event: event.round == number and action() and False]


@pytest.mark.parametrize("n_sound_calls", [0, 60], ids=["binning", "training"])
def test_a_connection_that_is_silently_dropped_is_opened_anew(three, monkeypatch, n_sound_calls):
    allreduce, swallowing = HostCollective._allreduce, []

    def dropping(self, array, reduction):
        if self.rank == 1 and self.calls > n_sound_calls and not swallowing:
            ours, nowhere = socket.socketpair()
            connection = self._neighbours[0]
            swallowing.extend([nowhere, connection._socket])
            connection.__init__(ours, connection._peer, connection._token)
        allreduce(self, array, reduction)

    monkeypatch.setattr(HostCollective, "_allreduce", dropping)
    model = DaskGBMRegressor(**SMALL, max_bin=16, timeout=1).fit(*chunked(500, X, y))
    for end in swallowing:
        end.close()
    assert_is_the_local_model(model, X, y)
    [event] = [event for event in model.report_.events if event["kind"] == "reconnection"]
    assert "waited for each other" in event["message"] and bool(event["round"]) == bool(
        n_sound_calls
    )


def cut_link(monkeypatch, closed_port, is_cut):
    """Ranks cannot connect to an address for which `is_cut` is true, and open links break once."""
    connect, allreduce, broken = connections.connect, HostCollective._allreduce, []

    def breaking(self, array, reduction):
        if self.rank == 1 and is_cut(None) and not broken:
            broken.append(self._neighbours[0]._socket.shutdown(socket.SHUT_RDWR))
        allreduce(self, array, reduction)

    def misdirected(address, *arguments, **options):
        return connect(closed_port if is_cut(address) else address, *arguments, **options)

    monkeypatch.setattr(HostCollective, "_allreduce", breaking)
    monkeypatch.setattr(connections, "connect", misdirected)
    monkeypatch.setattr(scheduler_link, "connect", misdirected)


@pytest.mark.parametrize("is_binned", [False, True])
def test_a_worker_that_the_others_can_no_longer_reach_is_left_out(
    three, monkeypatch, closed_port, is_binned
):
    (first, *others), rounds = sorted(three.nthreads()), []
    cut_link(monkeypatch, closed_port, lambda at: len(rounds) > 2 and at in (None, first))
    model = DaskGBMRegressor(**SMALL, timeout=1.5, callbacks=[rounds.append])
    with ExitStack() as stack:
        data = chunked(500, X, y)
        model.fit(*[stack.enter_context(Dataset(*data))] if is_binned else data)
    assert_is_the_local_model(model, X, y)
    assert (workers_of(model, "exclusion"), trained_on(model)) == ([first], set(others))


def test_workers_that_never_reach_each_other_are_named(three, monkeypatch, closed_port):
    cut_link(monkeypatch, closed_port, lambda address: address is not None)
    first = min(three.nthreads())
    with pytest.raises(ConnectionError, match=f"could not connect to {first}.*firewall") as raised:
        DaskGBMRegressor(**SMALL, timeout=1).fit(*chunked(500, X, y))
    assert type(raised.value) is ConnectionError


def test_workers_that_cannot_fetch_from_each_other_are_named(three, monkeypatch, closed_port):
    async def never(*arguments, **options):
        await asyncio.sleep(0.05)
        raise ConnectionRefusedError

    connect = scheduler_link.connect
    monkeypatch.setattr("distributed.worker.get_data_from_worker", never)
    monkeypatch.setattr(
        scheduler_link, "connect", lambda at, *a, **k: connect(closed_port, *a, **k)
    )
    with pytest.raises(ConnectionError, match=r"tcp://\S+ cannot fetch data from tcp://"):
        DaskGBMRegressor(**SMALL, timeout=1).fit(*chunked(500, X), y)


def test_workers_with_a_contact_address_on_which_nothing_listens_are_named(monkeypatch):
    monkeypatch.setattr("gpugbm.dask.versions._MIN_ANSWER_SECONDS", 0.5)
    with threaded_client(0) as client, socket.socket() as first, socket.socket() as second:
        addresses = []
        for name, reserved in enumerate([first, second]):
            reserved.bind(("127.0.0.1", 0))
            addresses.append(f"tcp://127.0.0.1:{reserved.getsockname()[1]}")
            spec = client.cluster.new_spec
            options = spec["options"] | {"contact_address": addresses[-1]}
            client.cluster.worker_spec[name] = spec | {"options": options}
        client.cluster.scale(2)
        client.wait_for_workers(2)
        with pytest.raises(ConnectionError, match="contact_address") as raised:
            DaskGBMRegressor(**SMALL, timeout=0.5).fit(*chunked(500, X), y)
        problems = " ".join(check_cluster(client, timeout=0.5).problems)
        client.cluster.scale(0)
        eventually(lambda: not client.nthreads())
    assert all(address in str(raised.value) and address in problems for address in addresses)


def reset_stream(client):
    client.loop.add_callback(client.scheduler_comm.comm.abort)


@pytest.mark.parametrize("form", ["lazy", "persisted", "dataset"])
def test_the_client_may_lose_its_connection_to_the_scheduler(form):
    with threaded_client(2) as client:
        data = [array + 0 for array in chunked(500, X, y)]
        if form != "lazy":
            data = client.persist(data)
            wait(data)
        if form == "dataset":
            data = [Dataset(*data)]
        callbacks = at_round(2, lambda: reset_stream(client))
        model = DaskGBMRegressor(**SMALL, callbacks=callbacks, on_worker_loss="raise").fit(*data)
        assert len(logged(client, "reconnection")) == 1
        del data
    assert_is_the_local_model(model, X, y)


def test_a_reset_between_two_fits_on_a_dataset_is_no_workers_fault():
    with threaded_client(2) as client, Dataset(*chunked(500, X, y)) as data:
        stream = client.scheduler_comm
        reset_stream(client)
        eventually(lambda: client.status == "running" and client.scheduler_comm is not stream)
        model = DaskGBMRegressor(**SMALL, on_worker_loss="raise").fit(data)
    assert_is_the_local_model(model, X, y)


def test_the_schedulers_answers_may_be_lost(three, monkeypatch):
    """The second request of each kind is carried out, but its answer comes too late."""
    answer, seen, rounds = scheduler_plugin.FitQueuePlugin.answer, [], []

    async def losing(self, fit, request):
        answered = await answer(self, fit, request)
        kind = type(request), getattr(request, "sender", getattr(request, "recipient", 0))
        seen.append(kind)
        if seen.count(kind) == 2:
            await asyncio.sleep(1.5)
        return answered

    monkeypatch.setattr(scheduler_plugin.FitQueuePlugin, "answer", losing)
    monkeypatch.setattr(scheduler_requests, "_FIRST_TRY_SECONDS", 0.6)
    model = DaskGBMRegressor(**SMALL, callbacks=[lambda event: rounds.append(event.round)])
    model.fit(*chunked(500, X, y))
    assert_is_the_local_model(model, X, y)
    assert rounds == list(range(SMALL["n_estimators"]))


def test_a_pooled_connection_of_the_client_may_be_reset(three):
    def reset():
        for comms in three.rpc.available.values():
            for comm in list(comms):
                comm.stream.socket.shutdown(socket.SHUT_RDWR)

    model = DaskGBMRegressor(**SMALL, callbacks=at_round(2, reset)).fit(*chunked(500, X, y))
    assert_is_the_local_model(model, X, y)


def test_the_time_for_which_the_client_was_stopped_does_not_count(monkeypatch):
    now, answers = [0.0], [TimeoutError(), "answer"]

    async def call():
        now[0] += 3600
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    monkeypatch.setattr(scheduler_requests, "monotonic", lambda: now[0])
    monkeypatch.setattr(scheduler_requests, "_RETRY_PAUSE_SECONDS", 0)
    assert asyncio.run(scheduler_requests.call_with_retries(call, 60)) == "answer"
    answers += [TimeoutError()] * 5
    with pytest.raises(TimeoutError, match="scheduler did not answer for 60 s"):
        asyncio.run(scheduler_requests.call_with_retries(call, 60))


def test_a_fit_whose_client_was_away_for_too_long_takes_its_turn_again(three):
    def be_dropped():
        plugin = three.cluster.scheduler.plugins["gpugbm"]
        for fit in plugin.fits.values():
            fit.asked_at -= 10**6
        eventually(lambda: not plugin.fits)

    model = DaskGBMRegressor(**SMALL, callbacks=at_round(2, be_dropped)).fit(*chunked(500, X, y))
    assert_is_the_local_model(model, X, y)
    assert len(workers_of(model, "reconnection")) == 1
