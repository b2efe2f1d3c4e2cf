"""What happens when a worker is lost: the fit runs again on the others, from its last round.

That is enough because the client holds every tree grown so far, and because the model does not
depend on which worker has which rows. A fit is thus a series of attempts, and this module is the
loop over them. It reaches the cluster only through a `Launcher`. On Dask, a loss goes as follows.

1. Detection. The scheduler sees a worker's connection close, or its heartbeats stop.
   `dask.supervisor`, in the client, gets snapshots of the cluster from `dask.scheduler_plugin`, and
   `dask.failure_detector` finds the loss in them. The supervisor has a frozen worker removed from
   the cluster, and raises `WorkersLost`.
2. Cancellation. The other ranks have meanwhile lost their connection to that worker, or are waiting
   for it. The supervisor ends the attempt on the scheduler. Each rank's `dask.channel` hears of
   that, and `cluster.cancellation` ends the rank's wait, so that it frees its memory and returns.
3. The decision, here. `on_worker_loss` says whether to resume, to go on without the worker's rows,
   or to raise `WorkerLostError`, which carries the trees so far.
4. A new attempt. `dask.persisted_data` waits until Dask has computed the lost partitions again.
   `dask.launcher` spreads the partitions over the workers that there are now, new ones included
   (`cluster.placement`), and a rank starts on each (`dask.worker`).
5. Resuming. The ranks bin their rows again, and rank 0 asks the client where to begin. This module
   checks that the data's digest has not changed, and answers with the `Progress` that
   `callbacks.monitor` has kept. The ranks compute their raw scores from its trees, and grow the
   next round.

A connection that breaks between live workers (`ConnectionsLost`) also leads to a new attempt. The
loop gives up if several recoveries in a row complete no round.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Literal, Protocol, TypeVar, get_args, runtime_checkable

from gpugbm.booster import Booster
from gpugbm.callbacks.monitor import Monitor
from gpugbm.checks import check_choice
from gpugbm.errors import WorkerLostError
from gpugbm.job import CallbackResult, Job, Observer, Progress, RoundResult
from gpugbm.notices import Notice, warn
from gpugbm.report import Recovery, Report

logger = logging.getLogger("gpugbm")

Action = Literal["resume", "raise", "drop"]
Result = TypeVar("Result")
ACTIONS = get_args(Action)
MAX_RECOVERIES_WITHOUT_PROGRESS = 3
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


class WorkersLost(Exception):
    """Ends an attempt, because workers that it needs have left the cluster or are frozen."""

    def __init__(self, losses: Sequence[WorkerLoss]) -> None:
        super().__init__("; ".join(f"lost {loss.worker} ({loss.cause})" for loss in losses))
        self.losses = losses


class ConnectionsLost(ConnectionError):
    """Ends an attempt whose workers are all alive, but cannot all be reached."""


class Unrecoverable(RuntimeError):
    """The fit lacks data or workers, and waiting will not bring them."""


class Launcher(Protocol):
    """What recovery needs of a cluster that holds the fit's data."""

    def run_attempt(self, job: Job, observer: Observer) -> Report:
        """Train on the workers that there are now. May raise any of the three exceptions above."""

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
    return _RecoveryLoop(launcher, monitor, policy).run(job)


def refuse_drop(policy: Policy) -> None:
    """Raise before work that needs all of its rows. A callable is judged when it has answered."""
    if policy == "drop":
        raise ValueError(_CANNOT_DROP)


def repeat_after_losses(attempt: Callable[[], Result], policy: Policy) -> Result:
    """Recovery for a `Dataset`'s own work, such as binning, which has no rounds to go on from."""
    losses: Sequence[WorkerLoss] = ()
    n_recoveries = 0
    while True:
        try:
            return attempt()
        except WorkersLost as lost:
            losses = lost.losses
        except ConnectionsLost as lost:
            raise ConnectionError(str(lost)) from None
        except Unrecoverable as error:
            if not losses:
                raise
            raise _dataset_error(losses[-1], str(error)) from error.__cause__
        if n_recoveries == MAX_RECOVERIES_WITHOUT_PROGRESS:
            raise _dataset_error(losses[-1], f"{n_recoveries} recoveries in a row have failed")
        n_recoveries += 1
        for loss in losses:
            if (action := _decide(policy, loss)) != "resume":
                raise _dataset_error(loss, _SAID_RAISE if action == "raise" else _CANNOT_DROP)
            warn(f"The Dataset is binned again: it lost {loss.worker} ({loss.cause})")


def _dataset_error(loss: WorkerLoss, reason: str) -> WorkerLostError:
    text = f"Lost {loss.worker} ({loss.cause}), and the Dataset cannot be binned: {reason}"
    return WorkerLostError(text, loss.worker, None)


