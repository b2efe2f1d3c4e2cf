"""LambdaMART on the CPU (see `ranking`): a thread takes whole queries, and each pair once."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.ranking import (
    TRUNCATION_LEVEL,
    Lambdas,
    RankedRows,
    add_magnitude,
    add_pair,
    normalising_factor,
    weigh_pair,
)

_ROWS_PER_TASK = 1 << 13


@kernel
def _sort(scores: np.ndarray, starts: np.ndarray, order: np.ndarray, first: int, end: int) -> None:
    """Sort `order` within the queries `first` to `end`, as `Device.sort_queries` describes.

    Shell sort needs no memory, and is quick on the last round's order, which is nearly right.
    """
    for query in range(first, end):
        start, stop = starts[query], starts[query + 1]
        gap = stop - start
        while gap > 1:
            gap = max(1, gap * 4 // 13)
            for position in range(start + gap, stop):
                row = order[position]
                score, hole = scores[row], position
                while hole - gap >= start:
                    above = order[hole - gap]
                    if scores[above] > score or (scores[above] == score and above < row):
                        break
                    order[hole] = above
                    hole -= gap
                order[hole] = row


@kernel
def _sum_pairs(rows: RankedRows, lambdas: Lambdas, first: int, end: int) -> None:
    """Add each pair of the queries `first` to `end` to both of its rows, and then normalise."""
    for query in range(first, end):
        start, stop = rows.starts[query], rows.starts[query + 1]
        for upper in range(start, min(stop, start + TRUNCATION_LEVEL)):
            gradient, hessian, magnitude = lambdas.gradient[upper], lambdas.hessian[upper], 0.0
            for lower in range(upper + 1, stop):
                delta, p_wrong = weigh_pair(rows, start, stop, upper, lower)
                gradient, hessian = add_pair(delta, p_wrong, gradient, hessian)
                magnitude = add_magnitude(delta, p_wrong, magnitude)
                lambdas.gradient[lower], lambdas.hessian[lower] = add_pair(
                    -delta, p_wrong, lambdas.gradient[lower], lambdas.hessian[lower]
                )
            lambdas.gradient[upper], lambdas.hessian[upper] = gradient, hessian
            lambdas.magnitude[upper] = magnitude
        factor = normalising_factor(lambdas, start, stop)
        for row in range(start, stop):
            lambdas.gradient[row] *= factor
            lambdas.hessian[row] *= factor


def _map_queries(threads: Threads, work: Callable[[int, int], None], starts: np.ndarray) -> None:
    """Call `work(first, end)` on ranges of queries that have about `_ROWS_PER_TASK` rows."""
    firsts = np.searchsorted(starts, np.arange(0, starts[-1], _ROWS_PER_TASK))
    threads.map(lambda share: work(*share), pairwise([*firsts.tolist(), len(starts) - 1]))


def sort_queries(
    threads: Threads, scores: np.ndarray, starts: np.ndarray, query: np.ndarray, order: np.ndarray
) -> None:
    _map_queries(threads, lambda first, end: _sort(scores, starts, order, first, end), starts)


def compute_lambdas(
    threads: Threads, rows: RankedRows, query: np.ndarray, lambdas: Lambdas
) -> None:
    _map_queries(threads, lambda first, end: _sum_pairs(rows, lambdas, first, end), rows.starts)
