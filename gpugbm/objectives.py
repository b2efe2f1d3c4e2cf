"""What a fit minimises: where it starts, and each row's gradient and hessian."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpugbm.checks import check_number
from gpugbm.collective import Collective
from gpugbm.data.quantiles import weighted_quantiles
from gpugbm.data.shard import Shard
from gpugbm.data.sums import exact_sum, integer_weights, largest_size
from gpugbm.params import Params
from gpugbm.ranking import LambdaMart
from gpugbm_kernels.cpu import elementwise as host
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.losses import Loss

# Fills the gradients, float32 [output, row, 2], from the scores, float64 [output, row].
Differentiate = Callable[[Array, Array], None]

_LEAST_MEAN = 1e-300  # keeps the logarithm of an all-zero target finite
# Under a log link a Newton step grows with the ratio of target to prediction, not with its log.
_MOST_LOG_STEP = 3.0
_LEAST_GRADIENT = 1e-25  # gradients are float32, whose range ends 13 decades below


@dataclass(frozen=True)
class Quantile:
    """The pinball loss, whose model predicts a quantile of the target.

    Parameters
    ----------
    alpha : float, default=0.5
        The share of targets that should fall below the prediction, between 0 and 1.
    """

    alpha: float = 0.5

    def __post_init__(self) -> None:
        if not check_number("alpha", self.alpha, positive=True) < 1:
            raise ValueError(f"alpha must be below 1, not {self.alpha!r}")


@dataclass(frozen=True)
class Huber:
    """Squared error near the prediction, and absolute error far from it.

    Parameters
    ----------
    delta : float, default=1.0
        The error, in the target's unit, at which one turns into the other.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        check_number("delta", self.delta, positive=True)


@dataclass(frozen=True)
class Tweedie:
    """The Tweedie deviance with a log link, for amounts that are often exactly zero.

    Parameters
    ----------
    power : float, default=1.5
        Of the mean, in the variance: between 1 (Poisson) and 2 (gamma), both excluded.
    """

    power: float = 1.5

    def __post_init__(self) -> None:
        if not 1 < check_number("power", self.power, positive=True) < 2:
            raise ValueError(
                f"power must lie between 1 and 2, not {self.power!r}; "
                "at those ends use objective='poisson' or 'gamma'"
            )


@dataclass(frozen=True)
class Objective:
    """A loss that the kernels know. Its methods take a shard whose arrays are on the device."""

    name: str
    link: str
    loss: Loss
    parameter: float = 0.0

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
        if self.name in _REGRESSION and self.loss != Loss.QUANTILE:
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
            totals = _class_totals(shard, len(shard.classes), device, collective)
            logs = _log(totals / totals.max())
            return logs[1:] - logs[0] if self.loss == Loss.LOGISTIC else logs
        lines, weight = shard.target, float(shard.n_global_rows)
        if shard.weight is not None:
            lines, weight = lines * shard.weight, exact_sum(shard.weight, collective)
        means = np.array([exact_sum(line, collective) for line in lines]) / weight
        return _log(means) if self.link == "exp" else means

    def bind(self, shard: Shard, device: Device, collective: Collective) -> Differentiate:
        weight = weight_or_empty(shard, device)
        if self.loss == Loss.HUBER:
            # A row's hessian is delta / |error|. Where most errors are far beyond delta, no child
            # would reach `min_child_weight`; so the loss is scaled until a typical row's is 1.
            low, high = (_quantiles(shard, level, device, collective) for level in (0.25, 0.75))
            factor = max(1.0, float((high - low).max()) / 2 / self.parameter)
            weight = weight * factor if len(weight) else device.xp.full(shard.n_rows, factor)
        return partial(device.compute_gradients, self.loss, self.parameter, shard.target, weight)


@dataclass(frozen=True, kw_only=True)
class CustomObjective(Objective):
    """A user's function. Nothing is known of its best constant, so the scores start at zero."""

    function: Callable[[Array, Array], tuple[Array, Array]]

    @property
    def default_metric(self) -> str:
        return "rmse" if self.link == "identity" else "log_loss"

    def base_score(self, shard: Shard, device: Device, collective: Collective) -> np.ndarray:
        return np.zeros(count_outputs(shard))

    def bind(self, shard: Shard, device: Device, collective: Collective) -> Differentiate:
        weight = weight_or_empty(shard, device)

        def as_given(lines: Array) -> Array:
            """A copy, which the function may overwrite, with a row for each row."""
            return lines[0].copy() if len(lines) == 1 else device.xp.stack(list(lines), axis=1)

        def as_lines(values: Any, what: str, shape: tuple[int, ...]) -> Array:
            values = device.asarray(values)
            if values.shape != shape:
                raise ValueError(
                    f"The objective returned a {what} of shape {values.shape} for raw predictions "
                    f"of shape {shape}."
                )
            return device.xp.stack(list(values.reshape(shape[0], -1).T)).astype(
                np.float64, copy=False
            )

        def differentiate(scores: Array, gradients: Array) -> None:
            if not shard.n_rows:
                return
            raw = as_given(scores)
            result = self.function(as_given(shard.target), raw)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError("The objective must return a pair: (gradient, hessian).")
            gradient = as_lines(result[0], "gradient", raw.shape)
            hessian = as_lines(result[1], "hessian", raw.shape)
            device.store_gradients(gradient, hessian, weight, gradients)

        return differentiate


