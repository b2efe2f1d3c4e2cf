"""Ranking on a GPU: a thread takes one row, and works out all of its pairs."""

import cupy as cp

from gpugbm_kernels.cuda.jit import BLOCK, blocks_for, cuda, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.ranking import TOP, Pulls, Ranked, add_pair, add_size, damping, pair


@kernel
def _pull(rows: Ranked, query: Array, pulls: Pulls) -> None:
    row = cuda.grid(1)
    if row >= query.size:
        return
    start, stop = rows.starts[query[row]], rows.starts[query[row] + 1]
    gradient, hessian, size = 0.0, 0.0, 0.0
    for upper in range(start, min(row, start + TOP)):
        stake, wrong = pair(rows, start, stop, upper, row)
        gradient, hessian = add_pair(-stake, wrong, gradient, hessian)
    if row < start + TOP:
        for lower in range(row + 1, stop):
            stake, wrong = pair(rows, start, stop, row, lower)
            gradient, hessian = add_pair(stake, wrong, gradient, hessian)
            size = add_size(stake, wrong, size)
    pulls.gradient[row], pulls.hessian[row], pulls.downward[row] = gradient, hessian, size


@kernel
def _damp(starts: Array, query: Array, pulls: Pulls) -> None:
    row = cuda.grid(1)
    if row < query.size:
        factor = damping(pulls, starts[query[row]], starts[query[row] + 1])
        pulls.gradient[row] *= factor
        pulls.hessian[row] *= factor


def sort_queries(scores: Array, starts: Array, query: Array, order: Array) -> None:
    by_score = cp.argsort(0.0 - scores)  # CuPy's sorts are stable; this negation leaves no -0.0
    order[...] = by_score[cp.argsort(query[by_score])]


def pull_pairs(rows: Ranked, query: Array, pulls: Pulls) -> None:
    launch(_pull, blocks_for(query.size), BLOCK, rows, query, pulls)
    launch(_damp, blocks_for(query.size), BLOCK, rows.starts, query, pulls)
