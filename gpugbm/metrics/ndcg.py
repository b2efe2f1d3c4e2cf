"""NDCG, the metric of rankers, defined as in scikit-learn, ties included."""

import numpy as np

from gpugbm.backend import select_device
from gpugbm.collective import SingleRank
from gpugbm.data.exact_sums import exact_sum
from gpugbm.data.queries import Queries, exponential_gain
from gpugbm.metrics.base import EvalData, Evaluator
from gpugbm.metrics.ties import differs_from_previous, prefix_sums, tie_bounds
from gpugbm_kernels.device import Array, Device, to_host


class Ndcg:
    """The mean NDCG of the queries, each weighted by the mean of its rows' weights."""

    def __init__(
        self, queries: Queries, target: Array, weight: Array | None, top: int | None, exp: bool
    ) -> None:
        self._queries = queries
        device, collective = queries.device, queries.collective
        relevance = to_host(queries.gather(target))
        ones = np.ones_like(relevance)
        weights = ones if weight is None else to_host(queries.gather(weight))
        sizes = queries.query_totals(ones)
        weights = queries.query_totals(weights) / sizes
        shares = queries.normalize_gains(exponential_gain(relevance) if exp else relevance, top)
        # Each rank adds the terms of its own rows, also where a query straddles ranks.
        own = to_host(queries.own_positions(device.xp.arange(len(relevance))))
        self._shares = device.asarray((shares * weights)[own])
        self._total_weight = exact_sum((weights / sizes)[own], collective)
        self._discounts_above = device.asarray(np.append(0.0, queries.discounts(top)).cumsum())

    def __call__(self, predicted: Array) -> float:
        queries = self._queries
        scores = queries.gather(predicted[0])
        order = queries.sort_by_score(scores)
        discounts = self._discounts(scores[order], queries.device)
        terms = self._shares * discounts[queries.own_positions(order)]
        return exact_sum(terms, queries.collective) / self._total_weight

    def _discounts(self, scores: Array, device: Device) -> Array:
        """Rows that tie share the mean discount of their places."""
        if scores.size == 0:
            return scores
        query = self._queries.query
        changes = differs_from_previous(scores) | differs_from_previous(query)
        bounds = tie_bounds(device.xp, changes)
        query_starts = self._queries.starts[query[bounds[:-1]]]
        first, end = bounds[:-1] - query_starts, bounds[1:] - query_starts
        means = (self._discounts_above[end] - self._discounts_above[first]) / (end - first)
        return means[prefix_sums(device.xp, changes)]


def ndcg(top: int | None, exp: bool, data: EvalData) -> Evaluator:
    queries = Queries(data.info.qid, data.info.row_numbers(), data.device, data.collective)
    return Ndcg(queries, data.info.target[0], data.info.weight, top, exp)


def mean_ndcg(y: np.ndarray, scores: np.ndarray, weight: np.ndarray, qid: np.ndarray) -> float:
    """`Ndcg` of host arrays, with no row of weight zero."""
    queries = Queries(
        qid.astype(np.int64), np.arange(len(y)), select_device("cpu", 1), SingleRank()
    )
    return Ndcg(queries, y, weight, None, False)(scores[None])
