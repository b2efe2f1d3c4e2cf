"""The losses that the kernels know: where a fit starts, and each row's gradient and hessian."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.counting import count_codes
from gpugbm.data.quantiles import weighted_quantiles
from gpugbm.data.shard import Shard
from gpugbm.data.sums import exact_sum, integer_weights, largest_size
from gpugbm_kernels.cpu import elementwise as host
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.losses import Loss

# Fills the gradients, float32 [output, row, 2], from the scores, float64 [output, row].
Differentiate = Callable[[Array, Array], None]

_LEAST_MEAN = 1e-300  # keeps the logarithm of an all-zero target finite
# Under a log link a Newton step grows with the ratio of target to prediction, not with its log.
_MOST_LOG_STEP = 3.0
_LEAST_GRADIENT = 1e-25  # gradients are float32, whose range ends 13 decades below
_SCALED_BY_TARGET = Loss.SQUARED, Loss.HUBER, Loss.POISSON, Loss.TWEEDIE


@dataclass(frozen=True)
class Objective:
    """A loss that the kernels know. Its methods take a shard whose arrays are on the device."""

    name: str
    link: str
    loss: Loss
    parameter: float = 0.0

    @property
    def setting(self) -> float | None:
        """The parameter, for the objectives that let users choose it."""
        return self.parameter if self.name in ("quantile", "huber", "tweedie") else None

    @property
    def default_metric(self) -> str:
        return "rmse" if self.name == "squared_error" else self.name

    @property
    def max_delta_step(self) -> float | None:
        """The default for that parameter."""
        return _MOST_LOG_STEP if self.link == "exp" else None

    @property
    def leaf_quantile(self) -> float | None:
        """Which quantile of their rows' residuals the leaves take, in place of a Newton step."""
        return self.parameter if self.loss == Loss.QUANTILE else None

    def check_target(self, target: Array) -> None:
        if self.link != "exp" or not target.size:
            return
        least = float(target.min())
        if least < 0 or (least == 0 and self.name == "gamma"):
            domain = "above zero" if self.name == "gamma" else "of zero or more"
            raise ValueError(f"The {self.name} objective needs targets {domain}; y holds {least}.")

    def check_scale(self, shard: Shard, collective: Collective) -> None:
        """Gradients that underflow would leave the model a constant, with no sign of it."""
        sizes = {}
        if self.name != "custom" and self.loss in _SCALED_BY_TARGET:
            sizes["targets"] = largest_size(shard.target, collective) or 1.0
        if self.loss == Loss.HUBER and self.parameter < sizes["targets"]:
            sizes = {"errors, cut off at delta,": self.parameter}
        if shard.weight is not None:
            sizes["weights"] = largest_size(shard.weight, collective)
        if math.prod(sizes.values()) < _LEAST_GRADIENT:
            raise ValueError(
                f"The {' times the '.join(sizes)} are below {_LEAST_GRADIENT} in size. "
                "Scale them up."
            )

    def base_score(self, shard: Shard, device: Device, collective: Collective) -> np.ndarray:
        """The best constant for each output."""
        if self.loss in (Loss.QUANTILE, Loss.HUBER):
            return _quantiles(shard, self.leaf_quantile or 0.5, device, collective)

        if shard.classes is not None:
            totals = class_totals(shard, len(shard.classes), device, collective)
            logs = safe_log(totals / totals.max())
            return logs[1:] - logs[0] if self.loss == Loss.LOGISTIC else logs
        lines, weight = shard.target, float(shard.n_global_rows)
        if shard.weight is not None:
            lines, weight = lines * shard.weight, exact_sum(shard.weight, collective)
        means = np.array([exact_sum(line, collective) for line in lines]) / weight
        return safe_log(means) if self.link == "exp" else means

    def bind(self, shard: Shard, device: Device, collective: Collective) -> Differentiate:
        weight = weight_or_empty(shard, device)
        if self.loss == Loss.HUBER:
            # A row's hessian is delta / |error|. Where most errors are far beyond delta, no child
            # would reach `min_child_weight`; so the loss is scaled until a typical row's is 1.
            low, high = (_quantiles(shard, level, device, collective) for level in (0.25, 0.75))
            factor = max(1.0, float((high - low).max()) / 2 / self.parameter)
            weight = weight * factor if len(weight) else device.xp.full(shard.n_rows, factor)
        return partial(device.compute_gradients, self.loss, self.parameter, shard.target, weight)


def _quantiles(shard: Shard, level: float, device: Device, collective: Collective) -> np.ndarray:
    """Of each target."""
    groups, weights = (
        device.xp.zeros(shard.n_rows, np.int32),
        integer_weights(shard.weight, collective),
    )
    return np.concatenate(
        [
            weighted_quantiles(line, groups, 1, weights, level, device, collective)
            for line in shard.target
        ]
    )


def class_totals(
    shard: Shard, n_classes: int, device: Device, collective: Collective
) -> np.ndarray:
    """Each class's weight over all ranks, as integers in some unit."""
    xp, weights = device.xp, integer_weights(shard.weight, collective)
    codes = shard.target[0].astype(np.intp)
    if weights is None:
        return collective.allreduce(count_codes(codes, n_classes))
    totals = xp.zeros(n_classes, np.uint64)  # CuPy has no atomic sum of int64
    xp.add.at(totals, codes, weights.view(np.uint64))
    return to_host(collective.allreduce(totals.view(np.int64)))


def safe_log(values: np.ndarray) -> np.ndarray:
    return host.log(np.maximum(values, _LEAST_MEAN))


def count_outputs(shard: Shard) -> int:
    if shard.classes is None:
        return len(shard.target)
    return 1 if len(shard.classes) == 2 else len(shard.classes)


def weight_or_empty(shard: Shard, device: Device) -> Array:
    return device.xp.empty(0) if shard.weight is None else shard.weight
