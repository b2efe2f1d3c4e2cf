"""How a rank's waits come to an end."""

from collections.abc import Callable
from time import monotonic

TICK_SECONDS = 0.05  # the longest that a waiting rank goes without looking up


class Dismissed(Exception):
    """The attempt is over, for a reason that the client knows."""


class LinkBroken(ConnectionError):
    """Another rank cannot be reached."""


class Vigil:
    """Shared by the thread that trains and the one that hears from the client.

    A rank cannot tell a slow peer from a frozen one, so it has no deadline of its own for a
    collective. It waits until the client, which sees all workers' heartbeats, dismisses it.
    """

    def __init__(self) -> None:
        self.is_dismissed = False
        self.waiting_since: float | None = None  # while a collective makes no progress
        self.on_dismissal: list[Callable[[], None]] = []

    def dismiss(self) -> None:
        self.is_dismissed = True
        for callback in self.on_dismissal:
            callback()

    def check(self) -> None:
        if self.is_dismissed:
            raise Dismissed

    def waiting(self) -> None:
        """Call on each turn of a collective's wait, and `moving` when it has ended."""
        self.check()
        if self.waiting_since is None:
            self.waiting_since = monotonic()

    def moving(self) -> None:
        self.waiting_since = None

    @property
    def seconds_waited(self) -> float:
        since = self.waiting_since
        return 0.0 if since is None else monotonic() - since
