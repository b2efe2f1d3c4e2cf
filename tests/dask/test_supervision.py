"""What the client makes of the ranks' letters, in orders that a real cluster seldom produces."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest

from gpugbm.dask.board import Pulse, Survey
from gpugbm.dask.letters import Call, Done, Ready, Stalled
from gpugbm.dask.liveness import Liveness
from gpugbm.dask.recovery import LinksLost
from gpugbm.dask.session import _Attempt

ADDRESSES = ("a", "b", "c")
LOOK = ()  # with no letters to read, the client looks at the cluster
AN_HOUR = object()  # passes without a letter


class ScriptedSession:
    """All workers are alive, and each read of the mailbox gives the next batch of letters."""

    def __init__(self, batches):
        self.now, self.timeout = 0.0, 60.0
        self.liveness = Liveness(self.timeout)
        self._batches = iter(batches)

    def collect(self, cursor):
        batch = next(self._batches)
        if batch is not AN_HOUR:
            return batch
        self.now += 3600
        return LOOK

    def survey(self, watched):
        pulses = dict.fromkeys(ADDRESSES, Pulse(0.0, "running", False, 0.0))
        return Survey(pulses, 0.5, {}, {}, set(), set(), None)

    def answer(self, ranks, answer):
        pass


def supervise(*batches, statuses=("pending",) * 3):
    session = ScriptedSession([from_ranks(Ready, 0, 1, 2), *batches])
    tasks = [SimpleNamespace(status=status) for status in statuses]
    observer = SimpleNamespace(observe=lambda: None)
    with patch("gpugbm.dask.session.monotonic", lambda: session.now):
        return list(_Attempt(session, ADDRESSES, tasks, (), observer).supervise().values())


def from_ranks(kind, *ranks):
    return [kind(rank) for rank in ranks]


def stalled(*ranks):
    return [Stalled(rank, True) for rank in ranks]


def done(*ranks):
    return [Done(rank, rank) for rank in ranks]


def test_ranks_that_all_keep_waiting_are_a_deadlock():
    with pytest.raises(TimeoutError, match="waited for each other"):
        supervise(stalled(0, 1, 2), LOOK, stalled(0, 1, 2), LOOK, stalled(0, 1, 2), LOOK)


def test_ranks_that_keep_waiting_for_one_that_has_finished_are_a_deadlock():
    with pytest.raises(TimeoutError, match="waited for each other"):
        supervise(done(2), stalled(0, 1), stalled(0, 1), LOOK)


def test_ranks_may_wait_for_a_slow_one_for_ever():
    assert supervise(*[stalled(0, 1), LOOK] * 20, done(0, 1, 2)) == [0, 1, 2]


@pytest.mark.parametrize("on_its_way", [[], stalled(0, 1)], ids=["nothing", "an old report"])
def test_the_slow_rank_may_be_the_first_to_finish(on_its_way):
    waiting = [stalled(0, 1), LOOK] * 3
    assert supervise(*waiting, done(2), on_its_way, LOOK, done(0, 1)) == [0, 1, 2]


def test_a_rank_that_writes_has_stopped_waiting():
    waiting = [stalled(0, 1), LOOK] * 3
    moved_on = [Call(0, "observe", (), wants_answer=False)]
    assert supervise(*waiting, moved_on, *[stalled(1, 2), LOOK] * 3, done(0, 1, 2)) == [0, 1, 2]


def test_a_task_may_be_seen_to_finish_before_its_last_letter_arrives():
    statuses = ("finished", "pending", "pending")
    assert supervise(LOOK, done(0), AN_HOUR, done(1, 2), statuses=statuses) == [0, 1, 2]


def test_a_last_letter_that_never_arrives_ends_the_attempt():
    with pytest.raises(LinksLost, match="a lost touch with the scheduler"):
        supervise(LOOK, AN_HOUR, statuses=("finished", "pending", "pending"))
