"""Least squares, which predicts the mean."""

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.meta_info import MetaInfo
from gpugbm.objectives.base import Objective
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.intrinsics import inlined


class SquaredErrorLoss(Objective):
    name = "squared_error"
    xgboost_objective = "reg:squarederror"
    has_unit_hessian = True

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return info.target_means(collective)

    @staticmethod
    @inlined
    def derivatives(setting: float, target: float, score: float) -> tuple[float, float]:
        return score - target, 1.0

    @property
    def default_metric(self) -> str:
        return "rmse"  # the root of the mean of `loss`, which users expect

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        error = predicted - target
        error *= error
        return error
