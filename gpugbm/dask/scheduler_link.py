"""The client's line to the scheduler's plugin, which outlasts any one connection.

Dask itself opens a new connection when the client's has broken. But it then cancels all of the
client's futures, and the plugin drops the fit. `enqueue` and `reclaim` make up for the two.
"""

import asyncio
import operator
import pickle
from collections.abc import Awaitable, Callable, Collection, Coroutine, MutableMapping
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

import cloudpickle
from dask.task_spec import Task
from distributed import Client, Future, Worker
from distributed.comm import connect

from gpugbm.dask import scheduler_requests as requests
from gpugbm.dask.scheduler_plugin import enqueue_fit
from gpugbm.dask.scheduler_requests import Answer, Request, Ticket, Turn
from gpugbm.dask.versions import check_scheduler_version

_CLEANUP_TIMEOUT = 4.0  # for a request that the fit can do without
_POLL_SECONDS = 0.5
_MAX_PROBE_SECONDS = 10.0
_MIN_BYTES_PER_SECOND = 1e6  # of the line to a client, which may be far from its cluster
_CLOSED = "the Dask client was closed, or has lost its scheduler for good"

Futures = MutableMapping[Any, Future]


class FitDropped(Exception):
    """The scheduler has lost touch with the client, and the fit is no longer in its queue."""


class SchedulerLink:
    """Each method raises `TimeoutError` if the scheduler does not answer."""

    def __init__(self, client: Client, ticket: Ticket, timeout: float) -> None:
        self._client = client
        self._ticket = ticket
        self._timeout = timeout
        self._stream: object = None  # the client's connection, as of `enqueue`
        self._kept: dict[str, tuple[Futures, Callable[[], None]]] = {}

    def enqueue(self) -> Turn:
        async def try_once() -> Turn:
            stream, turn = self._client.scheduler_comm, None
            if self._client.status == "running":
                turn = await self._client.run_on_scheduler(enqueue_fit, self._ticket)
            if turn is None:
                raise ConnectionResetError("the client has not connected again")
            self._stream = stream
            return turn

        return self.call(try_once)

    def ask(self, request: Request[Answer]) -> Answer:
        answer = self._send(request, requests.scheduler_timeout(self._timeout))
        # Futures are cancelled only after the stream has changed. So if one was seen to be
        # cancelled before this call, and it returns, that had another cause.
        if answer is None or self._client.scheduler_comm is not self._stream:
            raise FitDropped
        return answer

    def tell(self, request: Request[None]) -> None:
        self._send(request, requests.scheduler_timeout(self._timeout))

    def try_to_tell(self, request: Request[None]) -> None:
        with suppress(Exception):
            self._send(request, _CLEANUP_TIMEOUT)

    def keep(self, name: str, futures: Futures, on_gone: Callable[[], None]) -> None:
        """Have `reclaim` renew these futures in place, or call `on_gone` if it comes too late."""
        self._kept[name] = futures, on_gone
        self._announce_kept()

    def reclaim(self) -> None:
        """After `enqueue`, take back the results that were cancelled with the old connection."""
        if not self._kept:
            return
        cancelled: dict[tuple[str, Any], Future] = {
            (name, at): Future(future.key, self._client)
            for name, (futures, _) in self._kept.items()
            for at, future in futures.items()
            if future.status == "cancelled"
        }
        if self.ask(requests.ReclaimKeys([future.key for future in cancelled.values()])):
            for (name, at), renewed in cancelled.items():
                futures, _ = self._kept[name]
                futures[at].release()
                futures[at] = renewed
        else:
            for name in {name for name, _ in cancelled}:
                self._kept[name][1]()
        self._announce_kept()

    def _announce_kept(self) -> None:
        keys = [future.key for futures, _ in self._kept.values() for future in futures.values()]
        self.tell(requests.KeepKeys(keys))

    def close(self) -> None:
        self._kept.clear()
        # If this fails, the plugin drops the fit when the client's connection closes.
        with suppress(Exception):  # two tries, as until then the fit keeps others waiting
            self._send(requests.EndFit(), 2 * _CLEANUP_TIMEOUT)

    def submit(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Future:
        """As `Client.submit`, but the task itself unpickles the function.

        Dask would do so on the worker's event loop, where the imports would stop its heartbeat.
        """
        unpickled = Task(None, pickle.loads, cloudpickle.dumps(function))
        return self._client.submit(operator.call, unpickled, *arguments, pure=False, **options)

    def gather(self, futures: Any, n_bytes: int) -> Any:
        """Fetch results that are in memory. They get `timeout`, and more for their size."""
        seconds = self._timeout + n_bytes / _MIN_BYTES_PER_SECOND
        return self._run(asyncio.wait_for(self._gather(futures), seconds))

    async def _gather(self, futures: Any) -> Any:
        return await self._client.gather(futures, direct=False)

    def find_unreachable(self, peers: dict[str, set[str]]) -> list[tuple[str, str]]:
        """Have workers connect to their peers. Returns the pairs of addresses where that fails."""
        seconds = min(self._timeout, _MAX_PROBE_SECONDS)

        async def probe(address: str) -> list[tuple[str, str]]:
            failed: Collection[str] = peers[address]  # if the worker itself cannot be reached
            for _ in range(2):  # The question, too, may go by a connection that has fallen silent.
                with suppress(OSError):
                    async with asyncio.timeout(2 * seconds):
                        answer = await self._client.run(_probe, failed, seconds, workers=[address])
                    failed = answer[address]
                    break
            return [(address, peer) for peer in sorted(failed)]

        async def probe_all() -> list[tuple[str, str]]:
            return [pair for one in await asyncio.gather(*map(probe, peers)) for pair in one]

        return self._run(probe_all())

    def call(self, call: Callable[[], Awaitable[Answer]]) -> Answer:
        """Await `call()` on the client's event loop. There, the client's methods are async too."""
        return self._run(
            requests.call_with_retries(call, requests.scheduler_timeout(self._timeout))
        )

    def _send(self, request: Request[Answer], timeout: float) -> Answer | None:
        if (scheduler := self._client.scheduler) is None:
            raise ConnectionError(_CLOSED)
        return self._run(requests.send_request(scheduler, self._ticket.fit_id, request, timeout))

    def _run(self, coroutine: Coroutine[Any, Any, Answer]) -> Answer:
        """The coroutine must have a deadline. This adds only that the loop may have stopped."""
        if self._client.status == "closed":
            coroutine.close()
            raise ConnectionError(_CLOSED)
        future = asyncio.run_coroutine_threadsafe(coroutine, self._client.loop.asyncio_loop)  # type: ignore[union-attr]
        try:
            while not wait([future], _POLL_SECONDS).done:
                if self._client.status == "closed":
                    raise ConnectionError(_CLOSED)
            return future.result()
        except (ImportError, AttributeError):  # as unpickling raises for a name that it lacks
            check_scheduler_version(self._client)
            raise
        finally:
            future.cancel()


async def _probe(peers: Collection[str], seconds: float, dask_worker: Worker) -> list[str]:
    """Runs on a worker. Returns the peers that it cannot connect to in this time."""

    async def can_connect(address: str) -> bool:
        with suppress(OSError):
            async with asyncio.timeout(seconds):
                (await connect(address, seconds, **dask_worker.connection_args)).abort()
                return True
        return False

    reached = await asyncio.gather(*map(can_connect, peers))
    return [peer for peer, is_reached in zip(peers, reached, strict=True) if not is_reached]
