"""Follows a fit on the client: keeps the model, and runs callbacks, progress and checkpoints.

Ranks do not return a model. Rank 0 sends each round's trees to the monitor, whose copy becomes the
fitted model, so a fit that loses a worker keeps the rounds that it has grown. The calls are:

    notify    at any time, with warnings and notes for the user
    begin     once in each attempt, when the data is binned; the answer is where to start
    reject    if the ranks cannot reproduce a checkpoint that they were given to start from
    observe   after each round; the answer is what the callbacks ask for
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

from gpugbm.callbacks.checkpoints import Checkpoints
from gpugbm.callbacks.event import Callback, run_callbacks
from gpugbm.callbacks.progress_bar import Display, Log, OpenDisplay, logger
from gpugbm.data.schema import Schema
from gpugbm.job import CallbackResult, Progress, RoundResult
from gpugbm.model.fit_record import FitRecord, first_values
from gpugbm.notices import Notice, warn
from gpugbm.report import Report

_CHECKPOINT_REJECTED = Notice(
    "The fit starts afresh beside a checkpoint of the same call, as the objective or a metric no "
    "longer gives the results saved in it. A function that keeps state between calls, or draws "
    "random numbers, cannot resume, and that check has already called it."
)
_NO_INTERCEPT = Notice(
    "This checkpoint is from release 0.1.0, which fitted no constant on top of a base_margin, so "
    "its predictions can be far too high or low overall. Delete the file to train with one."
)

# Takes the arguments of `Monitor.begin`, and returns the progress that a fit is to continue.
Start = Callable[[Progress, str | None], Progress]
# Takes the data's columns and digest, and returns what the model is to remember of the fit.
MakeRecord = Callable[[Schema, str | None], FitRecord]


class Monitor:
    """Implements `job.Observer`. Calls may come from any thread, but only one at a time.

    Use it in a `with` block around the fit. However that ends, any checkpoint is brought up to
    date.

    `n_rounds` is the total to display. `fits_intercept` is the objective's attribute.
    """

    def __init__(
        self,
        n_rounds: int = 0,
        *,
        callbacks: Sequence[Callback] = (),
        open_display: OpenDisplay = Log,
        show_warning: Callable[[str], None] = warn,
        checkpoints: Checkpoints | None = None,
        warm_start: Start | None = None,
        fits_intercept: bool = True,
        make_record: MakeRecord | None = None,
    ) -> None:
        self.progress: Progress | None = None  # None until the data is binned
        self.digest: str | None = None  # of the data, if the job asks for one
        self._resume_notes: list[str] = []
        self._shown_notices: list[str] = []
        self._n_rounds = n_rounds
        self._callbacks = callbacks
        self._open_display, self._show_warning = open_display, show_warning
        self._checkpoints = checkpoints
        self._warm_start = warm_start
        self._fits_intercept = fits_intercept
        self._make_record = make_record
        self._start_without_checkpoint: Progress | None = None
        self._display: Display | None = None
        # The progress after the last round whose callbacks all returned. If a callback raises, its
        # round is not saved, so a resumed fit calls it again. This shares its history with
        # `progress`, which may thus run a round ahead; `_copy` trims it.
        self._savable: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._display:
            self._display.close()
        self._save()

    def notify(self, notices: Sequence[Notice]) -> None:
        """Warn or log. Each text is shown once, however many attempts the fit takes."""
        for text, is_warning in notices:
            if text not in self._shown_notices:
                self._shown_notices.append(text)
                (self._show_warning if is_warning else logger.info)(text)

    def begin(self, initial: Progress, digest: str | None) -> Progress:
        """Tell the ranks where to start. `initial` holds a model of their data without trees.

        The first attempt starts from a checkpoint, from a warm start or from `initial`, in that
        order of preference. A later attempt goes on from the rounds that have arrived so far.
        """
        if self.progress is None:
            self.digest = digest
            self._start_without_checkpoint = self._with_record(
                self._warm_start(initial, digest) if self._warm_start else initial
            )
            self.progress = self._load_start()
        elif digest != self.digest:
            # A lost worker's rows were dropped. No later call would train the model that follows,
            # so save the rounds until now, and no more.
            self._save()
            self.digest, self._checkpoints = digest, None
            self.progress = self._with_record(self.progress)
        return _copy(self.progress)

    def reject(self) -> Progress:
        """Skip the checkpoint that was last offered, and answer with the next place to start."""
        assert self._checkpoints is not None
        self._checkpoints.reject()
        self.progress = self._load_start()
        if not self._resume_notes:
            self.notify([_CHECKPOINT_REJECTED])
        return _copy(self.progress)

    def annotate(self, report: Report) -> Report:
        """Return the report with the notices, and any checkpoint that was resumed, in its notes."""
        return replace(report, notes=(*self._resume_notes, *report.notes, *self._shown_notices))

    def observe(self, result: RoundResult) -> CallbackResult:
        """Add a round to the model, show it, run the callbacks, and save a checkpoint if due."""
        assert self.progress is not None and self._display is not None
        self.progress.add(result)
        shown = [*result.metrics.items()][-1 if self.progress.n_folds > 1 else 0 :]
        self._display.show(replace(result, metrics=dict(shown)))  # of several folds, only the mean
        answer = run_callbacks(self._callbacks, result, self.progress)
        self.progress.apply(answer)
        if self._checkpoints:
            self._checkpoints.is_steered |= answer != CallbackResult()
            self._savable = replace(self.progress)
            if self._checkpoints.is_due():
                self._save()
        return answer

    def _with_record(self, progress: Progress) -> Progress:
        model = progress.model
        record = self._make_record(model.schema, self.digest) if self._make_record else None
        return replace(progress, model=model.with_record(record))

    def _load_start(self) -> Progress:
        """The progress in this call's checkpoint, if any, or else that of a start without one.

        It also opens the display, which must know how many rounds are done.
        """
        progress, self._resume_notes = self._start_without_checkpoint, []
        assert progress is not None
        if found := self._checkpoints and self.digest and self._checkpoints.load(self.digest):
            saved, path = found
            fresh = progress.model
            # Take only the trees from the saved model. The rest equals the fresh model's, except
            # that a checkpoint of release 0.1.0 lacks the schema's `inputs`.
            model = fresh.with_trees(saved.model.trees, saved.model.best_iteration)
            progress = replace(saved, model=model, first_unchecked=fresh.n_rounds)
            self._resume_notes = [f"resumed after {model.n_rounds} rounds from {path}"]
            logger.info(*self._resume_notes)
            inputs, is_of_first_release = fresh.schema.inputs, saved.model.schema.inputs is None
            if is_of_first_release and self._fits_intercept and inputs and inputs.has_margin:
                self.notify([_NO_INTERCEPT])
        if self._display:
            self._display.close()
        self._display = self._open_display(progress.model.n_rounds, self._n_rounds)
        return _copy(progress)

    def _save(self) -> None:
        if self._checkpoints and self.digest and self._savable:
            self._checkpoints.save(self.digest, _copy(self._savable))


def _copy(progress: Progress) -> Progress:
    """A copy with a history of its own, trimmed to the model's rounds.

    In a local fit, the rank appends to the very object that it is given, so it must not be ours.
    """
    return replace(progress, history=first_values(progress.history, progress.model.n_rounds))
