"""Each row's gradient and hessian."""

import math

import numpy as np

from gpugbm_kernels import losses
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, device_function, grid_for, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import float32_bits, int64
from gpugbm_kernels.portable_math import exp
from gpugbm_kernels.sampling import is_row_sampled


@device_function
def _put(words: Array, row: int, pair: tuple[float, float], weight: Array) -> None:
    """Both float32 in one store, as two would each ask for every sector."""
    gradient, hessian = losses.weighted(pair, weight, row)
    low, high = float32_bits(np.float32(gradient)), float32_bits(np.float32(hessian))
    words[row, 0] = int64(high) << 32 | int64(low) & 0xFFFFFFFF


@kernel
def _derive(
    loss: int, parameter: float, target: Array, weight: Array, scores: Array, gradients: Array
) -> None:
    row = cuda.grid(1)
    if row < scores.shape[1]:
        for output in range(len(scores)):
            pair = losses.derivatives(loss, parameter, target[output, row], scores[output, row])
            _put(gradients[output], row, pair, weight)


@kernel
def _softmax(labels: Array, weight: Array, scores: Array, gradients: Array) -> None:
    row = cuda.grid(1)
    if row >= len(labels):
        return
    top, total = -math.inf, 0.0
    for output in range(len(scores)):
        top = max(top, scores[output, row])
    for output in range(len(scores)):
        total += exp(scores[output, row] - top)
    for output in range(len(scores)):
        probability = exp(scores[output, row] - top) / total
        pair = losses.softmax_derivatives(labels[row] == output, probability)
        _put(gradients[output], row, pair, weight)


def compute_gradients(
    loss: int, parameter: float, target: Array, weight: Array, scores: Array, gradients: Array
) -> None:
    blocks, words = grid_for(scores.shape[1]), gradients.view(np.int64)
    if loss == losses.Loss.SOFTMAX:
        launch(_softmax, blocks, BLOCK_DIM, target[0], weight, scores, words)
    else:
        launch(_derive, blocks, BLOCK_DIM, int(loss), parameter, target, weight, scores, words)


@kernel
def _store(gradient: Array, hessian: Array, weight: Array, gradients: Array) -> None:
    row = cuda.grid(1)
    if row < gradients.shape[1]:
        for output in range(len(gradients)):
            _put(gradients[output], row, (gradient[output, row], hessian[output, row]), weight)


def store_gradients(gradient: Array, hessian: Array, weight: Array, gradients: Array) -> None:
    launch(
        _store,
        grid_for(gradients.shape[1]),
        BLOCK_DIM,
        gradient,
        hessian,
        weight,
        gradients.view(np.int64),
    )


@kernel
def _sample(gradients: Array, row_numbers: Array, seed: int, share: float) -> None:
    row = cuda.grid(1)
    if row < len(row_numbers) and not is_row_sampled(seed, row_numbers[row], share):
        for output in range(len(gradients)):
            gradients[output, row, 0] *= 0.0
            gradients[output, row, 1] *= 0.0


def sample_rows(gradients: Array, row_numbers: Array, seed: int, share: float) -> None:
    launch(_sample, grid_for(len(row_numbers)), BLOCK_DIM, gradients, row_numbers, seed, share)
