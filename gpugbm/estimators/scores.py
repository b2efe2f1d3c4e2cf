"""What `score` measures, on rows in memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, r2_score

from gpugbm.data.columns.arrays import refuse_lazy
from gpugbm.data.part import Part
from gpugbm.metrics.ranks import mean_ndcg
from gpugbm.params import Task
from gpugbm_kernels.device import to_host

# Each takes what `columns_of` gives.
BY_TASK: dict[Task, Callable[..., float]] = {
    "regression": lambda y, guess, weight: float(r2_score(y, guess, sample_weight=weight)),
    "classification": lambda y, guess, weight: accuracy_score(y, guess, sample_weight=weight),
    "ranking": mean_ndcg,
}


def columns_of(data: Part, predicted: Any) -> list[np.ndarray]:
    """The targets, predictions, weights and, if there are any, queries, as NumPy arrays."""
    weight = np.ones(len(predicted)) if data.sample_weight is None else data.sample_weight
    columns = [_to_numpy(data.y), _to_numpy(predicted), _to_numpy(weight).astype(float)]
    return columns if data.qid is None else [*columns, _to_numpy(data.qid)]


def _to_numpy(column: Any) -> np.ndarray:
    refuse_lazy(column)
    return column.to_numpy() if hasattr(column, "to_cupy") else to_host(column)
