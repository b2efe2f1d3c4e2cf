"""`score` over a cluster. The client gets a few sums, never rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score

from gpugbm.dask.gpus import rmm_allocator
from gpugbm.dask.graphs import add_layer, map_parts, references, ship
from gpugbm.data.part import Part
from gpugbm.estimators.base import _to_numpy as to_numpy
from gpugbm.metrics.ranks import mean_ndcg

Predict = Callable[[Any], Any]
Summarise = Callable[..., tuple[Any, ...]]  # a partition's y, predictions, weights and any queries
Combine = Callable[..., float]  # each item of the summaries, over all partitions


def accuracy(predict: Predict, data: Part, scheduler: Any) -> float:
    return _score(_count_correct, _share_correct, predict, data, scheduler)


def r2(predict: Predict, data: Part, scheduler: Any) -> float:
    return _score(_sum_squares, _share_explained, predict, data, scheduler)


def ndcg(predict: Predict, data: Part, scheduler: Any) -> float:
    """A query may straddle partitions, so one worker gathers the rows, without their features."""
    return _score(_keep_rows, _ndcg_of_rows, predict, data, scheduler)


def _count_correct(y: np.ndarray, predicted: np.ndarray, weight: np.ndarray) -> tuple[Any, ...]:
    return weight.sum(), accuracy_score(y, predicted, sample_weight=weight, normalize=False)


def _share_correct(weights: Sequence[float], correct: Sequence[float]) -> float:
    return sum(correct) / sum(weights)


def _sum_squares(y: np.ndarray, predicted: np.ndarray, weight: np.ndarray) -> tuple[Any, ...]:
    """The squares are about the partition's own mean, so that a large mean cancels nothing."""
    y, predicted = y.astype(np.float64).reshape(len(y), -1), predicted.reshape(len(y), -1)
    if y.shape != predicted.shape or not np.isfinite(y).all():
        raise ValueError(f"y must have {predicted.shape[1]} finite value(s) for each row")
    mean = np.average(y, axis=0, weights=weight)
    return weight.sum(), mean, weight @ (y - mean) ** 2, weight @ (y - predicted) ** 2


def _share_explained(*moments: Sequence[Any]) -> float:
    """As scikit-learn's R²: the mean over the targets, a constant one scoring 1 or 0."""
    weights, means, spreads, errors = map(np.array, moments)
    offsets = means - np.average(means, axis=0, weights=weights)
    spread, error = spreads.sum(axis=0) + weights @ offsets**2, errors.sum(axis=0)
    unexplained = np.divide(error, spread, out=(error != 0).astype(float), where=spread != 0)
    return np.mean(1 - unexplained)


def _keep_rows(*columns: np.ndarray) -> tuple[Any, ...]:
    return columns


def _ndcg_of_rows(*columns: Sequence[np.ndarray]) -> float:
    y, predicted, weight, qid = map(np.concatenate, columns)
    return mean_ndcg(predicted, y, qid, weight)


def _score(
    summarise: Summarise, combine: Combine, predict: Predict, data: Part, scheduler: Any
) -> float:
    summaries, _ = map_parts(partial(_summarise_part, summarise), ship(predict), data, scheduler)
    keys = [summary.key for summary in summaries]
    (score,) = add_layer([(_combine, combine, references(keys))], summaries[:1])
    return float(score.compute(scheduler=scheduler))


def _summarise_part(summarise: Summarise, predict: Predict, part: Part) -> tuple[Any, ...] | None:
    y, weight = to_numpy(part.y), part.sample_weight
    weight = np.ones(len(y)) if weight is None else to_numpy(weight).astype(float)
    if not weight.any():
        return None
    with rmm_allocator():
        predicted = to_numpy(predict(part.X))
    return summarise(y, predicted, weight, *([] if part.qid is None else [to_numpy(part.qid)]))


def _combine(combine: Combine, summaries: list[tuple[Any, ...] | None]) -> float:
    if not any(summaries):
        raise ValueError("there is no row of nonzero weight to score")
    return combine(*zip(*filter(None, summaries), strict=True))
