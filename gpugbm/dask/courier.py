"""A rank's line to the client. The training thread writes letters; the worker's loop moves them."""

import asyncio
import pickle
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Self, TypeVar

import cloudpickle
from distributed import Worker

from gpugbm.dask import board
from gpugbm.dask.letters import Call, Letter, Seat, Stalled
from gpugbm.dask.vigil import TICK_SECONDS, Vigil
from gpugbm.job import CallbackResult, Progress, RoundResult
from gpugbm.notices import Notice

Result = TypeVar("Result")

_PATIENCE_SECONDS = 0.5  # of one long poll
# Rounds that come faster than this travel together, as a trip costs about a millisecond of CPU.
_BATCH_SECONDS = 0.1


class Courier:
    """While entered, it dismisses the vigil once the client has ended the attempt, or has died."""

    def __init__(self, seat: Seat, worker: Worker) -> None:
        self.seat = seat
        self.worker = worker
        self.vigil = Vigil()
        self._key = worker.get_current_task()
        self._inbox: SimpleQueue[bytes] = SimpleQueue()
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        self._in_order = asyncio.Lock()
        self._last_trip = 0.0
        self._is_open = True

    def __enter__(self) -> Self:
        self._listener = self.start(self._listen())
        return self

    def __exit__(self, *error: object) -> None:
        self._is_open = False

    def start(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Run a coroutine on the worker's loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.worker.loop.asyncio_loop)  # type: ignore[attr-defined]

    def finish(self, future: Future[Result]) -> Result:
        """Wait for a result, unless the rank is dismissed first."""
        try:
            while not wait([future], TICK_SECONDS).done:
                self.vigil.check()
        finally:
            future.cancel()
        return future.result()

    def send(self, letter: Letter, *, urgent: bool = True) -> None:
        self.vigil.check()
        self._outbox.put(cloudpickle.dumps(letter))
        if urgent or monotonic() - self._last_trip > _BATCH_SECONDS:
            self._last_trip = monotonic()
            self.start(self._deliver())

    def send_last(self, letter: Letter) -> None:
        """Return once the board has this letter and all before it."""
        self.vigil.check()
        self._outbox.put(cloudpickle.dumps(letter))
        self.finish(self.start(self._deliver()))

    def receive(self) -> Any:
        while True:
            self.vigil.check()
            with suppress(Empty):
                return pickle.loads(self._inbox.get(timeout=TICK_SECONDS))

    async def _call(self, verb: str, *arguments: Any) -> Any:
        seat = self.seat
        try:
            return await board.call(
                self.worker.scheduler, seat.ticket, verb, seat.attempt, *arguments
            )
        except BaseException:  # a letter may be lost, so the rank must not go on
            self.vigil.dismiss()
            raise

    async def _deliver(self) -> None:
        async with self._in_order:
            mail = [(board.CLIENT, self._outbox.get()) for _ in range(self._outbox.qsize())]
            if mail and not self.vigil.is_dismissed:
                await self._call("post", mail)

    async def _listen(self) -> None:
        cursor, was_stalled = 0, False
        while self._is_open:
            letters = await self._call("collect", self.seat.rank, cursor, _PATIENCE_SECONDS)
            task = self.worker.state.tasks.get(self._key)
            if letters is None or task is None or task.state == "cancelled":
                self.vigil.dismiss()
                return
            cursor += len(letters)
            for letter in letters:
                self._inbox.put(letter)
            is_stalled = self.vigil.seconds_waited > self.seat.timeout
            if is_stalled or was_stalled:
                self._outbox.put(pickle.dumps(Stalled(self.seat.rank, is_stalled)))
            was_stalled = is_stalled
            await self._deliver()


class RemoteObserver:
    """Implements `job.Observer` on rank 0, for the observer on the client."""

    def __init__(self, courier: Courier, *, has_callbacks: bool) -> None:
        self._courier = courier
        self._steered = has_callbacks

    def notify(self, notices: Sequence[Notice]) -> None:
        self._courier.send(Call(0, "notify", (notices,), wants_answer=False))

    def begin(self, blank: Progress, digest: str | None) -> Progress:
        return self._ask("begin", blank, digest)

    def reject(self) -> Progress:
        return self._ask("reject")

    def observe(self, round_: RoundResult) -> CallbackResult:
        if self._steered:
            return self._ask("observe", round_)
        self._courier.send(Call(0, "observe", (round_,), wants_answer=False), urgent=False)
        return CallbackResult()

    def _ask(self, method: str, *arguments: Any) -> Any:
        self._courier.send(Call(0, method, arguments, wants_answer=True))
        return self._courier.receive()
