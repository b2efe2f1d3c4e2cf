"""What the ranks and the client tell each other during an attempt.

A rank sends these through its `channel`, the scheduler relays them unread, and `attempt`
handles them. The client never speaks first: all that it sends are answers to a `Query`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from gpugbm.job import CallbackResult, Progress, RoundResult
from gpugbm.notices import Notice

Answer = TypeVar("Answer")
Result = TypeVar("Result")


@dataclass(frozen=True)
class RankInfo:
    """One rank's place in one attempt. The client sends it as part of the rank's task."""

    fit_id: str  # the fit's name in the scheduler's queue
    attempt: int
    addresses: tuple[str, ...]  # of all ranks' workers, in the order of the ranks
    rank: int
    timeout: float  # the estimator's, in seconds
    is_exclusive: bool  # If not, another fit's rank may be running on the same worker.


@dataclass(frozen=True)
class Message:
    """From a rank to the client."""

    rank: int


@dataclass(frozen=True)
class Query(Message, Generic[Answer]):
    """A message after which the rank waits for the client's answer."""


# The start of an attempt.


@dataclass(frozen=True)
class AllReady:
    """Every rank accepts connections, so they may connect to each other."""


@dataclass(frozen=True)
class Ready(Query[AllReady]):
    """The rank has its blocks and accepts connections. A rank that is alone gets no answer."""


# Rank 0's calls of the `job.Observer` in the client.


@dataclass(frozen=True)
class Notify(Message):
    """Any other rank may send this too, to warn that it uses its CPU."""

    notices: Sequence[Notice]


@dataclass(frozen=True)
class Begin(Query[Progress]):
    initial: Progress
    digest: str | None


@dataclass(frozen=True)
class Reject(Query[Progress]):
    """The checkpoint that the client offered cannot be resumed."""


@dataclass(frozen=True)
class Observe(Message):
    """A round of a fit without callbacks. The ranks have gone on to the next."""

    result: RoundResult


@dataclass(frozen=True)
class ObserveAndWait(Query[CallbackResult]):
    """A round of a fit with callbacks, which may stop it or change its learning rate."""

    result: RoundResult


# A long wait for other ranks.


@dataclass(frozen=True)
class Stalled(Message):
    """The rank has waited for another for longer than the timeout. Repeated while that lasts."""


@dataclass(frozen=True)
class Unstalled(Message):
    """The wait that `Stalled` reported has ended."""


# A rank's last message.


@dataclass(frozen=True)
class Done(Message, Generic[Result]):
    result: Result


@dataclass(frozen=True)
class Failed(Message):
    error: bytes  # pickled, with its traceback


@dataclass(frozen=True)
class Disconnected(Message):
    """A connection to another rank broke, most likely because that rank failed or died."""

    reason: str
    unreachable: str | None = None  # the worker that it could not connect to for a whole timeout
