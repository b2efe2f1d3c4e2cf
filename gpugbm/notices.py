"""What gpugbm has to tell the user about a call that still goes ahead."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_receiver: ContextVar[Callable[[str], None] | None] = ContextVar("receiver", default=None)


class Notice(NamedTuple):
    """A sentence for the fit's report. Ranks make them, and the caller's process shows them."""

    text: str
    is_warning: bool = True  # if not, it is only a note in the report


def warn(text: str) -> None:
    """Point at the user's own line, however deep in gpugbm the cause was found."""
    if receive := _receiver.get():
        receive(text)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "gpugbm":
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)


@contextmanager
def redirecting_warnings(receive: Callable[[str], None]) -> Iterator[None]:
    """Hand this thread's texts to a function. Python's own filters are shared by all threads."""
    token = _receiver.set(receive)
    try:
        yield
    finally:
        _receiver.reset(token)
