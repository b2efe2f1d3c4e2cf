"""What the client makes of the ranks' messages, in orders that a real cluster seldom produces."""

from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest

from gpugbm.cluster.recovery import ConnectionsLost
from gpugbm.dask.attempt import _Attempt
from gpugbm.dask.messages import Done, Observe, Ready, Stalled, Unstalled
from gpugbm.dask.snapshot import ClusterSnapshot, WorkerStatus

ADDRESSES = ("a", "b", "c")
LOOK = ()  # with no messages to read, the client looks at the cluster
AN_HOUR = object()  # passes without a message


class ScriptedSupervisor:
    """All workers are alive, and each `receive` gives the next batch of messages."""

    def __init__(self, batches):
        self.now, self.timeout = 0.0, 60.0
        statuses = dict.fromkeys(ADDRESSES, WorkerStatus(0.0, "running", False, 0, 0.0))
        self.members = Mock(snapshot=ClusterSnapshot(statuses, set(ADDRESSES), 0.5))
        self.detector = self.drain = self.trace_broken_links = self.check_tasks = self.reply = (
            Mock()
        )
        self._batches = iter(batches)

    def receive(self):
        batch = next(self._batches)
        if batch is not AN_HOUR:
            return batch
        self.now += 3600
        return LOOK

    def check_workers(self, watched, keys):
        return self.members.snapshot


def supervise(*batches, statuses=("pending",) * 3):
    """The results of three ranks that get ready, and then send these batches of messages."""
    supervisor = ScriptedSupervisor([from_ranks(Ready, 0, 1, 2), *batches])
    tasks = {
        at: SimpleNamespace(status=status, key=None)
        for at, status in zip(ADDRESSES, statuses, strict=True)
    }
    observer = SimpleNamespace(observe=lambda result: None)
    with patch("gpugbm.dask.attempt.monotonic", lambda: supervisor.now):
        return list(_Attempt(supervisor, supervisor, tasks, observer, None).supervise().values())


def from_ranks(kind, *ranks):
    return [kind(rank) for rank in ranks]


def stalled(*ranks):
    return [Stalled(rank) for rank in ranks]


def done(*ranks):
    return [Done(rank, rank) for rank in ranks]


def test_ranks_that_all_keep_waiting_are_a_deadlock():
    with pytest.raises(ConnectionsLost, match="waited for each other"):
        supervise(stalled(0, 1, 2), LOOK, stalled(0, 1, 2), LOOK, stalled(0, 1, 2), LOOK)


def test_ranks_that_keep_waiting_for_one_that_has_finished_are_a_deadlock():
    with pytest.raises(ConnectionsLost, match="waited for each other"):
        supervise(done(2), stalled(0, 1), stalled(0, 1), LOOK)


def test_ranks_may_wait_for_a_slow_one_for_ever():
    assert supervise(*[stalled(0, 1), LOOK] * 20, done(0, 1, 2)) == [0, 1, 2]


@pytest.mark.parametrize("on_its_way", [[], stalled(0, 1)], ids=["nothing", "an old report"])
def test_the_slow_rank_may_be_the_first_to_finish(on_its_way):
    waiting = [stalled(0, 1), LOOK] * 3
    assert supervise(*waiting, done(2), on_its_way, LOOK, done(0, 1)) == [0, 1, 2]


@pytest.mark.parametrize("message", [Observe(0, SimpleNamespace(index=0)), Unstalled(0)])
def test_a_rank_that_sends_another_message_has_stopped_waiting(message):
    waiting = [stalled(0, 1), LOOK] * 3
    assert supervise(*waiting, [message], *[stalled(1, 2), LOOK] * 3, done(0, 1, 2)) == [0, 1, 2]


def test_a_task_may_be_seen_to_finish_before_its_last_message_arrives():
    statuses = ("finished", "pending", "pending")
    assert supervise(LOOK, done(0), AN_HOUR, done(1, 2), statuses=statuses) == [0, 1, 2]


def test_a_last_message_that_never_arrives_ends_the_attempt():
    with pytest.raises(ConnectionsLost, match="a lost touch with the scheduler"):
        supervise(LOOK, AN_HOUR, statuses=("finished", "pending", "pending"))
