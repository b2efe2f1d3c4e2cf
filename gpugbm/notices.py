"""What gpugbm has to tell the user about a call that still goes ahead."""

import sys
import warnings
from typing import NamedTuple


class Notice(NamedTuple):
    """A sentence for the fit's report. Ranks make them, and the caller's process shows them."""

    text: str
    is_warning: bool = True  # if not, it is only a note in the report


def warn(text: str) -> None:
    """Point at the user's own line, however deep in gpugbm the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "gpugbm":
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)
