"""The one training loop. Every rank runs it on its own rows; a local fit is a cluster of one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from time import perf_counter
from typing import TypeVar

import numpy as np

from gpugbm.booster import Booster
from gpugbm.collective import Collective
from gpugbm.data.binned import Binning, bin_rows, lay_out
from gpugbm.data.cuts import find_cuts
from gpugbm.data.part import Part
from gpugbm.data.shard import Shard, load_shards
from gpugbm.digest import digest_data
from gpugbm.evaluation import EvalSets, best_round, start_scores
from gpugbm.grower import Grower
from gpugbm.job import Job, Observer, Progress, RankSummary, Round
from gpugbm.objectives import Objective, count_outputs, resolve_objective
from gpugbm.params import Params
from gpugbm.refit import QuantileLeaves
from gpugbm.tree import Tree
from gpugbm.workspace import make_books, make_rows, plan_capacity
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import Bins

Value = TypeVar("Value")


def train(
    job: Job,
    parts: Sequence[Part],
    eval_parts: Sequence[Sequence[Part]],
    device: Device,
    collective: Collective,
    observer: Observer | None,
) -> RankSummary:
    """One rank's whole fit. The trees reach the caller through rank 0's observer."""
    params, clock = job.params, _Clock()
    with clock("read"):
        shard, eval_shards = load_shards(
            params,
            parts,
            eval_parts,
            collective,
            eval_names=job.eval_names,
            schema=job.schema,
            classes=job.classes,
        )
        objective = resolve_objective(params, None if shard.classes is None else len(shard.classes))
        objective.check_target(shard.target)
        params = replace(params, max_delta_step=params.max_delta_step or objective.max_delta_step)
        shard = _moved(shard, device)
    with clock("cuts"):
        cuts = find_cuts(shard, params.max_bin, device, collective)
        binning = lay_out(cuts, shard.schema, shard.n_global_rows)
    with clock("bin"):
        bins = bin_rows(shard, binning, device)
    with clock("start"):
        blank = Progress(_blank_booster(objective, shard, device, collective), params.learning_rate)
        digest = None
        if job.wants_digest:
            digest = digest_data(shard, eval_shards, binning, bins, device, collective)
        progress = _from_rank_0(observer.begin(blank, digest) if observer else None, collective)
        booster = progress.booster
        eval_sets = EvalSets(
            job.eval_names, eval_shards, params, objective, booster, device, collective
        )
        scores = start_scores(booster, shard, device)
        rounds = _Rounds(params, objective, shard, binning, bins, scores, device, collective)

    with closing(rounds):
        while not _is_done(progress, params):
            index = progress.booster.n_rounds
            with clock("trees"):
                trees = rounds.grow(index, progress.learning_rate)
            round_ = Round(index, trees, {}, None)
            if job.eval_names:
                with clock("evaluate"):
                    round_ = replace(round_, scores=eval_sets.score(trees))
                    best = best_round(round_.added_to(progress.history), params, objective)
                    round_ = replace(round_, best_iteration=best)
            progress.add(round_)
            verdict = observer.observe(round_) if observer else None
            if job.steered:
                progress.obey(_from_rank_0(verdict, collective))
    return RankSummary(
        device.name, shard.n_rows, dict(clock.seconds), collective.calls, collective.bytes
    )


class _Rounds:
    """Grows a round's trees, one for each output, and keeps the scores up to date."""

    def __init__(
        self,
        params: Params,
        objective: Objective,
        shard: Shard,
        binning: Binning,
        bins: Bins,
        scores: Array,
        device: Device,
        collective: Collective,
    ) -> None:
        self._params, self._device = params, device
        self._differentiate = objective.bind(shard, device, collective)
        self._row_numbers = device.asarray(shard.row_numbers()) if params.subsample < 1 else None
        level, self._leaves = objective.leaf_quantile, None
        if level is not None:
            self._leaves = QuantileLeaves(level, params, shard, device, collective)
        lone_cpu = collective.size == 1 and device.kind == "cpu"
        capacity = plan_capacity(params, shard.n_global_rows, binning.n_bins, lone_cpu)
        n_shards, n_chunks = device.shape_work(shard.n_rows, shard.schema.n_features)
        self._rows = make_rows(scores, capacity, n_shards, level is not None, device)
        books = make_books(params, shard, binning, capacity, n_chunks, device, collective)
        self._grower = Grower(binning, bins, self._rows, books, capacity, device, collective)

    def close(self) -> None:
        self._grower.close()

    def grow(self, index: int, learning_rate: float) -> tuple[Tree, ...]:
        rows, params = self._rows, self._params
        self._differentiate(rows.scores, rows.gradients)
        seeds = np.random.SeedSequence([params.random_state, index])
        row_seed, *tree_seeds = seeds.generate_state(1 + len(rows.scores), np.uint64) >> 2
        if self._row_numbers is not None:
            self._device.sample_rows(
                rows.gradients, self._row_numbers, int(row_seed), params.subsample
            )
        return tuple(
            self._grow_tree(output, int(seed), learning_rate)
            for output, seed in enumerate(tree_seeds)
        )

    def _grow_tree(self, output: int, seed: int, learning_rate: float) -> Tree:
        tree = self._grower.grow(output, seed, learning_rate)
        if self._leaves is None:
            return tree
        return self._leaves.refit(
            tree, self._grower.find_leaves(), output, self._rows.scores, learning_rate
        )


def _moved(shard: Shard, device: Device) -> Shard:
    weight = None if shard.weight is None else device.asarray(shard.weight)
    return replace(shard, target=device.asarray(shard.target), weight=weight)


def _blank_booster(
    objective: Objective, shard: Shard, device: Device, collective: Collective
) -> Booster:
    if shard.base_margin is None:
        base_score = objective.base_score(shard, device, collective)
    else:
        base_score = np.zeros(count_outputs(shard))
    return Booster(
        schema=shard.schema,
        objective=objective.name,
        link=objective.link,
        base_score=base_score,
        classes=shard.classes,
    )


def _is_done(progress: Progress, params: Params) -> bool:
    n_rounds, best = progress.booster.n_rounds, progress.booster.best_iteration
    patience = params.early_stopping_rounds
    has_stalled = patience is not None and best is not None and n_rounds - 1 - best >= patience
    return progress.stopped or has_stalled or n_rounds >= params.n_estimators


def _from_rank_0(value: Value | None, collective: Collective) -> Value:
    sent = collective.allgather(value)[0]
    assert sent is not None
    return sent


class _Clock:
    """Seconds by phase."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.seconds[phase] += perf_counter() - start
