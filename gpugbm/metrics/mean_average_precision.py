"""MAP, the mean over a ranker's queries of their average precision.

A row is relevant if its label is above zero. The precision at a position is the share of relevant
rows down to there. A query's average precision adds that up for its relevant rows among the first
k, and divides by the most that there could be: k, or all its relevant rows if those are fewer.

As in scikit-learn, rows that tie all get the precision at the last of their positions. If only some
of those positions are among the first k, the rows count by that share. For k = 2:

    prediction  0.9   0.5   0.5   0.1
    relevant    1     0     1     0
    precision   1     2/3   2/3   2/4
    share       1     1/2   1/2   0      gives (1 + 2/3 * 1/2) / 2
"""

import math

import numpy as np

from gpugbm.metrics.base import EvalData
from gpugbm.metrics.query_means import QueryMean, Runs
from gpugbm.metrics.ties import prefix_sums
from gpugbm_kernels.device import Array, to_host

SCRATCH_BYTES = 64  # for each row: what NDCG takes, and the running count of relevant rows


class MeanAveragePrecision(QueryMean):
    """Only the first `k` positions count, or all if it is None."""

    def __init__(self, k: int | None, data: EvalData) -> None:
        queries, self._k = data.make_queries(), float(k or math.inf)
        self._is_relevant = queries.gather(data.info.target[0]) > 0
        relevant = to_host(self._is_relevant).astype(np.float64)
        if not any(data.collective.allgather(bool(relevant.any()))):
            raise ValueError(
                f"The eval set {data.name!r} has no relevant row, but MAP needs a label above zero."
            )
        most_hits = queries.query_totals(relevant).clip(1.0, self._k)
        super().__init__(queries, relevant / most_hits, data.info.weight)

    def _factors(self, runs: Runs, order: Array) -> Array:
        xp = self._queries.device.xp
        hits = prefix_sums(xp, self._is_relevant[order])
        precision = (hits[runs.query_start + runs.end] - hits[runs.query_start]) / runs.end
        n_counted = xp.minimum(runs.end, self._k) - xp.minimum(runs.first, self._k)
        return precision * (n_counted / (runs.end - runs.first))
