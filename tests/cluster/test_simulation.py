"""A fit that loses ranks ends with the same model as one that loses none.

The training loop, the host transport and the recovery are the real ones. The ranks are threads, and
a seed decides their number, their rows and their deaths, so a seed that fails can be run again
alone. `python -m tests.cluster.test_simulation 0 1000` runs a range of seeds.
"""

import functools
import logging
import sys
import warnings

import numpy as np
import pytest

from gpugbm import GBMClassifier, GBMRegressor, WorkerLostError
from gpugbm.cluster.allreduce import HostCollective
from gpugbm.cluster.events import EventLog
from gpugbm.cluster.recovery import (
    MAX_RECOVERIES_WITHOUT_PROGRESS,
    WorkerLoss,
    WorkersLost,
    train_with_recovery,
)
from gpugbm.cluster.sockets import PeerUnreachable
from gpugbm.data.partition import Partition
from gpugbm.job import CallbackResult
from gpugbm.report import join_summaries
from gpugbm.training.train import train
from gpugbm_kernels.cpu import CpuDevice
from tests.cluster.threaded_ranks import run_connected

_rng = np.random.default_rng(0)
X = _rng.normal(size=(240, 4))
y = X[:, 0] * X[:, 1] + np.sin(3 * X[:, 2]) + _rng.normal(0, 0.1, len(X))
X[_rng.random(X.shape) < 0.05] = np.nan
TINY = {"n_estimators": 5, "max_depth": 2, "max_bin": 16, "device": "cpu"}


def slow_down_then_stop(event):
    event.learning_rate *= 0.7
    return event.round == 3


# Each has an estimator, its parameters, a target and an eval set.
SCENARIOS = [
    (GBMRegressor, {}, y, None),
    (GBMRegressor, {"subsample": 0.7, "colsample_bynode": 0.5}, y, None),
    (GBMRegressor, {"callbacks": [slow_down_then_stop]}, y, None),
    (GBMRegressor, {"early_stopping_rounds": 2}, y, [(X, -y)]),
    (GBMClassifier, {"n_estimators": 3}, np.digitize(y, [-0.5, 0.5]), None),
]


class Killed(BaseException):
    pass


class DyingCollective(HostCollective):
    """Raises `Killed` as it starts its call number `last_call`."""

    last_call = None

    def _allreduce(self, array, reduction):
        self._die_if_due()
        super()._allreduce(array, reduction)

    def _allgather(self, value):
        self._die_if_due()
        return super()._allgather(value)

    def _die_if_due(self):
        if self.calls == self.last_call:
            raise Killed


class LaggingObserver:
    """Delivers the first `n_delivered` rounds at once, and the rest only on `deliver`.

    Without callbacks, rank 0 does not wait for the client, so its last rounds may die with it.
    """

    def __init__(self, observer, n_delivered):
        self.begin, self.notify, self.observer = observer.begin, observer.notify, observer
        self.n_delivered, self.undelivered = n_delivered, []

    def observe(self, round_):
        self.undelivered.append(round_)
        if self.n_delivered:
            self.n_delivered -= 1
            self.deliver()
        return CallbackResult()

    def deliver(self):
        while self.undelivered:
            self.observer.observe(self.undelivered.pop(0))


