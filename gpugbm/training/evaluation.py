"""Computes the eval sets' metrics round by round, and finds the best round."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from gpugbm.collective import Collective
from gpugbm.job import History, MetricValues, Progress
from gpugbm.metrics import EvalData, resolve_metrics
from gpugbm.model.model import Model
from gpugbm.model.tree import Tree
from gpugbm.objectives import Objective
from gpugbm.params import Params
from gpugbm.training.dataset import EvalDataset, raw_scores
from gpugbm_kernels.device import Device

Value = TypeVar("Value")


class Evaluation:
    """Keeps the raw scores of this rank's eval rows, starting from those under `model`."""

    def __init__(
        self,
        datasets: Sequence[EvalDataset],
        params: Params,
        objective: Objective,
        model: Model,
        device: Device,
        collective: Collective,
    ) -> None:
        self._datasets, self._link, self._device = datasets, objective.link, device
        self._scores = {dataset.name: raw_scores(model, dataset, device) for dataset in datasets}
        self._evaluators = {}  # by eval set, then by metric
        for dataset in datasets:
            data = EvalData(dataset.name, dataset.info, device, collective)
            specs = resolve_metrics(params, objective).items()
            self._evaluators[dataset.name] = {name: one.make_evaluator(data) for name, one in specs}

    def add_trees(self, trees: Sequence[Tree]) -> MetricValues:
        """Add whole rounds, and compute each metric over all ranks' rows. All ranks call it."""
        values = {}
        for dataset in self._datasets:
            scores, evaluators = self._scores[dataset.name], self._evaluators[dataset.name]
            dataset.add_scores(trees, scores, self._device)
            predicted = self._link.inverse(scores, self._device)
            values[dataset.name] = {name: one(predicted) for name, one in evaluators.items()}
        return values


class EarlyStopping:
    """Follows the last metric on the last eval set. The first round with its best value wins."""

    def __init__(self, params: Params, objective: Objective) -> None:
        self._is_on = params.early_stopping_rounds is not None
        *_, (self._metric, spec) = resolve_metrics(params, objective).items()
        self._sign = -1.0 if spec.greater_is_better else 1.0  # With it, lower is always better.

    def best_round(self, history: History) -> int | None:
        """None without early stopping, or while the metric has no value but NaN."""
        if not self._is_on or not history:
            return None
        losses = self._sign * np.array(self._followed(history), np.float64)
        return None if np.isnan(losses).all() else int(np.nanargmin(losses))

    def best_with(self, metrics: MetricValues, progress: Progress) -> int | None:
        """The best round once the next one has these values. This takes constant time."""
        best, loss = progress.model.best_iteration, self._sign * self._followed(metrics)
        if not self._is_on or math.isnan(loss):
            return best
        is_better = best is None or loss < self._sign * self._followed(progress.history)[best]
        return progress.model.n_rounds if is_better else best

    def _followed(self, by_set: Mapping[str, Mapping[str, Value]]) -> Value:
        return [*by_set.values()][-1][self._metric]


def is_out_of_patience(model: Model, params: Params) -> bool:
    """Whether `early_stopping_rounds` have passed since the best round."""
    best, patience = model.best_iteration, params.early_stopping_rounds
    return patience is not None and best is not None and model.n_rounds - 1 - best >= patience
