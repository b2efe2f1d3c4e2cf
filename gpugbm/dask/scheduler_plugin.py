"""The scheduler's part of a fit, and the requests by which the client and the ranks use it.

The plugin lets one fit run at a time, relays messages between its client and its ranks, and tells
the client which workers are alive. This is the scheduler's work because the client may have no
route to the workers, and because the scheduler is the first to hear of a death, the client's
included. The plugin is installed for the first fit in the queue, and removes itself after the last.

Messages pass through as bytes, so the scheduler imports nothing that they contain.
"""

import asyncio
import pickle
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.metrics import time

from gpugbm.dask.snapshot import ClusterSnapshot, take_snapshot

Answer = TypeVar("Answer")

CLIENT = -1  # as a recipient of messages; any other recipient is a rank
_NAME = "gpugbm"  # of the plugin and of its handler
# A client whose machine is cut off closes no connection. It loses its turn after this long.
_CLIENT_SILENCE_SECONDS = 120.0
_EVICTION_REASON = "gpugbm-worker-silent"
_KILL_SECONDS = 1.0
# Looking this often finds a computed key sooner than Dask's batched reports would tell the client.
_KEY_POLL_SECONDS = 0.002


@dataclass(frozen=True)
class Turn:
    has_come: bool  # whether the fit is first in the queue, and so may run


@dataclass(frozen=True)
class Payloads:
    messages: list[bytes]  # pickled, in the order in which they were posted


@dataclass(frozen=True)
class NextAttempt:
    number: int


class Request(Generic[Answer]):
    """What a client or a rank asks of the plugin, by `send_request`, about one fit."""

    def pickle_answer(self, answer: Answer) -> bytes:
        """As `pickle.dumps`, but lets mypy check that the answer is of this request's type."""
        return pickle.dumps(answer)


@dataclass(frozen=True)
class AwaitTurn(Request[Turn]):
    """Answered as soon as it is the fit's turn, or after the wait."""

    wait_seconds: float


@dataclass(frozen=True)
class PostMessages(Request[None]):
    """Queue messages for their recipients, unless the attempt is over."""

    attempt: int
    messages: Sequence[tuple[int, bytes]]  # each recipient, and its pickled message


@dataclass(frozen=True)
class FetchMessages(Request[Payloads | None]):
    """Answered as soon as there are messages, or after the wait. None means the attempt is over."""

    attempt: int
    recipient: int
    n_received: int  # the messages that the recipient has had already in this attempt
    wait_seconds: float


@dataclass(frozen=True)
class EndAttempt(Request[NextAttempt]):
    """Discard the current attempt's messages. Its ranks cancel themselves when they next fetch."""


@dataclass(frozen=True)
class GetSnapshot(Request[ClusterSnapshot]):
    """Answered as soon as the keys are in memory and some worker is running, or after the wait."""

    keys: Sequence[Key]
    wait_seconds: float


@dataclass(frozen=True)
class EvictWorker(Request[None]):
    """Remove a frozen worker, and have its nanny replace it, as Dask would do after minutes."""

    address: str


@dataclass(frozen=True)
class EndFit(Request[None]):
    """End any attempt and leave the queue, so that the next fit has its turn."""


def enqueue_fit(fit_id: str, client_id: str, dask_scheduler: Scheduler) -> Turn:
    """Add a fit to the queue, installing the plugin if need be. For `Client.run_on_scheduler`."""
    plugin = dask_scheduler.plugins.get(_NAME) or FitQueuePlugin(dask_scheduler)
    assert isinstance(plugin, FitQueuePlugin)
    fit = plugin.fits[fit_id] = _QueuedFit(client_id)
    if len(plugin.fits) == 1:
        fit.turn.set()
    return Turn(fit.turn.is_set())


async def send_request(scheduler: Any, fit_id: str, request: Request[Answer]) -> Answer | None:
    """Return the plugin's answer, or None if the fit is no longer in its queue.

    This runs on the event loop of a client or a worker, and takes that one's `scheduler` attribute.
    """
    handler = getattr(scheduler, _NAME)
    answer = await handler(fit_id=fit_id, pickled=pickle.dumps(request))
    return pickle.loads(answer) if answer else None


class _MessageQueue:
    """One recipient's messages. Each stays until a later fetch counts it as received.

    A fetch whose answer was lost can therefore be repeated.
    """

    def __init__(self) -> None:
        self.messages: list[bytes] = []
        self.n_discarded = 0
        self.changed = asyncio.Event()  # ends the wait of a fetch

    async def fetch(self, n_received: int, wait_seconds: float) -> list[bytes]:
        del self.messages[: n_received - self.n_discarded]
        self.n_discarded = n_received
        if not self.messages:
            await _wait(self.changed, wait_seconds)
        self.changed.clear()
        return list(self.messages)


