"""The estimators' `score` method, for rows in memory.

It has two steps, `score_inputs` and the function that `choose_score` returns, so that Dask can run
the first on each partition.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, d2_pinball_score, r2_score

from gpugbm.booster import Booster
from gpugbm.data.arrays import apply_mask
from gpugbm.data.classes import codes_by_label
from gpugbm.data.meta_info import TargetKind
from gpugbm.data.partition import CheckedPartition, Partition
from gpugbm.estimators.concordance import concordance_index
from gpugbm.metrics.ndcg import mean_ndcg
from gpugbm.model.model import Model
from gpugbm.model.prediction import predict, predict_class_codes
from gpugbm.objectives.links import SORTED
from gpugbm.objectives.registry import find_objective_type
from gpugbm.params import Task
from gpugbm_kernels.device import to_host

NO_ROWS = "There is no row of nonzero weight to score."
_UNSEEN = -1  # the code of a label that is none of the model's classes

# Takes the arrays that `score_inputs` returns as its arguments.
Score = Callable[..., float]


def score_rows(task: Task, model: Model, data: Partition, **options: Any) -> float:
    inputs = score_inputs(task, model, data, **options)
    if not inputs:
        raise ValueError(NO_ROWS)
    return choose_score(task, model)(*inputs)


def choose_score(task: Task, model: Model) -> Score:
    if model.link == SORTED:
        return partial(_mean_d2_pinball, model.objective_setting)
    return _SCORES[_target_kind(task, model)]


def score_inputs(task: Task, model: Model, data: Partition, **options: Any) -> list[np.ndarray]:
    """Predict the rows, and return [targets, predictions, weights] as arrays on the host.

    A ranker's list also ends with the query ids. The rows are read as `fit` reads them: those of
    weight zero are left out, and labels become positions in the model's classes. If no row remains,
    the list is empty.
    """
    kind = _target_kind(task, model)
    values = CheckedPartition(data, kind).values
    if not values.n_rows:
        return []
    if kind == "classification" and model.classes is None:
        raise TypeError(f"booster_ is not a classifier's, but {Booster(model)!r}")
    if (width := values.widths["y"]) != (expected := _count_targets(kind, model)):
        raise ValueError(f"y has {width} column(s), but the model predicts {expected} target(s).")
    if values.labels is not None and model.classes is not None:
        y = values.labels.look_up(codes_by_label(model.classes), _UNSEEN)
    else:
        y = values.target[0] if width == 1 else to_host(values.target).T
    function = predict_class_codes if kind == "classification" else predict
    predicted = function(model, data.X, base_margin=data.base_margin, **options)
    weight = np.ones(values.n_rows) if values.weight is None else values.weight
    inputs = [y, apply_mask(to_host(predicted), values.row_mask), weight, values.qid]
    return [to_host(array) for array in inputs if array is not None]


def _target_kind(task: Task, model: Model) -> TargetKind:
    kind = find_objective_type(model.objective, model.link)().target_kind
    return kind if kind == "bounds" else task


def _count_targets(kind: TargetKind, model: Model) -> int:
    """How many columns y must have."""
    if kind == "bounds":
        return 2
    has_classes = kind == "classification" and not model.is_multilabel
    return 1 if has_classes or model.link == SORTED else model.n_outputs


def r2(y: np.ndarray, predicted: np.ndarray, weight: np.ndarray) -> float:
    return float(r2_score(y, predicted, sample_weight=weight))


def accuracy(y: np.ndarray, predicted: np.ndarray, weight: np.ndarray) -> float:
    return accuracy_score(y, predicted, sample_weight=weight)


def _mean_d2_pinball(
    levels: Any, y: np.ndarray, predicted: np.ndarray, weight: np.ndarray
) -> float:
    """The share of the best constant's pinball loss that the model saves, averaged over levels."""
    by_level = [
        d2_pinball_score(y, column, sample_weight=weight, alpha=level)
        for level, column in zip(levels, predicted.T, strict=True)
    ]
    return float(np.mean(by_level))


_SCORES: dict[TargetKind, Score] = {
    "regression": r2,
    "classification": accuracy,
    "ranking": mean_ndcg,
    "bounds": concordance_index,
}
