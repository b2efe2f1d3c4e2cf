"""The scheduler's part of a fit: it answers the requests of `scheduler_requests`.

The plugin keeps fits off each other's workers, relays messages between a client and its ranks,
tells the client which workers are alive, and tells adaptive scaling what the fits need. This is the
scheduler's work because the client may have no route to the workers, and because the scheduler is
the first to hear of a death, the client's included. The plugin is installed for the first fit in
the queue, and removes itself after the last.
"""

import asyncio
import pickle
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from types import MethodType
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.metrics import time
from distributed.scheduler import WorkerState

from gpugbm.dask import scheduler_requests as requests
from gpugbm.dask.fit_queue import QueuedFit, fits_ahead, wait_for_event
from gpugbm.dask.scheduler_requests import CLIENT, PLUGIN_NAME, Request, Ticket, Turn
from gpugbm.dask.snapshot import (
    EVICTION_REASON,
    ClusterSnapshot,
    allowed_workers,
    explain_departure,
    take_snapshot,
    worker_names,
)

# A client whose machine is cut off closes no connection. After this long, it loses its turn to a
# fit that waits.
_CLIENT_SILENCE_SECONDS = 120.0
# A client that has lost its connection notices at its next heartbeat, and opens another. For this
# long, its fit's data is kept.
_RECONNECTION_SECONDS = 15.0
_KILL_SECONDS = 1.0
# Looking this often finds a computed key sooner than Dask's batched reports would tell the client.
_KEY_POLL_SECONDS = 0.002


def enqueue_fit(ticket: Ticket, dask_scheduler: Scheduler) -> Turn | None:
    """Add a fit to the queue, installing the plugin if need be. For `Client.run_on_scheduler`.

    Returns None if the client has yet to connect again.
    """
    if ticket.client_id not in dask_scheduler.clients:
        return None
    plugin = dask_scheduler.plugins.get(PLUGIN_NAME) or FitQueuePlugin(dask_scheduler)
    assert isinstance(plugin, FitQueuePlugin)
    return plugin.check_turn(plugin.fits.setdefault(ticket.fit_id, QueuedFit(ticket)))


# The scheduler's handlers are not the plugin's methods, as Dask would keep each plugin in a cache.
# The first has no state. It stays when the plugin goes, to answer the last requests of ended ranks.


async def _handle_request(scheduler: Scheduler, fit_id: str, pickled: bytes) -> bytes | None:
    plugin = scheduler.plugins.get(PLUGIN_NAME)
    if not isinstance(plugin, FitQueuePlugin) or fit_id not in plugin.fits:
        return None
    return await plugin.answer(plugin.fits[fit_id], pickle.loads(pickled))


def _adaptive_target(scheduler: Scheduler, target_duration: float | None = None) -> int:
    """Dask counts the work of tasks that wait. It would count none for a rank."""
    plugin = scheduler.plugins[PLUGIN_NAME]
    assert isinstance(plugin, FitQueuePlugin)
    wanted = [fit.n_wanted for fit in plugin.fits.values()]
    return max(plugin.dask_target(target_duration=target_duration), *wanted)


