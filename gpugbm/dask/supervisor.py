"""The client's side of a fit: it waits for the fit's turn, and watches the workers and the tasks.

`Supervisor` lasts for the whole fit, and `attempt` runs one set of ranks. What follows an
attempt that did not finish is up to `cluster.recovery`.
"""

import itertools
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from time import sleep
from typing import Any, Self

import dask
from dask.typing import Key
from dask.utils import parse_timedelta
from distributed import Client, Future, futures_of, get_client, get_worker, worker_client
from distributed.client import FutureCancelledError

from gpugbm.callbacks.progress_bar import log_event
from gpugbm.checks import check_number
from gpugbm.cluster.events import EventLog
from gpugbm.cluster.recovery import (
    ConnectionsLost,
    Interrupted,
    Unrecoverable,
    WorkerLoss,
    WorkersLost,
)
from gpugbm.cluster.waits import DEFAULT_WAIT_TIMEOUT, SETTING, Waits
from gpugbm.dask import scheduler_requests as requests
from gpugbm.dask.failure_detector import FailureDetector
from gpugbm.dask.membership import Membership
from gpugbm.dask.messages import Answer
from gpugbm.dask.scheduler_link import FitDropped, SchedulerLink
from gpugbm.dask.scheduler_requests import Request, Ticket
from gpugbm.dask.snapshot import ClusterSnapshot, Departure, spellings
from gpugbm.dask.versions import WorkerVersions
from gpugbm.notices import warn

SNAPSHOT_SECONDS = 0.25  # between two looks at the cluster
_TURN_SECONDS = 1.0  # how long the scheduler holds one request for the fit's turn
# A machine's workers are lost nearly at once. After this pause, they count as one loss.
_SETTLE_SECONDS = 0.1
_RANK_PRIORITY = 1000  # high, because while one rank waits for a thread, all others wait too
_MAX_TRIES = 3  # of a call to the workers, since any one connection may have fallen silent
_RETIRED = "it was retired or shut down"
_SHUTTING_DOWN = Departure(is_orderly=True, has_lost_results=True)

# The ids of the fits that this thread is running, as it is in a callback of theirs.
_enclosing_fits: ContextVar[tuple[str, ...]] = ContextVar("enclosing_fits", default=())


@contextmanager
def borrow_client(given: Client | None) -> Iterator[Client]:
    """Yield the client to use: the one given, or else the current one.

    If the caller is itself a Dask task, its thread is given back to its worker meanwhile.
    """
    try:
        get_worker()
    except ValueError:
        pass
    else:
        with worker_client() as client:
            yield given or client
        return
    try:
        client = given or get_client()
    except ValueError:
        raise ValueError(
            "No Dask client is running. Start one with `client = dask.distributed.Client()`, or on "
            "GPUs with `Client(dask_cuda.LocalCUDACluster())`, or pass one as `client=`"
        ) from None
    if not isinstance(client, Client):
        raise TypeError(f"client must be a dask.distributed.Client, not {type(client).__name__}")
    if client.asynchronous or client.status not in ("running", "connecting"):
        raise ValueError(f"client must be running, and not asynchronous; got {client!r}")
    yield client


