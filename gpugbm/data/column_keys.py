"""Finds the columns that a parameter such as `monotone_constraints` refers to.

A key is what the user wrote for a column: its label in a frame, or its position. An integer could
be either, and these functions decide which, or add a notice if it stays in doubt.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import narwhals as nw
import numpy as np

from gpugbm.data.cudf_interop import to_pandas
from gpugbm.data.error_messages import error_context
from gpugbm.data.schema import Schema
from gpugbm.notices import Notice
from gpugbm.params import Params


def find_columns(
    parameter: str, keys: Sequence[Any], schema: Schema, notices: list[Notice]
) -> list[int]:
    """The position of each key's column.

    Integers are positions, unless all of them are labels and at least one is no valid position.
    """
    integers = [key for key in keys if _is_integer(key)]
    as_labels = [_label_position(key, schema) for key in integers]
    are_labels = None not in as_labels and not all(0 <= key < schema.n_features for key in integers)
    with error_context(parameter):
        positions = [_position(key, are_labels, schema) for key in keys]
    for key, other in zip(integers, as_labels, strict=True):
        if not are_labels and schema.names and other is not None and other != key:
            meant, labelled = schema.names[key], schema.names[other]
            text = (
                f"{parameter} takes {key} as a position, which is the column labelled {meant}, "
                f"but X also has a column labelled {labelled}. Write the label as text, "
                f"{labelled!r} or {meant!r}, to say which you mean."
            )
            notices.append(Notice(text))
            break
    return positions


def as_keys(columns: Iterable[Any], schema: Schema) -> list[Any]:
    """A collection of keys as a list.

    A pandas index, such as `X.columns[:3]`, holds labels even if they are integers. They become
    text, so that `find_columns` cannot take them for positions.
    """
    keys = list(to_pandas(columns))
    if nw.dependencies.is_pandas_like_index(columns) and _are_labels(keys, schema):
        return list(map(str, keys))
    return keys


def by_label(parameter: str, values: Any, schema: Schema, notices: list[Notice]) -> Any:
    """A series whose index names columns becomes a dict by key. Other values stay as they are."""
    values = to_pandas(values)
    if not nw.dependencies.is_pandas_like_series(values):
        return values
    labels = values.index.tolist()
    if _are_labels(labels, schema):
        return dict(zip(map(str, labels), values.tolist(), strict=True))
    if not schema.names and set(labels) == set(range(schema.n_features)):
        return dict(zip(labels, values.tolist(), strict=True))
    if schema.names and labels != list(range(len(labels))):
        text = (
            f"{parameter} is read by position, as its index has labels that X's columns lack. "
            "Give it the columns' labels, or pass a list."
        )
        notices.append(Notice(text))
    return values


def chosen_columns(choice: Any, schema: Schema, notices: list[Notice]) -> frozenset[int] | None:
    """The columns that `categorical_features` names, or None if it lets dtypes decide."""
    parameter = "categorical_features"
    if (isinstance(choice, str) and choice == "auto") or keeps_orders(choice, schema):
        return None
    if choice is None:
        return frozenset()
    if isinstance(choice, str) or not isinstance(choice, Iterable):
        choice = [choice]
    keys = as_keys(choice, schema)
    if _are_flags(keys):
        choice = by_label(parameter, choice, schema, notices)
    if isinstance(choice, Mapping) and _are_flags(list(choice.values())):
        keys = [key for key, is_chosen in choice.items() if is_chosen]
    elif _are_flags(keys):
        if len(keys) != schema.n_features:
            raise ValueError(
                f"{parameter} is a mask of {len(keys)} entries, but X has "
                f"{schema.n_features} columns."
            )
        return frozenset(np.flatnonzero(keys).tolist())
    return frozenset(find_columns(parameter, keys, schema, notices))


def keeps_orders(choice: Any, schema: Schema) -> bool:
    """Whether `categorical_features` is "keep_order". If a column has that name, it is meant."""
    return isinstance(choice, str) and choice == "keep_order" and choice not in schema.positions


def columns_to_order(params: Params, schema: Schema) -> Container[int]:
    """The columns that are to be split in order, if they have categories whose dtype gives one."""
    if keeps_orders(params.categorical_features, schema):
        return range(schema.n_features)
    directions = read_directions(params.monotone_constraints, schema, [])
    return frozenset(np.flatnonzero(directions).tolist())


def read_directions(constraints: Any, schema: Schema, notices: list[Notice]) -> np.ndarray:
    """`monotone_constraints` as int32 [feature], with 0 for a column that it leaves out."""
    parameter = "monotone_constraints"
    directions = np.zeros(schema.n_features, np.int32)
    if constraints is None:
        return directions
    constraints = by_label(parameter, constraints, schema, notices)
    if isinstance(constraints, Mapping):
        positions = find_columns(parameter, list(constraints), schema, notices)
    else:
        constraints = dict(
            enumerate(check_iterable(constraints, f"{parameter} must be a dict or a list"))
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
        directions[position] = direction
    return directions


def check_iterable(items: Any, expected: str) -> Iterable[Any]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise TypeError(f"{expected}, not {items!r}.")
    return items


def _position(key: Any, integers_are_labels: bool, schema: Schema) -> int:
    if _is_integer(key) and not integers_are_labels:
        if not 0 <= key < schema.n_features:
            raise ValueError(f"X has no column {key}: they run from 0 to {schema.n_features - 1}.")
        return int(key)
    if (position := _label_position(key, schema)) is not None:
        return position
    if not isinstance(key, str):
        raise TypeError(f"{key!r} is neither the name nor the index of a column.")
    hint = "" if schema.names else ", as its columns have no names"
    raise ValueError(f"X has no column {key!r}{hint}.")


def _label_position(key: Any, schema: Schema) -> int | None:
    position = schema.positions.get(str(key))
    if position is None and _is_integer(key):
        return schema.positions.get(f"{key}.0")  # to pandas, the labels 1 and 1.0 are one
    return position


def _are_labels(keys: Sequence[Any], schema: Schema) -> bool:
    return all(str(key) in schema.positions for key in keys)


def _is_integer(key: Any) -> bool:
    return isinstance(key, Integral) and not isinstance(key, bool)


def _are_flags(entries: Sequence[Any]) -> bool:
    return bool(entries) and all(isinstance(entry, bool | np.bool_) for entry in entries)
