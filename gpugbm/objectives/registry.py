"""The table of built-in objectives, and the ways to find one in it."""

from typing import Any

from gpugbm.objectives.aft import AFTLoss
from gpugbm.objectives.base import Objective
from gpugbm.objectives.custom import CustomObjective
from gpugbm.objectives.huber import HuberLoss
from gpugbm.objectives.lambdamart import LambdaMartLoss
from gpugbm.objectives.links import Link
from gpugbm.objectives.log_loss import BinaryLogLoss, CrossEntropyLoss, MulticlassLogLoss
from gpugbm.objectives.quantile import AbsoluteErrorLoss, MultiQuantileLoss, QuantileLoss
from gpugbm.objectives.squared_error import SquaredErrorLoss
from gpugbm.objectives.tweedie import GammaLoss, PoissonLoss, TweedieLoss
from gpugbm.params import Params

# The first one of a task is its usual objective, and the first with a link stands in for a custom
# one with that link. So a new one goes last.
OBJECTIVES: list[type[Objective]] = [
    SquaredErrorLoss,
    AbsoluteErrorLoss,
    QuantileLoss,
    HuberLoss,
    PoissonLoss,
    GammaLoss,
    TweedieLoss,
    BinaryLogLoss,
    MulticlassLogLoss,
    LambdaMartLoss,
    CrossEntropyLoss,
    MultiQuantileLoss,
    AFTLoss,
]


def resolve_objective(params: Params, n_classes: int | None = None) -> Objective:
    """The objective that the parameters ask for. `n_classes` is None if unknown or meaningless."""
    chosen = params.objective
    candidates = [one for one in OBJECTIVES if one.task == params.task and one.supports(n_classes)]
    for candidate in candidates:
        if isinstance(chosen, str) and chosen == candidate.name:
            return candidate()
        if candidate.accepts(chosen):
            return candidate(chosen)
    if callable(chosen) and not isinstance(chosen, type):
        return CustomObjective(chosen, default=candidates[0]())
    choices = ", ".join(dict.fromkeys(repr(candidate.name) for candidate in candidates))
    choices += " or a function (y_true, raw_prediction) -> (gradient, hessian)"
    raise ValueError(f"objective for {params.task} must be {choices}, not {chosen!r}")


def objective_for(setting: Any) -> Objective | None:
    """The objective that a setting such as `Huber(2.0)` stands for; None for any other value."""
    return next((one(setting) for one in OBJECTIVES if one.accepts(setting)), None)


def find_objective_type(name: str, link: Link) -> type[Objective]:
    """The class of a trained model's objective or, for a custom one, the first with its link."""
    with_link = [one for one in OBJECTIVES if one.link == link]
    return next((one for one in with_link if one.name == name), with_link[0])
