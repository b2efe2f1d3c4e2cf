"""What a ranker's metrics have in common: each is a weighted mean over the queries.

A query's rows are sorted by their predictions, and its value is a sum with one term for each row:

    (a coefficient, which follows from the labels) * (a factor, which follows from the order)

Only the factors change from round to round, and rows that tie have the same one. Each rank adds up
the terms of its own rows, even where a query has rows on other ranks too. `Queries` fetches those,
to find the order.
"""

from typing import NamedTuple

import numpy as np

from gpugbm.data.exact_sums import exact_sum
from gpugbm.data.queries import Queries
from gpugbm.metrics.ties import differs_from_previous, prefix_sums, tie_bounds
from gpugbm_kernels.device import Array, to_host


class Runs(NamedTuple):
    """The runs of tied predictions within the sorted queries. Each field is int64 [run]."""

    query_start: Array  # where the run's query starts among the sorted rows
    first: Array  # The run covers its query's positions from `first` up to `end`.
    end: Array


class QueryMean:
    """An evaluator. A query's weight is the mean of its rows' weights.

    `coefficients` is float64 [gathered row], on the host. All ranks must make it, and call it,
    together.
    """

    def __init__(self, queries: Queries, coefficients: np.ndarray, weight: Array | None) -> None:
        self._queries, device = queries, queries.device
        ones = np.ones_like(coefficients)
        weights = ones if weight is None else to_host(queries.gather(weight))
        sizes = queries.query_totals(ones)
        weights = queries.query_totals(weights) / sizes
        # The arrays so far cover whole queries. Keep the entries of this rank's own rows.
        own = to_host(queries.own_positions(device.xp.arange(len(ones))))
        self._coefficients = device.asarray((coefficients * weights)[own])
        self._total_weight = exact_sum((weights / sizes)[own], queries.collective)

    def __call__(self, predicted: Array) -> float:
        queries = self._queries
        scores = queries.gather(predicted[0])
        order = queries.sort_by_score(scores)
        factors = self._sorted_factors(scores[order], order) if scores.size else scores
        terms = self._coefficients * factors[queries.own_positions(order)]
        return exact_sum(terms, queries.collective) / self._total_weight

    def _sorted_factors(self, sorted_scores: Array, order: Array) -> Array:
        xp, query = self._queries.device.xp, self._queries.query
        changes = differs_from_previous(sorted_scores) | differs_from_previous(query)
        bounds = tie_bounds(xp, changes)
        starts = self._queries.starts[query[bounds[:-1]]]
        runs = Runs(starts, bounds[:-1] - starts, bounds[1:] - starts)
        return self._factors(runs, order)[prefix_sums(xp, changes)]

    def _factors(self, runs: Runs, order: Array) -> Array:
        """The factor of each run's rows: float64 [run]. `order` is from `Queries.sort_by_score`."""
        raise NotImplementedError
