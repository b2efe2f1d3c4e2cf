"""The client's side of one fit: it waits for its turn, starts ranks, and supervises them."""

import operator
import pickle
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic, sleep
from typing import Any, Self

import cloudpickle
from dask.task_spec import Task
from dask.typing import Key
from distributed import Client, Future, get_client, get_worker, worker_client

from gpugbm.dask import board
from gpugbm.dask.builds import WorkerBuilds
from gpugbm.dask.letters import Call, CutOff, Done, Failed, Letter, Ready, Seat, Stalled
from gpugbm.dask.liveness import Liveness
from gpugbm.dask.rank import Work, run_rank
from gpugbm.dask.recovery import LinksLost, Unrecoverable, WorkerLoss, WorkersLost
from gpugbm.job import Observer

_SURVEY_SECONDS = 0.25
_LEAST_SCHEDULER_SECONDS = 60.0  # a large graph keeps even a healthy scheduler busy
_FAREWELL_SECONDS = 5.0
_SETTLE_SECONDS = 0.1  # a machine's workers go nearly, but not quite, at once
# A rank's first report of a stall may have crossed the news that ended it, but not its second.
_LEAST_STALLS = 2
_PRIORITY = 1000  # while one rank waits for a thread, all others do


@contextmanager
def borrow_client(given: Client | None) -> Iterator[Client]:
    """The client to use. Inside a task, the task's thread is given back to its worker meanwhile."""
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


