"""A few seeds of the fault simulation in `simulation`, and tests of the simulation itself."""

import hashlib
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from gpugbm import WorkerLostError
from gpugbm.dask.fit_queue import QueuedFit
from gpugbm.dask.scheduler_link import SchedulerLink
from tests.cluster.simulation import faults
from tests.cluster.simulation.run import PHASES, Run, describe_coverage
from tests.cluster.simulation.worker import get_worker

_REPLAYED = range(4)


@pytest.fixture(scope="module")
def runs():
    return [Run(seed).check() for seed in range(4 * len(faults.FAULTS))]


def test_the_seeds_strike_with_every_fault_and_in_every_phase(runs):
    struck = Counter(pair for run in runs for pair in run.struck)
    print(describe_coverage(struck))
    print(events := sum((run.events for run in runs), Counter()))
    assert {name for name, _ in struck} == {fault.__name__ for fault in faults.FAULTS}
    for phase in PHASES:
        assert len({name for name, when in struck if when == phase}) >= 5, phase
    assert events.keys() >= {"join", "drain", "loss", "reconnection"}
    assert sum(run.error is None for run in runs) > len(runs) / 2


def digest_traces(runs):
    return hashlib.sha256(repr([run.world.trace for run in runs]).encode()).hexdigest()


def test_a_seed_replays_in_a_process_with_other_hashes(runs):
    code = (
        f"from {__name__} import Run, digest_traces\n"
        f"print(digest_traces([Run(seed).check() for seed in reversed({_REPLAYED})][::-1]))"
    )
    root = Path(__file__).parents[2]
    paths = os.pathsep.join([str(root), str(root / "kernels")])
    environment = os.environ | {"PYTHONHASHSEED": "12345", "PYTHONPATH": paths}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == digest_traces(runs[seed] for seed in _REPLAYED)


class DoomedRun(Run):
    """In each attempt, the first worker to start binning is killed."""

    def enter_phase(self, phase):
        if phase == "binning" and len(self.struck) == self.events["loss"]:
            self.struck.append(("kill", phase))
            get_worker().machine.crash()


def test_recovery_that_makes_no_progress_gives_up():
    run = DoomedRun(0, planned=[], n_workers=5)
    run.is_scattered = False
    run.check()
    assert isinstance(run.error, WorkerLostError) and run.error.booster is None
    assert "3 recoveries in a row" in str(run.error)


def test_it_notices_a_repeated_request_that_takes_effect_twice(monkeypatch):
    def post_always(self, request):
        self._last_posts.clear()
        post(self, request)

    post = QueuedFit.post
    monkeypatch.setattr(QueuedFit, "post", post_always)
    with pytest.raises(AssertionError, match="Replay"):
        for seed in range(10):
            Run(seed, [(faults.lose_answers, "binning")]).check()


def test_it_notices_a_fit_that_stays_in_the_queue(monkeypatch):
    monkeypatch.setattr(SchedulerLink, "close", lambda self: None)
    with pytest.raises(AssertionError, match=r"left behind .*'plugins'"):
        Run(1, planned=[]).check()
