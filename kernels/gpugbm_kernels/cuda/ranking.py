"""Ranking on a GPU: a thread takes one row, and works out all of its pairs."""

import cupy as cp

from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.ranking import (
    TRUNCATION_LEVEL,
    Lambdas,
    RankedRows,
    add_pair,
    add_size,
    damping,
    pair,
)


@kernel
def _sum_pairs(rows: RankedRows, query: Array, lambdas: Lambdas) -> None:
    row = cuda.grid(1)
    if row >= query.size:
        return
    start, stop = rows.starts[query[row]], rows.starts[query[row] + 1]
    gradient, hessian, size = 0.0, 0.0, 0.0
    for upper in range(start, min(row, start + TRUNCATION_LEVEL)):
        stake, wrong = pair(rows, start, stop, upper, row)
        gradient, hessian = add_pair(-stake, wrong, gradient, hessian)
    if row < start + TRUNCATION_LEVEL:
        for lower in range(row + 1, stop):
            stake, wrong = pair(rows, start, stop, row, lower)
            gradient, hessian = add_pair(stake, wrong, gradient, hessian)
            size = add_size(stake, wrong, size)
    lambdas.gradient[row], lambdas.hessian[row], lambdas.downward[row] = gradient, hessian, size


@kernel
def _normalise(starts: Array, query: Array, lambdas: Lambdas) -> None:
    row = cuda.grid(1)
    if row < query.size:
        factor = damping(lambdas, starts[query[row]], starts[query[row] + 1])
        lambdas.gradient[row] *= factor
        lambdas.hessian[row] *= factor


def sort_queries(scores: Array, starts: Array, query: Array, order: Array) -> None:
    by_score = cp.argsort(0.0 - scores)  # CuPy's sorts are stable; this negation leaves no -0.0
    order[...] = by_score[cp.argsort(query[by_score])]


def compute_lambdas(rows: RankedRows, query: Array, lambdas: Lambdas) -> None:
    launch(_sum_pairs, grid_for(query.size), BLOCK_DIM, rows, query, lambdas)
    launch(_normalise, grid_for(query.size), BLOCK_DIM, rows.starts, query, lambdas)
