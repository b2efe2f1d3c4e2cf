"""LambdaMART on a GPU (see `ranking`): a thread takes one row, and all of its pairs.

Each pair is thus worked out twice, but the sums need no atomics and have a fixed order.
"""

import cupy as cp

from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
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


@kernel
def _sum_pairs(rows: RankedRows, query: Array, lambdas: Lambdas) -> None:
    """A thread writes its row's `lambdas`: first the pairs with rows above it, then those below."""
    row = cuda.grid(1)
    if row >= query.size:
        return
    start, stop = rows.starts[query[row]], rows.starts[query[row] + 1]
    gradient, hessian, magnitude = 0.0, 0.0, 0.0
    for upper in range(start, min(row, start + TRUNCATION_LEVEL)):
        delta, p_wrong = weigh_pair(rows, start, stop, upper, row)
        gradient, hessian = add_pair(-delta, p_wrong, gradient, hessian)
    if row < start + TRUNCATION_LEVEL:
        for lower in range(row + 1, stop):
            delta, p_wrong = weigh_pair(rows, start, stop, row, lower)
            gradient, hessian = add_pair(delta, p_wrong, gradient, hessian)
            magnitude = add_magnitude(delta, p_wrong, magnitude)
    lambdas.gradient[row], lambdas.hessian[row] = gradient, hessian
    lambdas.magnitude[row] = magnitude


@kernel
def _normalise(starts: Array, query: Array, lambdas: Lambdas) -> None:
    """A thread scales its row. This is a second kernel, as it needs all the query's magnitudes."""
    row = cuda.grid(1)
    if row < query.size:
        factor = normalising_factor(lambdas, starts[query[row]], starts[query[row] + 1])
        lambdas.gradient[row] *= factor
        lambdas.hessian[row] *= factor


def sort_queries(scores: Array, starts: Array, query: Array, order: Array) -> None:
    """Sort all rows by falling score, and then by query. CuPy's sorts are stable."""
    by_score = cp.argsort(0.0 - scores)  # unlike -scores, this gives no -0.0 to sort apart from 0.0
    order[...] = by_score[cp.argsort(query[by_score])]


def compute_lambdas(rows: RankedRows, query: Array, lambdas: Lambdas) -> None:
    launch(_sum_pairs, grid_for(query.size), BLOCK_DIM, rows, query, lambdas)
    launch(_normalise, grid_for(query.size), BLOCK_DIM, rows.starts, query, lambdas)
