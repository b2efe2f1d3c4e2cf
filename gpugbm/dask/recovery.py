"""Carries a fit through the loss of workers. Knows nothing of Dask.

The observer holds every tree, and the model does not depend on where the rows lie. So to recover is
to run the job again, on the workers that there are now, from the observer's progress.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Literal, Protocol, get_args

from gpugbm.booster import Booster
from gpugbm.checks import check_choice
from gpugbm.errors import WorkerLostError
from gpugbm.job import CallbackResult, Job, Observer, Progress, RoundResult
from gpugbm.notices import Notice
from gpugbm.report import Recovery, Report

logger = logging.getLogger("gpugbm")

Action = Literal["resume", "raise", "drop"]
ACTIONS = get_args(Action)
MAX_FRUITLESS_RECOVERIES = 3
CAME_BACK_DIFFERENT = (
    "the data came back different when it was computed again; make its graph deterministic, or "
    "write it to storage and read it from there"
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


Policy = Action | Callable[[WorkerLoss], Action]


class WorkersLost(Exception):
    """Ends an attempt."""

    def __init__(self, losses: Sequence[WorkerLoss]) -> None:
        super().__init__("; ".join(f"lost {loss.worker} ({loss.cause})" for loss in losses))
        self.losses = losses


class LinksLost(ConnectionError):
    """Ends an attempt whose workers are all alive."""


class Unrecoverable(RuntimeError):
    """The fit lacks data or workers, and waiting will not bring them."""


class Team(Protocol):
    """The workers, and the data on them."""

    def run(self, job: Job, observer: Observer) -> Report:
        """One attempt, on the workers that there are now. May raise any exception above."""

    def drop(self, worker: str) -> None:
        """From now on, do without the rows that went with this worker."""

    def dropped_rows(self, worker: str) -> int: ...

    def reload(self) -> None:
        """Compute all of the data anew for the next attempt, not only what was lost."""


class Monitor(Observer, Protocol):
    progress: Progress | None


def train_through_losses(team: Team, job: Job, monitor: Monitor, policy: Policy) -> Report:
    return _Campaign(team, monitor, policy).run(job)


class _Campaign:
    """All attempts at one fit. It stands between them and the monitor, as their observer."""

    def __init__(self, team: Team, monitor: Monitor, policy: Policy) -> None:
        self._team = team
        self._monitor = monitor
        self._policy = policy
        self._digest: str | None = None  # of the rows that the fit has to go on with
        self._unmended: list[tuple[WorkerLoss, float]] = []  # and when each was seen
        self._recoveries: list[Recovery] = []
        self._notes: list[str] = []
        self._n_fruitless = 0

    def run(self, job: Job) -> Report:
        job = replace(job, wants_digest=job.wants_digest or self._policy != "raise")
        while True:
            try:
                report = self._team.run(job, self)
            except WorkersLost as lost:
                losses = [replace(loss, round=self._n_rounds) for loss in lost.losses]
            except LinksLost as lost:
                self._allow_reconnecting(lost)
                continue
            except Unrecoverable as error:
                if not self._unmended:
                    raise
                loss, _ = self._unmended[-1]
                raise self._error(loss, str(error)) from error.__cause__
            else:
                notes = (*self._notes, *report.notes)
                return replace(report, recoveries=tuple(self._recoveries), notes=notes)
            job = self._prepare(job, losses)

    def _allow_reconnecting(self, lost: LinksLost) -> None:
        """Links that have never carried the fit through its binning are likely to be blocked."""
        is_hopeless = (
            self._monitor.progress is None or self._n_fruitless == MAX_FRUITLESS_RECOVERIES
        )
        if is_hopeless or self._policy == "raise":
            raise ConnectionError(str(lost)) from None
        self._n_fruitless += 1
        self._notes.append(f"connected anew at round {self._n_rounds}: {lost}")
        warnings.warn(f"The fit goes on: it {self._notes[-1]}", stacklevel=2)

    def _prepare(self, job: Job, losses: list[WorkerLoss]) -> Job:
        """Apply the policy, and return the job for the next attempt."""
        actions = []
        for loss in losses:
            logger.warning("Lost %s at round %d: %s", loss.worker, loss.round, loss.cause)
            self._unmended.append((loss, monotonic()))
            actions.append(self._policy(loss) if callable(self._policy) else self._policy)
            check_choice("the answer of on_worker_loss", actions[-1], ACTIONS)
            if actions[-1] == "raise":
                raise self._error(loss, "on_worker_loss said 'raise'")
            if actions[-1] == "drop":
                self._team.drop(loss.worker)
        if self._n_fruitless == MAX_FRUITLESS_RECOVERIES:
            reason = f"{self._n_fruitless} recoveries in a row completed no round"
            raise self._error(losses[-1], reason)
        self._n_fruitless += 1

        if "drop" not in actions:
            if self._monitor.progress is None:
                # With no digest yet, nothing would show a recomputed X that no longer fits its y.
                self._team.reload()
            return job
        self._digest = None
        progress = self._monitor.progress  # its categories and classes outlive their rows
        return job if progress is None else job.continuing(progress.model)

    def notify(self, notices: Sequence[Notice]) -> None:
        self._monitor.notify(notices)

    def begin(self, blank: Progress, digest: str | None) -> Progress:
        if self._digest not in (None, digest):
            raise Unrecoverable(CAME_BACK_DIFFERENT)
        self._digest = digest
        progress = self._monitor.begin(blank, digest)
        for loss, seen in self._unmended:
            dropped = self._team.dropped_rows(loss.worker)
            recovery = Recovery(loss.worker, loss.cause, loss.round, monotonic() - seen, dropped)
            self._recoveries.append(recovery)
            warnings.warn(f"The fit goes on: it {recovery}", stacklevel=2)
        self._unmended.clear()
        return progress

    def reject(self) -> Progress:
        return self._monitor.reject()

    def observe(self, round_: RoundResult) -> CallbackResult:
        self._n_fruitless = 0
        return self._monitor.observe(round_)

    @property
    def _n_rounds(self) -> int:
        return 0 if self._monitor.progress is None else self._monitor.progress.model.n_rounds

    def _error(self, loss: WorkerLoss, reason: str) -> WorkerLostError:
        progress = self._monitor.progress
        return WorkerLostError(
            f"Lost {loss.worker} at round {loss.round} ({loss.cause}), "
            f"and the fit cannot go on: {reason}",
            loss.worker,
            None if progress is None else Booster(progress.model),
        )
