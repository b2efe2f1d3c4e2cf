"""Turns monotone and interaction constraints, as users write them, into arrays for the kernels."""

from collections.abc import Iterable, Mapping
from typing import Any

import narwhals as nw
import numpy as np

from gpugbm.data.column_keys import as_keys, by_label, find_columns
from gpugbm.data.schema import Schema
from gpugbm.notices import Notice
from gpugbm.params import Params


def check_constraints(
    params: Params, schema: Schema, n_classes: int | None, notices: list[Notice]
) -> None:
    """Raise for a constraint that does not fit the columns, and add notices for doubtful ones."""
    directions = monotone_directions(params.monotone_constraints, schema, notices)
    interaction_groups(params.interaction_constraints, schema, notices)
    if directions.any() and n_classes is not None and n_classes > 2:
        text = (
            f"With {n_classes} classes, monotone_constraints holds for each class's raw "
            "score (decision_function), but not for any probability or for the predicted class. "
            "For monotone probabilities, fit a classifier of two classes for each."
        )
        notices.append(Notice(text))


def monotone_directions(
    constraints: Any, schema: Schema, notices: list[Notice] | None = None
) -> np.ndarray:
    """int32 [feature]: 1 where predictions may only rise, -1 where only fall, and 0 if free."""
    parameter, notices = "monotone_constraints", [] if notices is None else notices
    directions = np.zeros(schema.n_features, np.int32)
    if constraints is None:
        return directions
    constraints = by_label(parameter, constraints, schema, notices)
    if isinstance(constraints, Mapping):
        positions = find_columns(parameter, list(constraints), schema, notices)
    else:
        constraints = dict(
            enumerate(_iterable(constraints, f"{parameter} must be a dict or a list"))
        )
        positions = list(constraints)
        if len(positions) != schema.n_features:
            raise ValueError(
                f"{parameter} lists {len(positions)} directions for {schema.n_features} "
                "columns. Give one for each, or a dict of column: direction."
            )
    for position, (column, direction) in zip(positions, constraints.items(), strict=True):
        if direction not in (-1, 0, 1):
            raise ValueError(f"{parameter}[{column!r}] is {direction!r}, not -1, 0 or 1.")
        if direction and position in schema.categories:
            raise ValueError(f"{parameter} names {column!r}, whose categories have no order.")
        directions[position] = direction
    return directions


def reordered_directions(constraints: Any, schema: Schema) -> list[int] | None:
    """The directions, if they were given as a series whose labels put them in another order."""
    if not nw.dependencies.is_pandas_like_series(constraints):
        return None
    directions = monotone_directions(constraints, schema).tolist()
    return None if directions == constraints.tolist() else directions


def interaction_groups(
    constraints: Any, schema: Schema, notices: list[Notice] | None = None
) -> np.ndarray:
    """int64 [feature, word]: each feature has a bit set for each group that lists it.

    The groups [[0, 1], [1, 2]] give [[0b01], [0b11], [0b10]]. Without groups there are no words,
    which the kernels take as no constraint.
    """
    parameter, notices = "interaction_constraints", [] if notices is None else notices
    expected = f"{parameter} must be a list of lists of columns"
    given = [] if constraints is None else _iterable(constraints, expected)
    groups = [as_keys(_iterable(group, expected), schema) for group in given]
    keys = [key for group in groups for key in group]
    numbers = (number for number, group in enumerate(groups) for _ in group)
    members = np.zeros((schema.n_features, -(-len(groups) // 64)), np.uint64)
    for number, position in zip(
        numbers, find_columns(parameter, keys, schema, notices), strict=True
    ):
        members[position, number // 64] |= np.uint64(1 << number % 64)
    return members.view(np.int64)


def _iterable(items: Any, expected: str) -> Iterable[Any]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise TypeError(f"{expected}, not {items!r}.")
    return items