class SimulatedLauncher:
    """Each attempt has another number of ranks and other partitions.

    Until `n_faults` ranks have died, one rank of each attempt dies at a random call, at the latest
    at `latest_call`.
    """

    def __init__(self, sets, rng, n_faults, latest_call):
        self.sets, self.rng, self.n_faults, self.latest_call = sets, rng, n_faults, latest_call
        self.lost, self.events = [], EventLog()

    def run_attempt(self, job, observer):
        size = int(self.rng.integers(2, 6))
        sets = [self.distribute(whole, size) for whole in self.sets]
        victim, last_call = self.rng.integers(size), self.rng.integers(self.latest_call) + 1
        lagging = LaggingObserver(observer, self.rng.integers(8))

        def run_rank(rank, connections):
            collective = DyingCollective(rank, size, connections)
            if rank == victim and len(self.lost) < self.n_faults:
                collective.last_call = last_call
            partitions, *eval_partitions = (by_rank[rank] for by_rank in sets)
            own_observer = None if rank else observer if job.has_callbacks else lagging
            with CpuDevice(1) as device:
                return train(job, partitions, eval_partitions, device, collective, own_observer)

        futures = run_connected(size, run_rank)
        errors = [future.exception() for future in futures]
        if isinstance(errors[victim], Killed):
            assert all(isinstance(error, Killed | PeerUnreachable | None) for error in errors), (
                errors
            )
            self.lost.append(f"worker {len(self.lost)}")
            raise WorkersLost([WorkerLoss(self.lost[-1], "killed")])
        summaries = {str(rank): future.result() for rank, future in enumerate(futures)}
        lagging.deliver()
        return join_summaries(summaries, "host")

    def distribute(self, whole, size):
        """Split the rows into seven partitions, and return a random list of them for each rank."""
        bounds = np.sort(self.rng.integers(len(whole.y), size=6))
        by_rank = [[] for _ in range(size)]
        for index, rows in enumerate(np.split(np.arange(len(whole.y)), bounds)):
            by_rank[self.rng.integers(size)].append(
                Partition(whole.X[rows], whole.y[rows], index=index)
            )
        return by_rank

    def n_dropped_rows(self, worker):
        return 0

    def recompute_data(self):
        pass


def fit(scenario, rng=None, n_faults=0, latest_call=1):
    """A local fit, or with `rng` a simulated one."""
    estimator, parameters, target, eval_set = SCENARIOS[scenario]
    model = estimator(**TINY | parameters)

    def train_simulated(job, data, eval_data, monitor):
        model.launcher = SimulatedLauncher([data, *eval_data], rng, n_faults, latest_call)
        return train_with_recovery(model.launcher, job, monitor, "resume")

    if rng:
        model._train = train_simulated
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The fit goes on")
        return model.fit(X, target, eval_set=eval_set)


@functools.cache
def undisturbed(scenario):
    """The local model, and about how many collective calls it takes on several ranks."""
    return fit(scenario), fit(scenario, np.random.default_rng(0)).report_.collective_calls


def simulate(seed):
    """Check one fit with faults, and return the rounds at which it lost a rank."""
    scenario = seed % len(SCENARIOS)
    expected, n_calls = undisturbed(scenario)
    rng = np.random.default_rng(seed)
    model = fit(scenario, rng, rng.integers(MAX_RECOVERIES_WITHOUT_PROGRESS) + 1, n_calls)
    assert model.booster_.fingerprint == expected.booster_.fingerprint, f"seed {seed}"
    assert model.evals_result_ == expected.evals_result_, f"seed {seed}"
    assert [recovery.worker for recovery in model.report_.recoveries] == model.launcher.lost
    return [recovery.round for recovery in model.report_.recoveries]


def test_every_seed_ends_with_the_undisturbed_model():
    rounds = [round_ for seed in range(40) for round_ in simulate(seed)]
    assert len(rounds) > 30 and len(set(rounds)) > 3  # faults struck, early and late


def test_a_seed_replays():
    assert [simulate(seed) for seed in range(5)] == [simulate(seed) for seed in range(5)]


def test_recovery_that_makes_no_progress_gives_up():
    with pytest.raises(WorkerLostError, match="3 recoveries in a row") as raised:
        fit(0, np.random.default_rng(0), n_faults=100, latest_call=1)
    assert (raised.value.worker, raised.value.booster) == ("worker 3", None)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    seeds = range(*map(int, sys.argv[1:]))
    n_losses = sum(len(simulate(seed)) for seed in seeds)
    print(f"{len(seeds)} seeds and {n_losses} lost ranks, all with the undisturbed model")
