"""Shows a fit's progress: as a bar where someone is watching, and in the log otherwise."""

import logging
import sys
import time
from importlib.util import find_spec
from typing import Any, Protocol

from gpugbm.job import MetricValues, RoundResult

logger = logging.getLogger("gpugbm")

_SECONDS_BETWEEN_LINES = 10.0


class Display(Protocol):
    def show(self, round_: RoundResult) -> None: ...

    def close(self) -> None: ...


def wants_bar(verbose: Any) -> bool:
    if isinstance(verbose, str) and verbose == "auto":
        return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    if verbose not in (False, True):
        raise ValueError(f"verbose must be True, False or 'auto', not {verbose!r}")
    return bool(verbose)


def _in_notebook() -> bool:
    return hasattr(getattr(sys.modules.get("IPython"), "get_ipython", bool)(), "kernel")


class Bar:
    def __init__(self, done: int, total: int) -> None:
        # In a notebook without widgets, `tqdm.auto` warns. To silence it would change the warning
        # filters, which all threads share.
        if _in_notebook() and find_spec("ipywidgets"):
            from tqdm.auto import tqdm
        else:
            from tqdm import tqdm

        class Unwatched(tqdm):
            monitor_interval = 0  # its thread would outlive the fit

        self._bar = Unwatched(desc="gpugbm", unit="round", initial=done, total=total, miniters=1)

    def show(self, round_: RoundResult) -> None:
        self._bar.set_postfix_str(_format(round_.metrics), refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


class Log:
    """A line for the first round, the last, and one every few seconds between."""

    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._due = time.monotonic()
        self._unlogged: RoundResult | None = None

    def show(self, round_: RoundResult) -> None:
        self._unlogged = round_
        if time.monotonic() >= self._due:
            self.close()

    def close(self) -> None:
        if round_ := self._unlogged:
            scores = f": {_format(round_.metrics)}" if round_.metrics else ""
            logger.info("round %d of %d%s", round_.index + 1, self._total, scores)
            self._unlogged, self._due = None, time.monotonic() + _SECONDS_BETWEEN_LINES


def _format(scores: MetricValues) -> str:
    return ", ".join(
        f"{name} {metric} {score:.5g}" for name in scores for metric, score in scores[name].items()
    )
