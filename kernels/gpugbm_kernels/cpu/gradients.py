"""Computes, stores and samples each row's gradient and hessian, on the CPU.

Every kernel here writes `gradients`, float32 [output, row, 2]. Each thread takes a range of rows.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpugbm_kernels.caching import name_after
from gpugbm_kernels.cpu.intrinsics import pointer
from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.gradients import Derivatives, softmax_derivatives, weighted
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.portable_math import exp
from gpugbm_kernels.sampling import is_row_sampled

_LEAST_VALUES = 1 << 16  # Fewer gradients than this take less time than waking a thread does.
_TILE = 512  # So many rows of all classes stay in the cache between the passes of softmax.


@inlined
def _put(pairs: np.ndarray, row: int, pair: tuple[float, float], weight: np.ndarray) -> None:
    """Store a weighted pair in float32 [row, 2].

    It goes through a pointer, since LLVM vectorises the loop only if it knows that the stride is 2.
    """
    floats, at = pointer(pairs), 2 * int64(row)
    floats[at], floats[at + 1] = weighted(pair, weight, row)


@cache
def _kernel_for(derivatives: Derivatives) -> Callable[..., None]:
    """A kernel for one output's rows. With `derivatives` inlined, its loop is vectorised."""

    def derive(
        setting: float,
        target: np.ndarray,
        weight: np.ndarray,
        scores: np.ndarray,
        pairs: np.ndarray,
    ) -> None:
        for row in range(np.uint64(len(scores))):
            _put(pairs, row, derivatives(setting, target[row], scores[row]), weight)

    return kernel(name_after(derive, derivatives))


@kernel
def _softmax(
    labels: np.ndarray,
    weight: np.ndarray,
    scores: np.ndarray,
    gradients: np.ndarray,
    scratch: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Take the rows from `start` to `stop` a tile at a time, in three passes that each vectorise.

    `scratch` is this thread's float64 [2 + class, _TILE]: each row's highest score, the sum of its
    odds, and then its odds for each class.
    """
    top, total, odds = scratch[0], scratch[1], scratch[2:]
    for first in range(start, stop, _TILE):
        size = np.uint64(min(_TILE, stop - first))
        for row in range(size):
            top[row], total[row] = -np.inf, 0.0
        for output in range(len(scores)):
            line = scores[output][first:]
            for row in range(size):
                top[row] = max(top[row], line[row])
        for output in range(len(scores)):
            line, out = scores[output][first:], odds[output]
            for row in range(size):
                out[row] = exp(line[row] - top[row])
                total[row] += out[row]
        tile_labels, tile_weight = labels[first:], weight[first:]
        for output in range(len(scores)):
            pairs, out = gradients[output][first:], odds[output]
            for row in range(size):
                pair = softmax_derivatives(tile_labels[row] == output, out[row] / total[row])
                _put(pairs, row, pair, tile_weight)


def compute_gradients(
    threads: Threads,
    derivatives: Derivatives,
    setting: float,
    target: np.ndarray,
    weight: np.ndarray,
    scores: np.ndarray,
    gradients: np.ndarray,
) -> None:
    derive, (n_outputs, n_rows) = _kernel_for(derivatives), scores.shape

    def compute(start: int, stop: int) -> None:
        for output in range(n_outputs):
            at = output, slice(start, stop)
            derive(setting, target[at], weight[start:stop], scores[at], gradients[at])

    threads.map_ranges(compute, n_rows, max(1, _LEAST_VALUES // n_outputs))


def compute_softmax_gradients(
    threads: Threads,
    labels: np.ndarray,
    weight: np.ndarray,
    scores: np.ndarray,
    gradients: np.ndarray,
) -> None:
    n_classes, n_rows = scores.shape

    def compute(start: int, stop: int) -> None:
        scratch = np.empty((n_classes + 2, _TILE))
        _softmax(labels, weight, scores, gradients, scratch, start, stop)

    threads.map_ranges(compute, n_rows, max(1, _LEAST_VALUES // n_classes))


@kernel
def _store(
    gradient: np.ndarray, hessian: np.ndarray, weight: np.ndarray, pairs: np.ndarray
) -> None:
    for row in range(np.uint64(len(pairs))):
        _put(pairs, row, (gradient[row], hessian[row]), weight)


def store_gradients(
    threads: Threads,
    gradient: np.ndarray,
    hessian: np.ndarray,
    weight: np.ndarray,
    gradients: np.ndarray,
) -> None:
    def store(start: int, stop: int) -> None:
        for output in range(len(gradients)):
            at = output, slice(start, stop)
            _store(gradient[at], hessian[at], weight[start:stop], gradients[at])

    threads.map_ranges(store, gradients.shape[1], _LEAST_VALUES)


@kernel
def _sample(pairs: np.ndarray, row_numbers: np.ndarray, seed: int, share: float) -> None:
    for row in range(np.uint64(len(pairs))):
        kept = np.float32(is_row_sampled(seed, row_numbers[row], share))
        pairs[row, 0] *= kept
        pairs[row, 1] *= kept


def sample_rows(
    threads: Threads, gradients: np.ndarray, row_numbers: np.ndarray, seed: int, share: float
) -> None:
    def sample(start: int, stop: int) -> None:
        for pairs in gradients:
            _sample(pairs[start:stop], row_numbers[start:stop], seed, share)

    threads.map_ranges(sample, len(row_numbers), _LEAST_VALUES)
