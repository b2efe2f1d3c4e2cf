"""ROC AUC and average precision, defined as in scikit-learn, ties included."""

import math
from collections.abc import Callable

import numpy as np

from gpugbm.collective import SingleRank
from gpugbm.data.exact_sums import exact_sum, fixed_point
from gpugbm.metrics.base import EvalData, Evaluator
from gpugbm.metrics.ties import differs_from_previous, prefix_sums, tie_bounds
from gpugbm_kernels.device import Array, to_host

# Of the total weights of the positive and of the negative rows down to each distinct score, from 0.
Area = Callable[[Array, Array], float]


def area_under(area: Area, data: EvalData) -> Evaluator:
    """Every rank holds the whole eval set. Several classes average each one's against the rest."""
    xp, ((labels,), weight) = data.device.xp, data.gather_truth()
    present = np.unique(to_host(labels)).astype(int).tolist()
    if len(present) < 2:
        raise ValueError(
            f"The eval set {data.name!r} has one class only; AUC and average precision need two."
        )

    def against_rest(label: int, scores: Array) -> float:
        order = xp.argsort(0.0 - scores)
        ends = tie_bounds(xp, differs_from_previous(scores[order]))
        positive = labels[order] == label

        def running_weight(side: Array) -> Array:
            """Each side has its own fixed point, as one may outweigh the other by far."""
            counts, unit = (
                (side, 1.0) if weight is None else fixed_point(weight[order] * side, SingleRank())
            )
            return prefix_sums(xp, counts)[ends] * unit

        return area(running_weight(positive), running_weight(~positive))

    def evaluate(predicted: Array) -> float:
        whole = data.gather(predicted)
        if len(whole) == 1:
            return against_rest(1, whole[0])
        return math.fsum(against_rest(label, whole[label]) for label in present) / len(present)

    return evaluate


def roc_curve(hits: Array, misses: Array) -> float:
    trapezoids = (misses[1:] - misses[:-1]) / misses[-1] * ((hits[1:] + hits[:-1]) / hits[-1])
    return exact_sum(trapezoids, SingleRank()) / 2


def precision_curve(hits: Array, misses: Array) -> float:
    precision = hits[1:] / (hits[1:] + misses[1:]).clip(min=np.finfo(np.float64).tiny)
    return exact_sum((hits[1:] - hits[:-1]) / hits[-1] * precision, SingleRank())
