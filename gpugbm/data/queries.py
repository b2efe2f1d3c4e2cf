"""Gives each rank whole queries, for a ranker's objective and metrics.

A row's gradient depends on all rows of its query, but a query's rows may lie on several ranks. So
each rank works on its gathered rows: its own, and other ranks' rows of the same queries. It then
keeps the results for its own. The rows of queries that span ranks are called shared, and their
values travel in one buffer that an allreduce fills in.

                   rank 0      rank 1
    row number     0  1  2     3  4
    qid            7  7  9     9  5     rows 2 and 3 are shared
    gathered rows  0 1 | 2 3   4 | 2 3  ordered by qid, then by row number
    ids            7     9     5   9
    query          0 0   1 1   0   1 1
    starts         0 2 4       0 1 3
"""

import math

import numpy as np

from gpugbm.collective import Collective
from gpugbm_kernels.cpu.elementwise import exp, log
from gpugbm_kernels.device import Array, Device, to_host

_LN2 = math.log(2)


class Queries:
    """The queries of which this rank holds some rows. Only `gather` and `__init__` communicate."""

    def __init__(
        self, qid: Array, row_numbers: np.ndarray, device: Device, collective: Collective
    ) -> None:
        """`row_numbers` are those of `MetaInfo.row_numbers`. All ranks must call this together."""
        self.device, self.collective = device, collective
        self.n_rows = len(qid)
        qid = to_host(qid)
        my_ids = np.unique(qid)
        all_ids, n_ranks = np.unique(
            np.concatenate(collective.allgather(my_ids)), return_counts=True
        )

        # The shared buffer holds the shared rows of rank 0, then those of rank 1, and so on.
        sent = np.flatnonzero(np.isin(qid, all_ids[n_ranks > 1]))
        by_rank = collective.allgather(np.stack([qid[sent], row_numbers[sent]]))
        shared_qid, shared_numbers = np.concatenate(by_rank, axis=1)
        first = sum(of_rank.shape[1] for of_rank in by_rank[: collective.rank])
        self._my_shared, self._n_shared = slice(first, first + len(sent)), len(shared_qid)
        received = np.isin(shared_qid, my_ids)
        received[self._my_shared] = False

        origins = np.concatenate([np.arange(len(qid)), len(qid) + np.flatnonzero(received)])
        gathered_qid = np.concatenate([qid, shared_qid[received]])
        gathered_numbers = np.concatenate([row_numbers, shared_numbers[received]])
        by_query = np.lexsort((gathered_numbers, gathered_qid))
        self._host_query = np.searchsorted(my_ids, gathered_qid[by_query])
        self._host_starts = np.searchsorted(self._host_query, np.arange(len(my_ids) + 1))
        self._sent = device.asarray(sent)
        # For each gathered row, its index among this rank's rows followed by the shared buffer.
        self._origins = device.asarray(origins[by_query])
        self.ids = device.asarray(my_ids)  # int64 [query]: its qid
        self.query = device.asarray(self._host_query)  # int64 [gathered row]: its query, from 0
        self.starts = device.asarray(self._host_starts)  # int64 [query + 1]: its first gathered row
        self._order = device.xp.arange(len(origins))

    def gather(self, values: Array) -> Array:
        """From float64 [own row] to float64 [gathered row]. All ranks must call this together."""
        xp, values = self.device.xp, self.device.asarray(values)
        if self._n_shared:
            shared = xp.zeros(self._n_shared)
            shared[self._my_shared] = values[self._sent]
            # Only one rank writes each value, so a sum of integers carries its bits unchanged.
            self.collective.allreduce(shared.view(np.int64))
            values = xp.concatenate([values, shared])
        return values[self._origins]

    def sort_by_score(self, scores: Array) -> Array:
        """The order of the gathered rows by query, then by falling score, then by row number.

        `scores` is float64 [gathered row]. The next call overwrites the result, int64 [gathered
        row].
        """
        if scores.size:
            self.device.sort_queries(scores, self.starts, self.query, self._order)
        return self._order

    def own_positions(self, order: Array) -> Array:
        """Where each of this rank's rows stands in an order of the gathered rows: int64 [row]."""
        xp = self.device.xp
        positions = xp.empty(self.n_rows + self._n_shared, np.int64)
        positions[self._origins[order]] = xp.arange(len(order))
        return positions[: self.n_rows]

    def discounts(self, top: int | None) -> np.ndarray:
        """DCG's discount 1 / log2(position + 2) for each position in a query, or 0 from `top` on.

        It uses the kernels' logarithm, since the last bits of NumPy's vary with the CPU.
        """
        positions = np.arange(np.diff(self._host_starts).max(initial=0))
        return np.where(positions < (top or math.inf), _LN2 / log(positions + 2.0), 0.0)

    def normalize_gains(self, gains: np.ndarray, top: int | None) -> np.ndarray:
        """Divide each gathered row's gain by its query's ideal DCG, unless that is zero."""
        best_first = gains[np.lexsort((-gains, self._host_query))]
        positions = np.arange(len(gains)) - self._host_starts[self._host_query]
        ideal = self.query_totals(best_first * self.discounts(top)[positions])
        return gains / np.where(ideal > 0, ideal, 1.0)

    def query_totals(self, values: np.ndarray) -> np.ndarray:
        """For each gathered row, its query's sum of `values`, added in one order on all ranks."""
        return np.bincount(self._host_query, values)[self._host_query].astype(np.float64)


def exponential_gain(relevance: np.ndarray) -> np.ndarray:
    """2 ** relevance - 1, exact for whole numbers."""
    fraction, whole = np.modf(relevance)
    return np.ldexp(exp(fraction * _LN2), whole.astype(np.int32)) - 1.0
