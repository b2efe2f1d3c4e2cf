"""What happens when a worker is lost: the fit runs again on the others, from its last round.

That is enough because the client holds every tree grown so far, and because the model does not
depend on which worker has which rows. A fit is thus a series of attempts, and this module is the
loop over them. It reaches the cluster only through a `Launcher`. On Dask, a loss goes as follows.

1. Detection. The scheduler sees a worker's connection close, or its heartbeats stop.
   `dask.supervisor`, in the client, gets snapshots of the cluster from `dask.scheduler_plugin`, and
   `dask.failure_detector` finds the loss in them. The supervisor has a frozen worker removed from
   the cluster, and raises `WorkersLost`.
2. Cancellation. The other ranks have meanwhile lost their connection to that worker, or are waiting
   for it. `dask.attempt` ends the attempt on the scheduler. Each rank's `dask.channel` hears of
   that, and `cluster.cancellation` ends the rank's wait, so that it frees its memory and returns.
3. The decision, here. `on_worker_loss` says whether to resume, to go on without the worker's rows,
   or to raise `WorkerLostError`, which carries the trees so far.
4. A new attempt. `dask.persisted_data` waits until Dask has computed the lost partitions again.
   `dask.launcher` spreads the partitions over the workers that there are now, new ones included
   (`cluster.placement`), and a rank starts on each (`dask.worker`).
5. Resuming. The ranks bin their rows again, and rank 0 asks the client where to begin. This module
   checks that the data's digest has not changed, and answers with the `Progress` that
   `callbacks.monitor` has kept. The ranks bring their raw scores up to date with its trees
   (`training.carryover`), and grow the next round.

A connection that breaks between live workers (`ConnectionsLost`) also leads to a new attempt. The
loop gives up if several such failures in a row complete no round. An attempt may also end with no
failure at all (`Interrupted`), as when workers join or are retired.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Literal, Protocol, TypeVar, get_args, runtime_checkable

from gpugbm.booster import Booster
from gpugbm.callbacks.monitor import Monitor
from gpugbm.checks import check_choice
from gpugbm.cluster.events import EventLog
from gpugbm.errors import WorkerLostError
from gpugbm.job import CallbackResult, Job, Observer, Progress, RoundResult
from gpugbm.notices import Notice, warn
from gpugbm.report import Recovery, Report

Action = Literal["resume", "raise", "drop"]
Result = TypeVar("Result")
ACTIONS = get_args(Action)
MAX_RECOVERIES_WITHOUT_PROGRESS = 3
_MAX_INTERRUPTIONS = 200  # enough for a large cluster to be retired one worker at a time
DATA_CHANGED = (
    "the data came back different when it was computed again; make its graph deterministic, or "
    "write it to storage and read it from there"
)
_SAID_RAISE = "on_worker_loss said 'raise'"
_CANNOT_DROP = (
    "on_worker_loss cannot be 'drop' with a Dataset, cross-validation or validation_fraction, as "
    "they need all of their rows; use 'resume' or 'raise'"
)


@dataclass(frozen=True)
class WorkerLoss:
    """What a callable `on_worker_loss` is told.

    Attributes
    ----------
    worker : str
        The lost worker's address.
    cause : str
        What was seen of it.
    rows : int
        The training rows that it had been given; 0 while partitions are still being computed.
    round : int
        The number of rounds that are complete.
    """

    worker: str
    cause: str
    rows: int = 0
    round: int = 0


Policy = Action | Callable[[WorkerLoss], Action]  # the type of `on_worker_loss`


class WorkersLeft(Exception):
    """Ends an attempt."""

    def __init__(self, losses: Sequence[WorkerLoss] = ()) -> None:
        super().__init__("; ".join(f"lost {loss.worker} ({loss.cause})" for loss in losses))
        self.losses = losses

    def count_rows(self, n_rows: Counter[str]) -> None:
        """Fill in the losses' rows, given each worker's."""
        self.losses = [replace(loss, rows=n_rows[loss.worker]) for loss in self.losses]


class WorkersLost(WorkersLeft):
    """Workers that the attempt needs have died or are frozen."""


class Interrupted(WorkersLeft):
    """Nothing has failed: the workers have changed in good order, or the client was out of touch.

    With `has_lost_results`, some blocks may have to be computed again.
    """

    def __init__(
        self, losses: Sequence[WorkerLoss] = (), *, has_lost_results: bool = False
    ) -> None:
        super().__init__(losses)
        self.has_lost_results = has_lost_results


class ConnectionsLost(ConnectionError):
    """Ends an attempt whose workers are all alive, but cannot all reach each other.

    `unreachable` has the pairs of addresses that have tried in vain to open a new connection. With
    `holds_up_data`, it is blocks that could not pass between them.
    """

    def __init__(
        self, text: str, unreachable: Sequence[tuple[str, str]] = (), *, holds_up_data: bool = False
    ) -> None:
        super().__init__(text)
        self.unreachable, self.holds_up_data = unreachable, holds_up_data


class Unrecoverable(RuntimeError):
    """The fit lacks data or workers, and waiting will not bring them."""


class DataGone(Unrecoverable):
    """A block has no copy left, and Dask cannot compute it again."""


class Launcher(Protocol):
    """What recovery needs of a cluster that holds the fit's data."""

    events: EventLog

    def run_attempt(self, job: Job, observer: Observer) -> Report:
        """Train on the workers that there are now. May raise any of the exceptions above."""

    def recompute_data(self) -> None:
        """Compute all of the data anew for the next attempt, not only what was lost."""


