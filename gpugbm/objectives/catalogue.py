"""From the `objective` parameter to an `Objective`."""

from dataclasses import astuple, replace

from gpugbm.objectives.base import Objective
from gpugbm.objectives.custom import CustomObjective
from gpugbm.objectives.ranking import RankingObjective
from gpugbm.objectives.settings import Huber, Quantile, Tweedie
from gpugbm.params import Params
from gpugbm_kernels.losses import Loss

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
