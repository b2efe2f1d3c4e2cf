"""Finds eval sets and metrics by which early stopping would stop at the wrong round."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpugbm.collective import Collective
from gpugbm.data.shard import Shard
from gpugbm.job import Job
from gpugbm.metrics import resolve_metrics
from gpugbm.notices import Notice
from gpugbm.objectives import Objective
from gpugbm.objectives.base import class_totals
from gpugbm.training.digest import have_same_rows
from gpugbm_kernels.device import Device

_LEAST_TILT = 2.0  # the factor between two classes' odds from which they count as different


def check_early_stopping(
    job: Job,
    objective: Objective,
    shard: Shard,
    eval_shards: Sequence[Shard],
    device: Device,
    collective: Collective,
) -> Iterator[Notice]:
    """A collective call, once its results are read."""
    if job.params.early_stopping_rounds is None or not eval_shards:
        return
    name, deciding = job.eval_names[-1], eval_shards[-1]
    *_, (metric, measure) = resolve_metrics(job.params, objective).items()
    if objective.name == "custom" and job.params.eval_metric is None:
        yield Notice(
            f"Early stopping follows {metric!r}, as a custom objective has no metric of its own, "
            "and may stop far from the best round of your loss. Pass that loss as "
            f"eval_metric=Metric(function), or eval_metric={metric!r} if you mean it."
        )
    if have_same_rows(shard, deciding, device, collective):
        yield stops_on_training_data(name)
    elif measure.needs_calibration and _is_tilted(shard, deciding.on(device), device, collective):
        yield Notice(
            f"The training weights change the classes' shares, but those of the eval set {name!r} "
            f"do not, so its {metric} keeps falling as the model overfits, and early stopping "
            "comes too late. Weight it alike, as in EvalSet(X, y, sample_weight=sklearn.utils."
            "class_weight.compute_sample_weight(class_weight, y)), or use eval_metric='roc_auc'."
        )


def stops_on_training_data(name: str) -> Notice:
    return Notice(
        f"Early stopping follows the last eval set, {name!r}, but that is the training data, on "
        "which nearly every round improves. Put the validation set last in eval_set."
    )


def _is_tilted(shard: Shard, deciding: Shard, device: Device, collective: Collective) -> bool:
    """Whether weights give training other class shares than its rows and the eval set have."""
    if shard.classes is None or shard.weight is None:
        return False
    weighted, *others = (
        class_totals(one, len(shard.classes), device, collective)
        for one in (shard, replace(shard, weight=None), deciding)
    )
    ratios = [(totals / weighted.clip(1))[(totals > 0) & (weighted > 0)] for totals in others]
    return all(len(ratio) and ratio.max() >= _LEAST_TILT * ratio.min() for ratio in ratios)
