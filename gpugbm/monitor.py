"""Follows a fit from the process that called `fit`."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Self

from gpugbm.callbacks import Callback, run_callbacks
from gpugbm.job import Progress, Round, Verdict


class Monitor:
    """Implements `job.Observer`. Its copy of the progress becomes the fitted model.

    Calls may come from any thread, one at a time.
    """

    def __init__(
        self,
        *,
        callbacks: Sequence[Callback] = (),
        start: Callable[[Progress], Progress] | None = None,
    ) -> None:
        self.progress: Progress | None = None
        self.digest: str | None = None
        self.notes: list[str] = []  # for the report
        self._callbacks = callbacks
        self._start = start  # turns a blank progress into that of a warm start

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def begin(self, blank: Progress, digest: str | None) -> Progress:
        self.digest = digest
        if self.progress is None:
            self.progress = _copy(self._start(blank) if self._start else blank)
        return _copy(self.progress)

    def observe(self, round_: Round) -> Verdict:
        assert self.progress is not None
        self.progress.add(round_)
        verdict = run_callbacks(self._callbacks, round_, self.progress)
        self.progress.obey(verdict)
        return verdict


def _copy(progress: Progress) -> Progress:
    """A local rank adds to what it is given, so the two must not share a history."""
    return replace(progress, history=deepcopy(progress.history))
