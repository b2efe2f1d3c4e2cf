"""Scores the eval sets round by round, and finds the best round."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from gpugbm.booster import Booster
from gpugbm.collective import Collective
from gpugbm.data.blame import blaming
from gpugbm.data.pieces import place_name
from gpugbm.data.shard import Shard
from gpugbm.job import History, Progress, Scores
from gpugbm.metrics import Measure, Sample, resolve_metrics
from gpugbm.model import forest
from gpugbm.model.links import to_target_scale
from gpugbm.model.tree import Tree
from gpugbm.objectives import Objective
from gpugbm.params import Params
from gpugbm_kernels.device import Array, Device

Value = TypeVar("Value")


def start_scores(booster: Booster, shard: Shard, device: Device) -> Array:
    """A shard's raw scores under the trees so far, float64 [output, row]."""
    scores = device.xp.empty((booster.n_outputs, shard.n_rows))
    start = booster._base_score[:, None] if shard.base_margin is None else shard.base_margin
    scores[...] = device.asarray(start)
    forest.add_scores(booster._trees, shard.tables, scores, device)
    return scores


class EvalSets:
    """This rank's rows of each eval set, with their raw scores under the model so far."""

    def __init__(
        self,
        names: Sequence[str],
        shards: Sequence[Shard],
        params: Params,
        objective: Objective,
        booster: Booster,
        device: Device,
        collective: Collective,
    ) -> None:
        measures = resolve_metrics(params, objective) if names else {}
        self._sets = {
            name: _Watched(Sample(name, shard, device, collective), measures, objective, booster)
            for name, shard in zip(names, shards, strict=True)
        }

    def score(self, trees: Sequence[Tree]) -> Scores:
        """Add whole rounds of trees, and measure over all ranks' rows. A collective call."""
        return {name: watched.score(trees) for name, watched in self._sets.items()}


class _Watched:
    def __init__(
        self, sample: Sample, measures: dict[str, Measure], objective: Objective, booster: Booster
    ) -> None:
        shard, device = sample.shard, sample.device
        with blaming(place_name(None, sample.name)):
            objective.check_target(sample.target)
        self._device, self._link = device, objective.link
        self._tables = tuple(table.on(device) for table in shard.tables)
        self._raw = start_scores(booster, replace(shard, tables=self._tables), device)
        self._scorers = {name: measure.prepare(sample) for name, measure in measures.items()}

    def score(self, trees: Sequence[Tree]) -> dict[str, float]:
        forest.add_scores(trees, self._tables, self._raw, self._device)
        predicted = to_target_scale(self._link, self._raw, self._device)
        return {name: scorer(predicted) for name, scorer in self._scorers.items()}


class EarlyStopping:
    """Follows the last metric on the last eval set. The first round with its best value wins."""

    def __init__(self, params: Params, objective: Objective) -> None:
        self._is_on = params.early_stopping_rounds is not None
        *_, (self._metric, measure) = resolve_metrics(params, objective).items()
        self._sign = -1.0 if measure.greater_is_better else 1.0

    def best_round(self, history: History) -> int | None:
        """None without early stopping, or while the metric has no value but NaN."""
        if not self._is_on or not history:
            return None
        losses = self._sign * np.array(self._followed(history), np.float64)
        return None if np.isnan(losses).all() else int(np.nanargmin(losses))

    def best_with(self, scores: Scores, progress: Progress) -> int | None:
        """The best round once these scores are added, without a look at the rounds between."""
        best, loss = progress.booster.best_iteration, self._sign * self._followed(scores)
        if not self._is_on or math.isnan(loss):
            return best
        is_better = best is None or loss < self._sign * self._followed(progress.history)[best]
        return progress.booster.n_rounds if is_better else best

    def _followed(self, by_set: Mapping[str, Mapping[str, Value]]) -> Value:
        return [*by_set.values()][-1][self._metric]


def has_stalled(booster: Booster, params: Params) -> bool:
    best, patience = booster.best_iteration, params.early_stopping_rounds
    return patience is not None and best is not None and booster.n_rounds - 1 - best >= patience