@dataclass(eq=False)
class _QueuedFit:
    client_id: str
    turn: asyncio.Event = field(default_factory=asyncio.Event)
    attempt: int = 0  # the current one; the ranks of any other are told that it is over
    queues: dict[int, _MessageQueue] = field(default_factory=lambda: defaultdict(_MessageQueue))
    departed: dict[str, str] = field(default_factory=dict)  # for the next snapshot

    def post(self, request: PostMessages) -> None:
        if request.attempt == self.attempt:
            for recipient, message in request.messages:
                self.queues[recipient].messages.append(message)
                self.queues[recipient].changed.set()

    async def fetch(self, request: FetchMessages) -> Payloads | None:
        if request.attempt != self.attempt:
            return None
        queue = self.queues[request.recipient]
        messages = await queue.fetch(request.n_received, request.wait_seconds)
        return Payloads(messages) if request.attempt == self.attempt else None

    def end_attempt(self) -> NextAttempt:
        self.attempt += 1
        for queue in self.queues.values():
            queue.changed.set()
        self.queues.clear()
        return NextAttempt(self.attempt)


class FitQueuePlugin(SchedulerPlugin):
    """Answers each `Request`, and hears from Dask when a client or a worker has left."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.fits: dict[str, _QueuedFit] = {}  # by id, in the order of their turns
        scheduler.add_plugin(self, name=_NAME)
        scheduler.handlers[_NAME] = self._handle

    async def _handle(self, fit_id: str, pickled: bytes) -> bytes | None:
        fit = self.fits.get(fit_id)
        if fit is None:
            return None
        request: Request[Any] = pickle.loads(pickled)
        match request:
            case AwaitTurn():
                return request.pickle_answer(await self._await_turn(fit, request.wait_seconds))
            case FetchMessages():
                return request.pickle_answer(await fit.fetch(request))
            case GetSnapshot():
                return request.pickle_answer(await self._snapshot(fit, request))
            case EndAttempt():
                return request.pickle_answer(fit.end_attempt())
            case PostMessages():
                fit.post(request)
            case EvictWorker():
                await self._evict(request.address)
            case EndFit():
                self._end_fits([fit])
            case _:
                raise TypeError(f"unknown request {request!r}")
        return None

    async def _await_turn(self, fit: _QueuedFit, wait_seconds: float) -> Turn:
        """A fit that waits also checks that the client of the running fit is still there."""
        await _wait(fit.turn, wait_seconds)
        first = next(iter(self.fits.values()), fit)
        client = self.scheduler.clients.get(first.client_id)
        if first is not fit and (not client or time() - client.last_seen > _CLIENT_SILENCE_SECONDS):
            self._end_fits([first])
        return Turn(fit.turn.is_set())

    async def _snapshot(self, fit: _QueuedFit, request: GetSnapshot) -> ClusterSnapshot:
        tasks = self.scheduler.tasks
        awaited, deadline = list(request.keys), time() + request.wait_seconds
        while (awaited or not self.scheduler.running) and time() < deadline:
            if awaited and awaited[-1] in tasks and tasks[awaited[-1]].who_has:
                awaited.pop()
            else:
                await asyncio.sleep(_KEY_POLL_SECONDS)
        departed, fit.departed = fit.departed, {}
        return take_snapshot(self.scheduler, request.keys, departed)

    async def _evict(self, address: str) -> None:
        worker = self.scheduler.workers.get(address)
        if worker is None:
            return
        # A worker that is told to close would, if it woke, take its nanny along.
        await self.scheduler.remove_worker(
            address, close=not worker.nanny, stimulus_id=_EVICTION_REASON
        )
        if worker.nanny:
            with suppress(Exception):  # the whole machine may be frozen
                async with asyncio.timeout(2 * _KILL_SECONDS):
                    nanny = self.scheduler.rpc(worker.nanny)
                    await nanny.kill(reason=_EVICTION_REASON, timeout=_KILL_SECONDS)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._end_fits([fit for fit in self.fits.values() if fit.client_id == client])

    def remove_worker(
        self, scheduler: Scheduler, worker: str, *, stimulus_id: str, **more: Any
    ) -> None:
        for fit in self.fits.values():
            if fit.turn.is_set():
                fit.departed[worker] = stimulus_id
                # A client whose fetch returns no messages asks for a snapshot at once.
                fit.queues[CLIENT].changed.set()

    def _end_fits(self, fits: list[_QueuedFit]) -> None:
        for fit in fits:
            fit.end_attempt()
        self.fits = {fit_id: fit for fit_id, fit in self.fits.items() if fit not in fits}
        if self.fits:
            next(iter(self.fits.values())).turn.set()
        elif self.scheduler.plugins.get(_NAME) is self:
            self.scheduler.remove_plugin(_NAME)
            del self.scheduler.handlers[_NAME]


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
