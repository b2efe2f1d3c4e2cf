"""Accelerated failure time: the likelihood of times that may be censored, with a log link.

The formulas are in `gpugbm_kernels/survival.py`.
"""

from typing import Any

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.error_messages import HOW_TO_BOUND
from gpugbm.data.exact_sums import exact_sum, largest_magnitude
from gpugbm.data.meta_info import MetaInfo, TargetKind
from gpugbm.objectives.base import ComputeGradients, Objective, Setting
from gpugbm.objectives.links import LOG
from gpugbm.objectives.settings import AFT
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.survival import DISTRIBUTIONS

# The search for the best constant stops at either of these. The tolerance is in scales.
_MOST_PASSES, _TOLERANCE = 60, 1e-6
_SEARCH_REACH = 20.0  # how many scales beyond the furthest bound that search may go


class AFTLoss(Objective):
    """Its two targets are a lower and an upper bound on the time. Its setting is the scale."""

    name = "aft"
    link = LOG
    xgboost_objective = "survival:aft"
    setting_type = AFT
    max_delta_step = 3.0  # as for the other objectives with this link
    predicts_targets = False
    scratch_bytes = 24  # the loss and its two derivatives

    def __init__(self, given: Any = None) -> None:
        given = given or AFT()
        self.distribution, self.setting = str(given.distribution), float(given.scale)

    @property
    def user_setting(self) -> Setting:
        return {"distribution": self.distribution, "scale": self.setting}

    @property
    def target_kind(self) -> TargetKind:
        return "bounds"

    def count_outputs(self, info: MetaInfo) -> int:
        return 1

    def check_training_rows(self, info: MetaInfo, collective: Collective) -> None:
        lower, upper = info.target
        for is_bounded, lack, direction in (
            (upper < np.inf, "a finite upper bound, and so an event", "later"),
            (lower > 0, "a lower bound above zero", "earlier"),
        ):
            if not any(collective.allgather(bool(is_bounded.any()))):
                raise ValueError(
                    f"None of the {info.n_global_rows:,} rows to train on has {lack}, so there is "
                    f"no time to predict: the {direction}, the likelier."
                )
        # scikit-survival's (event, time) would pass for bounds, and give times that are far off.
        are_flags = ((lower == 0) | (lower == 1)) & (upper < np.inf)
        seen = collective.allgather((bool(are_flags.all()), bool((upper > 1).any())))
        if all(flags for flags, _ in seen) and any(has_times for _, has_times in seen):
            raise ValueError(
                f"The first column of y holds only 0 and 1, so it looks like event flags. "
                f"{HOW_TO_BOUND} If these are bounds, give them in another unit."
            )

    def gradient_factors(self, info: MetaInfo, collective: Collective) -> dict[str, float]:
        return {}

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return self._best_shift(device.xp.zeros(info.n_rows), info, device, collective)

    def intercepts(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return self._best_shift(device.asarray(info.base_margin)[0], info, device, collective)

    def _best_shift(
        self, margin: Array, info: MetaInfo, device: Device, collective: Collective
    ) -> np.ndarray:
        """The constant on top of the margins at which the gradients add up to zero.

        The loss is convex, so a gradient's sign says on which side that lies. Newton's method can
        overshoot, or crawl down an exponential tail, and then bisection takes its place.
        """
        self.check_training_rows(info, collective)  # A fold may lack what the whole data has.
        is_closed = (info.target > 0) & (info.target < np.inf)
        logs = device.log(device.xp.where(is_closed, info.target, 1.0))
        reach = largest_magnitude(logs - margin, collective) + _SEARCH_REACH * self.setting
        low, high, shift, step = -reach, reach, 0.0, 2 * reach
        for _ in range(_MOST_PASSES):
            pair = self._terms(info.target, margin + shift, device)[1:]
            pair = pair if info.weight is None else pair * info.weight
            gradient, hessian = (exact_sum(values, collective) for values in pair)
            low, high = (low, shift) if gradient > 0 else (shift, high)
            newton = -gradient / hessian
            is_safe = low <= shift + newton <= high and abs(newton) <= abs(step) / 2
            step = newton if is_safe else (low + high) / 2 - shift
            shift += step
            if abs(step) < _TOLERANCE * self.setting:
                break
        return np.array([shift])

    def gradient_function(
        self, info: MetaInfo, device: Device, collective: Collective
    ) -> ComputeGradients:
        weight = info.weight_or_empty(device)

        def compute(scores: Array, gradients: Array) -> None:
            terms = self._terms(info.target, scores[0], device)
            device.store_gradients(terms[1:2], terms[2:], weight, gradients)

        return compute

    def loss(self, target: Array, predicted: Array, device: Device) -> Array:
        return self._terms(target, device.log(predicted[0]), device)[:1]

    def can_evaluate(self, trained: Objective) -> bool:
        return isinstance(trained, AFTLoss)

    def _terms(self, bounds: Array, scores: Array, device: Device) -> Array:
        """Each row's loss, gradient and hessian, before its weight: float64 [3, row]."""
        distribution = DISTRIBUTIONS.index(self.distribution)
        return device.compute_aft_terms(distribution, self.setting, bounds, scores)
