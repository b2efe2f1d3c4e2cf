"""The client's side of one set of ranks: it starts and answers them, and sees how they end."""

import pickle
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Generic, NoReturn

import cloudpickle
from distributed import Future

from gpugbm.cluster.recovery import ConnectionsLost
from gpugbm.dask import messages
from gpugbm.dask import scheduler_requests as requests
from gpugbm.dask.messages import Answer, Message, Query, RankInfo, Result
from gpugbm.dask.scheduler_requests import CLIENT
from gpugbm.dask.snapshot import ClusterSnapshot
from gpugbm.dask.supervisor import SNAPSHOT_SECONDS, Supervisor
from gpugbm.dask.worker import RankFunction, run_rank
from gpugbm.job import CallbackResult, Observer, RoundResult
from gpugbm.notices import warn

AfterRound = Callable[[RoundResult, CallbackResult], None]  # may raise, to end the attempt

# A rank's first report of a stall may arrive after the stall has ended. Only a second one shows
# that the rank is still waiting.
_MIN_STALL_REPORTS = 2


def run_ranks(
    supervisor: Supervisor,
    functions: Mapping[str, RankFunction[Result]],
    blocks: Mapping[str, Sequence[Future]] | None = None,
    observer: Observer | None = None,
    after_round: AfterRound | None = None,
) -> dict[str, Result]:
    """Run one attempt, with a rank on each worker in `functions`, and return their results.

    The mappings are by address. However the attempt ends, all of its ranks are cancelled.
    """
    addresses, ticket, tasks = tuple(functions), supervisor.ticket, []
    mailbox = _Mailbox(supervisor, supervisor.n_attempts)
    supervisor.n_attempts += 1
    supervisor.enlist(addresses)
    supervisor.waits.stopwatch.reset()
    try:
        for rank, address in enumerate(addresses):
            info = RankInfo(
                ticket.fit_id,
                mailbox.attempt,
                addresses,
                rank,
                supervisor.timeout,
                ticket.is_exclusive,
            )
            own = list(blocks[address] if blocks else ())
            function = partial(run_rank, info, functions[address], [block.key for block in own])
            tasks.append(supervisor.submit_to(address, "rank", function, own))
        by_address = dict(zip(addresses, tasks, strict=True))
        return _Attempt[Result](supervisor, mailbox, by_address, observer, after_round).supervise()
    finally:
        supervisor.link.try_to_tell(requests.EndAttempt(mailbox.attempt))
        for task in tasks:
            task.release()


class _Mailbox:
    """The client's end of one attempt's messages. `channel` is a rank's end."""

    def __init__(self, supervisor: Supervisor, attempt: int) -> None:
        self.attempt = attempt
        self._supervisor = supervisor
        self._n_received = self._n_posts = 0

    def receive(self) -> list[Message]:
        """The ranks' new messages. Waits a moment if there are none."""
        fetch = requests.FetchMessages(self.attempt, CLIENT, self._n_received, SNAPSHOT_SECONDS)
        received = self._supervisor.ask(fetch).messages
        self._n_received += len(received)
        return [pickle.loads(message) for message in received]

    def reply(self, query: Query[Answer], answer: Answer, ranks: Collection[int] = ()) -> None:
        """Answer the rank that sent the query, or these ranks if they all sent the same."""
        pickled = cloudpickle.dumps(answer)
        addressed = [(rank, pickled) for rank in ranks or [query.rank]]
        self._n_posts += 1
        self._supervisor.link.tell(
            requests.PostMessages(self.attempt, CLIENT, self._n_posts, addressed)
        )


