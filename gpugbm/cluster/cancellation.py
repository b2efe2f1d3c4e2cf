"""Ends a rank's waits once the client has ended the attempt.

A rank cannot tell a slow peer from a frozen one, so it sets no deadline of its own on a collective
call. It waits in short steps, and between them asks whether the client, which sees every worker's
heartbeat, has cancelled the attempt.
"""

from collections.abc import Callable
from time import monotonic

POLL_SECONDS = 0.05  # the longest that a waiting rank goes without checking for cancellation


class AttemptCancelled(Exception):
    """Unwinds a rank whose attempt is over. It has no message, as the client knows the reason."""


class CancellationToken:
    """Shared by a rank's training thread and the thread that hears from the client.

    The second cancels the first through it. It also learns how long the first has been waiting for
    other ranks, so that the client can recognise a deadlock.
    """

    def __init__(self) -> None:
        self.is_cancelled = False
        self.on_cancel: list[Callable[[], None]] = []  # called by the thread that cancels
        self._waiting_since: float | None = None

    def cancel(self) -> None:
        self.is_cancelled = True
        for callback in self.on_cancel:
            callback()

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise AttemptCancelled

    def note_waiting(self) -> None:
        """Call on each turn of a loop that waits for another rank. Raises if cancelled."""
        self.raise_if_cancelled()
        if self._waiting_since is None:
            self._waiting_since = monotonic()

    def note_progress(self) -> None:
        """Call when data has moved, or the wait is over."""
        self._waiting_since = None

    @property
    def seconds_waited(self) -> float:
        """How long the current wait has gone without progress; 0 if the rank is not waiting."""
        since = self._waiting_since
        return 0.0 if since is None else monotonic() - since
