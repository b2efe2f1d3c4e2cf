"""The log loss: logistic for two classes, for each of several labels and for shares, and softmax
for more classes.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.exact_sums import exact_sum
from gpugbm.data.meta_info import MetaInfo
from gpugbm.objectives.base import ComputeGradients, Objective
from gpugbm.objectives.links import LOGIT, MULTINOMIAL_LOGIT, safe_log
from gpugbm.params import Task
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.gradients import bernoulli_variance
from gpugbm_kernels.intrinsics import inlined
from gpugbm_kernels.portable_math import sigmoid

_EPSILON = float(np.finfo(np.float64).eps)
# The search for intercepts stops at either of these, and the trees make up for what is left.
_MOST_PASSES, _TOLERANCE = 50, 1e-4


class _LogLoss(Objective):
    """A classifier's targets are the classes' codes: 0, 1, 2 and so on."""

    name = "log_loss"
    task: Task = "classification"

    def gradient_factors(self, info: MetaInfo, collective: Collective) -> dict[str, float]:
        return {}


class _LogisticLoss(_LogLoss):
    """An output for each column of y: the log odds of a one."""

    link = LOGIT

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        by_target = self._totals_by_target(info, device, collective)
        return np.concatenate([np.diff(_log_shares(totals)) for totals in by_target])

    def intercepts(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        xp, found = device.xp, []
        by_target = self._totals_by_target(info, device, collective)
        for margin, totals in zip(device.asarray(info.base_margin), by_target, strict=True):
            # This is a softmax in which the first class's raw score is zero.
            margins = xp.stack([xp.zeros_like(margin), margin])
            found.append(np.diff(_softmax_intercepts(margins, totals, info, device, collective)))
        return np.concatenate(found)

    def _totals_by_target(
        self, info: MetaInfo, device: Device, collective: Collective
    ) -> Iterator[np.ndarray]:
        """As `_weigh_outcomes`, for each target. An outcome that never occurs gets half a row.

        Its log odds would be infinite, and a fold without a rare label would spoil the folds' mean.
        """
        for target in info.target:
            totals = self._weigh_outcomes(replace(info, target=target[None]), device, collective)
            half_a_row = totals.max() / (2 * info.n_global_rows)
            yield totals if totals.all() else np.maximum(totals, half_a_row)

    def _weigh_outcomes(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        """The total weight of one target's zeros, and that of its ones, in any unit."""
        raise NotImplementedError

    @staticmethod
    @inlined
    def derivatives(setting: float, target: float, score: float) -> tuple[float, float]:
        probability = sigmoid(score)
        return probability - target, bernoulli_variance(probability)


class BinaryLogLoss(_LogisticLoss):
    """For two classes, of which the second is the one; or for several labels, each 0 or 1."""

    xgboost_objective = "binary:logistic"

    @classmethod
    def supports(cls, n_classes: int | None) -> bool:
        return n_classes in (2, None)

    def _weigh_outcomes(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return info.class_totals(device, collective)

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        return _negative_log(abs(predicted - (1.0 - target)), device)


class CrossEntropyLoss(_LogisticLoss):
    """For shares and soft labels. A target of 0.3 counts as 0.3 of a one and 0.7 of a zero."""

    name = "cross_entropy"
    task = "regression"
    xgboost_objective = "reg:logistic"

    def check_target(self, target: Array) -> None:
        if target.size and not 0 <= float(target.min()) <= float(target.max()) <= 1:
            raise ValueError(
                "The cross_entropy objective needs targets from 0 to 1; y holds values from "
                f"{float(target.min())} to {float(target.max())}."
            )

    def _weigh_outcomes(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        both = device.xp.concatenate([1.0 - info.target, info.target])
        return replace(info, target=both).target_means(collective)

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        of_ones = target * _negative_log(predicted, device)
        return of_ones + (1.0 - target) * _negative_log(1.0 - predicted, device)


class MulticlassLogLoss(_LogLoss):
    """An output for each class."""

    link = MULTINOMIAL_LOGIT
    xgboost_objective = "multi:softprob"

    @classmethod
    def supports(cls, n_classes: int | None) -> bool:
        return not BinaryLogLoss.supports(n_classes)

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return _log_shares(info.class_totals(device, collective))

    def intercepts(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        margins, totals = device.asarray(info.base_margin), info.class_totals(device, collective)
        return _softmax_intercepts(margins, totals, info, device, collective)

    def gradient_function(
        self, info: MetaInfo, device: Device, collective: Collective
    ) -> ComputeGradients:
        """A row's gradients depend on all of its scores, so they have a kernel of their own."""
        return partial(
            device.compute_softmax_gradients, info.target[0], info.weight_or_empty(device)
        )

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        of_label = predicted[target.astype(np.intp), device.xp.arange(target.size)]
        return _negative_log(of_label, device)


def _negative_log(probability: Array, device: Device) -> Array:
    xp = device.xp
    return -device.log(xp.minimum(xp.maximum(probability, _EPSILON), 1.0 - _EPSILON))


def _log_shares(totals: np.ndarray) -> np.ndarray:
    """The log of each class's weight, relative to the heaviest class's."""
    return safe_log(totals / totals.max())


def _softmax_intercepts(
    margins: Array, totals: np.ndarray, info: MetaInfo, device: Device, collective: Collective
) -> np.ndarray:
    """The shift of each class's margins under which it is predicted as often as `totals` says.

    This is iterative scaling: each pass shifts a class by the log of its observed over its expected
    weight. It never overshoots, and one pass is exact if all rows have the same margins.
    """
    weight = device.xp.ones(info.n_rows) if info.weight is None else info.weight
    heaviest, observed = totals.argmax(), _log_shares(totals)
    shifts = np.zeros(len(margins))
    for _ in range(_MOST_PASSES):
        by_class = MULTINOMIAL_LOGIT.inverse(margins + device.asarray(shifts[:, None]), device)
        expected = safe_log(np.array([exact_sum(one * weight, collective) for one in by_class]))
        changes = observed - (expected - expected[heaviest])
        shifts += changes
        if abs(changes).max() < _TOLERANCE:
            break
    return shifts
