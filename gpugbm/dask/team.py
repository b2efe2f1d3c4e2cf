"""Runs attempts at a fit on a Dask cluster, with a rank on each worker that has partitions."""

from collections.abc import Sequence
from dataclasses import replace

from gpugbm.dask.alignment import Recipe
from gpugbm.dask.board import Survey
from gpugbm.dask.dataset import Dataset
from gpugbm.dask.placement import explain_imbalance, place
from gpugbm.dask.rank import Trained, Training
from gpugbm.dask.recovery import WorkersLost
from gpugbm.dask.session import Session
from gpugbm.job import Job, Observer
from gpugbm.notices import warn
from gpugbm.report import Report, join_summaries

# A worker's partitions of the training set, then of each eval set.
Share = list[list[Recipe]]


class DaskTeam:
    """Implements `recovery.Team`."""

    def __init__(self, session: Session, dataset: Dataset, device: str, n_jobs: int | None) -> None:
        self._session = session
        self._dataset = dataset
        self._device = device
        self._n_jobs = n_jobs
        self._shares: dict[str, Share] = {}  # of the latest attempt

    def run(self, job: Job, observer: Observer) -> Report:
        try:
            survey = self._dataset.load()
            notes = self._share_out(survey)
            results = self._train(job, survey, observer)
        except WorkersLost as lost:
            raise WorkersLost(
                [
                    replace(loss, rows=sum(recipe.n_rows for recipe in self._training(loss.worker)))
                    for loss in lost.losses
                ]
            ) from None
        warned = dict.fromkeys(text for result in results.values() for text in result.warnings)
        for text in warned:
            warn(text)
        summaries = {address: result.summary for address, result in results.items()}
        transport = next(iter(results.values())).transport
        return join_summaries(summaries, transport, [*notes, *warned])

    def drop(self, worker: str) -> None:
        self._dataset.drop(worker, {recipe.index for recipe in self._training(worker)})

    def dropped_rows(self, worker: str) -> int:
        return self._dataset.dropped_rows[worker]

    def reload(self) -> None:
        if not self._dataset.dropped_rows:  # the partitions to do without must stay the same
            self._dataset.release()

    def _training(self, worker: str) -> list[Recipe]:
        return self._shares[worker][0] if worker in self._shares else []

    def _share_out(self, survey: Survey) -> list[str]:
        """Place the partitions, and return notes for the report."""
        sets = self._dataset.recipes

        def placed(recipes: Sequence[Recipe], workers: Sequence[str]) -> list[str]:
            holders = [survey.holders[recipe.keys[0]] for recipe in recipes]
            return place([recipe.n_rows for recipe in recipes], holders, workers)

        workers, notes = self._choose_workers(survey)
        training = placed(sets[0], workers)
        ranks = sorted(set(training))
        self._shares = {address: [[] for _ in sets] for address in ranks}
        for number, recipes in enumerate(sets):
            addresses = placed(recipes, ranks) if number else training
            for recipe, address in zip(recipes, addresses, strict=True):
                self._shares[address][number].append(recipe)
        note = explain_imbalance([recipe.n_rows for recipe in sets[0]], training, len(workers))
        return [*notes, note] if note else notes

    def _choose_workers(self, survey: Survey) -> tuple[list[str], list[str]]:
        """The workers that may be given partitions, and notes on the others."""
        pulses = survey.workers
        running = self._session.builds.matching(survey.running)
        if not running:
            raise ConnectionError(f"the scheduler cannot reach {', '.join(survey.running)}")
        states = {at: pulses[at].status for at in pulses} | dict.fromkeys(survey.running, "silent")
        notes = [f"{at} was left out, as it was {states[at]}" for at in pulses.keys() - running]
        holders = {at for r in self._dataset.recipes[0] for at in survey.holders[r.keys[0]]}
        with_gpu = [address for address in running if pulses[address].has_gpu]
        if self._device == "cpu" or not holders <= set(with_gpu):
            return running, notes
        # Every level waits for the slowest rank, and with one CPU among them there is no NCCL.
        if n_without := len(running) - len(with_gpu):
            notes.append(f"no rows were moved from the GPUs to the {n_without} workers without one")
        return with_gpu, notes

    def _train(self, job: Job, survey: Survey, observer: Observer) -> dict[str, Trained]:
        work, blocks = {}, {}
        for address, share in self._shares.items():
            work[address] = Training(job, self._device, self._n_jobs, share)
            keys = {key for recipes in share for recipe in recipes for key in recipe.keys}
            blocks[address] = [self._dataset.blocks[key] for key in keys]
        self._dataset.watched |= self._shares.keys()
        return self._session.run(work, blocks, survey.storing, observer)
