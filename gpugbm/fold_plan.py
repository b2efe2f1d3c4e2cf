"""How the client tells the ranks which rows to hold out, for `cv` and for `validation_fraction`.

A *fold* is one division of the rows into those that train and those that are held out. The arrays
here have an item for each row as the user gave it, even one of weight zero. Each rank
turns the plan into its folds, in `training/make_folds.py`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpugbm.params import Params
from gpugbm.pruning import Pruner

# What a row does in a fold. A splitter may leave rows unused, as a forecast does with later ones.
UNUSED, TRAINING, HELD_OUT = 0, 1, 2
NEVER_HELD_OUT = -1  # as a row's fold number
# In a history, the held-out rows' metrics go by this name. With several folds, they are the mean.
HELD_OUT_NAME = "held_out"


def fold_name(fold: int) -> str:
    """The name of one fold's metrics in a history."""
    return f"fold_{fold}"


@dataclass(frozen=True)
class HoldOutFraction:
    """One fold, which holds out a fraction of each class's rows, or of the queries."""

    fraction: float
    seed: int


@dataclass(frozen=True, eq=False)
class DealFolds:
    """Folds that share out each class's rows evenly, and keep each group or query together."""

    n_folds: int
    seed: int
    groups: np.ndarray | None = None  # int64 [row]; None leaves it to `MetaInfo.groups`


@dataclass(frozen=True, eq=False)
class NumberedFolds:
    """A fold for each distinct number in a column, which holds out the rows with that number."""

    numbers: np.ndarray | None = None  # int64 [row]; None leaves it to `MetaInfo.folds`


@dataclass(frozen=True, eq=False)
class ListedFolds:
    """Folds that are given row by row, as by a scikit-learn splitter."""

    roles: np.ndarray  # uint8 [fold, row]: UNUSED, TRAINING or HELD_OUT


FoldRule = HoldOutFraction | DealFolds | NumberedFolds | ListedFolds


@dataclass(frozen=True)
class FoldPlan:
    """The rule that makes the folds, and what is to be done with their held-out rows."""

    rule: FoldRule
    # What the held-out rows' metrics are weighted by. It is the estimator's parameter, except in a
    # search over that parameter, whose candidates must all be judged alike.
    class_weight: Any = None
    wants_predictions: bool = False
    pruner: Pruner | None = None  # for a candidate of a search

    @property
    def is_cross_validation(self) -> bool:
        return not isinstance(self.rule, HoldOutFraction)


def plan_validation(params: Params) -> FoldPlan | None:
    """The plan of an ordinary fit, which holds rows out only if it has a `validation_fraction`."""
    if params.validation_fraction is None:
        return None
    rule = HoldOutFraction(params.validation_fraction, params.random_state)
    return FoldPlan(rule, params.class_weight)
