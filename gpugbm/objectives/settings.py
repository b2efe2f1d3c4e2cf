"""The public classes by which users give an objective its setting.

Stored pickles name this module, and checkpoints' names hash these classes' names and fields.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gpugbm.checks import check_choice, check_number
from gpugbm_kernels.survival import DISTRIBUTIONS


@dataclass(frozen=True)
class Quantile:
    """The pinball loss, whose model predicts a quantile of the target, or several.

    Parameters
    ----------
    alpha : float or list of float, default=0.5
        The share of targets that should fall below the prediction, between 0 and 1. Several levels,
        in ascending order, give a column of predictions each, and these never cross. A list of one
        is the same as that number.
    """

    alpha: float | Sequence[float] = 0.5

    def __post_init__(self) -> None:
        given: Any = self.alpha
        if isinstance(given, str) or not isinstance(given, Iterable):
            _check_level(given)
            return
        levels = tuple(map(_check_level, given))
        if not levels or any(low >= high for low, high in pairwise(levels)):
            raise ValueError(
                "alpha must list one or more levels in ascending order, without repeats, as that "
                f"is the order of the predictions' columns; not {list(levels)}"
            )
        object.__setattr__(self, "alpha", levels if len(levels) > 1 else levels[0])


def _check_level(given: Any) -> float:
    if not (level := check_number("alpha", given, positive=True)) < 1:
        raise ValueError(f"alpha must be below 1, not {given!r}")
    return level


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
class AFT:
    """Accelerated failure time, whose model predicts the time to an event from censored times.

    The log of a row's time is taken to be its raw score plus `scale` times some noise. `y` has two
    columns, a lower and an upper bound on the time: ``(t, t)`` for an event at t, ``(t, inf)`` for
    none until t, ``(0, t)`` for one before t, and ``(a, b)`` for one between a and b.

    Parameters
    ----------
    distribution : {"normal", "logistic", "extreme"}, default="normal"
        Of the noise. The times are then log-normal, log-logistic or Weibull.
    scale : float, default=1.0
        The factor on the noise. It is not fitted.
    """

    distribution: str = "normal"
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_choice("distribution", self.distribution, DISTRIBUTIONS)
        check_number("scale", self.scale, positive=True)


def spell_setting(setting_type: type, setting: Any) -> str:
    """An objective's `user_setting` as a user would pass it, such as "Tweedie(1.5)"."""
    if not isinstance(setting, dict):
        return f"{setting_type.__name__}({setting!r})"
    arguments = ", ".join(f"{name}={value!r}" for name, value in sorted(setting.items()))
    return f"{setting_type.__name__}({arguments})"