class Session:
    """While entered, no other fit runs on the cluster."""

    def __init__(self, client: Client, timeout: float, *, evicts: bool = True) -> None:
        self.client = client
        self.timeout = timeout
        self.liveness = Liveness(timeout)
        self.builds = WorkerBuilds(client, timeout)
        self._evicts = evicts
        self._ticket = uuid.uuid4().hex
        self._attempt = 0

    def __enter__(self) -> Self:
        try:
            joining = partial(
                self.client.run_on_scheduler, board.join, self._ticket, self.client.id
            )
            has_turn = self._await(joining)
            while not has_turn:
                has_turn = self._ask("await_turn", 1.0)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.builds.close()
        # If this fails, the board drops the fit when the client's connection closes.
        with suppress(Exception):
            self._call("leave", seconds=_FAREWELL_SECONDS)

    def survey(
        self, watched: Collection[str], keys: Sequence[Key] = (), *, wait: bool = False
    ) -> board.Survey:
        """Look at the cluster, if asked after waiting a moment for the keys and for a worker.

        Raises `WorkersLost` if a watched worker has left or is frozen.
        """
        survey = self._look(keys, _SURVEY_SECONDS if wait else 0)
        causes = self.liveness.departed(survey, watched)
        for address, cause in self.liveness.frozen(survey, watched).items():
            causes[address] = cause
            if self._evicts:
                self._call("evict", address)
        if not causes:
            return survey
        sleep(_SETTLE_SECONDS)
        causes = self.liveness.departed(self._look((), 0), watched) | causes
        raise WorkersLost([WorkerLoss(address, cause) for address, cause in causes.items()])

    def _look(self, keys: Sequence[Key], seconds: float) -> board.Survey:
        survey = self._ask("survey", keys, seconds)
        self.builds.forget(survey.departed)
        return survey

    def check_builds(self, survey: board.Survey) -> bool:
        """Wait a moment, and say whether each running worker has named its build or had its time.

        Raises once that is so, if one of them has another build than the client.
        """
        if not self.builds.ask(survey.running, _SURVEY_SECONDS):
            return False
        if difference := self.builds.difference(survey.running):
            # During a recovery, the user gets the trees so far with the error.
            raise Unrecoverable(difference) if self._attempt else RuntimeError(difference)
        return True

    def run(
        self,
        work: Mapping[str, Work],
        blocks: Mapping[str, Sequence[Future]] | None = None,
        suppliers: Collection[str] = (),
        observer: Observer | None = None,
    ) -> dict[str, Any]:
        """One attempt: a rank on each worker, and its result. `suppliers` hold the blocks."""
        addresses = tuple(work)
        tasks: list[Future] = []
        try:
            for rank, address in enumerate(addresses):
                seat = Seat(self._ticket, self._attempt, addresses, rank, self.timeout)
                own = blocks[address] if blocks else ()
                tasks.append(self._start_rank(seat, work[address], own))
            return _Attempt(self, addresses, tasks, suppliers, observer).supervise()
        finally:
            with suppress(Exception):
                self._attempt = self._call("adjourn", seconds=_FAREWELL_SECONDS)
            for task in tasks:
                task.release()

    def submit(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Future:
        """As `Client.submit`, but the task itself unpickles the function.

        Dask would do so on the worker's loop, where the imports would stop its heartbeat.
        """
        unpickled = Task(None, pickle.loads, cloudpickle.dumps(function))
        return self.client.submit(operator.call, unpickled, *arguments, pure=False, **options)

    def _start_rank(self, seat: Seat, work: Work, blocks: Sequence[Future]) -> Future:
        return self.submit(
            partial(run_rank, seat, work, [block.key for block in blocks]),
            list(blocks),
            key=("gpugbm-" + seat.ticket, seat.attempt, seat.rank),
            workers=[seat.addresses[seat.rank]],
            priority=_PRIORITY,
        )

    def collect(self, cursor: int) -> list[Letter]:
        letters = self._ask("collect", self._attempt, board.CLIENT, cursor, _SURVEY_SECONDS)
        return [pickle.loads(letter) for letter in letters]

    def answer(self, ranks: Collection[int], answer: Any) -> None:
        letter = cloudpickle.dumps(answer)
        self._call("post", self._attempt, [(rank, letter) for rank in ranks])

    def _ask(self, verb: str, *arguments: Any) -> Any:
        answer = self._call(verb, *arguments)
        if answer is None:
            raise ConnectionError("the scheduler lost touch with this client, and ended its fit")
        return answer

    def _call(self, verb: str, *arguments: Any, seconds: float | None = None) -> Any:
        if self.client.scheduler is None:
            raise ConnectionError("the Dask client was closed, or has lost its scheduler")
        call = partial(board.call, self.client.scheduler, self._ticket, verb, *arguments)
        return self._await(call, seconds)

    def _await(self, call: Any, seconds: float | None = None) -> Any:
        """Run a coroutine function on the client's loop, where the client's methods are such."""
        seconds = seconds or max(self.timeout, _LEAST_SCHEDULER_SECONDS)
        try:
            return self.client.sync(call, callback_timeout=seconds)
        except TimeoutError:
            raise TimeoutError(f"the Dask scheduler did not answer for {seconds:g} s") from None


class _Attempt:
    """What the client knows of one set of ranks."""

    def __init__(
        self,
        session: Session,
        addresses: Sequence[str],
        tasks: Sequence[Future],
        suppliers: Collection[str],
        observer: Observer | None,
    ) -> None:
        self._session = session
        self._addresses = addresses
        self._tasks = dict(zip(addresses, tasks, strict=True))
        self._suppliers = set(suppliers)
        self._observer = observer
        self._unready = set(addresses)
        self._stalls: Counter[str] = Counter()  # each rank's reports since any rank last moved
        self._cut_off: set[str] = set()
        self._results: dict[str, Any] = {}
        # By address, with the time from which each is raised, if nothing else is.
        self._complaints: dict[str, tuple[str, float]] = {}

    def supervise(self) -> dict[str, Any]:
        cursor, surveyed = 0, monotonic()
        while len(self._results) < len(self._addresses):
            letters = self._session.collect(cursor)
            cursor += len(letters)
            for letter in letters:
                self._read(letter, self._addresses[letter.rank])
            if not letters or monotonic() - surveyed > _SURVEY_SECONDS:
                self._check()
                surveyed = monotonic()
        return {address: self._results[address] for address in self._addresses}

    def _read(self, letter: Letter, address: str) -> None:
        if isinstance(letter, Stalled) and letter.is_stalled:
            self._stalls[address] += 1
            return
        self._stalls.clear()
        match letter:
            case Ready():
                self._unready.discard(address)
                if not self._unready and len(self._addresses) > 1:
                    self._session.answer(range(len(self._addresses)), None)
            case Call():
                answer = getattr(self._observer, letter.method)(*letter.arguments)
                if letter.wants_answer:
                    self._session.answer([letter.rank], answer)
            case Done():
                self._results[address] = letter.result
                self._complaints.pop(address, None)
            case Failed():
                raise _noted(pickle.loads(letter.error), address)
            case CutOff():
                self._cut_off.add(address)
                self._suspect(address, f"had to stop, as {letter.message}")

    def _check(self) -> None:
        timeout = self._session.timeout
        working = {address for address in self._addresses if address not in self._results}
        # Read before the survey, which then shows any death that made a task fail.
        statuses = {address: self._tasks[address].status for address in working}
        survey = self._session.survey(working | (self._suppliers if self._unready else set()))
        self._session.liveness.check_can_start(survey, self._unready & working)
        for address, status in statuses.items():
            if status == "error":
                raise _noted(self._tasks[address].exception(timeout), address)
            if status == "cancelled":
                raise RuntimeError(f"the fit's task on {address} was cancelled")
            if status == "finished":  # its last letter may still be on its way
                self._suspect(address, "lost touch with the scheduler")
        # A worker that froze just now must be named as such.
        are_alive = all(survey.workers[at].silence < 2 * survey.heartbeat for at in working)
        if working and are_alive and all(self._stalls[at] >= _LEAST_STALLS for at in working):
            raise TimeoutError(
                f"all workers are alive, but have waited for each other for over {timeout:g} s; "
                "check the network between them with gpugbm.check_cluster"
            )
        all_have_written = bool(working) and self._cut_off >= working  # so none of them has died
        is_due = any(monotonic() > due for _, due in self._complaints.values())
        if all_have_written or (is_due and are_alive):
            # A rank that stops hangs up on its peers, so the first complaint may be an echo.
            raise LinksLost("; ".join(f"{at} {text}" for at, (text, _) in self._complaints.items()))

    def _suspect(self, address: str, complaint: str) -> None:
        """Hold back an error that is likely to be the echo of a cause still to be heard of."""
        self._complaints.setdefault(address, (complaint, monotonic() + self._session.timeout))


def _noted(error: BaseException, address: str) -> BaseException:
    error.add_note(f"Raised on the Dask worker {address}")
    return error
