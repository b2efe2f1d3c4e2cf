"""Computes, stores and samples each row's gradient and hessian, on the GPU.

Every kernel here writes `gradients`, float32 [output, row, 2]. A thread takes one row, with all
of its outputs, so that a warp's accesses are consecutive.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from gpugbm_kernels.caching import name_after
from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, device_function, grid_for, kernel, launch
from gpugbm_kernels.device import Array
from gpugbm_kernels.gradients import Derivatives, softmax_derivatives, weighted
from gpugbm_kernels.intrinsics import float32_bits, int64
from gpugbm_kernels.portable_math import exp
from gpugbm_kernels.sampling import is_row_sampled


@device_function
def _put(words: Array, row: int, pair: tuple[float, float], weight: Array) -> None:
    """Store a weighted pair in `words`, which is float32 [row, 2] viewed as int64 [row, 1].

    With two 32-bit stores, a warp would request each memory sector twice.
    """
    gradient, hessian = weighted(pair, weight, row)
    low, high = float32_bits(np.float32(gradient)), float32_bits(np.float32(hessian))
    words[row, 0] = int64(high) << 32 | int64(low) & 0xFFFFFFFF


@cache
def kernel_for(derivatives: Derivatives) -> Any:
    """The kernel of one loss, with its `derivatives` inlined."""

    def derive(setting: float, target: Array, weight: Array, scores: Array, words: Array) -> None:
        row = cuda.grid(1)
        if row < scores.shape[1]:
            for output in range(len(scores)):
                pair = derivatives(setting, target[output, row], scores[output, row])
                _put(words[output], row, pair, weight)

    return kernel(name_after(derive, derivatives))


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
        pair = softmax_derivatives(labels[row] == output, probability)
        _put(gradients[output], row, pair, weight)


def compute_gradients(
    derivatives: Derivatives,
    setting: float,
    target: Array,
    weight: Array,
    scores: Array,
    gradients: Array,
) -> None:
    grid, words = grid_for(scores.shape[1]), gradients.view(np.int64)
    launch(kernel_for(derivatives), grid, BLOCK_DIM, setting, target, weight, scores, words)


def compute_softmax_gradients(
    labels: Array, weight: Array, scores: Array, gradients: Array
) -> None:
    grid, words = grid_for(len(labels)), gradients.view(np.int64)
    launch(_softmax, grid, BLOCK_DIM, labels, weight, scores, words)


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
