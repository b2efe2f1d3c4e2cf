"""The public classes by which users give an objective its setting.

Stored pickles name this module, and checkpoints' names hash these classes' names and fields.
"""

from dataclasses import dataclass

from gpugbm.checks import check_number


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
