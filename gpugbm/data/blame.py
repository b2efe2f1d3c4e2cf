"""Errors that say where in the data they arose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Put a place, unless it is empty, before the message of an error about input."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        if not place:
            raise
        family = TypeError if isinstance(error, TypeError) else ValueError
        raise family(f"In {place}: {error}").with_traceback(error.__traceback__) from None


def column_label(names: Sequence[str] | None, column: int) -> str:
    return f"column {column if names is None else repr(names[column])}"


def listed(values: Sequence[object]) -> str:
    """The first few values, for a message."""
    shown = ", ".join(map(repr, values[:5]))
    return shown if len(values) <= 5 else f"{shown} and {len(values) - 5:,} more"