class FitQueuePlugin(SchedulerPlugin):
    """Answers each `Request`, and hears from Dask when a client or a worker has left."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.fits: dict[str, QueuedFit] = {}  # by id, in the order in which they came
        self.dask_target = scheduler.handlers["adaptive_target"]
        scheduler.add_plugin(self, name=PLUGIN_NAME)
        scheduler.handlers[PLUGIN_NAME] = MethodType(_handle_request, scheduler)
        scheduler.handlers["adaptive_target"] = MethodType(_adaptive_target, scheduler)

    async def answer(self, fit: QueuedFit, request: Request[Any]) -> bytes | None:
        if _is_from_client(request):
            fit.asked_at = monotonic()
        elif _is_abandoned(fit):
            self._end_fits([fit])
            return None
        match request:
            case requests.IsQueued():
                return request.pickle_answer(True)
            case requests.AwaitTurn():
                await wait_for_event(fit.turn, request.wait_seconds)
                return request.pickle_answer(self.check_turn(fit)) if self._has(fit) else None
            case requests.FetchMessages():
                return request.pickle_answer(await fit.fetch(request))
            case requests.GetSnapshot():
                return request.pickle_answer(await self._snapshot(fit, request))
            case requests.ExplainDepartures():
                found = {at: explain_departure(self.scheduler, at) for at in request.addresses}
                return request.pickle_answer(found)
            case requests.ReclaimKeys():
                return request.pickle_answer(self._reclaim(fit, request.keys))
            case requests.PostMessages():
                fit.post(request)
            case requests.EndAttempt():
                fit.end_attempt(request.attempt)
            case requests.LogEvent():
                self._log(fit, request)
            case requests.ReserveWorkers():
                fit.reserved, fit.n_wanted = request.addresses, request.n_wanted
            case requests.KeepKeys():
                fit.keys = request.keys
            case requests.EvictWorker():
                await self._evict(request.address)
            case requests.EndFit():
                self._end_fits([fit])
            case _:
                raise TypeError(f"unknown request {request!r}")
        return None

    def check_turn(self, fit: QueuedFit) -> Turn:
        """A fit that waits also checks that the clients of those ahead are still there."""
        if fit.turn.is_set():
            return Turn({})
        if fit.ticket.is_exclusive:
            self._end_fits([one for one in self._ahead_of(fit) if self._is_client_gone(one)])
        return Turn({one.ticket.fit_id: one.activity for one in self._ahead_of(fit)})

    def _has(self, fit: QueuedFit) -> bool:
        return self.fits.get(fit.ticket.fit_id) is fit

    def _ahead_of(self, fit: QueuedFit) -> list[QueuedFit]:
        return fits_ahead(fit, list(self.fits.values()), worker_names(self.scheduler))

    def _is_client_gone(self, fit: QueuedFit) -> bool:
        client = self.scheduler.clients.get(fit.ticket.client_id)
        is_silent = not client or time() - client.last_seen > _CLIENT_SILENCE_SECONDS
        return is_silent or _is_abandoned(fit)

    async def _snapshot(self, fit: QueuedFit, request: requests.GetSnapshot) -> ClusterSnapshot:
        scheduler, tasks = self.scheduler, self.scheduler.tasks

        def has_worker() -> bool:
            allowed = allowed_workers(fit.ticket.workers, worker_names(scheduler))
            return any(worker.address in allowed for worker in scheduler.running)

        awaited, deadline = list(request.keys), monotonic() + request.wait_seconds
        while monotonic() < deadline and (awaited or not has_worker()):
            if awaited and awaited[-1] in tasks and tasks[awaited[-1]].who_has:
                awaited.pop()
            else:
                await asyncio.sleep(_KEY_POLL_SECONDS)
        return take_snapshot(scheduler, request.keys, fit.ticket.workers)

    def _log(self, fit: QueuedFit, request: requests.LogEvent) -> None:
        if request.number >= fit.n_events:
            fit.n_events = request.number + 1
            if request.event["kind"] == "phase":
                fit.activity = request.event["message"]
            self.scheduler.log_event(PLUGIN_NAME, {"fit": fit.ticket.fit_id, **request.event})

    def _reclaim(self, fit: QueuedFit, keys: Sequence[Key]) -> bool:
        has_all = all(key in self.scheduler.tasks for key in keys)
        if has_all:
            self.scheduler.client_desires_keys(keys, fit.ticket.client_id)
        _release_kept(self.scheduler, _keeper_of(fit))
        return has_all

    async def _evict(self, address: str) -> None:
        worker = self.scheduler.workers.get(address)
        if worker is None:
            return
        # A worker that is told to close would, if it woke, take its nanny along.
        await self.scheduler.remove_worker(
            address, close=not worker.nanny, stimulus_id=EVICTION_REASON
        )
        if worker.nanny:
            with suppress(Exception):  # the whole machine may be frozen
                async with asyncio.timeout(2 * _KILL_SECONDS):
                    nanny = self.scheduler.rpc(worker.nanny)
                    await nanny.kill(reason=EVICTION_REASON, timeout=_KILL_SECONDS)

    def _end_fits(self, fits: list[QueuedFit]) -> None:
        for fit in fits:
            fit.end_attempt()
            del self.fits[fit.ticket.fit_id]
        for fit in self.fits.values():
            if not self._ahead_of(fit):
                fit.turn.set()
        if not self.fits and self.scheduler.plugins.get(PLUGIN_NAME) is self:
            self.scheduler.remove_plugin(PLUGIN_NAME)
            self.scheduler.handlers["adaptive_target"] = self.dask_target

    # Dask calls the rest.

    def log_event(self, topic: str, msg: Any) -> None:
        """Dask releases a client's results right after this event, and before `remove_client`."""
        if not isinstance(msg, dict) or msg.get("action") != "remove-client":
            return
        for fit in self.fits.values():
            keys = [key for key in fit.keys if key in self.scheduler.tasks]
            if fit.ticket.client_id == topic and keys:
                self.scheduler.client_desires_keys(keys, _keeper_of(fit))
                asyncio.get_running_loop().call_later(
                    _RECONNECTION_SECONDS, _release_kept, self.scheduler, _keeper_of(fit)
                )

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._end_fits([fit for fit in self.fits.values() if fit.ticket.client_id == client])

    def remove_worker(self, scheduler: Scheduler, worker: str, **more: Any) -> None:
        for fit in self.fits.values():
            # A client whose fetch returns no messages asks for a snapshot at once.
            fit.queues[CLIENT].changed.set()

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        reserved = {address for fit in self.fits.values() for address in fit.reserved}
        return [worker for worker in workers if worker.address not in reserved]


def _is_from_client(request: Request[Any]) -> bool:
    match request:
        case requests.FetchMessages(recipient=party) | requests.PostMessages(sender=party):
            return party == CLIENT
    return not isinstance(request, requests.IsQueued)


def _is_abandoned(fit: QueuedFit) -> bool:
    """Whether its client has stopped supervising it, as one does that is stuck in a callback."""
    return monotonic() - fit.asked_at > fit.ticket.wait_timeout


def _keeper_of(fit: QueuedFit) -> str:
    """The name of a client that exists only to hold the fit's results."""
    return f"{PLUGIN_NAME}-{fit.ticket.fit_id}"


def _release_kept(scheduler: Scheduler, keeper: str) -> None:
    if keeper in scheduler.clients:
        scheduler.remove_client(keeper)
