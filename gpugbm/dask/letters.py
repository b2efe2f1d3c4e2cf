"""What ranks and the client tell each other through the board."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Seat:
    """One rank's place in one attempt at a fit."""

    ticket: str  # the fit's name on the board
    attempt: int
    addresses: tuple[str, ...]  # of all ranks' workers
    rank: int
    timeout: float


@dataclass(frozen=True)
class Letter:
    """From a rank to the client."""

    rank: int


@dataclass(frozen=True)
class Ready(Letter):
    """The rank has its partitions and accepts links. The client answers all once all are ready."""


@dataclass(frozen=True)
class Call(Letter):
    """A call of one of the observer's methods."""

    method: str
    arguments: tuple[Any, ...]
    wants_answer: bool


@dataclass(frozen=True)
class Stalled(Letter):
    """Repeated while one collective outlasts the timeout, and withdrawn when it has ended."""

    is_stalled: bool


@dataclass(frozen=True)
class Done(Letter):
    result: Any


@dataclass(frozen=True)
class Failed(Letter):
    error: bytes  # pickled, with its traceback


@dataclass(frozen=True)
class CutOff(Letter):
    """A link broke. Most likely this only echoes another rank's error or death."""

    message: str
