"""The second stage of a fit, and the one training loop: from a binned dataset to trees.

It knows nothing of frames or of Dask. Every rank runs it on its own rows, and since the ranks sum
their histograms, all of them grow the same trees. A cross-validation is the same loop, in which a
round has the trees of every fold.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from gpugbm.backend import user_code
from gpugbm.collective import Collective
from gpugbm.job import HeldOutScores, Job, Progress, RoundResult, deciding_values
from gpugbm.model.model import Model
from gpugbm.objectives import Objective, resolve_objective
from gpugbm.training.carryover import Carryover, ScoreKeeper
from gpugbm.training.checkpoint_check import CheckpointCheck
from gpugbm.training.data_digest import digest_data, digest_folds
from gpugbm.training.dataset import BinnedDataset, EvalDataset, raw_scores
from gpugbm.training.diagnosis import diagnose, explain_mismatches
from gpugbm.training.evaluation import EarlyStopping, Evaluation, is_out_of_patience
from gpugbm.training.observer_proxy import ObserverProxy
from gpugbm.training.out_of_fold import score_held_out_rows
from gpugbm.training.round_grower import RoundGrower
from gpugbm_kernels.device import Device


def boost(
    job: Job,
    dataset: BinnedDataset,
    eval_datasets: Sequence[EvalDataset],
    device: Device,
    collective: Collective,
    observer: ObserverProxy,
    carryover: Carryover | None = None,
) -> list[HeldOutScores]:
    """Grow rounds until the job is done, and report each. Returns any predictions that it wants."""
    objective = resolve_objective(job.params, dataset.info.n_classes)
    max_delta_step = job.params.max_delta_step or objective.max_delta_step
    params = replace(job.params, max_delta_step=max_delta_step)
    job = replace(job, params=params)

    with observer.phase("start"):
        progress, digest = _find_start(
            job, objective, dataset, eval_datasets, device, collective, observer
        )
        keeper = ScoreKeeper(carryover, digest, collective) if carryover else None
        if carryover:  # The observer has accepted the data, so later attempts will have the same.
            carryover.keep_cuts(dataset)
        scores_of = partial(
            keeper.raw_scores if keeper else raw_scores, progress.model, device=device
        )
        scores = scores_of(dataset)
        evaluation = Evaluation(
            job, objective, dataset, eval_datasets, scores_of, scores, device, collective
        )
        stopping = EarlyStopping(job, objective)
        grower = RoundGrower(
            params, objective, dataset, scores, device, collective, evaluation.eval_scores
        )

    has_metrics = bool(eval_datasets or job.folds)
    with closing(grower), closing(evaluation):
        while not _is_done(progress, job):
            index, metrics, best = progress.model.n_rounds, {}, None
            with observer.phase("trees"):
                grower.queue_round(index, progress.learning_rate)
            if has_metrics:
                with observer.phase("evaluate"):
                    evaluation.queue_metrics()
            with observer.phase("trees"):
                trees = grower.take_round()  # the round's one wait for a GPU
            if has_metrics:
                with observer.phase("evaluate"):
                    metrics = evaluation.read_metrics()
                    best = stopping.best_with(metrics, progress)
            result = RoundResult(index, trees, metrics, best)
            progress.add(result)
            with user_code(device):  # In a local fit, the observer runs the user's callbacks.
                answer = observer.observe(result, has_callbacks=job.has_callbacks)
            progress.apply(answer)
            if keeper:
                keeper.after_round(progress.model.n_rounds)
    del grower, evaluation, keeper, scores_of  # The diagnosis may need their memory for a round.

    observer.notify(diagnose(job, objective, dataset, progress, scores, device, collective))
    observer.notify(explain_mismatches(progress.model, dataset, eval_datasets))
    if job.folds and job.folds.wants_predictions:
        return list(score_held_out_rows(progress.model, dataset, scores, device))
    return []


def _find_start(
    job: Job,
    objective: Objective,
    dataset: BinnedDataset,
    eval_datasets: Sequence[EvalDataset],
    device: Device,
    collective: Collective,
    observer: ObserverProxy,
) -> tuple[Progress, str | None]:
    """Offer the observer a model without trees. It answers with that, or with trees to go on from.

    Those come from a warm start, from a checkpoint, or from an earlier attempt. The data's digest
    is returned too, if the job wants one.
    """
    info, folds = dataset.info, dataset.folds_or_all_rows(device)
    if info.base_margin is None:
        infos = folds.training_infos(device, collective)
        base_score = np.hstack([objective.base_score(one, device, collective) for one in infos])
    else:  # The first round's leaves hold the intercepts.
        base_score = np.zeros(len(folds) * info.n_outputs)
    model = Model(
        dataset.schema,
        objective.name,
        objective.user_setting,
        objective.link,
        base_score,
        np.arange(len(info.target)) if info.is_multilabel else info.classes,
    )
    digest = None
    if job.wants_digest:
        digest = digest_data(job.params, dataset, eval_datasets, device, collective)
        if job.folds:
            digest = digest_folds(digest, job.folds, folds, device, collective)
    progress = observer.begin(Progress(model, job.params.learning_rate, n_folds=len(folds)), digest)

    # A checkpoint may have been made with other functions of the user's. If so, ask again.
    check = CheckpointCheck(job, objective, dataset, eval_datasets, device, collective)
    while not check.reproduces(progress):
        progress = observer.reject()
    return progress, digest


def _is_done(progress: Progress, job: Job) -> bool:
    model, params, pruner = progress.model, job.params, job.folds and job.folds.pruner
    if pruner and progress.history and pruner.verdict(deciding_values(progress.history)):
        return True
    return (
        progress.stopped
        or is_out_of_patience(model, params)
        or model.n_rounds >= params.n_estimators
    )
