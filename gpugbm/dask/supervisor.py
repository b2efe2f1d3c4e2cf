"""The client's side of a fit: it waits for the fit's turn, starts the ranks, and watches them.

`Supervisor` lasts for the whole fit, and makes all of its requests to the scheduler's plugin.
`_Attempt` handles the messages of one set of ranks, and decides how their attempt has ended. What
follows an attempt that lost a worker is up to `cluster.recovery`.
"""

import operator
import pickle
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic, sleep
from typing import Any, Generic, Self

import cloudpickle
from dask.task_spec import Task
from dask.typing import Key
from distributed import Client, Future, get_client, get_worker, worker_client

from gpugbm.cluster.recovery import ConnectionsLost, Unrecoverable, WorkerLoss, WorkersLost
from gpugbm.dask import messages, scheduler_plugin
from gpugbm.dask.failure_detector import FailureDetector
from gpugbm.dask.messages import Answer, Message, Query, RankInfo, Result
from gpugbm.dask.scheduler_plugin import CLIENT, Request, enqueue_fit, send_request
from gpugbm.dask.snapshot import ClusterSnapshot
from gpugbm.dask.versions import WorkerVersions, check_scheduler_version
from gpugbm.dask.worker import RankFunction, run_rank
from gpugbm.job import Observer

_SNAPSHOT_SECONDS = 0.25  # between two looks at the cluster
_TURN_SECONDS = 1.0  # how long the scheduler holds one request for the fit's turn
_MIN_SCHEDULER_TIMEOUT = 60.0  # a large graph keeps even a healthy scheduler busy
_CLEANUP_TIMEOUT = 5.0  # for the requests that end an attempt or the fit
# A machine's workers are lost nearly at once. After this pause, they count as one loss.
_SETTLE_SECONDS = 0.1
# A rank's first report of a stall may arrive after the stall has ended. Only a second one shows
# that the rank is still waiting.
_MIN_STALL_REPORTS = 2
_RANK_PRIORITY = 1000  # high, because while one rank waits for a thread, all others wait too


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
    if client.asynchronous or client.status != "running":
        raise ValueError(f"client must be running, and not asynchronous; got {client!r}")
    yield client


