"""The estimators' `score` method for Dask collections.

A task reduces each partition to a few sums, and one more task combines them. The client gets only
the result, never rows. For a score that depends on the order of all rows, as NDCG does, that last
task gathers their targets and predictions instead.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score

from gpugbm.cluster.gpus import rmm_allocator
from gpugbm.dask.graph_runner import GraphRunner
from gpugbm.dask.prediction import add_layer, map_partitions_with_model, model_task, task_refs
from gpugbm.data.partition import Partition
from gpugbm.estimators.scoring import NO_ROWS, Score, accuracy, r2

Read = Callable[[Partition], list[np.ndarray]]  # `score_inputs`, for one model
# Takes a partition's y, predictions, weights and any queries, and sums them up in a tuple.
Summarise = Callable[..., tuple[Any, ...]]
# Has an argument for each item of that tuple, which holds the item of every partition.
Combine = Callable[..., float]


def score(function: Score, read: Read, data: Partition, runner: GraphRunner) -> float:
    """The score that a local estimator would give for the gathered rows."""
    summarise, combine = _STEPS.get(function, (_keep_rows, partial(_score_all_rows, function)))
    summaries, _ = map_partitions_with_model(
        partial(_summarise_partition, summarise), model_task(read), data, runner
    )
    keys = [summary.key for summary in summaries]
    total = add_layer([(_combine, combine, task_refs(keys))], summaries[:1])
    return float(*runner.compute(total, "compute the score"))


def _summarise_partition(
    summarise: Summarise, read: Read, partition: Partition
) -> tuple[Any, ...] | None:
    with rmm_allocator():
        columns = read(partition)
    return summarise(*columns) if columns else None


def _combine(combine: Combine, summaries: list[tuple[Any, ...] | None]) -> float:
    if not any(summaries):
        raise ValueError(NO_ROWS)
    return combine(*zip(*filter(None, summaries), strict=True))


def _count_correct(y: np.ndarray, predicted: np.ndarray, weight: np.ndarray) -> tuple[Any, ...]:
    return weight.sum(), accuracy_score(y, predicted, sample_weight=weight, normalize=False)


def _accuracy(weights: Sequence[float], correct: Sequence[float]) -> float:
    return sum(correct) / sum(weights)


def _sum_squares(y: np.ndarray, predicted: np.ndarray, weight: np.ndarray) -> tuple[Any, ...]:
    """The total weight, and for each target its mean, squared deviations and squared errors.

    The deviations are from the partition's own mean, so that a large mean costs no precision.
    """
    y, predicted = y.reshape(len(y), -1), predicted.reshape(len(y), -1)
    mean = np.average(y, axis=0, weights=weight)
    return weight.sum(), mean, weight @ (y - mean) ** 2, weight @ (y - predicted) ** 2


def _r2(*moments: Sequence[Any]) -> float:
    """As scikit-learn's R²: the mean over the targets, a constant one scoring 1 or 0."""
    weights, means, spreads, errors = map(np.array, moments)
    offsets = means - np.average(means, axis=0, weights=weights)
    spread, error = spreads.sum(axis=0) + weights @ offsets**2, errors.sum(axis=0)
    unexplained = np.divide(error, spread, out=(error != 0).astype(float), where=spread != 0)
    return np.mean(1 - unexplained)


def _keep_rows(*columns: np.ndarray) -> tuple[Any, ...]:
    return columns


def _score_all_rows(function: Score, *columns: Sequence[np.ndarray]) -> float:
    return function(*map(np.concatenate, columns))


_STEPS: dict[Score, tuple[Summarise, Combine]] = {
    r2: (_sum_squares, _r2),
    accuracy: (_count_correct, _accuracy),
}
