"""Each row's gradient and hessian."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpugbm_kernels import losses
from gpugbm_kernels.cpu.intrinsics import pointer
from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.portable_math import exp
from gpugbm_kernels.sampling import is_row_sampled

_LEAST_VALUES = 1 << 16  # fewer take less time than waking a thread
_TILE = 512  # rows of all classes, which stay in the cache between softmax's passes


@inlined
def _put(pairs: np.ndarray, row: int, pair: tuple[float, float], weight: np.ndarray) -> None:
    """Through a pointer, as only a stride that is known to be 2 lets the loop be vectorised."""
    floats, at = pointer(pairs), 2 * int64(row)
    floats[at], floats[at + 1] = losses.weighted(pair, weight, row)


@cache
def _kernel_for(loss: int) -> Callable[..., None]:
    """With the loss a constant, the loop has no branches and is vectorised."""

    def derive(
        parameter: float,
        target: np.ndarray,
        weight: np.ndarray,
        scores: np.ndarray,
        pairs: np.ndarray,
    ) -> None:
        for row in range(np.uint64(len(scores))):
            _put(pairs, row, losses.derivatives(loss, parameter, target[row], scores[row]), weight)

    # Cached code is linked by name, so two losses must not share one.
    derive.__qualname__ = f"_derive_{loss}"
    return kernel(derive)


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
                pair = losses.softmax_derivatives(tile_labels[row] == output, out[row] / total[row])
                _put(pairs, row, pair, tile_weight)


def compute_gradients(
    threads: Threads,
    loss: int,
    parameter: float,
    target: np.ndarray,
    weight: np.ndarray,
    scores: np.ndarray,
    gradients: np.ndarray,
) -> None:
    n_outputs, n_rows = scores.shape

    def compute(start: int, stop: int) -> None:
        if loss == losses.Loss.SOFTMAX:
            scratch = np.empty((n_outputs + 2, _TILE))
            _softmax(target[0], weight, scores, gradients, scratch, start, stop)
            return
        rows = slice(start, stop)
        for output in range(n_outputs):
            at = output, rows
            _kernel_for(int(loss))(parameter, target[at], weight[rows], scores[at], gradients[at])

    threads.map_ranges(compute, n_rows, max(1, _LEAST_VALUES // n_outputs))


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
