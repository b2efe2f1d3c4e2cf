"""Checks of the data against the objective and early stopping, made before any row is binned."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.binned_matrix import bin_rows
from gpugbm.data.error_messages import describe_location, error_context
from gpugbm.data.exact_sums import largest_magnitude
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.row_hashes import mix_bins, mix_values, sum_feature_hashes
from gpugbm.data.shard import Shard
from gpugbm.job import Job
from gpugbm.metrics import deciding_metric
from gpugbm.notices import Notice
from gpugbm.objectives import Objective, resolve_objective
from gpugbm.training.dataset import BinnedDataset
from gpugbm_kernels.device import Device
from gpugbm_kernels.layout import BinnedMatrix

_LEAST_GRADIENT = 1e-25  # Gradients are float32, whose range ends 13 decades below this.
# Two data sets count as differently balanced once some two classes' odds differ by this factor.
_LEAST_ODDS_RATIO = 2.0


def check_targets(
    objective: Objective, info: MetaInfo, eval_infos: Mapping[str, MetaInfo], collective: Collective
) -> None:
    """Refuse targets for which the loss is undefined, or whose gradients would underflow."""
    objective.check_target(info.target)
    objective.check_training_rows(info, collective)
    for name, eval_info in eval_infos.items():
        with error_context(describe_location(None, name)):
            objective.check_target(eval_info.target)
    # Gradients that underflow would leave the model a constant, with no sign of why.
    factors = objective.gradient_factors(info, collective)
    if info.weight is not None:
        factors["weights"] = largest_magnitude(info.weight, collective)
    if math.prod(factors.values()) < _LEAST_GRADIENT:
        raise ValueError(
            f"The {' times the '.join(factors)} are below {_LEAST_GRADIENT} in size. Scale them up."
        )


def check_early_stopping(
    job: Job,
    training: Shard | BinnedDataset,
    eval_shards: Mapping[str, Shard],
    device: Device,
    collective: Collective,
) -> Iterator[Notice]:
    """Warn of an eval set or a metric by which early stopping would stop at the wrong round.

    It makes collective calls as it is iterated, so all ranks must exhaust it.
    """
    params = job.params
    if params.early_stopping_rounds is None or not (eval_shards or job.folds):
        return
    objective = resolve_objective(params, training.info.n_classes)
    metric, spec = deciding_metric(params, objective)
    if not objective.has_own_metric and params.eval_metric is None:
        yield Notice(
            f"Early stopping follows {metric!r}, as a custom objective has no metric of its own, "
            "and may stop far from the best round of your loss. Pass that loss as "
            f"eval_metric=Metric(function), or eval_metric={metric!r} if you mean it."
        )
    if job.folds:  # The held-out rows decide, and they are weighted as the training rows are.
        return
    *_, (name, deciding) = eval_shards.items()
    if _have_same_rows(training, deciding, device, collective):
        yield stops_on_training_data(name)
    elif spec.needs_calibration and _is_rebalanced(
        training.info, deciding.info, device, collective
    ):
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


def _have_same_rows(
    training: Shard | BinnedDataset, other: Shard, device: Device, collective: Collective
) -> bool:
    """Whether two data sets hold the same targets and features over all ranks, in any order.

    If only the bins are left of the training rows, the other rows are binned alike to compare them.
    """

    def total(rows: Shard | BinnedDataset, with_features: bool) -> int:
        hashes = device.xp.zeros(rows.info.n_rows, np.int64)
        mix_values(hashes, rows.info.target, device)
        if with_features and isinstance(training, BinnedDataset):
            mix_bins(hashes, training.layout, _bins_of(rows, training.layout, device), device)
        elif with_features and isinstance(rows, Shard):
            return collective.allreduce(sum_feature_hashes(hashes, rows.tables, device)).item()
        return collective.allreduce(np.array([int(hashes.sum())], np.int64)).item()

    # The features take longest, so they are read only if all else agrees.
    return training.info.n_global_rows == other.info.n_global_rows and all(
        total(training, with_features) == total(other, with_features)
        for with_features in (False, True)
    )


def _bins_of(rows: Shard | BinnedDataset, layout: BinLayout, device: Device) -> BinnedMatrix:
    """Bins that are fit only to be hashed: the layout may have no bin for a missing value."""
    if isinstance(rows, BinnedDataset):
        return rows.bins
    bins = bin_rows(rows.tables, layout, device)
    return bins._replace(entries=device.xp.minimum(bins.entries, layout.n_bins - 1))


def _is_rebalanced(
    training: MetaInfo, deciding: MetaInfo, device: Device, collective: Collective
) -> bool:
    """Whether weights give training other class shares than its own rows and the eval set have."""
    if training.classes is None or training.is_multilabel or training.weight is None:
        return False
    weighted, *others = (
        info.class_totals(device, collective)
        for info in (training, replace(training, weight=None), deciding.on(device))
    )
    ratios = [(totals / weighted.clip(1))[(totals > 0) & (weighted > 0)] for totals in others]
    return all(len(ratio) and ratio.max() >= _LEAST_ODDS_RATIO * ratio.min() for ratio in ratios)