@runtime_checkable
class DroppingLauncher(Launcher, Protocol):
    """One that can go on without some rows. That of a `Dataset` cannot."""

    def drop_rows_of(self, worker: str) -> None:
        """From now on, do without the rows that were lost with this worker."""

    def n_dropped_rows(self, worker: str) -> int:
        """How many training rows `drop_rows_of` has given up on account of this worker."""


def train_with_recovery(launcher: Launcher, job: Job, monitor: Monitor, policy: Policy) -> Report:
    """Run attempts until one finishes. Returns its report, with the recoveries on the way added."""
    try:
        return _RecoveryLoop(launcher, monitor, policy).run(job)
    except Exception as error:
        launcher.events.record("phase", f"failed with {type(error).__name__}")
        if isinstance(error, ConnectionError | TimeoutError):
            vars(error)["booster"] = _booster_of(monitor)
        raise


def refuse_drop(policy: Policy) -> None:
    """Raise before work that needs all of its rows. A callable is judged when it has answered."""
    if policy == "drop":
        raise ValueError(_CANNOT_DROP)


def repeat_after_losses(attempt: Callable[[], Result], policy: Policy, events: EventLog) -> Result:
    """Recovery for work that has no rounds to go on from, such as binning a `Dataset`.

    The messages on lost workers name a `Dataset`, as no other such work raises `WorkersLost`.
    """
    losses: Sequence[WorkerLoss] = ()
    tries = _Tries()
    while True:
        try:
            return attempt()
        except Interrupted as interruption:
            losses = interruption.losses or losses
            tries.count_interruption()
        except ConnectionsLost as lost:
            if lost.unreachable or policy == "raise" or not tries.allow_failure():
                raise _connection_error(lost) from None
            events.record("reconnection", f"connecting anew: {lost}")
        except Unrecoverable as error:
            if not losses:
                raise RuntimeError(str(error)) from error.__cause__
            raise _dataset_error(losses[-1], str(error)) from error.__cause__
        except WorkersLost as lost:
            losses = lost.losses
            if not tries.allow_failure():
                reason = f"{MAX_RECOVERIES_WITHOUT_PROGRESS} recoveries in a row have failed"
                raise _dataset_error(losses[-1], reason) from None
            for loss in losses:
                if (action := _decide(policy, loss, events)) != "resume":
                    reason = _SAID_RAISE if action == "raise" else _CANNOT_DROP
                    raise _dataset_error(loss, reason) from None
                warn(f"The Dataset is binned again: it lost {loss.worker} ({loss.cause})")


