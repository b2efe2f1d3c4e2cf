"""Wording that errors and notices share, mostly to say where in the data they arose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

HOW_TO_BOUND = (
    "AFT needs two columns that bound each row's time: (t, t) for an event at t > 0, (t, inf) for "
    "none until t, and (0, t) for one before t. From times and event flags, that is "
    "np.column_stack([time, np.where(event, time, np.inf)])."
)


@contextmanager
def error_context(location: str) -> Iterator[None]:
    """Start the message of any error about input with the location, unless that is empty."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        if not location:
            raise
        family = TypeError if isinstance(error, TypeError) else ValueError
        raise family(f"In {location}: {error}").with_traceback(error.__traceback__) from None


def column_label(names: Sequence[str] | None, column: int) -> str:
    """Such as "column 'age'", or "column 3" if the columns have no names."""
    return f"column {column if names is None else repr(names[column])}"


def listed(values: Sequence[object]) -> str:
    """The first few values, for a message."""
    shown = ", ".join(map(repr, values[:5]))
    return shown if len(values) <= 5 else f"{shown} and {len(values) - 5:,} more"


def describe_location(partition_index: int | None, eval_name: str | None) -> str:
    """Such as "partition 3 of eval set 'valid'". It is empty for local training data."""
    partition = [] if partition_index is None else [f"partition {partition_index}"]
    return " of ".join(partition + ([] if eval_name is None else [f"eval set {eval_name!r}"]))
