"""Follows a fit from the process that called `fit`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

from gpugbm.job import Progress, Round, Verdict
from gpugbm.watching.callbacks import Callback, run_callbacks
from gpugbm.watching.checkpoints import Checkpoints
from gpugbm.watching.display import Bar, Display, Log, logger


class Monitor:
    """Implements `job.Observer`. Its copy of the progress becomes the fitted model.

    Calls may come from any thread, one at a time. However the `with` block ends, the progress is
    saved.
    """

    def __init__(
        self,
        n_rounds: int = 0,
        *,
        callbacks: Sequence[Callback] = (),
        bar: bool = False,
        checkpoints: Checkpoints | None = None,
        start: Callable[[Progress, str | None], Progress] | None = None,
    ) -> None:
        self.progress: Progress | None = None
        self.digest: str | None = None
        self.notes: list[str] = []  # for the report
        self._n_rounds = n_rounds
        self._callbacks = callbacks
        self._bar = bar
        self._checkpoints = checkpoints
        self._start = start  # turns a blank progress into that of a warm start
        self._display: Display | None = None
        # As of the last round whose callbacks all returned; its history may run a round ahead.
        self._settled: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._display:
            self._display.close()
        self._save()

    def begin(self, blank: Progress, digest: str | None) -> Progress:
        if self.progress is None:
            self.digest = digest
            earlier = self._start(blank, digest) if self._start else blank
            self.progress = _copy(self._resume() or earlier)
            display = Bar if self._bar else Log
            self._display = display(self.progress.booster.n_rounds, self._n_rounds)
        elif digest != self.digest:
            # Rows were dropped, so no later call would train this model.
            self._save()
            self.digest, self._checkpoints = digest, None
        return _copy(self.progress)

    def observe(self, round_: Round) -> Verdict:
        assert self.progress is not None and self._display is not None
        self.progress.add(round_)
        self._display.show(round_)
        verdict = run_callbacks(self._callbacks, round_, self.progress)
        self.progress.obey(verdict)
        if self._checkpoints:
            self._checkpoints.steered |= verdict != Verdict()
            self._settled = replace(self.progress)
            if self._checkpoints.is_due():
                self._save()
        return verdict

    def _resume(self) -> Progress | None:
        found = self._checkpoints and self.digest and self._checkpoints.load(self.digest)
        if not found:
            return None
        progress, path = found
        self.notes.append(f"resumed after {progress.booster.n_rounds} rounds from {path}")
        logger.info(self.notes[-1])
        return progress

    def _save(self) -> None:
        if self._checkpoints and self.digest and self._settled:
            self._checkpoints.save(self.digest, _copy(self._settled))


def _copy(progress: Progress) -> Progress:
    """With a history of its own, as long as its booster. A local rank adds to what it is given."""
    n_rounds = progress.booster.n_rounds
    history = {
        name: {metric: scores[:n_rounds] for metric, scores in metrics.items()}
        for name, metrics in progress.history.items()
    }
    return replace(progress, history=history)
