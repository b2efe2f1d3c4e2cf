"""Shows a fit's progress: as a bar where someone is watching, and in the log otherwise."""

import logging
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from numbers import Integral
from typing import Any, Protocol

from gpugbm.job import MetricValues, RoundResult

logger = logging.getLogger("gpugbm")

_SECONDS_BETWEEN_LINES = 10.0
_open_bars: set[Any] = set()


class Display(Protocol):
    """Shows rounds as they end. It is made with the rounds already done, and the total."""

    def show(self, result: RoundResult) -> None: ...

    def close(self) -> None: ...


OpenDisplay = Callable[[int, int], Display]


def wants_bar(verbose: Any) -> bool:
    """Check the `verbose` parameter. "auto" means a bar on a terminal or in a notebook."""
    if isinstance(verbose, str) and verbose == "auto":
        return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    is_level = isinstance(verbose, Integral) and int(verbose) > 0  # as in scikit-learn
    if not is_level and verbose not in (False, True):
        raise ValueError(
            f"verbose must be True, False, a positive level or 'auto', not {verbose!r}"
        )
    return bool(verbose)


def _in_notebook() -> bool:
    """Whether this runs in an IPython kernel. It finds out without importing IPython."""
    return hasattr(getattr(sys.modules.get("IPython"), "get_ipython", bool)(), "kernel")


def open_tqdm(**options: Any) -> Any:
    # In a notebook without widgets, `tqdm.auto` warns, so it is imported only with them.
    # Silencing it instead would change the warning filters, which all threads share.
    if _in_notebook() and find_spec("ipywidgets"):
        from tqdm.auto import tqdm
    else:
        from tqdm import tqdm

    class TqdmWithoutThread(tqdm):
        monitor_interval = 0  # tqdm's monitoring thread would outlive the fit.

        def close(self) -> None:
            _open_bars.discard(self)
            super().close()

    # The first round replaces this text. After an install, it may take many seconds to come.
    bar = TqdmWithoutThread(desc="gpugbm", postfix="loading kernels", **options)
    _open_bars.add(bar)
    return bar


def log_event(level: int, text: str, is_news: bool) -> None:
    """Log it on a line of its own. Whoever watches a bar sees news at any level of logging."""
    bars = list(_open_bars)
    for bar in bars:
        bar.clear()  # The next round draws it again.
    logger.log(level, text)
    if bars and is_news and not logger.isEnabledFor(level):
        print(text, file=sys.stderr)


class Bar:
    def __init__(self, done: int, total: int) -> None:
        self._bar = open_tqdm(unit="round", initial=done, total=total, miniters=1)

    def show(self, result: RoundResult) -> None:
        self._bar.set_postfix_str(_format(result.metrics), refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


class Log:
    """Logs the first round, the last, and one every few seconds in between."""

    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._next_line_time = time.monotonic()
        self._unlogged: RoundResult | None = None

    def show(self, result: RoundResult) -> None:
        self._unlogged = result
        if time.monotonic() >= self._next_line_time:
            self.close()

    def close(self) -> None:
        """Log the latest round, unless that has been done."""
        if result := self._unlogged:
            values = f": {_format(result.metrics)}" if result.metrics else ""
            logger.info("round %d of %d%s", result.index + 1, self._total, values)
            self._unlogged, self._next_line_time = None, time.monotonic() + _SECONDS_BETWEEN_LINES


def _format(values: MetricValues) -> str:
    return ", ".join(
        f"{name} {metric} {value:.5g}" for name in values for metric, value in values[name].items()
    )
