"""Warnings and notes: what gpugbm has to tell the user about a call that still goes ahead.

A rank may run on another machine, where nobody would see a warning. So ranks send each `Notice` to
the client, which calls `warn`.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_warning_handler: ContextVar[Callable[[str], None] | None] = ContextVar(
    "warning_handler", default=None
)


class Notice(NamedTuple):
    """A warning or a note from the ranks. The client shows it, and adds it to the fit's report."""

    text: str
    is_warning: bool = True  # If not, it only goes to the log and the report.


def warn(text: str) -> None:
    """Issue a UserWarning that points at the user's own line, however deep in gpugbm this is."""
    if handler := _warning_handler.get():
        handler(text)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "gpugbm":
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)


@contextmanager
def redirecting_warnings(handler: Callable[[str], None]) -> Iterator[None]:
    """Within the block, `warn` passes this thread's texts to `handler` instead of issuing them.

    `warnings.catch_warnings` would not do, since all threads share the filters that it changes.
    """
    token = _warning_handler.set(handler)
    try:
        yield
    finally:
        _warning_handler.reset(token)