class Supervisor:
    """Entering waits for the fit's turn. Until it is left, no other fit runs on its `workers`.

    One that is not `exclusive` runs at once beside the fits in `ahead`. Only an exclusive
    one removes a frozen worker from the cluster. `wait_timeout` overrides Dask's setting.
    """

    def __init__(
        self,
        client: Client,
        timeout: float,
        workers: frozenset[str] | None = None,
        *,
        exclusive: bool = True,
        wait_timeout: float | None = None,
    ) -> None:
        setting = parse_timedelta(dask.config.get(SETTING, DEFAULT_WAIT_TIMEOUT))
        setting = check_number(SETTING, setting, positive=True)
        self.client = client
        self.timeout = timeout
        is_nested = bool(_enclosing_fits.get())
        self.ticket = Ticket(uuid.uuid4().hex, client.id, workers, exclusive, setting, is_nested)
        self.link = link = SchedulerLink(client, self.ticket, timeout)
        self.events = EventLog(
            lambda *event: link.try_to_tell(requests.LogEvent(*event)), log_event
        )
        self.waits = Waits(self.events, timeout, wait_timeout or setting)
        self.detector = FailureDetector(timeout, self.waits, workers)
        self.versions = WorkerVersions(client, timeout)
        self.members = Membership(
            self.versions, self.events, timeout, is_confined=workers is not None
        )
        self.ahead: dict[str, str] = {}  # as in `Turn`
        self.n_attempts = 0  # that have begun
        self._numbers = itertools.count()  # for keys
        self._reservation = requests.ReserveWorkers(frozenset(), 0)
        self._drained: set[str] = set()
        self._n_failed_gathers = 0
        self._has_checked_names = workers is None

    def __enter__(self) -> Self:
        self._context = _enclosing_fits.set((*_enclosing_fits.get(), self.ticket.fit_id))
        try:
            self._await_turn()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        _enclosing_fits.reset(self._context)
        self.members.close()
        self.link.close()

    def _await_turn(self) -> None:
        """This ends, as the fits ahead have deadlines, and lose their place if unsupervised."""
        while True:
            try:
                self.ahead = self.link.enqueue().ahead
                self.link.reclaim()
                while self.ahead and self.ticket.is_exclusive:
                    if not self.ahead.keys().isdisjoint(_enclosing_fits.get()):
                        raise RuntimeError(
                            "a callback cannot start a fit on the workers of its own fit, as the "
                            "two would wait for each other; give them separate `workers`"
                        )
                    (first, activity), *others = self.ahead.items()
                    fits = f"fit {first[:8]} ({activity})" + f" and {len(others)} more" * bool(
                        others
                    )
                    self.waits.time("turn", f"the workers, as they are taken by {fits}")
                    self.ahead = self.link.ask(requests.AwaitTurn(_TURN_SECONDS)).ahead
                self.waits.time("turn", None)
                return
            except FitDropped:
                self.waits.limit(
                    "queue", "a lasting connection to the scheduler", "Check the network"
                )

    def ask(self, request: Request[Answer]) -> Answer:
        """If the fit has lost its place in the queue, take another and raise `Interrupted`."""
        try:
            return self.link.ask(request)
        except FitDropped:
            self._reservation = requests.ReserveWorkers(frozenset(), 0)
            self._await_turn()
            self.events.record("reconnection", "the client was out of touch with the scheduler")
            raise Interrupted(has_lost_results=True) from None

    # The workers.

    def await_workers(self, watched: Collection[str] = ()) -> None:
        """Wait until `members` has a worker to train on, and has heard from all at the start."""
        n_unanswered = 0
        while True:
            snapshot = self.check_workers(watched, wait=True)
            if not snapshot.running:
                self.reserve(frozenset(), 1)
            self.detector.check_can_start(snapshot, ())
            if not (snapshot.running and self.check_versions(snapshot)):
                continue
            if self.members.candidates():
                break
            n_unanswered += 1
            if n_unanswered == _MAX_TRIES:
                raise ConnectionError(
                    f"the scheduler cannot reach {', '.join(snapshot.running)} to start the fit; "
                    "check that each listens at that address (contact_address), and any firewall"
                )
            self.versions.forget(snapshot.running)
        self.check_names()

    def check_names(self) -> None:
        """Warn, once, of those of `workers` that are absent although others are there."""
        snapshot = self.members.snapshot
        if snapshot.allowed and not self._has_checked_names:
            self._has_checked_names = True
            known = [spellings(at, status.name) for at, status in snapshot.workers.items()]
            if absent := sorted((self.ticket.workers or frozenset()).difference(*known)):
                warn(f"The cluster has no workers {absent}. The fit starts on the others.")

    def check_versions(self, snapshot: ClusterSnapshot) -> bool:
        """Wait a moment, and say whether each running worker has named its version or timed out.

        Once that is so, raises if one of them has another version than the client. A fit that has
        begun does neither, as long as it has some worker.
        """
        have_answered = self.versions.ask(snapshot.running, SNAPSHOT_SECONDS)
        if self.members.has_trained and self.members.candidates():
            return True
        if have_answered and (difference := self.versions.difference(snapshot.running)):
            raise Unrecoverable(difference)
        return have_answered

    def check_workers(
        self, watched: Collection[str], keys: Sequence[Key] = (), *, wait: bool = False
    ) -> ClusterSnapshot:
        """Return a snapshot, unless a watched worker has left or is frozen.

        That raises `WorkersLost`, or `Interrupted` if all left in good order and some were needed.
        With `wait`, first give the keys a moment to be computed, and a worker to be running.
        """
        snapshot = self.get_snapshot(keys, SNAPSHOT_SECONDS if wait else 0)
        departed = self.detector.find_departed(snapshot, watched)
        frozen = self.detector.find_frozen(snapshot, watched)
        if self.ticket.is_exclusive:
            for address in frozen:
                self.link.tell(requests.EvictWorker(address))
        if not departed and not frozen:
            return snapshot
        sleep(_SETTLE_SECONDS)
        snapshot = self.get_snapshot(keys, 0)
        departed = self.detector.find_departed(snapshot, watched) | departed
        departures = self.ask(requests.ExplainDepartures(departed.keys() - frozen))
        for address in departures.keys() & snapshot.workers.keys():
            if snapshot.workers[address].is_leaving:
                departures[address] = _SHUTTING_DOWN
        orderly = {at: how for at, how in sorted(departures.items()) if how.is_orderly}
        self._record_drains(orderly)
        if causes := {at: cause for at, cause in (departed | frozen).items() if at not in orderly}:
            raise WorkersLost([WorkerLoss(address, causes[address]) for address in sorted(causes)])
        has_lost_results = any(how.has_lost_results for how in orderly.values())
        if has_lost_results or not self.members.current.isdisjoint(orderly):
            raise Interrupted(_as_losses(orderly), has_lost_results=has_lost_results)
        return snapshot

    def drain(self, addresses: Collection[str]) -> None:
        """Raise `Interrupted` if, by the latest snapshot, one of these workers is being retired."""
        statuses = self.members.snapshot.workers
        if leaving := sorted(at for at in addresses if at in statuses and statuses[at].is_leaving):
            self._record_drains(leaving)
            raise Interrupted(_as_losses(leaving))

    def reserve(self, addresses: Collection[str], n_wanted: int | None = None) -> None:
        """Tell adaptive scaling which workers the fit uses and, if known, how many it could use."""
        n_wanted = self._reservation.n_wanted if n_wanted is None else n_wanted
        is_confined = self.members.is_confined  # New workers would have other names.
        reservation = requests.ReserveWorkers(frozenset(addresses), 0 if is_confined else n_wanted)
        if reservation != self._reservation:
            self._reservation = reservation
            self.link.tell(reservation)

    def enlist(self, addresses: Collection[str]) -> None:
        """Name the workers of the attempt that is about to start."""
        self.members.current = set(addresses)
        self._drained -= self.members.current
        self.reserve(addresses)

    def check_tasks(self, snapshot: ClusterSnapshot, step: str) -> None:
        """Raise if the snapshot's unfinished tasks cannot run. `step` completes "in order to"."""
        self.detector.check_can_start(snapshot, snapshot.computing)
        stuck = self.detector.find_stuck_transfers(snapshot)
        if stuck and (pairs := self.link.find_unreachable(stuck)):
            # A worker that has died or frozen meanwhile is the better explanation.
            snapshot = self.check_workers({at for pair in pairs for at in pair})
            if pairs := [pair for pair in pairs if all(map(snapshot.is_alive, pair))]:
                links = "; ".join(f"{at} cannot fetch data from {holder}" for at, holder in pairs)
                if self.members.proven:
                    pairs = self.trace_broken_links(pairs)
                raise ConnectionsLost(f"in order to {step}, {links}", pairs, holds_up_data=True)

    def trace_broken_links(self, suspects: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        """Those of these pairs that cannot connect now, as one failed try may have been chance.

        If a worker might be excluded, their other links are tried too, to show which end to blame.
        """
        ends = {address for pair in suspects for address in pair}
        workers = ends | self.members.current if self.members.proven else ends
        peers = {at: (workers if at in ends else ends) - {at} for at in sorted(workers)}
        return self.link.find_unreachable(peers) if suspects else []

    def _record_drains(self, addresses: Collection[str]) -> None:
        for address in addresses:
            if address not in self._drained:
                self._drained.add(address)
                self.events.record("drain", f"{address} leaves, as {_RETIRED}", address)

    def get_snapshot(self, keys: Sequence[Key], wait_seconds: float) -> ClusterSnapshot:
        snapshot = self.ask(requests.GetSnapshot(keys, wait_seconds))
        self.members.update(snapshot)
        return snapshot

    # Ordinary tasks.

    def gather(self, futures: Any, snapshot: ClusterSnapshot, step: str) -> Any:
        """The results of futures that the snapshot found in memory, or None to look again."""
        n_bytes = sum(snapshot.n_bytes[future.key] for future in futures_of(futures))
        try:
            results = self.link.gather(futures, n_bytes)
        except FutureCancelledError:  # as when the client's connection is reset meanwhile
            return None
        except OSError:
            # Dask fetches nothing until the client has heard of it, on a line that may be silent.
            has_heard = all(one.status == "finished" for one in futures_of(futures))
            # A holder that is frozen will be reported as lost.
            self._n_failed_gathers += has_heard and all(map(snapshot.is_alive, snapshot.storing))
            if self._n_failed_gathers < _MAX_TRIES:
                return None
            self._n_failed_gathers = 0
            holders = ", ".join(sorted(snapshot.storing))
            text = (
                f"in order to {step}, the scheduler must fetch results from {holders}, but cannot"
            )
            if self.members.has_trained:  # Data that is computed anew avoids a silent newcomer.
                raise ConnectionsLost(text, holds_up_data=True) from None
            raise ConnectionError(
                f"{text}; check that each listens at that address (contact_address), and any "
                "firewall"
            ) from None
        self._n_failed_gathers = 0
        return results

    def submit_to(
        self, address: str, name: str, function: Callable[..., Any], *arguments: Any
    ) -> Future:
        """Submit a rank, or a task that one waits for, to run on just this worker."""
        key = (f"gpugbm-{name}-{self.ticket.fit_id}", next(self._numbers))
        options = {"key": key, "workers": [address], "priority": _RANK_PRIORITY}
        return self.link.submit(function, *arguments, **options)


def _as_losses(addresses: Collection[str]) -> list[WorkerLoss]:
    return [WorkerLoss(address, _RETIRED) for address in addresses]
