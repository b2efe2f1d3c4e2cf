"""Drives a fit through changes of its cluster, by what happens and never by the clock."""

import os
import signal
import time

from gpugbm import GBMRegressor

# A fit that only its script ends. So much is left of it that every newcomer pays.
ENDLESS = {"n_estimators": 10**6, "max_depth": 3, "learning_rate": 0.02, "device": "cpu"}
_MAX_SECONDS = 600


class Script:
    """A callback that runs a generator, and ends the fit after it.

    The generator yields conditions, and goes on after the first round at which each one is true.
    """

    def __init__(self, steps, pause=0.02):
        self._pause = pause  # after each round, which keeps the rounds few
        self._steps, self._condition = steps, lambda: True
        self._deadline = time.monotonic() + _MAX_SECONDS

    def __call__(self, event):
        assert time.monotonic() < self._deadline, "the script is stuck"
        time.sleep(self._pause)
        if self._condition():
            self._condition = next(self._steps, None)
        return self._condition is None


def next_round():
    return True


def logged(client, kind):
    """The events of this kind in Dask's log."""
    events = client.cluster.scheduler.get_events("gpugbm")
    return [event for _, event in events if event["kind"] == kind]


def after(client, kind, count=1):
    """A condition: Dask's log has this many more events of a kind than it has now."""
    total = len(logged(client, kind)) + count
    return lambda: len(logged(client, kind)) >= total


def workers_of(model, kind):
    return [event["worker"] for event in model.report_.events if event["kind"] == kind]


def trained_on(model):
    return {worker.address for worker in model.report_.workers}


def assert_is_the_local_model(model, *data):
    changes = {"n_estimators": model.booster_.n_rounds, "callbacks": None, "device": "cpu"}
    local = GBMRegressor(**model.to_local().get_params() | changes).fit(*data)
    assert model.booster_.fingerprint == local.booster_.fingerprint


def grow_lose_and_drain(client):
    """From one worker to four, to three by a loss, and to two by a drain."""
    joined = after(client, "join", 3)
    client.cluster.scale(4)
    yield joined
    lost = after(client, "loss")
    nanny = min(client.cluster.workers.values(), key=lambda nanny: nanny.worker_address)  # rank 0
    nanny.process.on_exit = None  # so that it starts no replacement
    os.kill(nanny.pid, signal.SIGKILL)
    yield lost
    drained = after(client, "drain")
    client.retire_workers([min(client.nthreads())])
    yield drained


def assert_has_grown_lost_and_drained(model):
    counts = [len(workers_of(model, kind)) for kind in ("join", "loss", "drain")]
    assert (counts, len(model.report_.workers)) == ([3, 1, 1], 2)
    assert [one.worker for one in model.report_.recoveries] == workers_of(model, "loss")
