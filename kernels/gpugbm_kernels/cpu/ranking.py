"""Ranking on the CPU: a thread takes whole queries, and works out each pair once."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.ranking import (
    TRUNCATION_LEVEL,
    Lambdas,
    RankedRows,
    add_pair,
    add_size,
    damping,
    pair,
)

_ROWS_PER_SHARE = 1 << 13


@kernel
def _sort(scores: np.ndarray, starts: np.ndarray, order: np.ndarray, first: int, end: int) -> None:
    """Shell sort, which needs no memory and gains from the last round's order."""
    for query in range(first, end):
        start, stop = starts[query], starts[query + 1]
        gap = stop - start
        while gap > 1:
            gap = max(1, gap * 4 // 13)
            for place in range(start + gap, stop):
                row = order[place]
                score, hole = scores[row], place
                while hole - gap >= start:
                    above = order[hole - gap]
                    if scores[above] > score or (scores[above] == score and above < row):
                        break
                    order[hole] = above
                    hole -= gap
                order[hole] = row


@kernel
def _sum_pairs(rows: RankedRows, lambdas: Lambdas, first: int, end: int) -> None:
    for query in range(first, end):
        start, stop = rows.starts[query], rows.starts[query + 1]
        for upper in range(start, min(stop, start + TRUNCATION_LEVEL)):
            gradient, hessian, size = lambdas.gradient[upper], lambdas.hessian[upper], 0.0
            for lower in range(upper + 1, stop):
                stake, wrong = pair(rows, start, stop, upper, lower)
                gradient, hessian = add_pair(stake, wrong, gradient, hessian)
                size = add_size(stake, wrong, size)
                lambdas.gradient[lower], lambdas.hessian[lower] = add_pair(
                    -stake, wrong, lambdas.gradient[lower], lambdas.hessian[lower]
                )
            lambdas.gradient[upper], lambdas.hessian[upper] = gradient, hessian
            lambdas.downward[upper] = size
        factor = damping(lambdas, start, stop)
        for row in range(start, stop):
            lambdas.gradient[row] *= factor
            lambdas.hessian[row] *= factor


def _map_queries(threads: Threads, work: Callable[[int, int], None], starts: np.ndarray) -> None:
    cuts = np.searchsorted(starts, np.arange(0, starts[-1], _ROWS_PER_SHARE))
    threads.map(lambda share: work(*share), pairwise([*cuts.tolist(), len(starts) - 1]))


def sort_queries(
    threads: Threads, scores: np.ndarray, starts: np.ndarray, query: np.ndarray, order: np.ndarray
) -> None:
    _map_queries(threads, lambda first, end: _sort(scores, starts, order, first, end), starts)


def compute_lambdas(
    threads: Threads, rows: RankedRows, query: np.ndarray, lambdas: Lambdas
) -> None:
    _map_queries(threads, lambda first, end: _sum_pairs(rows, lambdas, first, end), rows.starts)