def _dataset_error(loss: WorkerLoss, reason: str) -> WorkerLostError:
    text = f"Lost {loss.worker} ({loss.cause}), and the Dataset cannot be binned: {reason}"
    return WorkerLostError(text, loss.worker, None)


def _connection_error(lost: ConnectionsLost) -> ConnectionError:
    return ConnectionError(
        f"{lost}. The workers must be able to reach each other at these addresses; check any "
        "firewall and contact_address, and try gpugbm.check_cluster"
    )


def _decide(policy: Policy, loss: WorkerLoss, events: EventLog) -> str:
    events.record("loss", f"lost {loss.worker}: {loss.cause}", loss.worker)
    action = policy(loss) if callable(policy) else policy
    return check_choice("the answer of on_worker_loss", action, ACTIONS)


class _Tries:
    """Counts the attempts in a row that have completed no round."""

    def __init__(self) -> None:
        self._n_failures = self._n_interruptions = 0

    def allow_failure(self) -> bool:
        """Count a failure, and say whether another attempt may follow it."""
        self._n_failures += 1
        return self._n_failures <= MAX_RECOVERIES_WITHOUT_PROGRESS

    def count_interruption(self) -> None:
        self._n_interruptions += 1
        if self._n_interruptions > _MAX_INTERRUPTIONS:
            raise TimeoutError(
                f"{_MAX_INTERRUPTIONS} times in a row, workers have left or the client has lost "
                "its connection before a round was complete; give the workers a longer lifetime"
            )


