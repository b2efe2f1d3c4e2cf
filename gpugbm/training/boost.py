"""The second stage of a fit, and the one training loop: from a binned dataset to trees.

It knows nothing of frames or of Dask. Every rank runs it on its own rows, and since the ranks sum
their histograms, all of them grow the same trees.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from gpugbm.backend import user_code
from gpugbm.collective import Collective
from gpugbm.job import Job, Progress, RoundResult
from gpugbm.model.model import Model
from gpugbm.objectives import Objective, resolve_objective
from gpugbm.params import Params
from gpugbm.training.checkpoint_check import CheckpointCheck
from gpugbm.training.data_digest import digest_data
from gpugbm.training.dataset import BinnedDataset, EvalDataset, raw_scores
from gpugbm.training.diagnosis import diagnose, explain_mismatches
from gpugbm.training.evaluation import EarlyStopping, Evaluation, is_out_of_patience
from gpugbm.training.observer_proxy import ObserverProxy
from gpugbm.training.round_grower import RoundGrower
from gpugbm_kernels.device import Device


def boost(
    job: Job,
    dataset: BinnedDataset,
    eval_datasets: Sequence[EvalDataset],
    device: Device,
    collective: Collective,
    observer: ObserverProxy,
) -> None:
    """Grow rounds until the job is done, and report each one."""
    objective = resolve_objective(job.params, dataset.info.n_classes)
    max_delta_step = job.params.max_delta_step or objective.max_delta_step
    params = replace(job.params, max_delta_step=max_delta_step)
    job = replace(job, params=params)

    with observer.phase("start"):
        progress = _find_start(job, objective, dataset, eval_datasets, device, collective, observer)
        evaluation = Evaluation(
            eval_datasets, params, objective, progress.model, device, collective
        )
        stopping = EarlyStopping(params, objective)
        scores = raw_scores(progress.model, dataset, device)
        grower = RoundGrower(params, objective, dataset, scores, device, collective)

    with closing(grower):
        while not _is_done(progress, params):
            index = progress.model.n_rounds
            with observer.phase("trees"):
                trees = grower.grow(index, progress.learning_rate)
            result = RoundResult(index, trees, {}, None)
            if eval_datasets:
                with observer.phase("evaluate"):
                    metrics = evaluation.add_trees(trees)
                    result = RoundResult(
                        index, trees, metrics, stopping.best_with(metrics, progress)
                    )
            progress.add(result)
            with user_code(device):  # In a local fit, the observer runs the user's callbacks.
                answer = observer.observe(result, has_callbacks=job.has_callbacks)
            progress.apply(answer)
    del grower  # The diagnosis may grow a round of its own, and needs the memory.

    observer.notify(diagnose(job, objective, dataset, progress, scores, device, collective))
    observer.notify(explain_mismatches(progress.model, dataset, eval_datasets))


def _find_start(
    job: Job,
    objective: Objective,
    dataset: BinnedDataset,
    eval_datasets: Sequence[EvalDataset],
    device: Device,
    collective: Collective,
    observer: ObserverProxy,
) -> Progress:
    """Offer the observer a model without trees. It answers with that, or with trees to go on from.

    Those come from a warm start, from a checkpoint, or from an attempt that lost a worker.
    """
    info = dataset.info
    if info.base_margin is None:
        base_score = objective.base_score(info, device, collective)
    else:
        base_score = np.zeros(info.n_outputs)  # The first round's leaves hold the intercepts.
    model = Model(
        dataset.schema,
        objective.name,
        objective.user_setting,
        objective.link,
        base_score,
        info.classes,
    )
    digest = None
    if job.wants_digest:
        digest = digest_data(job.params, dataset, eval_datasets, device, collective)
    progress = observer.begin(Progress(model, job.params.learning_rate), digest)

    # A checkpoint may have been made with other functions of the user's. If so, ask again.
    check = CheckpointCheck(job, objective, dataset, eval_datasets, device, collective)
    while not check.reproduces(progress):
        progress = observer.reject()
    return progress


def _is_done(progress: Progress, params: Params) -> bool:
    model = progress.model
    return (
        progress.stopped
        or is_out_of_patience(model, params)
        or model.n_rounds >= params.n_estimators
    )
