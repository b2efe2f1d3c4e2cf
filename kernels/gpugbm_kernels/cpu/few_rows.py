"""Predicts one row, or a few, in a single call. Each further call would cost as much as the walks.

A row goes down several trees in lockstep, where in `walk.py` several rows go down one tree.
"""

import numpy as np
from numba import uint64

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.cpu.walk import LANES, new_lanes
from gpugbm_kernels.intrinsics import inlined
from gpugbm_kernels.portable_math import exp, sigmoid
from gpugbm_kernels.predict import Nodes, SparseRows, column_of, numeric_step, step

IDENTITY, EXP, SIGMOID, SOFTMAX = range(4)


@inlined
def _invert_link(link: int, scores: np.ndarray) -> None:
    """Turn one row's raw scores into predictions, with the bits that gpugbm's links give."""
    highest, total = scores[0], 0.0
    for output in range(len(scores)):
        highest = max(highest, scores[output])
    for output in range(len(scores)):
        if link == SIGMOID:
            scores[output] = sigmoid(scores[output])
        else:
            scores[output] = exp(scores[output] - (highest if link == SOFTMAX else 0.0))
            total += scores[output]
    if link == SOFTMAX:
        for output in range(len(scores)):
            scores[output] /= total


@kernel
def predict_rows(
    nodes: Nodes,
    roots: np.ndarray,
    base_score: np.ndarray,
    link: int,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the predictions for dense rows to `out`, float64 [row, output].

    It takes no `Forest`, as Numba's cost for a call grows with the number of arrays.
    """
    lanes = new_lanes(uint64(0))
    for row in range(len(rows)):
        scores = out[row]
        for output in range(len(scores)):
            scores[output] = base_score[output]
        output = 0
        for first in range(0, len(roots), LANES):
            n_lanes = min(LANES, len(roots) - first)
            for lane in range(n_lanes):
                lanes[lane] = roots[first + lane]
            has_moved = True
            while has_moved:
                has_moved = False
                for lane in range(n_lanes):
                    node = lanes[lane]
                    value = rows[row, column_of(nodes, node)]
                    if len(nodes.category_sets) > 1:
                        lanes[lane] = step(nodes, node, value)
                    else:
                        lanes[lane] = numeric_step(nodes, node, value)
                    has_moved |= lanes[lane] != node
            for lane in range(n_lanes):
                scores[output] += nodes.values[lanes[lane]]
                output = output + 1 if output + 1 < len(scores) else 0
        if link != IDENTITY:
            _invert_link(link, scores)


@kernel
def check_and_scatter(
    rows: SparseRows, n_columns: int, compact_index: np.ndarray, out: np.ndarray
) -> bool:
    """Copy unchecked sparse rows, in any order, into a zeroed `out`: [row, compact index].

    It returns False if the matrix is malformed, or has two entries for a cell that a tree reads.
    """
    indptr, indices, values = rows
    if indptr[0] != 0:
        return False
    for row in range(len(out)):
        if not indptr[row] <= indptr[row + 1] <= len(indices):
            return False
        for entry in range(indptr[row], indptr[row + 1]):
            column = indices[entry]
            if not 0 <= column < n_columns:
                return False
            if column < len(compact_index) and compact_index[column]:
                if out[row, compact_index[column]] != 0:
                    return False
                out[row, compact_index[column]] = values[entry]
    return True
