"""LambdaMART on a GPU (see `ranking`): a warp takes one query, and a lane all pairs of a row.

Each pair is thus worked out twice, but the sums need no atomics and have a fixed order. The lanes
go through the other rows together, so that one load serves them all.
"""

import cupy as cp
import numpy as np

from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, device_function, grid_for, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.ranking import (
    TRUNCATION_LEVEL,
    Lambdas,
    RankedRows,
    add_magnitude,
    add_pair,
    normalising_factor,
    weigh_pair,
)
from gpugbm_kernels.warp import WARP_SIZE

# Counting takes quadratic time. Up to this many rows in a query, it is less work than two sorts.
_MOST_COUNTED_ROWS = 2048
# `weigh_pair` reads four rows of a query, which a lane holds in registers as a query of their own.
_FIRST, _OWN, _OTHER, _LAST, _N_HELD = range(5)


@device_function
def _hold(rows: RankedRows, start: int, row: int, held: RankedRows, place: int) -> None:
    at = np.uint64(row)
    held.scores[place], held.exp_scores[place] = rows.scores[at], rows.exp_scores[at]
    held.gains[place], held.discounts[place] = (
        rows.gains[at],
        rows.discounts[np.uint64(row - start)],
    )


@device_function
def _sum_pairs(rows: RankedRows, start: int, stop: int, row: int, lambdas: Lambdas) -> None:
    """Write a row's `lambdas`: first the pairs with rows above it, then those below."""
    fields = cuda.local.array((4, _N_HELD), np.float64)
    held = RankedRows(rows.starts, fields[0], fields[1], fields[2], fields[3])
    _hold(rows, start, start, held, _FIRST)
    _hold(rows, start, row, held, _OWN)
    _hold(rows, start, stop - 1, held, _LAST)
    gradient, hessian, magnitude = 0.0, 0.0, 0.0
    top_stop = min(stop, start + TRUNCATION_LEVEL)
    for other in range(start, stop if row < top_stop else top_stop):
        _hold(rows, start, other, held, _OTHER)
        if other < row:
            delta, p_wrong = weigh_pair(held, _FIRST, _N_HELD, _OTHER, _OWN)
            gradient, hessian = add_pair(-delta, p_wrong, gradient, hessian)
        elif other > row:
            delta, p_wrong = weigh_pair(held, _FIRST, _N_HELD, _OWN, _OTHER)
            gradient, hessian = add_pair(delta, p_wrong, gradient, hessian)
            magnitude = add_magnitude(delta, p_wrong, magnitude)
    lambdas.gradient[row], lambdas.hessian[row] = gradient, hessian
    lambdas.magnitude[row] = magnitude


@kernel
def _write_lambdas(rows: RankedRows, lambdas: Lambdas) -> None:
    query = cuda.grid(1) >> 5
    if query + 1 >= len(rows.starts):
        return
    start, stop = rows.starts[query], rows.starts[query + 1]
    for row in range(start + cuda.laneid, stop, WARP_SIZE):
        _sum_pairs(rows, start, stop, row, lambdas)
    cuda.syncwarp()
    factor = normalising_factor(lambdas, start, stop)
    for row in range(start + cuda.laneid, stop, WARP_SIZE):
        lambdas.gradient[row] *= factor
        lambdas.hessian[row] *= factor


@kernel
def _sort_by_counting(scores: Array, starts: Array, query: Array, order: Array) -> None:
    """A thread puts its row into `order`, after as many as come before it in its query."""
    row = cuda.grid(1)
    if row >= len(query):
        return
    start, stop, score = starts[query[row]], starts[query[row] + 1], scores[row]
    other = place = start
    while other < stop:  # Numba would make far more instructions of a `range`.
        other_score = scores[np.uint64(other)]
        place += other_score >= score if other < row else other_score > score
        other += 1
    order[place] = row


def sort_queries(scores: Array, starts: Array, query: Array, order: Array) -> None:
    """If a query is long, sort all rows by falling score, and then by query, stably."""
    if cp.diff(starts).max() <= _MOST_COUNTED_ROWS:
        launch(_sort_by_counting, grid_for(len(query)), BLOCK_DIM, scores, starts, query, order)
        return
    by_score = cp.argsort(0.0 - scores)  # unlike -scores, this gives no -0.0 to sort apart from 0.0
    order[...] = by_score[cp.argsort(query[by_score])]


def compute_lambdas(rows: RankedRows, query: Array, lambdas: Lambdas) -> None:
    """A thread block is one warp, so that a long query holds up no others."""
    launch(_write_lambdas, max(1, len(rows.starts) - 1), WARP_SIZE, rows, lambdas)
