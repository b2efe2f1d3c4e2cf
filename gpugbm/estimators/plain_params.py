"""Parameters as plain JSON, which a model records and an estimator's constructor takes back.

Columns are written by name, or by position if they have none. What JSON lacks becomes an object
with a "type". No parameter takes a dict whose values are text, so these cannot be mistaken:

    Quantile(0.9)       {"type": "Quantile", "alpha": 0.9}
    {0: 1.0, 1: 5.0}    {"type": "dict", "items": [[0, 1.0], [1, 5.0]]}
    a function          {"type": "function", "name": "my_loss"}
    a date, 2**60, ...  as in `model/scalars.py`

A function is only named, so that loading a model runs no code. The user must pass it again.
"""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

from gpugbm.data.column_keys import chosen_columns
from gpugbm.data.schema import Schema
from gpugbm.metrics import Metric
from gpugbm.model import scalars
from gpugbm.objectives.registry import OBJECTIVES
from gpugbm.params import Params
from gpugbm.training.constraints import interaction_columns, monotone_directions


def to_plain(params: Params, schema: Schema) -> dict[str, Any]:
    """Those of the parameters that the task's estimators take, for a model with these columns."""
    values = {field.name: getattr(params, field.name) for field in fields(Params)}
    del values["task"]
    if params.task != "classification":
        del values["class_weight"]
    return _encode(values | _column_params(params, schema))


def from_plain(parameter: str, value: Any) -> Any:
    """Undo `to_plain` for one parameter. A value in any other form is returned as it is."""
    decode = partial(from_plain, parameter)
    if type(value) is list:
        return list(map(decode, value))
    if type(value) is not dict or not isinstance(kind := value.get("type"), str):
        return value
    if kind in ("function", "object"):
        raise ValueError(
            f"{parameter} had the {kind} {value.get('name')} in training, which a model records "
            f"only by name. Pass it again: set_params({parameter}=...)."
        )
    try:
        if kind == "dict":
            return dict(decode(value["items"]))
        if kind in (classes := _public_classes()):
            return classes[kind](**{name: decode(value[name]) for name in value if name != "type"})
        return scalars.decode(value)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{parameter} cannot be {value!r}: {error!r}") from error


def _column_params(params: Params, schema: Schema) -> dict[str, Any]:
    """The parameters that name columns, in one spelling, whatever container the user gave."""

    def keys(columns: Iterable[int]) -> list[Any]:
        return [schema.names[column] if schema.names else column for column in columns]

    found: dict[str, Any] = {}
    try:
        chosen = chosen_columns(params.categorical_features, schema, [])
    except (TypeError, ValueError):  # A warm start keeps the model's columns, and may not read it.
        chosen = frozenset(schema.categories)
    if chosen is not None and params.categorical_features is not None:
        found["categorical_features"] = keys(sorted(chosen))
    if params.monotone_constraints is not None:
        directions = monotone_directions(params.monotone_constraints, schema).tolist()
        by_name = {name: directions[at] for name, at in schema.positions.items() if directions[at]}
        found["monotone_constraints"] = by_name if schema.names else directions
    if params.interaction_constraints is not None:
        groups = interaction_columns(params.interaction_constraints, schema, [])
        found["interaction_constraints"] = list(map(keys, groups))
    return found


def _encode(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, list | tuple):
        return list(map(_encode, value))
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {scalars.encode(key): _encode(item) for key, item in value.items()}
        return {"type": "dict", "items": _encode(list(value.items()))}
    for name, public in _public_classes().items():
        if isinstance(value, public):
            given = {field.name: getattr(value, field.name) for field in fields(public)}
            return {"type": name} | _encode(given)
    if callable(value):
        return {"type": "function", "name": _name_of(value)}
    try:
        return scalars.encode(value)
    except TypeError:  # such as a key of `class_weight` that is a Decimal
        return {"type": "object", "name": repr(value)}


def _public_classes() -> dict[str, Any]:
    """The dataclasses that a parameter may hold, by name."""
    settings = (objective.setting_type for objective in OBJECTIVES if objective.setting_type)
    return {public.__name__: public for public in (*settings, Metric)}


def _name_of(function: Any) -> str:
    """A wrapper without a name, such as a `partial`, has that of the function within."""
    if hasattr(function, "__name__"):
        return str(function.__name__)
    within = getattr(function, "func", None) or getattr(function, "function", None)
    return _name_of(within) if callable(within) else type(function).__name__
