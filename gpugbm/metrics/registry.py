"""Turns the `eval_metric` parameter into the metrics that it names."""

import re
from functools import partial
from typing import Any

from gpugbm.metrics import auc, means, ndcg
from gpugbm.metrics.base import MetricSpec
from gpugbm.metrics.custom import Metric, make_custom_evaluator, name_of
from gpugbm.objectives import Objective
from gpugbm.objectives.registry import OBJECTIVES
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


def resolve_metrics(params: Params, objective: Objective) -> dict[str, MetricSpec]:
    """The fit's metrics, in the user's order and under the names that the user gave them."""
    wanted = objective.default_metric if params.eval_metric is None else params.eval_metric
    specs = {}
    for metric in wanted if isinstance(wanted, list | tuple) else [wanted]:
        name, spec = _resolve(metric, params, objective)
        if name in specs:
            raise ValueError(f"eval_metric has two metrics named {name!r}")
        specs[name] = spec
    if not specs:
        raise ValueError("eval_metric is empty; None gives the objective's own loss")
    return specs


def _resolve(metric: Any, params: Params, objective: Objective) -> tuple[str, MetricSpec]:
    if isinstance(metric, Metric):
        return name_of(metric), MetricSpec(
            partial(make_custom_evaluator, metric), metric.greater_is_better
        )
    if not isinstance(metric, str):
        raise TypeError(
            f"eval_metric takes names and Metric(function, greater_is_better=...), not {metric!r}"
        )
    if params.task == "ranking":
        if match := _NDCG.fullmatch(metric):
            k = int(match[2]) if match[2] else None
            return metric, MetricSpec(
                partial(ndcg.make_evaluator, k, bool(match[1])),
                greater_is_better=True,
                bytes_per_row=ndcg.SCRATCH_BYTES,
            )
        choices = ["ndcg", "ndcg@k", "ndcg_exp", "ndcg_exp@k"]
    else:
        known = _built_in(objective)
        if spec := known.get(SYNONYMS.get(metric, metric)):
            return metric, spec
        choices = list(known)
    raise ValueError(
        f"eval_metric={metric!r} is not a metric for {params.task} with the objective "
        f"{objective.name!r}. Choose from {', '.join(choices)}, or pass a Metric."
    )


def _built_in(trained: Objective) -> dict[str, MetricSpec]:
    """The metrics of a regression or a classification that is trained with this objective.

    Each objective's loss is a metric of the same name, provided that it is defined for the trained
    objective's predictions. The trained objective's loss has its setting, such as a quantile's
    level, and the others have their defaults.
    """
    is_classifier = trained.task == "classification"
    losses = (trained if type(trained) is one else one() for one in OBJECTIVES)
    of_losses = {
        loss.name: MetricSpec(partial(means.Mean, loss.loss), needs_calibration=is_classifier)
        for loss in losses
        if loss.can_evaluate(trained)
    }
    return of_losses | _CLASSIFICATION if is_classifier else _REGRESSION | of_losses


def _area_under(area: auc.AreaFunction) -> MetricSpec:
    make_evaluator = partial(auc.make_evaluator, area)
    return MetricSpec(
        make_evaluator, greater_is_better=True, bytes_per_global_row=auc.SCRATCH_BYTES
    )


_REGRESSION = {"rmse": MetricSpec(means.RootMeanSquaredError)}
_CLASSIFICATION = {
    "error_rate": MetricSpec(partial(means.Mean, means.is_wrong), needs_calibration=True),
    "accuracy": MetricSpec(
        partial(means.Mean, means.is_correct), greater_is_better=True, needs_calibration=True
    ),
    "roc_auc": _area_under(auc.roc_auc),
    "average_precision": _area_under(auc.average_precision),
}
