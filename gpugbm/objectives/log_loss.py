"""The log loss of a classifier: logistic for two classes, and softmax for more."""

from functools import partial

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.exact_sums import exact_sum
from gpugbm.data.meta_info import MetaInfo
from gpugbm.objectives.base import ComputeGradients, Objective
from gpugbm.objectives.links import LOGIT, MULTINOMIAL_LOGIT, safe_log
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.gradients import bernoulli_variance
from gpugbm_kernels.intrinsics import inlined
from gpugbm_kernels.portable_math import sigmoid

_EPSILON = float(np.finfo(np.float64).eps)
# The search for intercepts stops at either of these, and the trees make up for what is left.
_MOST_PASSES, _TOLERANCE = 50, 1e-4


class _LogLoss(Objective):
    """The targets are the classes' codes: 0, 1, 2 and so on."""

    name = "log_loss"
    task = "classification"

    def gradient_factors(self, info: MetaInfo, collective: Collective) -> dict[str, float]:
        return {}


class BinaryLogLoss(_LogLoss):
    """One output: the log odds of the second class."""

    link = LOGIT
    xgboost_objective = "binary:logistic"

    @classmethod
    def supports(cls, n_classes: int | None) -> bool:
        return n_classes in (2, None)

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return np.diff(_log_shares(info.class_totals(device, collective)))

    def intercepts(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        # This is a softmax in which the first class's raw score is zero.
        margin = device.asarray(info.base_margin)
        margins = device.xp.concatenate([device.xp.zeros_like(margin), margin])
        return np.diff(_softmax_intercepts(margins, info, device, collective))

    @staticmethod
    @inlined
    def derivatives(setting: float, target: float, score: float) -> tuple[float, float]:
        probability = sigmoid(score)
        return probability - target, bernoulli_variance(probability)

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        return _negative_log(abs(predicted - (1.0 - target)), device)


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
        return _softmax_intercepts(device.asarray(info.base_margin), info, device, collective)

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
    margins: Array, info: MetaInfo, device: Device, collective: Collective
) -> np.ndarray:
    """The shift of each class's margins under which it is predicted as often as it occurs.

    This is iterative scaling: each pass shifts a class by the log of its observed over its expected
    weight. It never overshoots, and one pass is exact if all rows have the same margins.
    """
    weight = device.xp.ones(info.n_rows) if info.weight is None else info.weight
    totals = info.class_totals(device, collective)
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
