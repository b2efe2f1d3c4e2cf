"""The scheduler's part: it queues fits, holds their mail, and says who is alive.

The client may have no route to the workers, and the scheduler is the first to hear of a death, the
client's included. The board installs itself for the first fit and is gone after the last.
"""

import asyncio
import pickle
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.metrics import time
from distributed.scheduler import WorkerState, heartbeat_interval

CLIENT = -1  # its mailbox; a rank's has the rank's number
_NAME = "gpugbm"  # of the plugin and of its handler
# A client whose machine is cut off closes no connection. It forfeits its turn after this long.
_CLIENT_SILENCE_SECONDS = 120.0
_EVICTION = "gpugbm-worker-silent"
_KILL_SECONDS = 1.0
_POLL_SECONDS = 0.002  # sooner than the scheduler's batched reports would tell the client


@dataclass(frozen=True)
class Pulse:
    """A worker, as of its last heartbeat."""

    silence: float  # seconds since
    status: str
    has_gpu: bool
    memory_share: float  # of its limit; 0 if it has none


@dataclass(frozen=True)
class Survey:
    workers: dict[str, Pulse]
    heartbeat: float  # seconds between a healthy worker's signs of life
    departed: dict[str, str]  # since the last survey, with the scheduler's reason
    holders: dict[Key, list[str]]  # of each key asked about that is in memory
    computing: set[str]  # the workers that run tasks which those keys wait for
    storing: set[str]  # the workers that hold those keys, or inputs of those tasks
    stranded: Key | None  # one of those tasks that no worker may run

    @property
    def running(self) -> list[str]:
        """The addresses of the workers that are neither paused nor closing, in order."""
        return sorted(at for at, pulse in self.workers.items() if pulse.status == "running")


class _Mailbox:
    """Letters stay until a later cursor acknowledges them, so a read can be repeated."""

    def __init__(self) -> None:
        self.letters: list[bytes] = []
        self.first = 0
        self.changed = asyncio.Event()

    async def read(self, cursor: int, patience: float) -> list[bytes]:
        del self.letters[: cursor - self.first]
        self.first = cursor
        if not self.letters:
            await _wait(self.changed, patience)
        self.changed.clear()
        return list(self.letters)


@dataclass(eq=False)
class _Fit:
    client: str
    turn: asyncio.Event = field(default_factory=asyncio.Event)
    attempt: int = 0  # ranks of any other attempt are dismissed
    mailboxes: dict[int, _Mailbox] = field(default_factory=lambda: defaultdict(_Mailbox))
    departed: dict[str, str] = field(default_factory=dict)

    def adjourn(self) -> None:
        self.attempt += 1
        for mailbox in self.mailboxes.values():
            mailbox.changed.set()
        self.mailboxes.clear()


