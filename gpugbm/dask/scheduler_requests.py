"""What a client and its ranks ask of the scheduler's plugin, and how they send it.

Any connection may break or fall silent, and the sender then cannot tell whether its request has
arrived. So every request here has the same effect however often it is repeated.
"""

import asyncio
import pickle
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, Generic, TypeVar

from dask.typing import Key

from gpugbm.cluster.events import Event
from gpugbm.dask.snapshot import ClusterSnapshot, Departure

Answer = TypeVar("Answer")

CLIENT = -1  # as a sender or recipient of messages; any other is a rank
PLUGIN_NAME = "gpugbm"  # also of its handler
_FIRST_TRY_SECONDS = 4.0  # each later try may take twice as long as the one before
_MIN_SCHEDULER_TIMEOUT = 60.0  # a large graph keeps even a healthy scheduler busy
_RETRY_PAUSE_SECONDS = 0.1


@dataclass(frozen=True)
class Ticket:
    """What the queue must know of a fit."""

    fit_id: str
    client_id: str
    workers: frozenset[str] | None  # the names or addresses that it may use; None is all
    is_exclusive: bool  # If not, it runs at once, and keeps no other fit waiting.
    wait_timeout: float  # a fit whose client asks nothing for this long loses its place
    is_nested: bool  # whether it was started from a callback of another fit


@dataclass(frozen=True)
class Turn:
    ahead: dict[str, str]  # what each fit is doing that this one must wait for, by its id


@dataclass(frozen=True)
class Payloads:
    messages: list[bytes]  # pickled, in the order in which they were posted


class Request(Generic[Answer]):
    """Concerns one fit. If that is not in the queue, the answer is None."""

    def pickle_answer(self, answer: Answer | None) -> bytes:
        """As `pickle.dumps`, but lets mypy check that the answer is of this request's type."""
        return pickle.dumps(answer)


@dataclass(frozen=True)
class AwaitTurn(Request[Turn]):
    """Answered as soon as no fit is ahead, or after the wait."""

    wait_seconds: float


@dataclass(frozen=True)
class PostMessages(Request[None]):
    """Queue messages for their recipients, unless the attempt is over."""

    attempt: int
    sender: int
    number: int  # of this request among the sender's, so that a repetition is recognised
    messages: Sequence[tuple[int, bytes]]  # each recipient, and its pickled message


@dataclass(frozen=True)
class FetchMessages(Request[Payloads]):
    """Answered as soon as there are messages, or after the wait; with None if the attempt ends."""

    attempt: int
    recipient: int
    n_received: int  # the messages that the recipient has had already in this attempt
    wait_seconds: float


@dataclass(frozen=True)
class EndAttempt(Request[None]):
    """Discard the attempt's messages. Its ranks cancel themselves when they next fetch."""

    attempt: int


@dataclass(frozen=True)
class GetSnapshot(Request[ClusterSnapshot]):
    """Answered as soon as the keys are in memory and the fit has a worker, or after the wait."""

    keys: Sequence[Key]
    wait_seconds: float


@dataclass(frozen=True)
class ExplainDepartures(Request[dict[str, Departure]]):
    addresses: Collection[str]


@dataclass(frozen=True)
class EvictWorker(Request[None]):
    """Remove a frozen worker, and have its nanny replace it, as Dask would do after minutes."""

    address: str


@dataclass(frozen=True)
class LogEvent(Request[None]):
    """Add an event to Dask's log, under the topic "gpugbm"."""

    number: int  # among the fit's events
    event: Event


@dataclass(frozen=True)
class ReserveWorkers(Request[None]):
    """Have adaptive scaling spare these workers, and grow the cluster to `n_wanted`."""

    addresses: frozenset[str]
    n_wanted: int


@dataclass(frozen=True)
class KeepKeys(Request[None]):
    """If the client's connection breaks, keep these results until it is back."""

    keys: Sequence[Key]


@dataclass(frozen=True)
class ReclaimKeys(Request[bool]):
    """Give the kept results back to the client. The answer is False if some are gone."""

    keys: Sequence[Key]


@dataclass(frozen=True)
class IsQueued(Request[bool]):
    """A worker asks this between attempts, to learn when it may free what it keeps for the fit."""


@dataclass(frozen=True)
class EndFit(Request[None]):
    """End any attempt and leave the queue, so that the next fits have their turn."""


async def send_request(
    scheduler: Any, fit_id: str, request: Request[Answer], timeout: float
) -> Answer | None:
    """Return the plugin's answer, or None if the fit is no longer in its queue.

    This runs on the event loop of a client or a worker, and takes that one's `scheduler` attribute.
    """
    call = partial(getattr(scheduler, PLUGIN_NAME), fit_id=fit_id, pickled=pickle.dumps(request))
    answer = await call_with_retries(call, timeout)
    return pickle.loads(answer) if answer else None


def scheduler_timeout(timeout: float) -> float:
    """How long the scheduler may leave a fit without an answer, given the fit's `timeout`."""
    return max(timeout, _MIN_SCHEDULER_TIMEOUT)


async def call_with_retries(call: Callable[[], Awaitable[Answer]], timeout: float) -> Answer:
    """Call the scheduler until it answers. Dask discards the connection of each try that fails.

    A try counts for no more than its own limit, since it is this process that was stopped if it
    took longer.
    """
    waited, limit = 0.0, _FIRST_TRY_SECONDS
    while True:
        started = monotonic()
        try:
            async with asyncio.timeout(limit):
                return await call()
        except OSError as error:
            seconds = min(monotonic() - started, limit)
            waited += seconds + _RETRY_PAUSE_SECONDS
            if waited >= timeout:
                raise TimeoutError(
                    f"the Dask scheduler did not answer for {timeout:g} s; check that it is "
                    "running, and the network to it"
                ) from error
            limit = max(limit, min(2 * seconds, timeout - waited))
        await asyncio.sleep(_RETRY_PAUSE_SECONDS)
