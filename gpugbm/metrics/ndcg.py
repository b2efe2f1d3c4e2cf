"""NDCG, the usual metric of rankers, defined as in scikit-learn, ties included.

A query's DCG is the sum of each row's gain times the discount of its position, which is
1 / log2(position + 2). Its NDCG is that over the DCG of the best order. So a row's coefficient is
its gain over its query's best DCG, and its factor is the discount.
"""

import numpy as np

from gpugbm.backend import select_device
from gpugbm.collective import SingleRank
from gpugbm.data.queries import Queries, exponential_gain
from gpugbm.metrics.base import EvalData, Evaluator
from gpugbm.metrics.query_means import QueryMean, Runs
from gpugbm_kernels.device import Array, to_host

SCRATCH_BYTES = 48  # for each row: its query, its places and its gain, and the runs of ties


class Ndcg(QueryMean):
    """Only the first `k` positions count, or all if it is None.

    A row's gain is its relevance or, if `exponential`, 2 ** relevance - 1.
    """

    def __init__(
        self,
        queries: Queries,
        target: Array,
        weight: Array | None,
        k: int | None,
        exponential: bool,
    ) -> None:
        relevance = to_host(queries.gather(target))
        gains = exponential_gain(relevance) if exponential else relevance
        super().__init__(queries, queries.normalize_gains(gains, k), weight)
        # Entry i is the sum of the discounts of the positions before i.
        self._discount_sums = queries.device.asarray(np.append(0.0, queries.discounts(k)).cumsum())

    def _factors(self, runs: Runs, order: Array) -> Array:
        """Rows that tie share the mean discount of their positions.

        The scores [0.9, 0.5, 0.5] have the positions' discounts [1, 0.63, 0.5], and so get
        [1, 0.565, 0.565].
        """
        sums = self._discount_sums
        return (sums[runs.end] - sums[runs.first]) / (runs.end - runs.first)


def check_not_negative(target: Array) -> None:
    if target.size and (least := float(target.min())) < 0:
        raise ValueError(f"NDCG needs a relevance of zero or more; y holds {least}.")


def make_evaluator(k: int | None, exponential: bool, data: EvalData) -> Evaluator:
    return Ndcg(data.make_queries(), data.info.target[0], data.info.weight, k, exponential)


def mean_ndcg(y: np.ndarray, scores: np.ndarray, weight: np.ndarray, qid: np.ndarray) -> float:
    """The value for a ranker's `score` method, from host arrays with no row of weight zero."""
    check_not_negative(y)
    queries = Queries(
        qid.astype(np.int64), np.arange(len(y)), select_device("cpu", 1), SingleRank()
    )
    return Ndcg(queries, y, weight, k=None, exponential=False)(scores[None])
