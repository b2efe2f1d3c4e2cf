"""The Tweedie family with a log link: Poisson, gamma, and the compound losses between them.

Each member takes a target's variance to grow as a power of its mean: 1 for Poisson, 2 for gamma.
"""

import math
from typing import ClassVar

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.exact_sums import exact_sum
from gpugbm.data.meta_info import MetaInfo
from gpugbm.objectives.base import Objective
from gpugbm.objectives.links import LOG, safe_log
from gpugbm.objectives.settings import Tweedie
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.intrinsics import fma, inlined
from gpugbm_kernels.portable_math import exp

_TINY = float(np.finfo(np.float64).tiny)
# Poisson's hessian is multiplied by this, which keeps a Newton step from overshooting.
_POISSON_DAMPING = 2.0


class TweedieLoss(Objective):
    """Its setting is the power."""

    name = "tweedie"
    link = LOG
    xgboost_objective = "count:poisson"
    setting_type: ClassVar[type | None] = Tweedie
    # A Newton step grows with the ratio of target to prediction, whereas the right step grows with
    # the log of that ratio. Without a bound, one outlier could make a prediction overflow.
    max_delta_step = 3.0

    def check_target(self, target: Array) -> None:
        if target.size and (least := float(target.min())) < 0:
            raise ValueError(
                f"The {self.name} objective needs targets of zero or more; y holds {least}."
            )

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return safe_log(info.target_means(collective))

    def intercepts(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        """Where the gradients add up to zero. With margins m, weights w and the power p, that is

        log(sum(w * y * exp((1 - p) * m))) - log(sum(w * exp((2 - p) * m))).
        """
        margins, power = device.asarray(info.base_margin), self.setting
        weight = device.xp.ones(info.n_rows) if info.weight is None else info.weight

        def log_sum_exp(factors: Array, exponents: Array) -> float:
            # Taking out the largest exponent of all ranks keeps `exp` from overflowing.
            top = max(collective.allgather(float(exponents.max()) if info.n_rows else -math.inf))
            total = exact_sum(factors * device.exp(exponents - top), collective)
            return top + safe_log(np.array([total])).item()

        return np.array(
            [
                log_sum_exp(weight * target, (1 - power) * margin)
                - log_sum_exp(weight, (2 - power) * margin)
                for target, margin in zip(info.target, margins, strict=True)
            ]
        )

    @staticmethod
    @inlined
    def derivatives(power: float, target: float, score: float) -> tuple[float, float]:
        """With the mean mu = exp(score), the gradient is mu**(2 - p) - y * mu**(1 - p)."""
        mu_1, mu_2 = exp((1.0 - power) * score), exp((2.0 - power) * score)
        return fma(-target, mu_1, mu_2), fma((power - 1.0) * target, mu_1, (2.0 - power) * mu_2)

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        one, two = 1.0 - self.setting, 2.0 - self.setting
        saturated = target * device.exp(one * _log_of(target, device)) / (one * two)
        fitted = device.exp(one * device.log(predicted)) * (predicted / two - target / one)
        return 2.0 * (saturated + fitted)


class PoissonLoss(TweedieLoss):
    name = "poisson"
    setting_type = None
    setting = 1.0

    @staticmethod
    @inlined
    def derivatives(power: float, target: float, score: float) -> tuple[float, float]:
        mean = exp(score)
        return mean - target, mean * _POISSON_DAMPING

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        log_ratio = _log_of(target, device) - device.log(predicted)
        return 2.0 * (target * log_ratio - target + predicted)


class GammaLoss(TweedieLoss):
    name = "gamma"
    xgboost_objective = "reg:gamma"
    setting_type = None
    setting = 2.0

    def check_target(self, target: Array) -> None:
        if target.size and (least := float(target.min())) <= 0:
            raise ValueError(f"The gamma objective needs targets above zero; y holds {least}.")

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        return 2.0 * (device.log(predicted) - _log_of(target, device) + target / predicted - 1.0)

    def can_evaluate(self, trained: Objective) -> bool:
        """It needs positive targets, which no other objective checks for."""
        return isinstance(trained, GammaLoss)


def _log_of(target: Array, device: Device) -> Array:
    """Finite at zero, where the deviances multiply it by the target, so that its value is moot."""
    return device.log(device.xp.maximum(target, _TINY))
