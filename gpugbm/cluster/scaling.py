"""Decides whether more workers would end a fit sooner. No model depends on the answer."""

from math import ceil
from time import monotonic

from gpugbm.job import Job

_MIN_TIMED_SECONDS = 0.5  # rounds reach the client in batches, so a shorter time would mislead
# New ranks apply all trees so far to their rows. That takes about this share of growing them.
_RESCORING_SHARE = 0.1
# Adaptive scaling is asked for a worker only if that leaves each one this much of the fit, and this
# much of a round. A shorter round would be spent mostly on allreduces.
_MIN_WORKER_SECONDS, _MIN_ROUND_SECONDS = 10.0, 0.002


class Pace:
    """Times one attempt, from its creation on.

    For a `Dataset`, `binning_seconds` is what it takes to bin it again, and `later_seconds` a guess
    of how long later fits will use it.
    """

    def __init__(self, job: Job, binning_seconds: float = 0.0, later_seconds: float = 0.0) -> None:
        self._job = job
        self._binning_seconds, self._later_seconds = binning_seconds, later_seconds
        self._started = monotonic()
        self._first: tuple[int, float] | None = None  # the rounds so far, and the time
        self._latest = (0, self._started)

    def add_round(self, n_rounds: int) -> None:
        self._latest = n_rounds, monotonic()
        self._first = self._first or self._latest

    def pays(self, saved_share: float) -> bool:
        """Whether to start another attempt, in which a round would be shorter by this share."""
        return saved_share * self._seconds_left > self.restart_seconds

    def n_useful_workers(self, n_workers: int, n_partitions: int) -> int | None:
        """The size that the cluster should have, given the attempt's; None if not yet known."""
        if not self._round_seconds:
            return None
        by_fit = self._seconds_left / max(_MIN_WORKER_SECONDS, 2 * self.restart_seconds)
        by_round = self._round_seconds / _MIN_ROUND_SECONDS
        return max(n_workers, min(n_partitions, ceil(n_workers * min(by_fit, by_round))))

    @property
    def restart_seconds(self) -> float:
        """What another attempt would take until its first round, judged by this one."""
        assert self._first is not None
        starting, training = self._first[1] - self._started, self._latest[1] - self._first[1]
        return self._binning_seconds + starting + _RESCORING_SHARE * training

    @property
    def _round_seconds(self) -> float:
        """0 until enough rounds have been timed."""
        assert self._first is not None
        n_rounds, seconds = self._latest[0] - self._first[0], self._latest[1] - self._first[1]
        is_known = n_rounds and seconds + self._later_seconds >= _MIN_TIMED_SECONDS
        return seconds / n_rounds if is_known else 0.0

    @property
    def _seconds_left(self) -> float:
        params, n_rounds = self._job.params, self._latest[0]
        n_left = params.n_estimators - n_rounds
        if params.early_stopping_rounds:  # Such a fit is as likely as not to be half done.
            n_left = min(n_left, max(n_rounds, params.early_stopping_rounds))
        return n_left * self._round_seconds + self._later_seconds
