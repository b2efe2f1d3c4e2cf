"""The one training loop. Every rank runs it on its own rows; a local fit is a cluster of one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import TypeVar

import numpy as np

from gpugbm.backend import user_code
from gpugbm.booster import Booster
from gpugbm.collective import Collective
from gpugbm.data.binned import bin_rows
from gpugbm.data.binning import lay_out
from gpugbm.data.cuts import find_cuts
from gpugbm.data.part import Part
from gpugbm.data.shard import Shard, load_shards
from gpugbm.job import Job, Observer, Progress, RankSummary, Round
from gpugbm.model.label_text import check_storable
from gpugbm.model.tree import Tree
from gpugbm.notices import Notice
from gpugbm.objectives import Objective, count_outputs, resolve_objective
from gpugbm.params import Params
from gpugbm.training.constraints import check_constraints
from gpugbm.training.diagnosis import diagnose, explain_mismatches
from gpugbm.training.digest import digest_data
from gpugbm.training.evaluation import EarlyStopping, EvalSets, has_stalled, start_scores
from gpugbm.training.intercepts import grow_with_intercepts
from gpugbm.training.memory import check_memory, row_state_bytes, tree_bytes
from gpugbm.training.replay import Replay
from gpugbm.training.rounds import Rounds
from gpugbm.training.stopping_checks import check_early_stopping
from gpugbm_kernels.device import Array, Device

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

    def notify(found: Iterable[Notice]) -> None:
        if (notices := list(found)) and observer:
            observer.notify(notices)

    with clock("read"):
        notices: list[Notice] = []
        shard, eval_shards = load_shards(
            params,
            parts,
            eval_parts,
            collective,
            eval_names=job.eval_names,
            schema=job.schema,
            classes=job.classes,
            notices=notices,
        )
        check_storable(shard.classes)
        objective = resolve_objective(params, None if shard.classes is None else len(shard.classes))
        objective.check_target(shard.target)
        objective.check_scale(shard, collective)
        params = replace(params, max_delta_step=params.max_delta_step or objective.max_delta_step)
        check_constraints(params, shard, notices)
        notify(notices)
        check_memory(row_state_bytes(params, shard, eval_shards, device), device)
        shard = shard.on(device)
        notify(check_early_stopping(job, objective, shard, eval_shards, device, collective))
    with clock("cuts"):
        cuts = find_cuts(shard, params.max_bin, device, collective)
        binning = lay_out(cuts, shard.schema, shard.n_global_rows)
        needs = row_state_bytes(params, shard, eval_shards, device)
        check_memory(needs | tree_bytes(params, shard, cuts, binning, device, collective), device)
    with clock("bin"):
        bins = bin_rows(shard, binning, device)

    def open_rounds(params: Params, scores: Array) -> Rounds:
        return Rounds(params, objective, shard, binning, bins, scores, device, collective)

    def open_eval_sets(booster: Booster) -> EvalSets:
        return EvalSets(job.eval_names, eval_shards, params, objective, booster, device, collective)

    with clock("start"):
        blank = Progress(_blank_booster(objective, shard, device, collective), params.learning_rate)
        digest = None
        if job.wants_digest:
            digest = digest_data(job, shard, eval_shards, binning, bins, device, collective)
        progress = _from_rank_0(observer.begin(blank, digest) if observer else None, collective)
        replay = Replay(job, shard, device, partial(open_rounds, params), open_eval_sets)
        while not replay.reproduces(progress):
            progress = _from_rank_0(observer.reject() if observer else None, collective)
        eval_sets, stopping = open_eval_sets(progress.booster), EarlyStopping(params, objective)
        scores = start_scores(progress.booster, shard, device)
        rounds = open_rounds(params, scores)

    with closing(rounds):
        while not _is_done(progress, params):
            index = progress.booster.n_rounds
            with clock("trees"):
                if index == 0 and shard.base_margin is not None:
                    grow = partial(rounds.grow, index, progress.learning_rate)
                    trees = grow_with_intercepts(grow, objective, shard, scores, device, collective)
                else:
                    trees = rounds.grow(index, progress.learning_rate)
            round_ = Round(index, trees, {}, None)
            if job.eval_names:
                with clock("evaluate"):
                    found = eval_sets.score(trees)
                    round_ = Round(index, trees, found, stopping.best_with(found, progress))
            progress.add(round_)
            with user_code(device):  # the callbacks
                verdict = observer.observe(round_) if observer else None
            if job.steered:
                progress.obey(_from_rank_0(verdict, collective))
    del rounds  # a trial needs its memory

    def trial(params: Params) -> tuple[Tree, ...]:
        with closing(open_rounds(params, scores.copy())) as rounds:
            return rounds.grow(progress.booster.n_rounds, progress.learning_rate)

    notify(
        diagnose(replace(job, params=params), progress.booster, shard, binning, trial, collective)
    )
    notify(explain_mismatches(job, progress.booster, [shard, *eval_shards], collective))
    return RankSummary(
        device.name, shard.n_rows, dict(clock.seconds), collective.calls, collective.bytes
    )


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
    booster = progress.booster
    return (
        progress.stopped or has_stalled(booster, params) or booster.n_rounds >= params.n_estimators
    )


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
