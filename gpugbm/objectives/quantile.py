"""The pinball loss, which predicts a quantile, and absolute error, its case for the median."""

from typing import Any, ClassVar

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.meta_info import MetaInfo
from gpugbm.objectives.base import Objective
from gpugbm.objectives.settings import Quantile
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.intrinsics import inlined


class QuantileLoss(Objective):
    """Its setting is the quantile's level.

    A gradient only says on which side of the prediction the target lies, and not how far. So the
    gradients choose the splits, and `training/quantile_leaves.py` then sets the leaves.
    """

    name = "quantile"
    xgboost_objective = "reg:squarederror"
    setting_type: ClassVar[type | None] = Quantile
    has_unit_hessian = True

    def __init__(self, given: Any = None) -> None:
        super().__init__(given)
        self.leaf_quantile = self.setting

    def gradient_factors(self, info: MetaInfo, collective: Collective) -> dict[str, float]:
        return {}

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return info.target_quantiles(self.setting, device, collective)

    @staticmethod
    @inlined
    def derivatives(level: float, target: float, score: float) -> tuple[float, float]:
        """The true hessian is zero. With one, a node's sum of hessians counts its rows."""
        return (1.0 - level if score > target else -level if score < target else 0.0), 1.0

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        excess = target - predicted
        return device.xp.maximum(self.setting * excess, (self.setting - 1.0) * excess)


class AbsoluteErrorLoss(QuantileLoss):
    name = "absolute_error"
    xgboost_objective = "reg:absoluteerror"
    setting_type = None
    setting = 0.5

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        return abs(predicted - target)
