"""NDCG, the metric of rankers, defined as in scikit-learn, ties included.

A query's rows are sorted by their predictions. Its DCG is the sum of each row's gain times the
discount of its position, 1 / log2(position + 2), and its NDCG is that over the DCG of the best
order. So the mean over the queries is a sum with one term for each row:

    (the row's gain / its query's best DCG * its query's weight) * the discount of its position

Only the discount changes from round to round. Each rank adds up the terms of its own rows, even
where a query has rows on other ranks too. `Queries` fetches those, to find the positions.
"""

import numpy as np

from gpugbm.backend import select_device
from gpugbm.collective import SingleRank
from gpugbm.data.exact_sums import exact_sum
from gpugbm.data.queries import Queries, exponential_gain
from gpugbm.metrics.base import EvalData, Evaluator
from gpugbm.metrics.ties import differs_from_previous, prefix_sums, tie_bounds
from gpugbm_kernels.device import Array, Device, to_host

SCRATCH_BYTES = 48  # for each row: its query, its places and its gain, and the runs of ties


class Ndcg:
    """An evaluator of the queries' mean NDCG. A query's weight is the mean of its rows' weights.

    Only the first `k` positions count, or all if it is None. A row's gain is its relevance or, if
    `exponential`, 2 ** relevance - 1. All ranks must make it, and call it, together.
    """

    def __init__(
        self,
        queries: Queries,
        target: Array,
        weight: Array | None,
        k: int | None,
        exponential: bool,
    ) -> None:
        self._queries = queries
        device, collective = queries.device, queries.collective
        relevance = to_host(queries.gather(target))
        ones = np.ones_like(relevance)
        weights = ones if weight is None else to_host(queries.gather(weight))
        sizes = queries.query_totals(ones)
        weights = queries.query_totals(weights) / sizes
        gains = exponential_gain(relevance) if exponential else relevance
        gains = queries.normalize_gains(gains, k)
        # The arrays so far cover whole queries. Keep the entries of this rank's own rows.
        own = to_host(queries.own_positions(device.xp.arange(len(relevance))))
        self._weighted_gains = device.asarray((gains * weights)[own])
        self._total_weight = exact_sum((weights / sizes)[own], collective)
        # Entry i is the sum of the discounts of the positions before i.
        self._discount_sums = device.asarray(np.append(0.0, queries.discounts(k)).cumsum())

    def __call__(self, predicted: Array) -> float:
        queries = self._queries
        scores = queries.gather(predicted[0])
        order = queries.sort_by_score(scores)
        discounts = self._tied_discounts(scores[order], queries.device)
        terms = self._weighted_gains * discounts[queries.own_positions(order)]
        return exact_sum(terms, queries.collective) / self._total_weight

    def _tied_discounts(self, scores: Array, device: Device) -> Array:
        """The discount of each of `scores`, which are sorted within each query, highest first.

        Rows that tie share the mean discount of their positions. The scores [0.9, 0.5, 0.5] have
        the positions' discounts [1, 0.63, 0.5], and so get [1, 0.565, 0.565].
        """
        if scores.size == 0:
            return scores
        query = self._queries.query
        changes = differs_from_previous(scores) | differs_from_previous(query)
        bounds = tie_bounds(device.xp, changes)
        query_starts = self._queries.starts[query[bounds[:-1]]]
        # Each run of ties covers the positions from `first` up to `end` within its query.
        first, end = bounds[:-1] - query_starts, bounds[1:] - query_starts
        means = (self._discount_sums[end] - self._discount_sums[first]) / (end - first)
        return means[prefix_sums(device.xp, changes)]


def make_evaluator(k: int | None, exponential: bool, data: EvalData) -> Evaluator:
    queries = Queries(data.info.qid, data.info.row_numbers(), data.device, data.collective)
    return Ndcg(queries, data.info.target[0], data.info.weight, k, exponential)


def mean_ndcg(y: np.ndarray, scores: np.ndarray, weight: np.ndarray, qid: np.ndarray) -> float:
    """The value for a ranker's `score` method, from host arrays with no row of weight zero."""
    queries = Queries(
        qid.astype(np.int64), np.arange(len(y)), select_device("cpu", 1), SingleRank()
    )
    return Ndcg(queries, y, weight, k=None, exponential=False)(scores[None])
