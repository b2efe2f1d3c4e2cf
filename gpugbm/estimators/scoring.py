"""The estimators' `score` method, for rows in memory: R², accuracy or NDCG.

It has two steps, `score_inputs` and one of `SCORE_FUNCTIONS`, so that Dask can run the first on
each partition.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, r2_score

from gpugbm.booster import Booster
from gpugbm.data.arrays import apply_mask
from gpugbm.data.classes import codes_by_label
from gpugbm.data.partition import CheckedPartition, Partition
from gpugbm.metrics.ndcg import mean_ndcg
from gpugbm.model.model import Model
from gpugbm.model.prediction import predict, predict_class_codes
from gpugbm.params import Task
from gpugbm_kernels.device import to_host

NO_ROWS = "There is no row of nonzero weight to score."
_UNSEEN = -1  # the code of a label that is none of the model's classes

# Each takes the arrays that `score_inputs` returns as its arguments.
SCORE_FUNCTIONS: dict[Task, Callable[..., float]] = {
    "regression": lambda y, y_pred, weight: float(r2_score(y, y_pred, sample_weight=weight)),
    "classification": lambda y, y_pred, weight: accuracy_score(y, y_pred, sample_weight=weight),
    "ranking": mean_ndcg,
}


def score_inputs(task: Task, model: Model, data: Partition, **options: Any) -> list[np.ndarray]:
    """Predict the rows, and return [targets, predictions, weights] as arrays on the host.

    A ranker's list also ends with the query ids. The rows are read as `fit` reads them: those of
    weight zero are left out, and labels become positions in the model's classes. If no row remains,
    the list is empty.
    """
    values = CheckedPartition(data, task).values
    if not values.n_rows:
        return []
    options["base_margin"] = data.base_margin
    if values.labels is not None:
        if model.classes is None:
            raise TypeError(f"booster_ is not a classifier's, but {Booster(model)!r}")
        y = values.labels.look_up(codes_by_label(model.classes), _UNSEEN)
        predicted = predict_class_codes(model, data.X, **options)
    else:
        if (width := len(values.target)) != model.n_outputs:
            raise ValueError(
                f"y has {width} column(s), but the model has {model.n_outputs} output(s)."
            )
        y = values.target[0] if width == 1 else to_host(values.target).T
        predicted = predict(model, data.X, **options)
    weight = np.ones(values.n_rows) if values.weight is None else values.weight
    inputs = [y, apply_mask(to_host(predicted), values.row_mask), weight, values.qid]
    return [to_host(array) for array in inputs if array is not None]
