"""Whole queries on every rank that holds some of their rows."""

import math

import numpy as np

from gpugbm.collective import Collective
from gpugbm_kernels.cpu.elementwise import exp, log
from gpugbm_kernels.device import Array, Device, to_host

_LN2 = math.log(2)


class Queries:
    """This rank's queries, with their members: its own rows, and other ranks' rows of the same.

    Members stand query by query, in the order of all rows. The rows of queries that straddle ranks
    have places on a board, which an allreduce fills in on every rank.
    """

    def __init__(
        self, qid: Array, numbers: np.ndarray, device: Device, collective: Collective
    ) -> None:
        self.device, self.collective = device, collective
        qid = to_host(qid)
        mine = np.unique(qid)
        all_ids, n_holders = np.unique(
            np.concatenate(collective.allgather(mine)), return_counts=True
        )
        posted = np.flatnonzero(np.isin(qid, all_ids[n_holders > 1]))
        boards = collective.allgather(np.stack([qid[posted], numbers[posted]]))
        board_qid, board_numbers = np.concatenate(boards, axis=1)
        first = sum(board.shape[1] for board in boards[: collective.rank])
        self._my_places, self._board_size = slice(first, first + len(posted)), len(board_qid)
        wanted = np.isin(board_qid, mine)
        wanted[self._my_places] = False

        # A member's source is its place among this rank's rows, followed by the board.
        sources = np.concatenate([np.arange(len(qid)), len(qid) + np.flatnonzero(wanted)])
        member_qid = np.concatenate([qid, board_qid[wanted]])
        by_query = np.lexsort((np.concatenate([numbers, board_numbers[wanted]]), member_qid))
        self.n_rows = len(qid)
        self._host_query = np.searchsorted(mine, member_qid[by_query])
        self._host_starts = np.searchsorted(self._host_query, np.arange(len(mine) + 1))
        self._posted = device.asarray(posted)
        self.sources = device.asarray(sources[by_query])
        self.query = device.asarray(self._host_query)  # each member's, counted from 0
        self.starts = device.asarray(self._host_starts)
        self._order = device.xp.arange(len(sources))

    def gather(self, values: Array) -> Array:
        """A float64 for each of this rank's rows, as one for each member. A collective call."""
        xp, values = self.device.xp, self.device.asarray(values)
        if self._board_size:
            board = xp.zeros(self._board_size)
            board[self._my_places] = values[self._posted]
            self.collective.allreduce(board.view(np.int64))  # bits plus zeros are those bits
            values = xp.concatenate([values, board])
        return values[self.sources]

    def sort_by_score(self, scores: Array) -> Array:
        """The members of each query by falling score; ties keep the order of all rows."""
        if scores.size:
            self.device.sort_queries(scores, self.starts, self.query, self._order)
        return self._order

    def own_positions(self, order: Array) -> Array:
        """Where each of this rank's rows stands in an order of the members."""
        xp = self.device.xp
        places = xp.empty(self.n_rows + self._board_size, np.int64)
        places[self.sources[order]] = xp.arange(len(order))
        return places[: self.n_rows]

    def discounts(self, top: int | None) -> np.ndarray:
        """What a gain is worth at each place in a query. NumPy's logarithm varies with the CPU."""
        places = np.arange(np.diff(self._host_starts).max(initial=0))
        return np.where(places < (top or math.inf), _LN2 / log(places + 2.0), 0.0)

    def normalize_gains(self, gains: np.ndarray, top: int | None) -> np.ndarray:
        """Each member's gain over the DCG of its query's best order; zero where that is zero."""
        best_first = gains[np.lexsort((-gains, self._host_query))]
        places = np.arange(len(gains)) - self._host_starts[self._host_query]
        ideal = self.query_totals(best_first * self.discounts(top)[places])
        return gains / np.where(ideal > 0, ideal, 1.0)

    def query_totals(self, values: np.ndarray) -> np.ndarray:
        """For each member, the sum over its query, added one by one in the members' order."""
        return np.bincount(self._host_query, values)[self._host_query].astype(np.float64)


def exponential_gain(relevance: np.ndarray) -> np.ndarray:
    """2 ** relevance - 1, exact for whole numbers."""
    fraction, whole = np.modf(relevance)
    return np.ldexp(exp(fraction * _LN2), whole.astype(np.int32)) - 1.0
