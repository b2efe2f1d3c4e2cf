"""The real loop, host transport and recovery on ranks in one process, with faults from a seed.

`python -m tests.dask.test_simulation 0 1000` runs a range of seeds; a failing one replays alone.
"""

import functools
import logging
import sys
import warnings

import numpy as np
import pytest

from gpugbm import GBMClassifier, GBMRegressor, WorkerLostError
from gpugbm.dask.host import HostCollective
from gpugbm.dask.recovery import (
    MAX_FRUITLESS_RECOVERIES,
    WorkerLoss,
    WorkersLost,
    train_through_losses,
)
from gpugbm.dask.vigil import LinkBroken
from gpugbm.data.partition import Partition
from gpugbm.job import CallbackResult
from gpugbm.report import join_summaries
from gpugbm.training.train import train
from gpugbm_kernels.cpu import CpuDevice
from tests.dask.clusters import fingerprint, make_rows
from tests.dask.sockets import on_linked_ranks

X, y = make_rows(240, 4)
TINY = {"n_estimators": 5, "max_depth": 2, "max_bin": 16, "device": "cpu"}


def slow_down_then_stop(event):
    event.learning_rate *= 0.7
    return event.round == 3


SCENARIOS = [
    (GBMRegressor, {}, y, None),
    (GBMRegressor, {"subsample": 0.7, "colsample_bynode": 0.5}, y, None),
    (GBMRegressor, {"callbacks": [slow_down_then_stop]}, y, None),
    (GBMRegressor, {"early_stopping_rounds": 2}, y, [(X, -y)]),
    (GBMClassifier, {"n_estimators": 3}, np.digitize(y, [-0.5, 0.5]), None),
]


class Killed(BaseException):
    pass


class Mortal(HostCollective):
    """Dies as it starts its call number `last_call`."""

    last_call = None

    def _allreduce(self, array, reduction):
        self._live()
        super()._allreduce(array, reduction)

    def _allgather(self, value):
        self._live()
        return super()._allgather(value)

    def _live(self):
        if self.calls == self.last_call:
            raise Killed


class LossyMail:
    """An unsteered rank 0 does not wait for the client, so its last rounds may die with it."""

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


class SimulatedTeam:
    """Each attempt has another number of ranks and another layout, and may lose a rank."""

    def __init__(self, sets, rng, n_faults, latest_call):
        self.sets, self.rng, self.n_faults, self.latest_call = sets, rng, n_faults, latest_call
        self.lost = []

    def run(self, job, observer):
        size = int(self.rng.integers(2, 6))
        shares = [self.deal(whole, size) for whole in self.sets]
        victim, last_call = self.rng.integers(size), self.rng.integers(self.latest_call) + 1
        mail = LossyMail(observer, self.rng.integers(8))

        def run_rank(rank, links):
            collective = Mortal(rank, size, links)
            if rank == victim and len(self.lost) < self.n_faults:
                collective.last_call = last_call
            parts, *eval_partitions = (share[rank] for share in shares)
            listener = None if rank else observer if job.has_callbacks else mail
            with CpuDevice(1) as device:
                return train(job, parts, eval_partitions, device, collective, listener)

        futures = on_linked_ranks(size, run_rank)
        errors = [future.exception() for future in futures]
        if isinstance(errors[victim], Killed):
            assert all(isinstance(error, Killed | LinkBroken | None) for error in errors), errors
            self.lost.append(f"worker {len(self.lost)}")
            raise WorkersLost([WorkerLoss(self.lost[-1], "killed")])
        summaries = {str(rank): future.result() for rank, future in enumerate(futures)}
        mail.deliver()
        return join_summaries(summaries, "host")

    def deal(self, whole, size):
        cuts = np.sort(self.rng.integers(len(whole.y), size=6))
        share = [[] for _ in range(size)]
        for index, rows in enumerate(np.split(np.arange(len(whole.y)), cuts)):
            share[self.rng.integers(size)].append(
                Partition(whole.X[rows], whole.y[rows], index=index)
            )
        return share

    def dropped_rows(self, worker):
        return 0

    def reload(self):
        pass


def fit(scenario, rng=None, n_faults=0, latest_call=1):
    """A local fit, or with `rng` a simulated one."""
    estimator, parameters, target, eval_set = SCENARIOS[scenario]
    model = estimator(**TINY | parameters)

    def train_simulated(job, data, eval_data, monitor):
        model.team = SimulatedTeam([data, *eval_data], rng, n_faults, latest_call)
        return train_through_losses(model.team, job, monitor, "resume")

    if rng:
        model._train = train_simulated
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The fit goes on")
        return model.fit(X, target, eval_set=eval_set)


@functools.cache
def undisturbed(scenario):
    """The local model, and about how many collective calls it takes a team."""
    return fit(scenario), fit(scenario, np.random.default_rng(0)).report_.collective_calls


def simulate(seed):
    scenario = seed % len(SCENARIOS)
    expected, n_calls = undisturbed(scenario)
    rng = np.random.default_rng(seed)
    model = fit(scenario, rng, rng.integers(MAX_FRUITLESS_RECOVERIES) + 1, n_calls)
    assert fingerprint(model) == fingerprint(expected), f"seed {seed}"
    assert model.evals_result_ == expected.evals_result_, f"seed {seed}"
    assert [recovery.worker for recovery in model.report_.recoveries] == model.team.lost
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
