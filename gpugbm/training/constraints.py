"""Turns monotone and interaction constraints, as users write them, into arrays for the kernels."""

from itertools import islice
from typing import Any

import narwhals as nw
import numpy as np

from gpugbm.data.column_keys import as_keys, check_iterable, find_columns, read_directions
from gpugbm.data.error_messages import column_label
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
    directions = read_directions(constraints, schema, [] if notices is None else notices)
    for column in schema.categories:
        if directions[column]:
            raise ValueError(
                f"monotone_constraints names the {column_label(schema.names, column)}, whose "
                "categories have no order. Give it an ordered dtype, such as "
                "pandas.CategoricalDtype([...], ordered=True) or polars.Enum. A Dataset also needs "
                "categorical_features='keep_order', and a warm start a model that has the order."
            )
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
    groups = interaction_columns(constraints, schema, [] if notices is None else notices)
    members = np.zeros((schema.n_features, -(-len(groups) // 64)), np.uint64)
    for number, columns in enumerate(groups):
        members[columns, number // 64] |= np.uint64(1 << number % 64)
    return members.view(np.int64)


def interaction_columns(constraints: Any, schema: Schema, notices: list[Notice]) -> list[list[int]]:
    """The positions of each group's columns."""
    parameter = "interaction_constraints"
    expected = f"{parameter} must be a list of lists of columns"
    given = [] if constraints is None else check_iterable(constraints, expected)
    groups = [as_keys(check_iterable(group, expected), schema) for group in given]
    # All keys are looked up at once, as together they decide whether integers are labels.
    keys = [key for group in groups for key in group]
    positions = iter(find_columns(parameter, keys, schema, notices))
    return [list(islice(positions, len(group))) for group in groups]
