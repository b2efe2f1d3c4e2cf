"""How the ranks reach the client's `job.Observer`, and time the phases of a fit for its report."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TypeVar

from gpugbm.collective import Collective
from gpugbm.job import CallbackResult, Observer, Progress, RoundResult
from gpugbm.notices import Notice
from gpugbm_kernels.caching import seconds_compiling

Answer = TypeVar("Answer")


class ObserverProxy:
    """Lets all ranks act as if they had the observer, which only rank 0 has.

    Rank 0 passes each call on, and broadcasts the answer. So all ranks must make the same calls.
    """

    def __init__(self, observer: Observer | None, collective: Collective) -> None:
        self._observer, self._collective = observer, collective
        self.seconds = {"compile": 0.0}  # by phase, for `report_`

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Add the block's time to a phase, except for what kernels took to compile or load."""
        start, compiled = perf_counter(), seconds_compiling()
        yield
        spent = perf_counter() - start
        compiling = min(seconds_compiling() - compiled, spent)  # Another fit may have begun it.
        self.seconds["compile"] += compiling
        self.seconds[name] = self.seconds.get(name, 0.0) + spent - compiling

    def notify(self, notices: Iterable[Notice]) -> None:
        # Every rank lists them, since a generator may make collective calls as it goes.
        if (found := list(notices)) and self._observer:
            self._observer.notify(found)

    def begin(self, initial: Progress, digest: str | None) -> Progress:
        return self._broadcast(self._observer.begin(initial, digest) if self._observer else None)

    def reject(self) -> Progress:
        return self._broadcast(self._observer.reject() if self._observer else None)

    def observe(self, result: RoundResult, *, has_callbacks: bool) -> CallbackResult:
        """Without callbacks the answer is known, and the ranks need not wait for it."""
        answer = self._observer.observe(result) if self._observer else None
        return self._broadcast(answer) if has_callbacks else CallbackResult()

    def _broadcast(self, answer: Answer | None) -> Answer:
        of_rank_0 = self._collective.allgather(answer)[0]
        assert of_rank_0 is not None
        return of_rank_0