class _Attempt(Generic[Result]):
    """It names each rank by its worker's address."""

    def __init__(
        self,
        supervisor: Supervisor,
        mailbox: _Mailbox,
        tasks: Mapping[str, Future],
        observer: Observer | None,
        after_round: AfterRound | None,
    ) -> None:
        self._supervisor, self._mailbox = supervisor, mailbox
        self._tasks, self._addresses = tasks, list(tasks)
        self._observer, self._after_round = observer, after_round
        self._unready = set(tasks)
        # The workers that the unready ranks depend on for their blocks.
        self._block_holders = supervisor.members.snapshot.storing
        self._step = "start the fit"  # what the ranks are doing; it completes "in order to"
        self._n_steps = 0  # the messages that have shown progress
        self._stall_reports: Counter[str] = Counter()  # since any rank last sent another message
        self._disconnected: set[str] = set()
        self._unreachable: list[tuple[str, str]] = []
        self._were_silent: set[str] = set()  # those whose heartbeats have been late
        self._results: dict[str, Result] = {}
        # What went wrong for a rank, and the time from which that is raised if nothing else is.
        self._deferred_errors: dict[str, tuple[str, float]] = {}

    def supervise(self) -> dict[str, Result]:
        """Return every rank's result, or raise the reason for which the attempt cannot finish."""
        checked_at = monotonic()
        while len(self._results) < len(self._addresses):
            received = self._mailbox.receive()
            for message in received:
                self._handle(message, self._addresses[message.rank])
            if not received or monotonic() - checked_at > SNAPSHOT_SECONDS:
                self._check_health()
                checked_at = monotonic()
        return {address: self._results[address] for address in self._addresses}

    def _handle(self, message: Message, address: str) -> None:
        if not isinstance(message, messages.Stalled):
            self._stall_reports.clear()
            self._n_steps += 1
        match message:
            case messages.Ready():
                self._unready.discard(address)
                if not self._unready:
                    self._step = "bin the data"
                    if (size := len(self._addresses)) > 1:
                        self._mailbox.reply(message, messages.AllReady(), range(size))
            case messages.Stalled():
                self._stall_reports[address] += 1
            case messages.Unstalled():
                pass
            case messages.Done():
                self._results[address] = message.result
                self._deferred_errors.pop(address, None)
            case messages.Failed():
                self._supervisor.check_workers([address])  # One that shuts down may fail anyhow.
                _raise_from(address, pickle.loads(message.error))
            case messages.Disconnected():
                self._disconnected.add(address)
                self._defer_error(address, f"had to stop, as {message.reason}")
                # A rank that has stopped accepts no connection, however sound the link is.
                if message.unreachable and message.unreachable not in self._disconnected:
                    self._unreachable.append((address, message.unreachable))
            case messages.Notify() if self._observer is None:  # Binning a Dataset has none.
                for notice in message.notices:
                    warn(notice.text)
            case _:
                self._call_observer(message)

    def _call_observer(self, message: Message) -> None:
        observer, reply = self._observer, self._mailbox.reply
        assert observer is not None
        match message:
            case messages.Notify():
                observer.notify(message.notices)
            case messages.Begin():
                reply(message, observer.begin(message.initial, message.digest))
                self._step = "grow the first trees"
            case messages.Reject():
                reply(message, observer.reject())
            case messages.Observe() | messages.ObserveAndWait():
                self._supervisor.members.note_round()  # first, as a callback may raise
                answer = observer.observe(message.result)
                self._step = f"go on from round {message.result.index + 1}"
                if self._after_round:
                    self._after_round(message.result, answer)
                if isinstance(message, messages.ObserveAndWait):
                    reply(message, answer)
            case _:
                raise TypeError(f"unknown message {message!r}")

    def _check_health(self) -> None:
        """Raise for the first of: a lost worker, a failed task, a wait that cannot end."""
        supervisor = self._supervisor
        working = {address for address in self._addresses if address not in self._results}
        unready = self._unready & working
        # Read before the snapshot, which then shows any death that made a task fail.
        task_statuses = {address: self._tasks[address].status for address in working}
        keys = [self._tasks[address].key for address in sorted(unready)]
        snapshot = supervisor.check_workers(working | self._block_holders, keys)
        self._block_holders = snapshot.storing | snapshot.computing
        supervisor.drain(unready)  # A worker that is being retired starts no task.
        for address, status in task_statuses.items():
            if status == "error":
                _raise_from(address, self._tasks[address].exception(supervisor.timeout))
            if status == "cancelled":
                raise RuntimeError(f"the fit's task on {address} was cancelled")
            if status == "finished":  # its last message may still be on its way
                self._defer_error(address, "lost touch with the scheduler")
        supervisor.check_tasks(snapshot, self._step)
        self._check_connections(working, snapshot)
        awaited = unready or {at for at in working if not self._stall_reports[at]} or working
        supervisor.detector.check_progress(self._step, awaited, self._n_steps)

    def _check_connections(self, working: set[str], snapshot: ClusterSnapshot) -> None:
        # If a worker has only just frozen, these errors must wait until it is reported as lost.
        silent = {address for address in working if not snapshot.is_alive(address)}
        are_alive = not silent
        self._were_silent |= silent
        # If every rank has said that it is disconnected, then none of them has died.
        all_have_reported = bool(working) and self._disconnected >= working
        is_due = any(monotonic() > due for _, due in self._deferred_errors.values())
        if all_have_reported or ((is_due or self._unreachable) and are_alive):
            # A rank that stops closes its connections, so the first report may not be of the cause.
            reports = (f"{address} {text}" for address, (text, _) in self._deferred_errors.items())
            # If a worker was frozen for a while, nothing suggests that its links are broken.
            blocked = [pair for pair in self._unreachable if self._were_silent.isdisjoint(pair)]
            raise ConnectionsLost("; ".join(reports), self._supervisor.trace_broken_links(blocked))
        are_stalled = all(self._stall_reports[address] >= _MIN_STALL_REPORTS for address in working)
        if working and are_alive and are_stalled:
            raise ConnectionsLost(
                f"{', '.join(sorted(working))} are alive, but have waited for each other for over "
                f"{self._supervisor.timeout:g} s in order to {self._step}"
            )

    def _defer_error(self, address: str, text: str) -> None:
        """Hold an error back for the timeout, as its real cause is probably still to be heard."""
        self._deferred_errors.setdefault(address, (text, monotonic() + self._supervisor.timeout))


def _raise_from(address: str, error: BaseException) -> NoReturn:
    error.add_note(f"Raised on the Dask worker {address}")
    raise error