class _RecoveryLoop:
    """All attempts at one fit.

    It is also their `Observer`, and passes each call on to the monitor. That is how it learns that
    an attempt has resumed, and that it has completed a round.
    """

    def __init__(self, launcher: Launcher, monitor: Monitor, policy: Policy) -> None:
        self._launcher = launcher
        self._events = launcher.events
        self._monitor = monitor
        self._policy = policy
        self._digest: str | None = None  # of the rows that the fit has to go on with
        # The losses from which no attempt has resumed yet, and the time at which each was seen.
        self._pending_losses: list[tuple[WorkerLoss, float]] = []
        self._pending_drains: list[WorkerLoss] = []  # likewise, the workers that left in good order
        self._recoveries: list[Recovery] = []
        self._notes: list[str] = []
        self._tries = _Tries()

    def run(self, job: Job) -> Report:
        job = replace(job, wants_digest=True)
        while True:
            try:
                report = self._launcher.run_attempt(job, self)
            except Interrupted as interruption:
                self._handle_interruption(interruption)
                continue
            except ConnectionsLost as lost:
                self._handle_lost_connections(lost)
                continue
            except WorkersLost as lost:
                losses = lost.losses
            except Unrecoverable as error:
                if not (isinstance(error, DataGone) and self._pending_drains):
                    raise self._explain(error) from error.__cause__
                # A worker that is shut down hands nothing over, so this was a loss after all.
                losses, self._pending_drains = self._pending_drains, []
            else:
                self._events.record("phase", "finished")
                return replace(
                    report,
                    recoveries=tuple(self._recoveries),
                    notes=(*self._notes, *report.notes),
                    events=tuple(self._events.events),
                )
            losses = [replace(loss, round=self._n_rounds) for loss in losses]
            job = self._handle_lost_workers(job, losses)

    def _handle_interruption(self, interruption: Interrupted) -> None:
        self._tries.count_interruption()
        self._pending_drains += interruption.losses
        if interruption.has_lost_results:
            self._keep_rows_paired()

    def _handle_lost_connections(self, lost: ConnectionsLost) -> None:
        """Raise, unless it is worth connecting again."""
        # Workers that could not connect even for the binning are likely to be blocked for good.
        is_blocked = bool(lost.unreachable) and self._monitor.progress is None
        if is_blocked or self._policy == "raise" or not self._tries.allow_failure():
            raise _connection_error(lost) from None
        if lost.holds_up_data:
            self._launcher.recompute_data()
        self._notes.append(f"connected anew at round {self._n_rounds}: {lost}")
        self._events.record("reconnection", f"connecting anew: {lost}")
        warn(f"The fit goes on: it {self._notes[-1]}")

    def _keep_rows_paired(self) -> None:
        """Call when blocks have been lost."""
        if self._monitor.progress is None:
            # There is no digest yet, so nothing would reveal a recomputed partition of X whose
            # rows no longer match those of a surviving partition of y.
            self._launcher.recompute_data()

    def _handle_lost_workers(self, job: Job, losses: list[WorkerLoss]) -> Job:
        """Apply the policy, and return the job for the next attempt."""
        actions = []
        for loss in losses:
            self._pending_losses.append((loss, monotonic()))
            actions.append(_decide(self._policy, loss, self._events))
            if actions[-1] == "raise":
                raise self._error(loss, _SAID_RAISE)
            if actions[-1] == "drop":
                if job.folds is not None or not isinstance(self._launcher, DroppingLauncher):
                    raise self._error(loss, _CANNOT_DROP)
                self._launcher.drop_rows_of(loss.worker)
        if not self._tries.allow_failure():
            reason = f"{MAX_RECOVERIES_WITHOUT_PROGRESS} recoveries in a row completed no round"
            raise self._error(losses[-1], reason)

        if "drop" not in actions:
            self._keep_rows_paired()
            return job
        self._digest = None
        # The model keeps its categories and classes, even those that only the dropped rows had.
        progress = self._monitor.progress
        return job if progress is None else job.continuing(progress.model)

    def notify(self, notices: Sequence[Notice]) -> None:
        self._monitor.notify(notices)

    def begin(self, initial: Progress, digest: str | None) -> Progress:
        if self._digest not in (None, digest):
            raise Unrecoverable(DATA_CHANGED)
        self._digest = digest
        progress = self._monitor.begin(initial, digest)
        self._events.n_rounds = self._n_rounds
        self._events.record("phase", "growing trees")
        self._pending_drains.clear()
        for loss, seen_at in self._pending_losses:
            seconds, n_dropped = monotonic() - seen_at, 0
            if isinstance(self._launcher, DroppingLauncher):
                n_dropped = self._launcher.n_dropped_rows(loss.worker)
            recovery = Recovery(loss.worker, loss.cause, loss.round, seconds, n_dropped)
            self._recoveries.append(recovery)
            warn(f"The fit goes on: it {recovery}")
        self._pending_losses.clear()
        return progress

    def reject(self) -> Progress:
        return self._monitor.reject()

    def observe(self, round_: RoundResult) -> CallbackResult:
        self._tries = _Tries()
        self._events.n_rounds = round_.index + 1
        return self._monitor.observe(round_)

    @property
    def _n_rounds(self) -> int:
        return 0 if self._monitor.progress is None else self._monitor.progress.model.n_rounds

    def _explain(self, error: Unrecoverable) -> RuntimeError:
        """The error for the user. It names the latest worker to have left, if that led to it."""
        losses = [*self._pending_drains, *(loss for loss, _ in self._pending_losses)]
        if not losses:
            return RuntimeError(str(error))
        return self._error(replace(losses[-1], round=self._n_rounds), str(error))

    def _error(self, loss: WorkerLoss, reason: str) -> WorkerLostError:
        return WorkerLostError(
            f"Lost {loss.worker} at round {loss.round} ({loss.cause}), "
            f"and the fit cannot go on: {reason}",
            loss.worker,
            _booster_of(self._monitor),
        )


def _booster_of(monitor: Monitor) -> Booster | None:
    return None if monitor.progress is None else Booster(monitor.progress.averaged_model)
