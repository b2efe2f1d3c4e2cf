"""The pinball loss, which predicts quantiles, and absolute error, its case for the median."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.meta_info import MetaInfo
from gpugbm.objectives.base import ComputeGradients, Objective, Setting
from gpugbm.objectives.links import SORTED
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

    @classmethod
    def accepts(cls, given: Any) -> bool:
        return super().accepts(given) and not MultiQuantileLoss.accepts(given)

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
        return _pinball_loss(self.setting, target - predicted, device)


class AbsoluteErrorLoss(QuantileLoss):
    name = "absolute_error"
    xgboost_objective = "reg:absoluteerror"
    setting_type = None
    setting = 0.5

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        return abs(predicted - target)


class MultiQuantileLoss(Objective):
    """Several quantiles of one target, with an output for each level.

    Each output is trained as `QuantileLoss` would train it alone, so their raw scores may cross.
    The link sorts them. That never raises a row's total loss, and keeps monotone constraints, as
    the k-th lowest of some rising functions rises too.
    """

    name = "quantile"
    link = SORTED
    xgboost_objective = "reg:quantileerror"
    setting_type = Quantile
    has_unit_hessian = True
    predicts_targets = False

    def __init__(self, given: Any = None) -> None:
        self.levels: tuple[float, ...] = given.alpha if given else ()
        self.leaf_quantile = self.levels

    @property
    def user_setting(self) -> Setting:
        return list(self.levels)

    @classmethod
    def accepts(cls, given: Any) -> bool:
        return isinstance(given, Quantile) and isinstance(given.alpha, tuple)

    def count_outputs(self, info: MetaInfo) -> int:
        if len(info.target) > 1:
            raise ValueError(
                f"Several quantiles need one target, but y has {len(info.target)} columns. Fit a "
                "model to each column."
            )
        return len(self.levels)

    def gradient_factors(self, info: MetaInfo, collective: Collective) -> dict[str, float]:
        return {}

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return np.hstack([info.target_quantiles(one, device, collective) for one in self.levels])

    def intercepts(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        found = [
            replace(info, target=info.target - margin).target_quantiles(level, device, collective)
            for level, margin in zip(self.levels, device.asarray(info.base_margin), strict=True)
        ]
        return np.hstack(found)

    def gradient_function(
        self, info: MetaInfo, device: Device, collective: Collective
    ) -> ComputeGradients:
        by_level = [
            QuantileLoss(Quantile(level)).gradient_function(info, device, collective)
            for level in self.levels
        ]

        def compute(scores: Array, gradients: Array) -> None:
            for output, compute_level in enumerate(by_level):
                compute_level(scores[output : output + 1], gradients[output : output + 1])

        return compute

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        losses = target - predicted
        for level, excess in zip(self.levels, losses, strict=True):
            excess[...] = _pinball_loss(level, excess, device)
        return losses

    def can_evaluate(self, trained: Objective) -> bool:
        return isinstance(trained, MultiQuantileLoss) and trained.levels == self.levels


def _pinball_loss(level: float, excess: Array, device: Device) -> Array:
    return device.xp.maximum(level * excess, (level - 1.0) * excess)
