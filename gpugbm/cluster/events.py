"""What happens to a fit on a cluster, for `logging`, Dask's event log and `report_.events`."""

import logging
from collections.abc import Callable
from time import monotonic
from typing import Literal, TypedDict

Kind = Literal["phase", "wait", "join", "drain", "loss", "exclusion", "reconnection"]
_NORMAL: tuple[Kind, ...] = ("phase", "join", "drain")  # logged as INFO, and the rest as WARNING


class Event(TypedDict):
    """A plain dict, so that Dask's log, JSON and a data frame all take it as it is."""

    seconds: float  # since the call of `fit`
    round: int  # the rounds that were complete
    kind: Kind
    worker: str | None  # its address, if the event concerns one worker
    message: str


class EventLog:
    """One fit's events. `publish` is given each one's number and the event.

    `log` is given its level, its text, and whether it is news and not just the next phase.
    """

    def __init__(
        self, publish: Callable[[int, Event], object], log: Callable[[int, str, bool], None]
    ) -> None:
        self.events: list[Event] = []
        self.n_rounds = 0
        self._publish, self._log = publish, log
        self._started = monotonic()

    def record(self, kind: Kind, message: str, worker: str | None = None) -> None:
        seconds = monotonic() - self._started
        event = Event(
            seconds=seconds, round=self.n_rounds, kind=kind, worker=worker, message=message
        )
        self.events.append(event)
        level = logging.INFO if kind in _NORMAL else logging.WARNING
        self._log(level, f"At round {self.n_rounds}: {message}", kind != "phase")
        self._publish(len(self.events) - 1, event)
