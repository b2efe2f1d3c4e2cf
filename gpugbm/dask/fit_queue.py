"""The scheduler's record of the fits: whose turn it is, and the messages that are on their way.

Messages pass through as bytes, so the scheduler imports nothing that they contain.
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic

from dask.typing import Key

from gpugbm.dask.scheduler_requests import FetchMessages, Payloads, PostMessages, Ticket
from gpugbm.dask.snapshot import allowed_workers


class _MessageQueue:
    """One recipient's messages. Each stays until a later fetch counts it as received."""

    def __init__(self) -> None:
        self.messages: list[bytes] = []
        self.n_discarded = 0
        self.changed = asyncio.Event()  # ends the wait of a fetch

    async def fetch(self, n_received: int, wait_seconds: float) -> list[bytes]:
        if n_received > self.n_discarded:  # A fetch that its sender has given up may come late.
            del self.messages[: n_received - self.n_discarded]
            self.n_discarded = n_received
        if not self.messages:
            await wait_for_event(self.changed, wait_seconds)
        self.changed.clear()
        return list(self.messages)


class QueuedFit:
    """A fit that runs or waits."""

    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.turn = asyncio.Event()
        self.asked_at = monotonic()  # when the client made its latest request
        self.activity = "waiting for its turn"  # or the message of its latest phase
        self.n_events = 0
        self.reserved: frozenset[str] = frozenset()  # addresses
        self.n_wanted = 0  # of workers
        self.keys: Sequence[Key] = ()
        self.queues: dict[int, _MessageQueue] = defaultdict(_MessageQueue)  # by recipient
        self._attempt = 0  # the current one; the ranks of an earlier one are told that it is over
        self._last_posts: dict[int, int] = {}  # the number of each sender's latest request

    def post(self, request: PostMessages) -> None:
        self.end_attempt(request.attempt - 1)
        is_new = request.number > self._last_posts.get(request.sender, -1)
        if request.attempt == self._attempt and is_new:
            self._last_posts[request.sender] = request.number
            for recipient, message in request.messages:
                self.queues[recipient].messages.append(message)
                self.queues[recipient].changed.set()

    async def fetch(self, request: FetchMessages) -> Payloads | None:
        self.end_attempt(request.attempt - 1)
        if request.attempt != self._attempt:
            return None
        queue = self.queues[request.recipient]
        messages = await queue.fetch(request.n_received, request.wait_seconds)
        return Payloads(messages) if request.attempt == self._attempt else None

    def end_attempt(self, attempt: int | None = None) -> None:
        """End this attempt and those before it; by default, the current one."""
        attempt = self._attempt if attempt is None else attempt
        if attempt >= self._attempt:
            self._attempt = attempt + 1
            for queue in self.queues.values():
                queue.changed.set()
            self.queues.clear()
            self._last_posts.clear()


def fits_ahead(
    fit: QueuedFit, queue: Sequence[QueuedFit], names: Mapping[str, str]
) -> list[QueuedFit]:
    """The fits that run or came earlier, and may use one of this fit's workers.

    So no fit is overtaken for ever. Only a nested fit passes those that wait, as they may be
    waiting for the fit around it. `names` has the name of each worker, by its address.
    """

    def workers_of(one: QueuedFit) -> set[str]:
        given = one.ticket.workers or frozenset()
        return {*given, *allowed_workers(given, names)}

    def overlaps(other: QueuedFit) -> bool:
        if fit.ticket.workers is None or other.ticket.workers is None:
            return True
        return not workers_of(fit).isdisjoint(workers_of(other))

    earlier = () if fit.ticket.is_nested else queue[: queue.index(fit)]
    ahead = (one for one in queue if one in earlier or (one.turn.is_set() and one is not fit))
    return [other for other in ahead if other.ticket.is_exclusive and overlaps(other)]


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