class Board(SchedulerPlugin):
    """Its verbs are the coroutines that take a fit. `call` reaches them."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.fits: dict[str, _Fit] = {}  # by ticket; it is the first one's turn
        scheduler.add_plugin(self, name=_NAME)
        scheduler.handlers[_NAME] = self._answer

    async def _answer(self, ticket: str, verb: str, arguments: bytes) -> bytes:
        fit = self.fits.get(ticket)
        return pickle.dumps(fit and await getattr(self, verb)(fit, *pickle.loads(arguments)))

    async def await_turn(self, fit: _Fit, patience: float) -> bool:
        await _wait(fit.turn, patience)
        first = next(iter(self.fits.values()), fit)
        owner = self.scheduler.clients.get(first.client)
        if first is not fit and (not owner or time() - owner.last_seen > _CLIENT_SILENCE_SECONDS):
            await self.leave(first)
        return fit.turn.is_set()

    async def post(self, fit: _Fit, attempt: int, mail: Sequence[tuple[int, bytes]]) -> None:
        if attempt == fit.attempt:
            for recipient, letter in mail:
                fit.mailboxes[recipient].letters.append(letter)
                fit.mailboxes[recipient].changed.set()

    async def collect(
        self, fit: _Fit, attempt: int, recipient: int, cursor: int, patience: float
    ) -> list[bytes] | None:
        """The letters from `cursor` on, as soon as there are any. None once the attempt is over."""
        if attempt != fit.attempt:
            return None
        letters = await fit.mailboxes[recipient].read(cursor, patience)
        return letters if attempt == fit.attempt else None

    async def adjourn(self, fit: _Fit) -> int:
        """Dismiss the ranks, and number the next attempt."""
        fit.adjourn()
        return fit.attempt

    async def survey(self, fit: _Fit, keys: Sequence[Key], patience: float) -> Survey:
        tasks = self.scheduler.tasks
        awaited, deadline = list(keys), time() + patience
        while (awaited or not self.scheduler.running) and time() < deadline:
            if awaited and awaited[-1] in tasks and tasks[awaited[-1]].who_has:
                awaited.pop()
            else:
                await asyncio.sleep(_POLL_SECONDS)
        wanted = [tasks[key] for key in keys if key in tasks]
        holders = {task.key: sorted(w.address for w in task.who_has or ()) for task in wanted}
        computing: set[str] = set()
        storing: set[str] = set()
        stranded = None
        todo, seen = wanted, set(wanted)
        while todo:
            task = todo.pop()
            if task.who_has:
                storing.update(worker.address for worker in task.who_has)
                continue
            if task.processing_on:
                computing.add(task.processing_on.address)
            if task.state == "no-worker":
                stranded = task.key
            todo += task.dependencies - seen
            seen |= task.dependencies
        workers = self.scheduler.workers
        departed, fit.departed = fit.departed, {}
        return Survey(
            workers={address: _pulse_of(worker) for address, worker in workers.items()},
            heartbeat=heartbeat_interval(len(workers)),
            departed=departed,
            holders={key: addresses for key, addresses in holders.items() if addresses},
            computing=computing,
            storing=storing,
            stranded=stranded,
        )

    async def evict(self, fit: _Fit, address: str) -> None:
        """Do now what Dask does to a frozen worker after minutes: have its nanny replace it."""
        worker = self.scheduler.workers.get(address)
        if worker is None:
            return
        # A worker that is told to close would, if it woke, take its nanny along.
        await self.scheduler.remove_worker(address, close=not worker.nanny, stimulus_id=_EVICTION)
        if worker.nanny:
            with suppress(Exception):  # the whole machine may be frozen
                async with asyncio.timeout(2 * _KILL_SECONDS):
                    nanny = self.scheduler.rpc(worker.nanny)
                    await nanny.kill(reason=_EVICTION, timeout=_KILL_SECONDS)

    async def leave(self, fit: _Fit) -> None:
        self._dismiss([fit])

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._dismiss([fit for fit in self.fits.values() if fit.client == client])

    def remove_worker(
        self, scheduler: Scheduler, worker: str, *, stimulus_id: str, **more: Any
    ) -> None:
        for fit in self.fits.values():
            if fit.turn.is_set():
                fit.departed[worker] = stimulus_id
                fit.mailboxes[CLIENT].changed.set()

    def _dismiss(self, fits: list[_Fit]) -> None:
        for fit in fits:
            fit.adjourn()
        self.fits = {ticket: fit for ticket, fit in self.fits.items() if fit not in fits}
        if self.fits:
            next(iter(self.fits.values())).turn.set()
        elif self.scheduler.plugins.get(_NAME) is self:
            self.scheduler.remove_plugin(_NAME)
            del self.scheduler.handlers[_NAME]


def join(ticket: str, client: str, dask_scheduler: Scheduler) -> bool:
    """Queue a fit, and say whether it is its turn already. For `Client.run_on_scheduler`."""
    board = dask_scheduler.plugins.get(_NAME) or Board(dask_scheduler)
    assert isinstance(board, Board)
    fit = board.fits[ticket] = _Fit(client)
    if len(board.fits) == 1:
        fit.turn.set()
    return fit.turn.is_set()


async def call(scheduler: Any, ticket: str, verb: str, *arguments: Any) -> Any:
    """Use a verb of the board from a client's or a worker's loop. None if the fit has left."""
    send = getattr(scheduler, _NAME)
    answer = await send(ticket=ticket, verb=verb, arguments=pickle.dumps(arguments))
    return answer and pickle.loads(answer)


def _pulse_of(worker: WorkerState) -> Pulse:
    limit = worker.memory_limit
    return Pulse(
        silence=time() - worker.last_seen,
        status=worker.status.name,
        has_gpu="gpu" in worker.extra or "GPU" in worker.resources,
        memory_share=worker.metrics.get("memory", 0) / limit if limit else 0.0,
    )


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
