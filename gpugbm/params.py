"""The parameters that decide a model, as the ranks receive them.

Those that only say how to run a fit, such as `device` and `verbose`, stay on the estimator.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Literal

from gpugbm.checks import check_choice, check_integer, check_number
from gpugbm.notices import warn

Task = Literal["regression", "classification", "ranking"]
Check = Callable[[str, Any], Any]

MAX_BIN = 1 << 14


@dataclass(frozen=True, kw_only=True)
class Params:
    """The values are checked on construction. `estimators/parameters.py` documents them.

    The estimators take their defaults from here. A checkpoint's name hashes the names and values of
    the fields that are not at their defaults, so neither a name nor a default may change.

    What depends on the data, such as the columns that a constraint names, is checked with the data.
    """

    task: Task = "regression"
    objective: Any = "squared_error"
    n_estimators: int = 100
    learning_rate: float = 0.1
    max_depth: int | None = 6  # The estimator has already resolved "auto".
    max_leaves: int | None = None
    grow_policy: Literal["depthwise", "lossguide"] = "depthwise"
    max_bin: int = 256
    min_child_weight: float = 1.0
    min_samples_leaf: int | None = None
    min_split_loss: float = 0.0
    reg_lambda: float = 1.0
    reg_alpha: float = 0.0
    max_delta_step: float | None = None
    subsample: float = 1.0
    colsample_bytree: float = 1.0
    colsample_bylevel: float = 1.0
    colsample_bynode: float = 1.0
    random_state: int = 0
    categorical_features: Any = "auto"
    monotone_constraints: Any = None
    interaction_constraints: Any = None
    class_weight: Any = None
    eval_metric: Any = None
    early_stopping_rounds: int | None = None
    early_stopping_min_delta: float = 0.0
    validation_fraction: float | None = None

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))


def _optional(check: Check, none_means: str = "turns it off") -> Check:
    """A check that also accepts None, which turns a limit off.

    XGBoost and LightGBM do that with 0 or -1, so the error for such a value points to None.
    """

    def checked(name: str, value: Any) -> Any:
        try:
            return None if value is None else check(name, value)
        except ValueError as error:
            raise ValueError(f"{error}; None {none_means}") from None

    return checked


def _check_class_weight(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {label: _not_negative(f"{name}[{label!r}]", value[label]) for label in value}
    if value is None or (isinstance(value, str) and value == "balanced"):
        return value
    raise ValueError(f"{name} must be None, 'balanced' or a dict of label: weight, not {value!r}")


def _read_iterators(name: str, value: Any) -> Any:
    """Turn iterators, such as `itertools.combinations`, into lists, as a fit reads them repeatedly.

    Any other value stays the very same, since its type is part of a checkpoint's name.
    """
    if isinstance(value, Iterator) and not (value := list(value)):
        warn(f"{name} is given an iterator with no items. An earlier fit uses one up: pass a list.")
    if isinstance(value, list | tuple) and any(isinstance(item, Iterator) for item in value):
        return [_read_iterators(name, item) for item in value]
    return value


def _check_proper_fraction(name: str, value: Any) -> float:
    if isinstance(value, Real) and not 0 < float(value) < 1:
        raise ValueError(f"{name} must be above 0 and below 1, not {value}")
    return _fraction(name, value)


_count = partial(check_integer, least=1)
_positive = partial(check_number, positive=True)
_not_negative = partial(check_number, positive=False)
_fraction = partial(check_number, positive=True, most=1.0)

_CHECKS: dict[str, Check] = {
    "task": partial(check_choice, choices=("regression", "classification", "ranking")),
    "n_estimators": _count,
    "learning_rate": _positive,
    "max_depth": _optional(_count),
    "max_leaves": _optional(partial(check_integer, least=2)),
    "grow_policy": partial(check_choice, choices=("depthwise", "lossguide")),
    "max_bin": partial(check_integer, least=2, most=MAX_BIN),
    "min_child_weight": _not_negative,
    "min_samples_leaf": _optional(_count),
    "min_split_loss": _not_negative,
    "reg_lambda": _not_negative,
    "reg_alpha": _not_negative,
    "max_delta_step": _optional(
        _positive, "is no limit, except under a log link, where it is 3: pass a number such as 1e6"
    ),
    "subsample": _fraction,
    "colsample_bytree": _fraction,
    "colsample_bylevel": _fraction,
    "colsample_bynode": _fraction,
    "random_state": partial(check_integer, least=0, most=2**63 - 1),
    "categorical_features": _read_iterators,
    "monotone_constraints": _read_iterators,
    "interaction_constraints": _read_iterators,
    "class_weight": _check_class_weight,
    "early_stopping_rounds": _optional(_count),
    "early_stopping_min_delta": _not_negative,
    "validation_fraction": _optional(_check_proper_fraction),
}
