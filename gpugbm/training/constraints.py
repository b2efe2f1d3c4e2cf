"""Monotone and interaction constraints, from what users write to what the kernels read."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpugbm.data.blame import blaming
from gpugbm.data.schema import Schema
from gpugbm.params import Params


def check_constraints(params: Params, schema: Schema) -> None:
    monotone_directions(params.monotone_constraints, schema)
    interaction_groups(params.interaction_constraints, schema)


def monotone_directions(constraints: Any, schema: Schema) -> np.ndarray:
    """-1, 0 or 1 for each feature."""
    directions = np.zeros(schema.n_features, np.int32)
    if constraints is None:
        return directions
    if not isinstance(constraints, Mapping):
        listed = _as_list(constraints, "monotone_constraints must be a dict or a list")
        if len(listed) != schema.n_features:
            raise ValueError(
                f"monotone_constraints lists {len(listed)} directions for {schema.n_features} "
                "columns. Give one for each, or a dict of column: direction."
            )
        constraints = dict(enumerate(listed))
    for column, direction in constraints.items():
        index = _find_column(column, schema, "monotone_constraints")
        if direction not in (-1, 0, 1):
            raise ValueError(f"monotone_constraints[{column!r}] is {direction!r}, not -1, 0 or 1.")
        if direction and index in schema.categories:
            raise ValueError(
                f"monotone_constraints names {column!r}, whose categories have no order."
            )
        directions[index] = direction
    return directions


def interaction_groups(constraints: Any, schema: Schema) -> np.ndarray:
    """int64 [feature, word]: a bit for each group that holds it. No groups means no limit."""
    expected = "interaction_constraints must be a list of lists of columns"
    groups = [] if constraints is None else _as_list(constraints, expected)
    members = np.zeros((schema.n_features, -(-len(groups) // 64)), np.uint64)
    for number, group in enumerate(groups):
        for column in _as_list(group, expected):
            index = _find_column(column, schema, "interaction_constraints")
            members[index, number // 64] |= np.uint64(1 << number % 64)
    return members.view(np.int64)


def _as_list(items: Any, expected: str) -> list[Any]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise TypeError(f"{expected}, not {items!r}.")
    return list(items)


def _find_column(column: Any, schema: Schema, parameter: str) -> int:
    with blaming(parameter):
        return schema.position(column)
