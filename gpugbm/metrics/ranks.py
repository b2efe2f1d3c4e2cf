"""Metrics of the order that scores put rows in, defined as in scikit-learn, ties included."""

import math
from collections.abc import Callable
from types import ModuleType

import numpy as np

from gpugbm.backend import select_device
from gpugbm.collective import Solo
from gpugbm.data.sums import exact_sum, fixed_point
from gpugbm.metrics.sample import Sample, Scorer
from gpugbm.queries import Queries, exponential_gain
from gpugbm_kernels.device import Array, Device, to_host

# Of the total weights of the positive and of the negative rows down to each distinct score, from 0.
Area = Callable[[Array, Array], float]


def area_under(area: Area, sample: Sample) -> Scorer:
    """Every rank holds the whole eval set. Several classes average each one's against the rest."""
    xp, ((labels,), weight) = sample.device.xp, sample.gather_truth()
    present = np.unique(to_host(labels)).astype(int).tolist()
    if len(present) < 2:
        raise ValueError(
            f"The eval set {sample.name!r} has one class only; AUC and average precision need two."
        )

    def against_rest(label: int, scores: Array) -> float:
        order = xp.argsort(0.0 - scores)
        ends = _run_bounds(xp, _changes(scores[order]))
        positive = labels[order] == label

        def running_weight(side: Array) -> Array:
            """Each side has its own fixed point, as one may outweigh the other by far."""
            counts, unit = (
                (side, 1.0) if weight is None else fixed_point(weight[order] * side, Solo())
            )
            return _running(xp, counts)[ends] * unit

        return area(running_weight(positive), running_weight(~positive))

    def score(predicted: Array) -> float:
        whole = sample.gather(predicted)
        if len(whole) == 1:
            return against_rest(1, whole[0])
        return math.fsum(against_rest(label, whole[label]) for label in present) / len(present)

    return score


def roc_curve(hits: Array, misses: Array) -> float:
    trapezoids = (misses[1:] - misses[:-1]) / misses[-1] * ((hits[1:] + hits[:-1]) / hits[-1])
    return exact_sum(trapezoids, Solo()) / 2


def precision_curve(hits: Array, misses: Array) -> float:
    precision = hits[1:] / (hits[1:] + misses[1:]).clip(min=np.finfo(np.float64).tiny)
    return exact_sum((hits[1:] - hits[:-1]) / hits[-1] * precision, Solo())


class Ndcg:
    """The mean NDCG of the queries, each weighted by the mean of its rows' weights."""

    def __init__(
        self, queries: Queries, target: Array, weight: Array | None, top: int | None, exp: bool
    ) -> None:
        self._queries = queries
        device, collective = queries.device, queries.collective
        relevance = to_host(queries.spread(target))
        ones = np.ones_like(relevance)
        weights = ones if weight is None else to_host(queries.spread(weight))
        sizes = queries.totals(ones)
        weights = queries.totals(weights) / sizes
        shares = queries.shares_of_ideal(exponential_gain(relevance) if exp else relevance, top)
        # Each rank adds the terms of its own rows, also where a query straddles ranks.
        own = to_host(queries.places(device.xp.arange(len(relevance))))
        self._shares = device.asarray((shares * weights)[own])
        self._total_weight = exact_sum((weights / sizes)[own], collective)
        self._discounts_above = device.asarray(np.append(0.0, queries.discounts(top)).cumsum())

    def __call__(self, predicted: Array) -> float:
        queries = self._queries
        scores = queries.spread(predicted[0])
        order = queries.rank(scores)
        terms = self._shares * self._discounts(scores[order], queries.device)[queries.places(order)]
        return exact_sum(terms, queries.collective) / self._total_weight

    def _discounts(self, scores: Array, device: Device) -> Array:
        """Rows that tie share the mean discount of their places."""
        if scores.size == 0:
            return scores
        query = self._queries.query
        changes = _changes(scores) | _changes(query)
        bounds = _run_bounds(device.xp, changes)
        query_starts = self._queries.starts[query[bounds[:-1]]]
        first, end = bounds[:-1] - query_starts, bounds[1:] - query_starts
        means = (self._discounts_above[end] - self._discounts_above[first]) / (end - first)
        return means[_running(device.xp, changes)]


def ndcg(top: int | None, exp: bool, sample: Sample) -> Scorer:
    queries = Queries(
        sample.shard.qid, sample.shard.row_numbers(), sample.device, sample.collective
    )
    return Ndcg(queries, sample.target[0], sample.weight, top, exp)


def mean_ndcg(y: np.ndarray, scores: np.ndarray, weight: np.ndarray, qid: np.ndarray) -> float:
    """`Ndcg` of host arrays, with no row of weight zero."""
    queries = Queries(qid.astype(np.int64), np.arange(len(y)), select_device("cpu", 1), Solo())
    return Ndcg(queries, y, weight, None, False)(scores[None])


def _changes(values: Array) -> Array:
    return values[1:] != values[:-1]


def _run_bounds(xp: ModuleType, changes: Array) -> Array:
    """Where each run of equal values starts, and where the last ends."""
    edge = xp.ones(1, bool)
    return xp.flatnonzero(xp.concatenate([edge, changes, edge]))


def _running(xp: ModuleType, counts: Array) -> Array:
    """The sums of the first 0, 1, 2, ... counts."""
    return xp.concatenate([xp.zeros(1, np.int64), counts.cumsum(dtype=np.int64)])
