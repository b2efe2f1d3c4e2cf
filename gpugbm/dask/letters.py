"""What ranks and the client tell each other through the board."""

from dataclasses import dataclass
from typing import Any

from gpugbm.dask.builds import SOURCE_DIGEST, explain_difference, name_build

BUILD = SOURCE_DIGEST  # clients of other builds look for it here


@dataclass(frozen=True)
class Seat:
    """One rank's place in one attempt at a fit."""

    ticket: str  # the fit's name on the board
    attempt: int
    addresses: tuple[str, ...]  # of all ranks' workers
    rank: int
    timeout: float
    build: str = BUILD  # the client's

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A client of the first release does not ask for the workers' builds, so they refuse it."""
        if (theirs := state.get("build", "unknown")) != BUILD:
            worker = state["addresses"][state["rank"]]
            builds = {"the client": f"build {theirs}", worker: name_build()}
            raise RuntimeError(explain_difference(builds))
        vars(self).update(state)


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
