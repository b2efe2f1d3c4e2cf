"""ROC AUC and average precision, defined as in scikit-learn, ties included.

Both are areas under a curve that is traced by lowering a threshold through the predictions. The
curve has a first point, before any row, and then one for each distinct prediction, so tied rows
enter together. For four rows, sorted:

    prediction           0.9   0.8   0.8   0.1
    label                1     1     0     0
    true_positives   0   1           2     2
    false_positives  0   0           1     2

This gives a ROC AUC of 7/8, and an average precision of 5/6. With weights, the two arrays hold sums
of weights in place of counts.
"""

import math
from collections.abc import Callable

import numpy as np

from gpugbm.collective import SingleRank
from gpugbm.data.exact_sums import exact_sum, fixed_point
from gpugbm.metrics.base import EvalData, Evaluator
from gpugbm.metrics.ties import differs_from_previous, prefix_sums, tie_bounds
from gpugbm_kernels.device import Array, to_host

# Takes the true positives and the false positives, both float64 [point], and returns an area.
AreaFunction = Callable[[Array, Array], float]
# The sort's order and the curve's arrays, if few predictions tie.
SCRATCH_BYTES = 56


class OneClassError(ValueError):
    """The curve needs rows of two classes."""


def make_evaluator(area: AreaFunction, data: EvalData) -> Evaluator:
    """An evaluator of the area, or of its mean over the outputs if there are several.

    An output is then a class against the rest, or one label of many. Those for which the eval set
    has no positive or no negative row are left out of the mean.

    The order of all rows matters, so every rank gathers the whole eval set and computes the same
    value.
    """
    xp, (target, weight) = data.device.xp, data.gather_truth()
    # Each curve's output, with the labels and the one among them that is positive.
    curves = []
    for column, labels in enumerate(target):
        present = np.unique(to_host(labels)).astype(int).tolist()
        if len(present) < 2:
            continue
        if len(target) == 1 and data.info.n_classes != 2:
            curves += [(label, labels, label) for label in present]
        else:
            curves.append((column, labels, 1))
    if not curves:
        raise OneClassError(
            f"The eval set {data.name!r} has one class only; AUC and average precision need two."
        )

    def measure(predicted: Array, labels: Array, label: int) -> float:
        order = xp.argsort(0.0 - predicted)  # from the highest prediction down
        bounds = tie_bounds(xp, differs_from_previous(predicted[order]))
        positive = labels[order] == label

        def running_weight(is_counted: Array) -> Array:
            """The weight of the marked rows down to each point of the curve, summed as integers.

            Positive and negative rows each get their own fixed-point scale, since one side may
            outweigh the other by far.
            """
            counts, unit = is_counted, 1.0
            if weight is not None:
                counts, unit = fixed_point(weight[order] * is_counted, SingleRank())
            return prefix_sums(xp, counts)[bounds] * unit

        return area(running_weight(positive), running_weight(~positive))

    def evaluate(predicted: Array) -> float:
        all_rows = data.gather(predicted)
        areas = [measure(all_rows[output], labels, label) for output, labels, label in curves]
        return math.fsum(areas) / len(areas)

    return evaluate


def roc_auc(true_positives: Array, false_positives: Array) -> float:
    """The area under the ROC curve, by the trapezoidal rule."""
    widths = (false_positives[1:] - false_positives[:-1]) / false_positives[-1]
    twice_heights = (true_positives[1:] + true_positives[:-1]) / true_positives[-1]
    return exact_sum(widths * twice_heights, SingleRank()) / 2


def average_precision(true_positives: Array, false_positives: Array) -> float:
    """The sum, over the curve's points, of the rise in recall times the precision there."""
    # A tiny weight can round to zero in fixed point, so the divisor needs a floor.
    selected = (true_positives[1:] + false_positives[1:]).clip(min=np.finfo(np.float64).tiny)
    precision = true_positives[1:] / selected
    rise_in_recall = (true_positives[1:] - true_positives[:-1]) / true_positives[-1]
    return exact_sum(rise_in_recall * precision, SingleRank())
