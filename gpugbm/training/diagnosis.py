"""Checks a finished fit, and warns if it has learned nothing or has probably misread its data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.error_messages import describe_location, listed
from gpugbm.data.exact_sums import exact_sum
from gpugbm.job import Job, Progress
from gpugbm.model import fold_models
from gpugbm.model.model import Model
from gpugbm.model.tree import Tree
from gpugbm.notices import Notice
from gpugbm.objectives import Objective
from gpugbm.objectives.links import MULTINOMIAL_LOGIT
from gpugbm.params import Params
from gpugbm.training.dataset import BinnedDataset, EvalDataset
from gpugbm.training.evaluation import is_out_of_patience
from gpugbm.training.round_grower import RoundGrower
from gpugbm_kernels.device import Array, Device

# The parameters that can forbid every split, each with the value that forbids none.
_UNRESTRICTED: dict[str, Any] = {
    "min_child_weight": 0.0,
    "min_samples_leaf": None,
    "min_split_loss": 0.0,
    "reg_alpha": 0.0,
    "monotone_constraints": None,
    "subsample": 1.0,
    "colsample_bytree": 1.0,
    "colsample_bylevel": 1.0,
    "colsample_bynode": 1.0,
}
# A fit can learn little if its hessians add up to less than those of 10 ordinary rows, unless that
# is simply because it has few rows: their mean must also be below 1/20.
_FEW_ROWS, _ROWS_PER_UNIT = 10, 20
_LIGHT_WEIGHT = 0.5  # If the mean weight is below this, it explains small hessians.
_SCALE_WEIGHTS = "Scale sample_weight to a mean of 1, or lower min_child_weight and reg_lambda"
_LOWER_PARAMETERS = (
    "Lower min_child_weight and reg_lambda: a rare class, or a tiny target under a log link, has "
    "small hessians"
)


def diagnose(
    job: Job,
    objective: Objective,
    dataset: BinnedDataset,
    progress: Progress,
    scores: Array,
    device: Device,
    collective: Collective,
) -> Iterator[Notice]:
    """Say why the fit learned nothing or little, if so. `scores` are the rows' final raw scores.

    Every rank has the same trees, and so makes the same collective calls as it iterates. Of
    several folds, the first stands for all.
    """
    params, model = job.params, fold_models.unstack(progress.model, progress.n_folds)[0]
    info, width = dataset.info, model.n_outputs
    if dataset.folds:
        info = dataset.folds.training_info(0, device, collective)
        dataset, scores = replace(dataset, folds=dataset.folds.first()), scores[:width]
    trees = model.trees[job.n_earlier_rounds * width :]
    if not trees:
        return

    def advise() -> str:
        is_light = info.weight is not None and (
            exact_sum(info.weight, collective) < _LIGHT_WEIGHT * info.n_global_rows
        )
        return _SCALE_WEIGHTS if is_light else _LOWER_PARAMETERS

    # One class may have no splits, since the other classes' trees still move its probability. But
    # any other output without splits is predicted as a constant.
    constant = [output for output in range(width) if not _has_split(trees[output::width])]
    if len(constant) == width or (constant and model.link != MULTINOMIAL_LOGIT):
        hessian = max(trees[output].cover[0] for output in constant)

        def splits_under(params: Params) -> bool:
            """Grow the next round as stumps under other parameters, on a copy of the scores."""
            params = replace(params, max_depth=1)
            grower = RoundGrower(params, objective, dataset, scores.copy(), device, collective)
            with closing(grower):
                stumps = grower.grow_trees(model.n_rounds, progress.learning_rate)
            return _has_split([stumps[output] for output in constant])

        cause = _explain_no_split(params, hessian, dataset.layout, splits_under, advise)
        noun = "labels" if info.is_multilabel else "targets"
        noun = noun if objective.predicts_targets else "outputs"
        which = "" if len(constant) == width else f" for the {noun} {listed(constant)}"
        yield Notice(f"No tree of this fit{which} has a split, so it learned a constant: {cause}.")
        return
    hessian = max(tree.cover[0] for tree in trees[:width])
    unit = min(1.0, max(params.min_child_weight, params.reg_lambda))
    if hessian < min(_FEW_ROWS * unit, info.n_global_rows / _ROWS_PER_UNIT):
        advice = advise()
        text = (
            f"This fit can learn little: the hessians of all {info.n_global_rows:,} rows add up "
            f"to {hessian:.3g}, beside min_child_weight={params.min_child_weight:g} and "
            f"reg_lambda={params.reg_lambda:g}. {advice}."
        )
        # A rare class also has small hessians, and may still be learned, so that is only a note.
        yield Notice(text, is_warning=advice == _SCALE_WEIGHTS)
    if model.best_iteration == job.n_earlier_rounds and is_out_of_patience(model, params):
        yield Notice(
            "Early stopping kept only the first round of this fit, as no later one improved the "
            "last metric on the last eval set. Check that this set resembles the training data, "
            "and a Metric's greater_is_better; or use a smoother eval_metric, a lower "
            "learning_rate or more early_stopping_rounds."
        )


def explain_mismatches(
    model: Model, dataset: BinnedDataset, eval_datasets: Sequence[EvalDataset]
) -> Iterator[Notice]:
    """Say where rows were probably misread, in the columns that the finished model splits on."""
    by_location = {"the rows to train on": dataset.mismatches}
    by_location |= {describe_location(None, one.name): one.mismatches for one in eval_datasets}
    for location, mismatches in by_location.items():
        for text in sorted(model.mismatch_warnings(mismatches)):
            yield Notice(f"In {location}: {text}")


def _explain_no_split(
    params: Params,
    hessian: float,
    layout: BinLayout,
    splits_under: Callable[[Params], bool],
    advise: Callable[[], str],
) -> str:
    """Find the cause by experiment: grow stumps with the restricting parameters relaxed.

    If relaxing them all gives a split, they are put back one by one. Those that cannot be put back
    without losing the split are the cause.
    """
    if layout.features["size"].max() < 2:
        return "each column of X has one value in all rows"

    def splits_without(names: list[str]) -> bool:
        relaxed = {name: _UNRESTRICTED[name] for name in names}
        return bool(names) and splits_under(replace(params, **relaxed))

    culprits = [
        name
        for name, free in _UNRESTRICTED.items()
        if (getattr(params, name) is not None if free is None else getattr(params, name) != free)
    ]
    if not splits_without(culprits):
        return _explain_by_data(params, hessian)
    for name in culprits[::-1]:
        if splits_without(others := [other for other in culprits if other != name]):
            culprits = others
    if "min_child_weight" in culprits:
        return (
            f"no split leaves both sides min_child_weight={params.min_child_weight:g} in hessians, "
            f"of which all rows have {hessian:.3g}. {advise()}"
        ) + "".join(f". Relax {name} too" for name in culprits[1:])
    return f"every split is ruled out by {' and '.join(culprits)}. Relax that"


def _explain_by_data(params: Params, hessian: float) -> str:
    if params.task == "ranking" and hessian <= 0:
        return "no query has rows of different relevance. Check that qid groups several rows"
    if hessian <= 0:
        return "the objective's hessians do not add up to a positive number"
    return (
        "no split of any column lowers the loss. Either y is constant, or fitted already, or the "
        "columns say nothing of it, as with categories that have a row or two each"
    )


def _has_split(trees: Sequence[Tree]) -> bool:
    return any(len(tree.feature) > 1 for tree in trees)