def _decide(policy: Policy, loss: WorkerLoss) -> str:
    logger.warning("Lost %s at round %d: %s", loss.worker, loss.round, loss.cause)
    action = policy(loss) if callable(policy) else policy
    return check_choice("the answer of on_worker_loss", action, ACTIONS)


class _RecoveryLoop:
    """All attempts at one fit.

    It is also their `Observer`, and passes each call on to the monitor. That is how it learns that
    an attempt has resumed, and that it has completed a round.
    """

    def __init__(self, launcher: Launcher, monitor: Monitor, policy: Policy) -> None:
        self._launcher = launcher
        self._monitor = monitor
        self._policy = policy
        self._digest: str | None = None  # of the rows that the fit has to go on with
        # The losses from which no attempt has resumed yet, and the time at which each was seen.
        self._pending_losses: list[tuple[WorkerLoss, float]] = []
        self._recoveries: list[Recovery] = []
        self._notes: list[str] = []
        self._n_without_progress = 0  # recoveries since the last round that was completed

    def run(self, job: Job) -> Report:
        job = replace(job, wants_digest=job.wants_digest or self._policy != "raise")
        while True:
            try:
                report = self._launcher.run_attempt(job, self)
            except WorkersLost as lost:
                losses = [replace(loss, round=self._n_rounds) for loss in lost.losses]
            except ConnectionsLost as lost:
                self._handle_lost_connections(lost)
                continue
            except Unrecoverable as error:
                if not self._pending_losses:
                    raise
                loss, _ = self._pending_losses[-1]
                raise self._error(loss, str(error)) from error.__cause__
            else:
                notes = (*self._notes, *report.notes)
                return replace(report, recoveries=tuple(self._recoveries), notes=notes)
            job = self._handle_lost_workers(job, losses)

    def _handle_lost_connections(self, lost: ConnectionsLost) -> None:
        """Raise, unless it is worth connecting again."""
        # Connections that have never carried the fit through its binning are likely to be blocked.
        have_never_worked = self._monitor.progress is None
        if have_never_worked or self._is_out_of_tries or self._policy == "raise":
            raise ConnectionError(str(lost)) from None
        self._n_without_progress += 1
        self._notes.append(f"connected anew at round {self._n_rounds}: {lost}")
        warnings.warn(f"The fit goes on: it {self._notes[-1]}", stacklevel=2)

    def _handle_lost_workers(self, job: Job, losses: list[WorkerLoss]) -> Job:
        """Apply the policy, and return the job for the next attempt."""
        actions = []
        for loss in losses:
            self._pending_losses.append((loss, monotonic()))
            actions.append(_decide(self._policy, loss))
            if actions[-1] == "raise":
                raise self._error(loss, _SAID_RAISE)
            if actions[-1] == "drop":
                if job.folds is not None or not isinstance(self._launcher, DroppingLauncher):
                    raise self._error(loss, _CANNOT_DROP)
                self._launcher.drop_rows_of(loss.worker)
        if self._is_out_of_tries:
            reason = f"{self._n_without_progress} recoveries in a row completed no round"
            raise self._error(losses[-1], reason)
        self._n_without_progress += 1

        if "drop" not in actions:
            if self._monitor.progress is None:
                # There is no digest yet, so nothing would reveal a recomputed partition of X whose
                # rows no longer match those of a surviving partition of y.
                self._launcher.recompute_data()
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
        for loss, seen_at in self._pending_losses:
            seconds, n_dropped = monotonic() - seen_at, 0
            if isinstance(self._launcher, DroppingLauncher):
                n_dropped = self._launcher.n_dropped_rows(loss.worker)
            recovery = Recovery(loss.worker, loss.cause, loss.round, seconds, n_dropped)
            self._recoveries.append(recovery)
            warnings.warn(f"The fit goes on: it {recovery}", stacklevel=2)
        self._pending_losses.clear()
        return progress

    def reject(self) -> Progress:
        return self._monitor.reject()

    def observe(self, round_: RoundResult) -> CallbackResult:
        self._n_without_progress = 0
        return self._monitor.observe(round_)

    @property
    def _is_out_of_tries(self) -> bool:
        return self._n_without_progress == MAX_RECOVERIES_WITHOUT_PROGRESS

    @property
    def _n_rounds(self) -> int:
        return 0 if self._monitor.progress is None else self._monitor.progress.model.n_rounds

    def _error(self, loss: WorkerLoss, reason: str) -> WorkerLostError:
        progress = self._monitor.progress
        return WorkerLostError(
            f"Lost {loss.worker} at round {loss.round} ({loss.cause}), "
            f"and the fit cannot go on: {reason}",
            loss.worker,
            None if progress is None else Booster(progress.averaged_model),
        )
