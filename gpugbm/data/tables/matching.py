"""Finds the training data's columns again: by label if both have any, else by position."""

from collections import Counter

import numpy as np

from gpugbm.data.adapters import Adapter
from gpugbm.data.error_messages import listed
from gpugbm.data.schema import Schema


def match_columns(adapter: Adapter, schema: Schema) -> np.ndarray:
    """Where each of the schema's columns lies in the source."""
    ours, theirs = schema.names, adapter.names
    if (ours is None) != (theirs is None) and _is_frame(schema) and adapter.is_frame:
        # One frame has pandas' default labels, which count if the other has such labels too.
        numbered = _as_numbered(ours, schema.n_features), _as_numbered(theirs, adapter.n_columns)
        if set(numbered[0]) <= set(numbered[1]):
            ours, theirs = numbered
    if ours is None or theirs is None or ours == theirs:
        check_width(adapter.n_columns, schema.n_features)
        return np.arange(schema.n_features)
    position_of = {name: position for position, name in enumerate(theirs)}
    if absent := [name for name in ours if name not in position_of]:
        raise ValueError(f"X lacks columns of the training data: {listed(absent)}.")
    if len(position_of) < adapter.n_columns:
        wanted = set(ours)
        check_unique(tuple(name for name in theirs if name in wanted))
    return np.array([position_of[name] for name in ours])


def explain_displaced(adapter: Adapter, schema: Schema, positions: np.ndarray) -> str | None:
    """A warning if integer labels were matched by position, although they suggest another way."""
    if (schema.names is None) == (adapter.names is None) or not adapter.is_frame:
        return None
    if adapter.n_columns != schema.n_features or (positions != np.arange(len(positions))).any():
        return None  # they were matched by label
    ours, theirs = (_as_numbered(names, len(positions)) for names in (schema.names, adapter.names))
    shared = set(ours) & set(theirs)
    displaced = any(one in shared and one != other for one, other in zip(ours, theirs, strict=True))
    # A model of an array has no labels, so only a shuffle of all positions is suspect.
    if not displaced or not (schema.names or _is_frame(schema) or len(shared) == len(ours)):
        return None
    return (
        f"X's columns are matched by position, but their labels are {listed(theirs)}, where the "
        f"training data's were {listed(ours)}. Put them in the training order, and pass "
        "X.to_numpy() or give them the same labels."
    )


def check_width(found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"X has {found} features, but gpugbm is expecting {expected} features as input."
        )


def check_unique(names: tuple[str, ...]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"X has more than one column named {listed(repeated)}.")


def _is_frame(schema: Schema) -> bool:
    return schema.inputs is not None and schema.inputs.is_frame


def _as_numbered(names: tuple[str, ...] | None, n_columns: int) -> tuple[str, ...]:
    """The labels, spelled for comparison with the default ones: to pandas, 1.0 is 1."""
    return tuple(str(name).removesuffix(".0") for name in names or range(n_columns))
