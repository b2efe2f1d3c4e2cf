"""Runs one attempt at a fit: it gives each worker its partitions, and joins the ranks' results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from distributed import Future

from gpugbm.cluster.placement import explain_imbalance, place_partitions
from gpugbm.cluster.recovery import WorkersLost
from gpugbm.dask.alignment import PartitionPlan
from gpugbm.dask.messages import Result
from gpugbm.dask.persisted_data import PersistedData
from gpugbm.dask.snapshot import ClusterSnapshot
from gpugbm.dask.supervisor import Supervisor
from gpugbm.dask.worker import RankResult, train_rank
from gpugbm.data.partition import Partition
from gpugbm.job import Job, Observer
from gpugbm.notices import warn
from gpugbm.report import Report, join_summaries


class DaskLauncher:
    """A `cluster.recovery.DroppingLauncher`. Each worker with training partitions runs a rank."""

    def __init__(
        self, supervisor: Supervisor, data: PersistedData, device: str, n_jobs: int | None
    ) -> None:
        self._supervisor = supervisor
        self._data = data
        self._device = device
        self._n_jobs = n_jobs
        # Each worker's partitions in the latest attempt: the training set's, then each eval set's.
        self._assignments: dict[str, list[list[PartitionPlan]]] = {}

    def run_attempt(self, job: Job, observer: Observer) -> Report:
        function = partial(train_rank, job, self._device, self._n_jobs)
        return join_results(*self.load_and_run(function, observer))

    def load_and_run(
        self,
        function: Callable[..., Result],
        observer: Observer | None = None,
        more_blocks: Callable[[str], list[Future]] = lambda address: [],
    ) -> tuple[dict[str, Result], list[str]]:
        """Run a rank on each worker that gets rows. Returns their results by address, and notes.

        `function` takes the worker's plans for each set, and then a `RankFunction`'s arguments.
        `more_blocks` gives a worker's address the futures that its rank needs besides the data.
        """
        try:
            snapshot = self._data.load()
            notes = self._assign_partitions(snapshot)
            self._data.watched |= self._assignments.keys()
            functions = {at: partial(function, sets) for at, sets in self._assignments.items()}
            blocks = {
                at: self._data.blocks_for(at, sets, snapshot) + more_blocks(at)
                for at, sets in self._assignments.items()
            }
            return self._supervisor.run_ranks(functions, blocks, snapshot.storing, observer), notes
        except WorkersLost as lost:
            losses = [replace(loss, rows=self._n_rows_on(loss.worker)) for loss in lost.losses]
            raise WorkersLost(losses) from None

    def drop_rows_of(self, worker: str) -> None:
        self._data.drop(worker, {plan.index for plan in self._training_plans(worker)})

    def n_dropped_rows(self, worker: str) -> int:
        return self._data.dropped_rows[worker]

    def recompute_data(self) -> None:
        # Starting over would forget which partitions were dropped, and those must stay the same.
        if not self._data.dropped_rows:
            self._data.release()

    def _training_plans(self, worker: str) -> list[PartitionPlan]:
        return self._assignments[worker][0] if worker in self._assignments else []

    def _n_rows_on(self, worker: str) -> int:
        return sum(plan.n_rows for plan in self._training_plans(worker))

    def _assign_partitions(self, snapshot: ClusterSnapshot) -> list[str]:
        """Give every partition to a worker, and return notes for the report."""
        sets = self._data.plans
        workers, notes = self._choose_workers(snapshot)
        training_placement = assign_plans(sets[0], snapshot, workers)
        training_workers = sorted(set(training_placement))  # eval sets go only to these
        self._assignments = {address: [[] for _ in sets] for address in training_workers}
        for number, plans in enumerate(sets):
            placement = (
                assign_plans(plans, snapshot, training_workers) if number else training_placement
            )
            for plan, address in zip(plans, placement, strict=True):
                self._assignments[address][number].append(plan)
        sizes = [plan.n_rows for plan in sets[0]]
        note = explain_imbalance(sizes, training_placement, len(workers))
        return [*notes, note] if note else notes

    def _choose_workers(self, snapshot: ClusterSnapshot) -> tuple[list[str], list[str]]:
        """The workers that may be given partitions, and notes on why the others may not."""
        statuses = snapshot.workers
        usable = self._supervisor.versions.matching(snapshot.running)
        if not usable:
            raise ConnectionError(f"the scheduler cannot reach {', '.join(snapshot.running)}")
        # A worker that is running but not usable has not said which version it has.
        states = {at: statuses[at].state for at in statuses}
        states |= dict.fromkeys(snapshot.running, "silent")
        notes = [f"{at} was left out, as it was {states[at]}" for at in statuses.keys() - usable]
        holders = {at for plan in self._data.plans[0] for at in snapshot.holders[plan.keys[0]]}
        with_gpu = [address for address in usable if statuses[address].has_gpu]
        if self._device == "cpu" or not holders <= set(with_gpu):
            return usable, notes
        # All rows are on workers with GPUs, and stay among them. Each level of a tree waits for the
        # slowest rank, and a single rank on a CPU would rule out NCCL.
        if n_without := len(usable) - len(with_gpu):
            notes.append(f"no rows were moved from the GPUs to the {n_without} workers without one")
        return with_gpu, notes


def name_sets(job: Job, eval_data: Sequence[Partition]) -> dict[str, Partition]:
    """Each eval set, by the prefix with which errors and warnings about it start."""
    return dict(zip((f"eval set {name!r}: " for name in job.eval_names), eval_data, strict=True))


def assign_plans(
    plans: Sequence[PartitionPlan], snapshot: ClusterSnapshot, workers: Sequence[str]
) -> list[str]:
    """One of these workers for each of a set's partitions."""
    holders = [snapshot.holders[plan.keys[0]] for plan in plans]
    return place_partitions([plan.n_rows for plan in plans], holders, workers)


def join_results(results: Mapping[str, RankResult], notes: Sequence[str]) -> Report:
    """The report of an attempt. It also repeats the ranks' warnings."""
    warned = dict.fromkeys(text for result in results.values() for text in result.warnings)
    for text in warned:
        warn(text)
    summaries = {address: result.summary for address, result in results.items()}
    transport = next(iter(results.values())).transport
    return join_summaries(summaries, transport, [*notes, *warned])
