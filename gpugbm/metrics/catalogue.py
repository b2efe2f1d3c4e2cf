"""From what `eval_metric` says to the metrics that it means."""

import re
from functools import partial
from typing import Any

from gpugbm.metrics import losses, ranks
from gpugbm.metrics.custom import Metric, call_on_one_rank, name_of
from gpugbm.metrics.losses import Loss
from gpugbm.metrics.sample import Measure
from gpugbm.objectives import Objective, resolve_objective
from gpugbm.params import Params

# The short names in common use, and those of scikit-learn's functions.
SYNONYMS = {
    "root_mean_squared_error": "rmse",
    "mean_squared_error": "squared_error",
    "mean_absolute_error": "absolute_error",
    "mse": "squared_error",
    "mae": "absolute_error",
    "auc": "roc_auc",
    "error": "error_rate",
}
_NDCG = re.compile(r"ndcg(_exp)?(?:@([1-9][0-9]*))?")


def resolve_metrics(params: Params, objective: Objective) -> dict[str, Measure]:
    """By the names that the user gave them, in the user's order."""
    wanted = objective.default_metric if params.eval_metric is None else params.eval_metric
    measures = {}
    for metric in wanted if isinstance(wanted, list | tuple) else [wanted]:
        name, measure = _resolve(metric, params, objective)
        if name in measures:
            raise ValueError(f"eval_metric has two metrics named {name!r}")
        measures[name] = measure
    if not measures:
        raise ValueError("eval_metric is empty; None gives the objective's own loss")
    return measures


def _resolve(metric: Any, params: Params, objective: Objective) -> tuple[str, Measure]:
    if isinstance(metric, Metric):
        return name_of(metric), Measure(partial(call_on_one_rank, metric), metric.greater_is_better)
    if not isinstance(metric, str):
        raise TypeError(
            f"eval_metric takes names and Metric(function, greater_is_better=...), not {metric!r}"
        )
    if params.task == "ranking":
        if match := _NDCG.fullmatch(metric):
            top = int(match[2]) if match[2] else None
            return metric, Measure(partial(ranks.ndcg, top, bool(match[1])), greater_is_better=True)
        choices = ["ndcg", "ndcg@k", "ndcg_exp", "ndcg_exp@k"]
    else:
        known = _CLASSIFICATION if params.task == "classification" else _regression(objective)
        if measure := known.get(SYNONYMS.get(metric, metric)):
            return metric, measure
        choices = list(known)
    raise ValueError(
        f"eval_metric={metric!r} is not a metric for {params.task} with the objective "
        f"{objective.name!r}. Choose from {', '.join(choices)}, or pass a Metric."
    )


def _mean_of(loss: Loss, **traits: bool) -> Measure:
    return Measure(partial(losses.mean_of, loss), **traits)


def _regression(objective: Objective) -> dict[str, Measure]:
    def parameter_of(name: str) -> Any:
        """The objective's own, or else that loss's default."""
        same = objective.name == name
        return (objective if same else resolve_objective(Params(objective=name), None)).parameter

    known = {
        "rmse": Measure(losses.root_mean_squared_error),
        "squared_error": _mean_of(losses.squared_error),
        "absolute_error": _mean_of(losses.absolute_error),
        "quantile": _mean_of(partial(losses.pinball, parameter_of("quantile"))),
        "huber": _mean_of(partial(losses.huber, parameter_of("huber"))),
    }
    if objective.link == "exp":  # a deviance needs positive predictions
        powers = {"poisson": 1.0, "tweedie": parameter_of("tweedie")}
        if objective.name == "gamma":  # and this one positive targets
            powers["gamma"] = 2.0
        for name, power in powers.items():
            known[name] = _mean_of(partial(losses.tweedie_deviance, power))
    return known


_CLASSIFICATION = {
    "log_loss": _mean_of(losses.log_loss, needs_calibration=True),
    "error_rate": _mean_of(losses.is_wrong, needs_calibration=True),
    "accuracy": _mean_of(losses.is_right, greater_is_better=True, needs_calibration=True),
    "roc_auc": Measure(partial(ranks.area_under, ranks.roc_curve), greater_is_better=True),
    "average_precision": Measure(
        partial(ranks.area_under, ranks.precision_curve), greater_is_better=True
    ),
}
