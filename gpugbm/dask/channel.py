"""A rank's line to the client, by way of the scheduler's plugin.

The training thread only queues and takes messages. The worker's event loop carries them, and keeps
listening while the training thread computes, so that it can cancel the rank at any time.
"""

import asyncio
import pickle
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Self

import cloudpickle
from distributed import Worker

from gpugbm.cluster.cancellation import POLL_SECONDS, CancellationToken
from gpugbm.dask.messages import (
    Answer,
    Begin,
    Message,
    Notify,
    Observe,
    ObserveAndWait,
    Query,
    RankInfo,
    Reject,
    Result,
    Stalled,
    Unstalled,
)
from gpugbm.dask.scheduler_requests import (
    CLIENT,
    FetchMessages,
    PostMessages,
    Request,
    scheduler_timeout,
    send_request,
)
from gpugbm.job import CallbackResult, Progress, RoundResult
from gpugbm.notices import Notice

_FETCH_SECONDS = 0.5  # how long the scheduler holds a fetch while it has no message
# Rounds that come faster than this travel together, as a trip costs about a millisecond of CPU.
_BATCH_SECONDS = 0.1


class Channel:
    """While entered, it cancels `token` as soon as the client has ended the attempt, or has died.

    The public methods are for the training thread, and those that send or wait raise
    `AttemptCancelled` from then on.
    """

    def __init__(self, info: RankInfo, worker: Worker) -> None:
        self.info = info
        self.worker = worker
        self.token = CancellationToken()
        self._task_key = worker.get_current_task()
        self._incoming: SimpleQueue[bytes] = SimpleQueue()
        self._outgoing: SimpleQueue[bytes] = SimpleQueue()
        self._flushing = asyncio.Lock()  # keeps the messages in order
        self._flushed_at = 0.0
        self._n_posts = 0
        self._is_open = True

    def __enter__(self) -> Self:
        self._listener = self.start_on_loop(self._listen())
        return self

    def __exit__(self, *error: object) -> None:
        self._is_open = False

    def start_on_loop(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Start a coroutine on the worker's event loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.worker.loop.asyncio_loop)  # type: ignore[attr-defined]

    def wait_for(self, future: Future[Result]) -> Result:
        """Return the future's result. If the rank is cancelled first, so is the future."""
        try:
            while not wait([future], POLL_SECONDS).done:
                self.token.raise_if_cancelled()
        finally:
            future.cancel()
        return future.result()

    def send(self, message: Message, *, urgent: bool = True) -> None:
        """Return at once. A message that is not urgent may wait to travel with later ones."""
        self.token.raise_if_cancelled()
        self._outgoing.put(cloudpickle.dumps(message))
        if urgent or monotonic() - self._flushed_at > _BATCH_SECONDS:
            self._flushed_at = monotonic()
            self.start_on_loop(self._flush())

    def send_last(self, message: Message) -> None:
        """Return once the scheduler has this message and all before it."""
        self.token.raise_if_cancelled()
        self._outgoing.put(cloudpickle.dumps(message))
        self.wait_for(self.start_on_loop(self._flush()))

    def ask(self, query: Query[Answer]) -> Answer:
        """Wait for the client's answer. A rank has one query open at most, so it is the next."""
        self.send(query)
        while True:
            self.token.raise_if_cancelled()
            with suppress(Empty):
                return pickle.loads(self._incoming.get(timeout=POLL_SECONDS))

    async def _request(self, request: Request[Answer]) -> Answer | None:
        timeout = scheduler_timeout(self.info.timeout)
        try:
            return await send_request(self.worker.scheduler, self.info.fit_id, request, timeout)
        except BaseException:  # a message may be lost, so the rank must not go on
            self.token.cancel()
            raise

    async def _flush(self) -> None:
        async with self._flushing:
            messages = [(CLIENT, self._outgoing.get()) for _ in range(self._outgoing.qsize())]
            if messages and not self.token.is_cancelled:
                self._n_posts += 1
                info = self.info
                await self._request(PostMessages(info.attempt, info.rank, self._n_posts, messages))

    async def _listen(self) -> None:
        """Fetch the client's answers. Between fetches, report a stall and send what has waited."""
        attempt, rank = self.info.attempt, self.info.rank
        n_received, was_stalled = 0, False
        while self._is_open:
            fetched = await self._request(FetchMessages(attempt, rank, n_received, _FETCH_SECONDS))
            task = self.worker.state.tasks.get(self._task_key)
            if fetched is None or task is None or task.state == "cancelled":
                self.token.cancel()
                return
            n_received += len(fetched.messages)
            for answer in fetched.messages:
                self._incoming.put(answer)
            is_stalled = self.token.seconds_waited > self.info.timeout
            if is_stalled or was_stalled:
                self._outgoing.put(pickle.dumps(Stalled(rank) if is_stalled else Unstalled(rank)))
            was_stalled = is_stalled
            await self._flush()


class RemoteObserver:
    """Implements `job.Observer` on rank 0, by passing each call to the observer in the client."""

    def __init__(self, channel: Channel, *, has_callbacks: bool) -> None:
        self._channel = channel
        self._rank = channel.info.rank
        self._has_callbacks = has_callbacks

    def notify(self, notices: Sequence[Notice]) -> None:
        self._channel.send(Notify(self._rank, notices))

    def begin(self, initial: Progress, digest: str | None) -> Progress:
        return self._channel.ask(Begin(self._rank, initial, digest))

    def reject(self) -> Progress:
        return self._channel.ask(Reject(self._rank))

    def observe(self, round_: RoundResult) -> CallbackResult:
        if self._has_callbacks:
            return self._channel.ask(ObserveAndWait(self._rank, round_))
        self._channel.send(Observe(self._rank, round_), urgent=False)
        return CallbackResult()
