"""An exchange that can no longer finish raises, and never hangs."""

import socket

import pytest

from gpugbm.cluster.cancellation import AttemptCancelled, CancellationToken
from gpugbm.cluster.sockets import PeerUnreachable, SocketConnection
from tests.cluster.threaded_ranks import on_ranks


def test_a_peer_that_closes_its_connection_is_named():
    with pytest.raises(PeerUnreachable, match="rank 1"):
        on_ranks(2, lambda ours: ours.rank or ours.allgather(None))


def test_cancellation_ends_a_wait_for_a_silent_peer():
    class CancelledOnceWaiting(CancellationToken):
        def note_waiting(self):
            super().note_waiting()
            self.cancel()

    ours, theirs = socket.socketpair()
    connection = SocketConnection(ours, "silent", CancelledOnceWaiting())
    with theirs, pytest.raises(AttemptCancelled):
        connection.exchange(None, receive=True)
    connection.close()
