"""Turns the `eval_metric` parameter into the metrics that it names, and checks them."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from gpugbm.data.error_messages import describe_location, error_context
from gpugbm.data.meta_info import MetaInfo
from gpugbm.metrics import auc, mean_average_precision, means, ndcg
from gpugbm.metrics.base import MetricSpec
from gpugbm.metrics.custom import Metric, check_signature, make_custom_evaluator, name_of
from gpugbm.notices import Notice
from gpugbm.objectives import Objective
from gpugbm.objectives.lambdamart import LambdaMartLoss
from gpugbm.objectives.registry import OBJECTIVES, objective_for
from gpugbm.objectives.settings import spell_setting
from gpugbm.objectives.squared_error import SquaredErrorLoss
from gpugbm.params import Params
from gpugbm.user_functions import qid_parameter

# The short names in common use, and those of scikit-learn's functions.
SYNONYMS = {
    "root_mean_squared_error": "rmse",
    "root_mean_squared_log_error": "rmsle",
    "mean_squared_error": "squared_error",
    "mean_absolute_error": "absolute_error",
    "mean_absolute_percentage_error": "mape",
    "mse": "squared_error",
    "mae": "absolute_error",
    "auc": "roc_auc",
    "error": "error_rate",
}
_WITH_TOP = re.compile(r"(\w+)@([1-9][0-9]{0,17})")


def resolve_metrics(params: Params, objective: Objective) -> dict[str, MetricSpec]:
    """The fit's metrics, in the user's order and under the names that the user gave them."""
    wanted = objective.default_metric if params.eval_metric is None else params.eval_metric
    specs = {}
    for metric in wanted if isinstance(wanted, list | tuple) else [wanted]:
        name, spec = _resolve(metric, objective)
        if name in specs:
            raise ValueError(f"eval_metric has two metrics named {name!r}")
        specs[name] = spec
    if not specs:
        raise ValueError("eval_metric is empty; None gives the objective's own loss")
    return specs


def deciding_metric(params: Params, objective: Objective) -> tuple[str, MetricSpec]:
    """The last one, by which early stopping and a search judge."""
    return [*resolve_metrics(params, objective).items()][-1]


def check_metrics(
    params: Params,
    objective: Objective,
    training: MetaInfo,
    eval_infos: Mapping[str, MetaInfo],
    holds_out: bool,
) -> Iterator[Notice]:
    """Refuse a metric that does not suit the labels of the rows that it is to measure."""
    measured = {describe_location(None, name): info for name, info in eval_infos.items()}
    if holds_out:
        measured["the training rows, of which some are held out"] = training
    if not measured:
        return
    n_outputs, n_targets = training.n_outputs, len(training.target)
    has_free_outputs = params.task == "regression" and not objective.has_own_metric
    for name, spec in resolve_metrics(params, objective).items():
        if spec.function is None and has_free_outputs and n_outputs != n_targets:
            raise ValueError(
                f"The objective has {n_outputs} output(s) for the {n_targets} column(s) of y, so "
                f"{name!r} cannot compare them. Pass your loss as eval_metric=Metric(function)."
            )
        if spec.check_target:
            for location, info in measured.items():
                with error_context(f"{location}, for the metric {name!r}"):
                    spec.check_target(info.target)
        qid = qid_parameter(spec.function) if spec.function and params.task == "ranking" else None
        if qid and qid.default is None:
            yield Notice(
                f"The metric {name!r} is not given the queries, as its qid has a default. To get "
                "them, write (y_true, y_pred, qid, sample_weight=None)."
            )


def _resolve(metric: Any, trained: Objective) -> tuple[str, MetricSpec]:
    if isinstance(metric, Metric):
        check_signature(metric, trained.task)
        make_evaluator = partial(make_custom_evaluator, metric)
        return name_of(metric), MetricSpec(
            make_evaluator, metric.greater_is_better, function=metric.function
        )
    if loss := objective_for(metric):
        if loss.can_evaluate(trained):
            return spell_setting(type(metric), loss.user_setting), _of_loss(loss)
    elif not isinstance(metric, str):
        raise TypeError(
            "eval_metric takes names, objectives such as Tweedie(1.5), and "
            f"Metric(function, greater_is_better=...), not {metric!r}"
        )
    elif spec := _find(metric, trained):
        return metric, spec
    choices = _of_rankers(None) if trained.task == "ranking" else _built_in(trained)
    top = " (each also as name@k)" if trained.task == "ranking" else ""
    raise ValueError(
        f"eval_metric={metric!r} is not a metric for {trained.task} with the objective "
        f"{trained.name!r}. Choose from {', '.join(choices)}{top}, or pass a Metric."
    )


def _find(name: str, trained: Objective) -> MetricSpec | None:
    if trained.task != "ranking":
        return _built_in(trained).get(SYNONYMS.get(name, name))
    if match := _WITH_TOP.fullmatch(name):
        return _of_rankers(int(match[2])).get(match[1])
    return _of_rankers(None).get(name)


def _built_in(trained: Objective) -> dict[str, MetricSpec]:
    """The metrics of a regression or a classification that is trained with this objective.

    Each objective's loss is a metric of the same name, provided that it is defined for the trained
    objective's predictions. The trained objective's loss has its setting, such as a quantile's
    level, and the others have their defaults.
    """
    losses = (trained if type(trained) is one else one() for one in OBJECTIVES)
    of_losses = {loss.name: _of_loss(loss) for loss in losses if loss.can_evaluate(trained)}
    if trained.task == "classification":
        return of_losses | _CLASSIFICATION
    return _REGRESSION | of_losses if trained.predicts_targets else of_losses


def _of_loss(loss: Objective) -> MetricSpec:
    return MetricSpec(
        partial(means.Mean, loss.loss),
        needs_calibration=loss.task == "classification",
        check_target=loss.check_target,
    )


def _of_rankers(k: int | None) -> dict[str, MetricSpec]:
    """The metrics of each query's first `k` positions, or of all."""
    of_gains = partial(MetricSpec, greater_is_better=True, bytes_per_row=ndcg.SCRATCH_BYTES)
    return {
        "ndcg": of_gains(
            partial(ndcg.make_evaluator, k, False), check_target=ndcg.check_not_negative
        ),
        "ndcg_exp": of_gains(
            partial(ndcg.make_evaluator, k, True), check_target=LambdaMartLoss().check_target
        ),
        "map": MetricSpec(
            partial(mean_average_precision.MeanAveragePrecision, k),
            greater_is_better=True,
            bytes_per_row=mean_average_precision.SCRATCH_BYTES,
        ),
    }


def _area_under(area: auc.AreaFunction) -> MetricSpec:
    make_evaluator = partial(auc.make_evaluator, area)
    return MetricSpec(
        make_evaluator, greater_is_better=True, bytes_per_global_row=auc.SCRATCH_BYTES
    )


_REGRESSION = {
    "rmse": MetricSpec(partial(means.RootMean, SquaredErrorLoss().loss)),
    "rmsle": MetricSpec(
        partial(means.RootMean, means.squared_log_error), check_target=means.check_above_minus_one
    ),
    "mape": MetricSpec(partial(means.Mean, means.relative_error), check_target=means.check_nonzero),
}
_CLASSIFICATION = {
    "error_rate": MetricSpec(partial(means.Mean, means.is_wrong), needs_calibration=True),
    "accuracy": MetricSpec(
        partial(means.Mean, means.is_correct), greater_is_better=True, needs_calibration=True
    ),
    "roc_auc": _area_under(auc.roc_auc),
    "average_precision": _area_under(auc.average_precision),
}