class RankingObjective(Objective):
    """LambdaMART. Only differences between scores count, so they start at zero."""

    def check_target(self, target: Array) -> None:
        if target.size and not 0 <= float(target.min()) <= float(target.max()) <= 31:
            raise ValueError(
                "Relevance must be from 0 to 31, as a row's gain is 2 ** y - 1; y holds values "
                f"from {float(target.min()):g} to {float(target.max()):g}."
            )

    def base_score(self, shard: Shard, device: Device, collective: Collective) -> np.ndarray:
        return np.zeros(1)

    def bind(self, shard: Shard, device: Device, collective: Collective) -> Differentiate:
        weight, pulls = weight_or_empty(shard, device), LambdaMart(shard, device, collective)

        def differentiate(scores: Array, gradients: Array) -> None:
            gradient, hessian = pulls(scores[0])
            device.store_gradients(gradient[None], hessian[None], weight, gradients)

        return differentiate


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


def _class_totals(
    shard: Shard, n_classes: int, device: Device, collective: Collective
) -> np.ndarray:
    xp, weights = device.xp, integer_weights(shard.weight, collective)
    totals = xp.zeros(n_classes, np.uint64)  # CuPy has no atomic sum of int64
    weights = xp.ones(shard.n_rows, np.int64) if weights is None else weights
    xp.add.at(totals, shard.target[0].astype(np.intp), weights.view(np.uint64))
    return to_host(collective.allreduce(totals.view(np.int64)))


def _log(values: np.ndarray) -> np.ndarray:
    return host.log(np.maximum(values, _LEAST_MEAN))


def count_outputs(shard: Shard) -> int:
    if shard.classes is None:
        return len(shard.target)
    return 1 if len(shard.classes) == 2 else len(shard.classes)


def weight_or_empty(shard: Shard, device: Device) -> Array:
    return device.xp.empty(0) if shard.weight is None else shard.weight


_REGRESSION = {
    objective.name: objective
    for objective in (
        Objective("squared_error", "identity", Loss.SQUARED),
        Objective("absolute_error", "identity", Loss.QUANTILE, 0.5),
        Objective("quantile", "identity", Loss.QUANTILE, Quantile.alpha),
        Objective("huber", "identity", Loss.HUBER, Huber.delta),
        Objective("poisson", "exp", Loss.POISSON),
        Objective("gamma", "exp", Loss.TWEEDIE, 2.0),
        Objective("tweedie", "exp", Loss.TWEEDIE, Tweedie.power),
    )
}


def resolve_objective(params: Params, n_classes: int | None) -> Objective:
    chosen = params.objective
    if params.task == "ranking":
        if not (isinstance(chosen, str) and chosen == "ndcg"):
            raise ValueError(f"objective for ranking must be 'ndcg', not {chosen!r}")
        return RankingObjective("ndcg", "identity", Loss.LOGISTIC)
    if params.task == "classification":
        link, loss = (
            ("logistic", Loss.LOGISTIC) if n_classes in (2, None) else ("softmax", Loss.SOFTMAX)
        )
        known = {"log_loss": Objective("log_loss", link, loss)}
    else:
        link, loss, known = "identity", Loss.SQUARED, _REGRESSION
        if isinstance(chosen, Quantile | Huber | Tweedie):
            return replace(known[type(chosen).__name__.lower()], parameter=float(*astuple(chosen)))
    if callable(chosen) and not isinstance(chosen, type):
        return CustomObjective("custom", link, loss, function=chosen)
    if isinstance(chosen, str) and chosen in known:
        return known[chosen]
    raise ValueError(
        f"objective for {params.task} must be {', '.join(map(repr, known))} or a function "
        f"(y_true, raw_prediction) -> (gradient, hessian), not {chosen!r}"
    )
