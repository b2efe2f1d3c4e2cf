"""Scores the eval sets round by round, and finds the best round."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpugbm.booster import Booster
from gpugbm.collective import Collective
from gpugbm.data.blame import blaming
from gpugbm.data.pieces import place_name
from gpugbm.data.shard import Shard
from gpugbm.job import History, Scores
from gpugbm.metrics import Measure, Sample, resolve_metrics
from gpugbm.model import forest
from gpugbm.model.links import to_target_scale
from gpugbm.model.tree import Tree
from gpugbm.objectives import Objective
from gpugbm.params import Params
from gpugbm_kernels.device import Array, Device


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
        """Add one round's trees, and measure over all ranks' rows. A collective call."""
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


def best_round(history: History, params: Params, objective: Objective) -> int | None:
    """The first round with the best value of the last metric on the last eval set.

    None without early stopping, or while that metric has no value but NaN.
    """
    if params.early_stopping_rounds is None or not history:
        return None
    *_, (name, measure) = resolve_metrics(params, objective).items()
    values = np.array([*history.values()][-1][name], np.float64)
    if np.isnan(values).all():
        return None
    return int(np.nanargmax(values) if measure.greater_is_better else np.nanargmin(values))
