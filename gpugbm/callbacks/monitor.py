"""Follows a fit from the process that called `fit`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

from gpugbm.callbacks.checkpoints import Checkpoints
from gpugbm.callbacks.event import Callback, run_callbacks
from gpugbm.callbacks.progress_bar import Bar, Display, Log, logger
from gpugbm.job import CallbackResult, Progress, RoundResult
from gpugbm.notices import Notice, warn
from gpugbm.report import Report

_PASSED_OVER = Notice(
    "The fit starts afresh beside a checkpoint of the same call, as the objective or a metric no "
    "longer gives the results saved in it. A function that keeps state between calls, or draws "
    "random numbers, cannot resume, and that check has already called it."
)
_NO_INTERCEPT = Notice(
    "This checkpoint is from release 0.1.0, which fitted no constant on top of a base_margin, so "
    "its predictions can be far too high or low overall. Delete the file to train with one."
)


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
        fits_intercept: bool = True,
    ) -> None:
        self.progress: Progress | None = None
        self.digest: str | None = None
        self._resumed: list[str] = []
        self._notices: list[str] = []
        self._n_rounds = n_rounds
        self._callbacks = callbacks
        self._bar = bar
        self._checkpoints = checkpoints
        self._start = start  # turns a blank progress into that of a warm start
        self._fits_intercept = fits_intercept  # the objective's
        self._unresumed: Progress | None = None  # where the fit starts without a checkpoint
        self._display: Display | None = None
        # As of the last round whose callbacks all returned; its history may run a round ahead.
        self._settled: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._display:
            self._display.close()
        self._save()

    def notify(self, notices: Sequence[Notice]) -> None:
        """Each is shown once, however many attempts the fit takes."""
        for text, is_warning in notices:
            if text not in self._notices:
                self._notices.append(text)
                (warn if is_warning else logger.info)(text)

    def begin(self, initial: Progress, digest: str | None) -> Progress:
        if self.progress is None:
            self.digest = digest
            self._unresumed = self._start(initial, digest) if self._start else initial
            self.progress = self._resume()
        elif digest != self.digest:
            # Rows were dropped, so no later call would train this model.
            self._save()
            self.digest, self._checkpoints = digest, None
        return _copy(self.progress)

    def reject(self) -> Progress:
        assert self._checkpoints is not None
        self._checkpoints.pass_over()
        self.progress = self._resume()
        if not self._resumed:
            self.notify([_PASSED_OVER])
        return _copy(self.progress)

    def annotate(self, report: Report) -> Report:
        return replace(report, notes=(*self._resumed, *report.notes, *self._notices))

    def observe(self, round_: RoundResult) -> CallbackResult:
        assert self.progress is not None and self._display is not None
        self.progress.add(round_)
        self._display.show(round_)
        verdict = run_callbacks(self._callbacks, round_, self.progress)
        self.progress.apply(verdict)
        if self._checkpoints:
            self._checkpoints.steered |= verdict != CallbackResult()
            self._settled = replace(self.progress)
            if self._checkpoints.is_due():
                self._save()
        return verdict

    def _resume(self) -> Progress:
        """From the checkpoint of this call, if there is one."""
        progress, self._resumed = self._unresumed, []
        assert progress is not None
        if found := self._checkpoints and self.digest and self._checkpoints.load(self.digest):
            (saved, path), earlier = found, progress.model
            # A checkpoint of release 0.1.0 lacks the schema's `inputs`.
            model = earlier.with_trees(saved.model.trees, saved.model.best_iteration)
            progress = replace(saved, model=model, first_unchecked=earlier.n_rounds)
            self._resumed = [f"resumed after {model.n_rounds} rounds from {path}"]
            logger.info(*self._resumed)
            inputs, is_of_first_release = earlier.schema.inputs, saved.model.schema.inputs is None
            if is_of_first_release and self._fits_intercept and inputs and inputs.has_margin:
                self.notify([_NO_INTERCEPT])
        if self._display:
            self._display.close()
        self._display = (Bar if self._bar else Log)(progress.model.n_rounds, self._n_rounds)
        return _copy(progress)

    def _save(self) -> None:
        if self._checkpoints and self.digest and self._settled:
            self._checkpoints.save(self.digest, _copy(self._settled))


def _copy(progress: Progress) -> Progress:
    """With a history of its own, as long as its booster. A local rank adds to what it is given."""
    n_rounds = progress.model.n_rounds
    history = {
        name: {metric: scores[:n_rounds] for metric, scores in metrics.items()}
        for name, metrics in progress.history.items()
    }
    return replace(progress, history=history)
