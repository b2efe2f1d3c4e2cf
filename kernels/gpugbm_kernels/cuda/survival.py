"""The loss of censored times and its derivatives, on a GPU. See `survival`, and `Device`."""

import cupy as cp

from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, grid_for, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.survival import aft_terms


@kernel
def _write_terms(
    distribution: int, scale: float, bounds: Array, scores: Array, terms: Array
) -> None:
    row = cuda.grid(1)
    if row < len(scores):
        found = aft_terms(distribution, scale, bounds[0, row], bounds[1, row], scores[row])
        terms[0, row], terms[1, row], terms[2, row] = found


def compute_aft_terms(distribution: int, scale: float, bounds: Array, scores: Array) -> Array:
    terms, grid = cp.empty((3, len(scores))), grid_for(len(scores))
    launch(_write_terms, grid, BLOCK_DIM, distribution, scale, bounds, scores, terms)
    return terms
