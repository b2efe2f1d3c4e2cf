"""The loss of censored times and its derivatives, on the CPU. See `survival`, and `Device`."""

import numpy as np

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.survival import aft_terms

_LEAST_ROWS = 1 << 11  # Fewer take less time than waking a thread does.


@kernel
def _write_terms(
    distribution: int,
    scale: float,
    bounds: np.ndarray,
    scores: np.ndarray,
    terms: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for row in range(np.uint64(start), np.uint64(stop)):
        found = aft_terms(distribution, scale, bounds[0, row], bounds[1, row], scores[row])
        terms[0, row], terms[1, row], terms[2, row] = found


def compute_aft_terms(
    threads: Threads, distribution: int, scale: float, bounds: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    terms = np.empty((3, len(scores)))

    def write(start: int, stop: int) -> None:
        _write_terms(distribution, scale, bounds, scores, terms, start, stop)

    threads.map_ranges(write, len(scores), _LEAST_ROWS)
    return terms
