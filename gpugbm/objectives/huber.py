"""The Huber loss: squared error near the prediction, and absolute error far from it."""

from dataclasses import replace

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.meta_info import MetaInfo
from gpugbm.objectives.base import ComputeGradients, Objective
from gpugbm.objectives.settings import Huber
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.intrinsics import inlined


class HuberLoss(Objective):
    """Its setting is delta, the error at which one turns into the other."""

    name = "huber"
    xgboost_objective = "reg:squarederror"
    setting_type = Huber
    is_pointwise = False  # Its scale comes from quantiles of the training rows' targets.
    scratch_bytes = 8  # the scaled weights

    def gradient_factors(self, info: MetaInfo, collective: Collective) -> dict[str, float]:
        factors = super().gradient_factors(info, collective)
        if self.setting < factors["targets"]:
            return {"errors, cut off at delta,": self.setting}
        return factors

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        """The median, as the exact minimum has no closed form."""
        return info.target_quantiles(0.5, device, collective)

    @staticmethod
    @inlined
    def derivatives(delta: float, target: float, score: float) -> tuple[float, float]:
        """Beyond delta the true hessian is zero, so this gives that of a bounding parabola."""
        error = score - target
        return max(-delta, min(delta, error)), delta / max(delta, abs(error))

    def gradient_function(
        self, info: MetaInfo, device: Device, collective: Collective
    ) -> ComputeGradients:
        # A row's hessian is delta / |error|. Where most errors are far beyond delta, no child would
        # reach `min_child_weight`. So the loss is scaled up until a typical row's hessian is one,
        # with half the targets' interquartile range as the typical error.
        low, high = (info.target_quantiles(level, device, collective) for level in (0.25, 0.75))
        factor = max(1.0, float((high - low).max()) / 2 / self.setting)
        weight = (
            device.xp.full(info.n_rows, factor) if info.weight is None else info.weight * factor
        )
        return super().gradient_function(replace(info, weight=weight), device, collective)

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        error = abs(predicted - target)
        within = device.xp.minimum(error, self.setting)
        return within * (error - 0.5 * within)
