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
from gpugbm.data.binned import bin_rows
from gpugbm.data.binning import lay_out
from gpugbm.data.cuts import find_cuts
from gpugbm.data.part import Part
from gpugbm.data.shard import Shard, load_shards
from gpugbm.job import Job, Observer, Progress, RankSummary, Round
from gpugbm.model.label_text import check_storable
from gpugbm.objectives import Objective, count_outputs, resolve_objective
from gpugbm.params import Params
from gpugbm.training.constraints import check_constraints
from gpugbm.training.digest import digest_data
from gpugbm.training.evaluation import EvalSets, best_round, start_scores
from gpugbm.training.memory import check_memory, row_state_bytes, tree_bytes
from gpugbm.training.rounds import Rounds
from gpugbm_kernels.device import Device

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
        check_storable(shard.classes)
        objective = resolve_objective(params, None if shard.classes is None else len(shard.classes))
        objective.check_target(shard.target)
        objective.check_scale(shard, collective)
        params = replace(params, max_delta_step=params.max_delta_step or objective.max_delta_step)
        check_constraints(params, shard.schema)
        check_memory(row_state_bytes(params, shard, eval_shards, device), device)
        shard = _moved(shard, device)
    with clock("cuts"):
        cuts = find_cuts(shard, params.max_bin, device, collective)
        binning = lay_out(cuts, shard.schema, shard.n_global_rows)
        needs = row_state_bytes(params, shard, eval_shards, device)
        check_memory(needs | tree_bytes(params, shard, cuts, binning, device, collective), device)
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
        rounds = Rounds(params, objective, shard, binning, bins, scores, device, collective)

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
        objective_setting=objective.setting,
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