class Supervisor:
    """Entering waits for the fit's turn. Until it is left, no other fit runs on the cluster.

    With `evicts`, a worker that is found to be frozen is also removed from the cluster.
    """

    def __init__(self, client: Client, timeout: float, *, evicts: bool = True) -> None:
        self.client = client
        self.timeout = timeout
        self.detector = FailureDetector(timeout)
        self.versions = WorkerVersions(client, timeout)
        self._evicts = evicts
        self._fit_id = uuid.uuid4().hex
        self._attempt_number = 0

    def __enter__(self) -> Self:
        try:
            turn: scheduler_plugin.Turn = self._call_scheduler(
                partial(self.client.run_on_scheduler, enqueue_fit, self._fit_id, self.client.id)
            )
            while not turn.has_come:
                turn = self._ask(scheduler_plugin.AwaitTurn(_TURN_SECONDS))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.versions.close()
        # If this fails, the plugin drops the fit when the client's connection closes.
        with suppress(Exception):
            self._send(scheduler_plugin.EndFit(), _CLEANUP_TIMEOUT)

    def check_workers(
        self, watched: Collection[str], keys: Sequence[Key] = (), *, wait: bool = False
    ) -> ClusterSnapshot:
        """Return a snapshot, or raise `WorkersLost` if a watched worker has left or is frozen.

        With `wait`, first give the keys a moment to be computed, and a worker to be running.
        """
        snapshot = self._get_snapshot(keys, _SNAPSHOT_SECONDS if wait else 0)
        causes = self.detector.find_departed(snapshot, watched)
        for address, cause in self.detector.find_frozen(snapshot, watched).items():
            causes[address] = cause
            if self._evicts:
                self._send(scheduler_plugin.EvictWorker(address))
        if not causes:
            return snapshot
        sleep(_SETTLE_SECONDS)
        causes = self.detector.find_departed(self._get_snapshot((), 0), watched) | causes
        raise WorkersLost([WorkerLoss(address, cause) for address, cause in causes.items()])

    def _get_snapshot(self, keys: Sequence[Key], wait_seconds: float) -> ClusterSnapshot:
        snapshot = self._ask(scheduler_plugin.GetSnapshot(keys, wait_seconds))
        self.versions.forget(snapshot.departed)
        return snapshot

    def check_versions(self, snapshot: ClusterSnapshot) -> bool:
        """Wait a moment, and say whether each running worker has named its version or timed out.

        Once that is so, raises if one of them has another version than the client.
        """
        if not self.versions.ask(snapshot.running, _SNAPSHOT_SECONDS):
            return False
        if difference := self.versions.difference(snapshot.running):
            # During a recovery, `Unrecoverable` gets the user the trees so far with the error.
            raise Unrecoverable(difference) if self._attempt_number else RuntimeError(difference)
        return True

    def run_ranks(
        self,
        functions: Mapping[str, RankFunction[Result]],
        blocks: Mapping[str, Sequence[Future]] | None = None,
        block_holders: Collection[str] = (),
        observer: Observer | None = None,
    ) -> dict[str, Result]:
        """Run one attempt, with a rank on each worker in `functions`, and return their results.

        The mappings are by address. The workers that now hold the blocks are watched too, until
        every rank has fetched its own. However the attempt ends, all of its ranks are cancelled.
        """
        addresses = tuple(functions)
        tasks: list[Future] = []
        try:
            for rank, address in enumerate(addresses):
                info = RankInfo(self._fit_id, self._attempt_number, addresses, rank, self.timeout)
                own_blocks = blocks[address] if blocks else ()
                tasks.append(self._start_rank(info, functions[address], own_blocks))
            return _Attempt[Result](self, addresses, tasks, block_holders, observer).supervise()
        finally:
            with suppress(Exception):
                following = self._ask(scheduler_plugin.EndAttempt(), _CLEANUP_TIMEOUT)
                self._attempt_number = following.number
            for task in tasks:
                task.release()

    def submit(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Future:
        """As `Client.submit`, but the task itself unpickles the function.

        Dask would do so on the worker's event loop, where the imports would stop its heartbeat.
        """
        unpickled = Task(None, pickle.loads, cloudpickle.dumps(function))
        return self.client.submit(operator.call, unpickled, *arguments, pure=False, **options)

    def submit_to(
        self, address: str, key: Key, function: Callable[..., Any], *arguments: Any
    ) -> Future:
        """Submit a rank, or a task that one waits for, to run on just this worker."""
        options = {"key": key, "workers": [address], "priority": _RANK_PRIORITY}
        return self.submit(function, *arguments, **options)

    def _start_rank(
        self, info: RankInfo, function: RankFunction[object], blocks: Sequence[Future]
    ) -> Future:
        return self.submit_to(
            info.addresses[info.rank],
            ("gpugbm-" + info.fit_id, info.attempt, info.rank),
            partial(run_rank, info, function, [block.key for block in blocks]),
            list(blocks),
        )

    def receive(self, n_received: int) -> list[Message]:
        """The ranks' messages after the first `n_received`. Waits a moment if there are none."""
        fetch = scheduler_plugin.FetchMessages(
            self._attempt_number, CLIENT, n_received, _SNAPSHOT_SECONDS
        )
        return [pickle.loads(message) for message in _still_queued(self._send(fetch)).messages]

    def reply(self, query: Query[Answer], answer: Answer, ranks: Collection[int] = ()) -> None:
        """Answer the rank that sent the query, or these ranks if they all sent the same."""
        pickled = cloudpickle.dumps(answer)
        addressed = [(rank, pickled) for rank in ranks or [query.rank]]
        self._send(scheduler_plugin.PostMessages(self._attempt_number, addressed))

    def _ask(self, request: Request[Answer], timeout: float | None = None) -> Answer:
        return _still_queued(self._send(request, timeout))

    def _send(self, request: Request[Answer], timeout: float | None = None) -> Answer | None:
        if self.client.scheduler is None:
            raise ConnectionError("the Dask client was closed, or has lost its scheduler")
        call = partial(send_request, self.client.scheduler, self._fit_id, request)
        return self._call_scheduler(call, timeout)

    def _call_scheduler(
        self, call: Callable[[], Awaitable[Result]], timeout: float | None = None
    ) -> Result:
        """Await `call()` on the client's event loop. There, the client's methods are async too."""
        timeout = timeout or max(self.timeout, _MIN_SCHEDULER_TIMEOUT)
        try:
            return self.client.sync(call, callback_timeout=timeout)
        except TimeoutError:
            raise TimeoutError(f"the Dask scheduler did not answer for {timeout:g} s") from None
        except (ImportError, AttributeError):  # as unpickling raises for a name that it lacks
            check_scheduler_version(self.client)
            raise


def _still_queued(answer: Answer | None) -> Answer:
    """Raise if the plugin's answer is None, which means that it has dropped the fit."""
    if answer is None:
        raise ConnectionError("the scheduler lost touch with this client, and ended its fit")
    return answer


class _Attempt(Generic[Result]):
    """What the client knows of one set of ranks, each of which it names by its worker's address."""

    def __init__(
        self,
        supervisor: Supervisor,
        addresses: Sequence[str],
        tasks: Sequence[Future],
        block_holders: Collection[str],
        observer: Observer | None,
    ) -> None:
        self._supervisor = supervisor
        self._addresses = addresses
        self._tasks = dict(zip(addresses, tasks, strict=True))
        self._block_holders = set(block_holders)
        self._observer = observer
        self._unready = set(addresses)
        self._stall_reports: Counter[str] = Counter()  # since any rank last sent another message
        self._disconnected: set[str] = set()
        self._results: dict[str, Result] = {}
        # What went wrong for a rank, and the time from which that is raised if nothing else is.
        self._deferred_errors: dict[str, tuple[str, float]] = {}

    def supervise(self) -> dict[str, Result]:
        """Return every rank's result, or raise the reason for which the attempt cannot finish."""
        n_received, checked_at = 0, monotonic()
        while len(self._results) < len(self._addresses):
            received = self._supervisor.receive(n_received)
            n_received += len(received)
            for message in received:
                self._handle(message, self._addresses[message.rank])
            if not received or monotonic() - checked_at > _SNAPSHOT_SECONDS:
                self._check_health()
                checked_at = monotonic()
        return {address: self._results[address] for address in self._addresses}

    def _handle(self, message: Message, address: str) -> None:
        if not isinstance(message, messages.Stalled):
            self._stall_reports.clear()
        match message:
            case messages.Ready():
                self._unready.discard(address)
                if not self._unready and (size := len(self._addresses)) > 1:
                    self._supervisor.reply(message, messages.AllReady(), range(size))
            case messages.Stalled():
                self._stall_reports[address] += 1
            case messages.Unstalled():
                pass
            case messages.Done():
                self._results[address] = message.result
                self._deferred_errors.pop(address, None)
            case messages.Failed():
                raise _with_address(pickle.loads(message.error), address)
            case messages.Disconnected():
                self._disconnected.add(address)
                self._defer_error(address, f"had to stop, as {message.reason}")
            case _:
                self._call_observer(message)

    def _call_observer(self, message: Message) -> None:
        observer, reply = self._observer, self._supervisor.reply
        assert observer is not None
        match message:
            case messages.Notify():
                observer.notify(message.notices)
            case messages.Begin():
                reply(message, observer.begin(message.initial, message.digest))
            case messages.Reject():
                reply(message, observer.reject())
            case messages.Observe():
                observer.observe(message.result)
            case messages.ObserveAndWait():
                reply(message, observer.observe(message.result))
            case _:
                raise TypeError(f"unknown message {message!r}")

    def _check_health(self) -> None:
        """Raise for the first of: a lost worker, a failed task, a deadlock, a lost connection."""
        timeout = self._supervisor.timeout
        working = {address for address in self._addresses if address not in self._results}
        # Read before the snapshot, which then shows any death that made a task fail.
        task_statuses = {address: self._tasks[address].status for address in working}
        watched = working | (self._block_holders if self._unready else set())
        snapshot = self._supervisor.check_workers(watched)
        self._supervisor.detector.check_can_start(snapshot, self._unready & working)
        for address, status in task_statuses.items():
            if status == "error":
                raise _with_address(self._tasks[address].exception(timeout), address)
            if status == "cancelled":
                raise RuntimeError(f"the fit's task on {address} was cancelled")
            if status == "finished":  # its last message may still be on its way
                self._defer_error(address, "lost touch with the scheduler")

        # If a worker has only just frozen, the errors below must wait until it is reported as lost.
        max_silence = 2 * snapshot.heartbeat_seconds
        are_alive = all(
            snapshot.workers[address].silent_seconds < max_silence for address in working
        )
        are_stalled = all(self._stall_reports[address] >= _MIN_STALL_REPORTS for address in working)
        if working and are_alive and are_stalled:
            raise TimeoutError(
                f"all workers are alive, but have waited for each other for over {timeout:g} s; "
                "check the network between them with gpugbm.check_cluster"
            )
        # If every rank has said that it is disconnected, then none of them has died.
        all_have_reported = bool(working) and self._disconnected >= working
        is_due = any(monotonic() > due for _, due in self._deferred_errors.values())
        if all_have_reported or (is_due and are_alive):
            # A rank that stops closes its connections, so the first report may not be of the cause.
            reports = (f"{address} {text}" for address, (text, _) in self._deferred_errors.items())
            raise ConnectionsLost("; ".join(reports))

    def _defer_error(self, address: str, text: str) -> None:
        """Hold an error back for the timeout, as its real cause is probably still to be heard."""
        self._deferred_errors.setdefault(address, (text, monotonic() + self._supervisor.timeout))


def _with_address(error: BaseException, address: str) -> BaseException:
    error.add_note(f"Raised on the Dask worker {address}")
    return error
