"""What `score` measures, on rows in memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, r2_score

from gpugbm.booster import Booster
from gpugbm.data.labels import codes_by_label, look_up
from gpugbm.data.part import Part
from gpugbm.data.per_row import keep
from gpugbm.data.pieces import Piece
from gpugbm.estimators.rows import predict_code
from gpugbm.metrics.ranks import mean_ndcg
from gpugbm.params import Task
from gpugbm_kernels.device import to_host

NO_ROWS = "There is no row of nonzero weight to score."
_UNSEEN = -1  # the code of a label that is none of the model's classes

# Each takes what `columns_of` gives.
BY_TASK: dict[Task, Callable[..., float]] = {
    "regression": lambda y, guess, weight: float(r2_score(y, guess, sample_weight=weight)),
    "classification": lambda y, guess, weight: accuracy_score(y, guess, sample_weight=weight),
    "ranking": mean_ndcg,
}


def columns_of(task: Task, booster: Booster, data: Part, **options: Any) -> list[np.ndarray]:
    """The targets, predictions, weights and any queries of the rows of nonzero weight, on the host.

    They are read as `fit` reads them, and labels become codes. The list is empty without such rows.
    """
    piece = Piece(data, task, None)
    if not piece.n_rows:
        return []
    options["base_margin"] = data.base_margin
    if piece.labels is not None:
        if booster.classes is None:
            raise TypeError(f"booster_ is not a classifier's, but {booster!r}")
        y = look_up(piece.labels, codes_by_label(booster.classes), _UNSEEN)
        predicted = predict_code(booster, data.X, **options)
    else:
        if (width := len(piece.target)) != booster.n_outputs:
            raise ValueError(
                f"y has {width} column(s), but the model has {booster.n_outputs} output(s)."
            )
        y = piece.target[0] if width == 1 else to_host(piece.target).T
        predicted = booster.predict(data.X, **options)
    weight = np.ones(piece.n_rows) if piece.weight is None else piece.weight
    columns = [y, keep(to_host(predicted), piece.present), weight, piece.qid]
    return [to_host(column) for column in columns if column is not None]
