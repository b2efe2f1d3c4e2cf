"""Runs one attempt at a fit: it gives each worker its partitions, and joins the ranks' results."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from distributed import Future

from gpugbm.cluster.placement import Placement, explain_imbalance, place_partitions
from gpugbm.cluster.recovery import Interrupted, WorkersLeft
from gpugbm.cluster.scaling import Pace
from gpugbm.dask.alignment import PartitionPlan
from gpugbm.dask.attempt import run_ranks
from gpugbm.dask.messages import Result
from gpugbm.dask.persisted_data import PersistedData
from gpugbm.dask.resizing import Resizer
from gpugbm.dask.snapshot import ClusterSnapshot
from gpugbm.dask.supervisor import Supervisor
from gpugbm.dask.worker import RankFunction, RankResult, train_rank
from gpugbm.data.partition import Partition
from gpugbm.job import Job, Observer
from gpugbm.report import Report, join_summaries


class DaskLauncher:
    """A `cluster.recovery.DroppingLauncher`. Each worker with training partitions runs a rank."""

    def __init__(
        self, supervisor: Supervisor, data: PersistedData, device: str, n_jobs: int | None
    ) -> None:
        self.events = supervisor.events
        self._supervisor = supervisor
        self._data = data
        self._device = device
        self._n_jobs = n_jobs
        # Each worker's partitions in the latest attempt: the training set's, then each eval set's.
        self._assignments: dict[str, list[list[PartitionPlan]]] = {}
        self._resizer = Resizer(supervisor, device, n_jobs)

    def run_attempt(self, job: Job, observer: Observer) -> Report:
        function = partial(train_rank, job, self._device, self._n_jobs)
        with self._attempting():
            functions, blocks, notes = self._load(function)
            self._resizer.begin(job, Pace(job), self.placement)
            after_round = self._resizer.after_round
            return join_results(
                run_ranks(self._supervisor, functions, blocks, observer, after_round), notes
            )

    def load_and_run(
        self, function: Callable[..., Result], before: Callable[[str], object]
    ) -> tuple[dict[str, Result], list[str]]:
        """Run ranks that do not train. Returns their results by address, and notes.

        `function` takes the worker's plans for each set, and then a `RankFunction`'s arguments.
        `before` is first called with each rank's address.
        """
        with self._attempting():
            functions, blocks, notes = self._load(function)
            for address in functions:
                before(address)
            return run_ranks(self._supervisor, functions, blocks), notes

    @property
    def placement(self) -> Placement:
        """Of the training set, in the latest attempt."""
        placed = [
            (plan.n_rows, at) for at in self._assignments for plan in self._training_plans(at)
        ]
        return Placement([size for size, _ in placed], [address for _, address in placed])

    @contextmanager
    def _attempting(self) -> Iterator[None]:
        try:
            with self._supervisor.members.excluding_culprits():
                yield
        except WorkersLeft as left:
            left.count_rows(self.placement.n_rows)
            raise

    def _load(
        self, function: Callable[..., Result]
    ) -> tuple[dict[str, RankFunction[Result]], dict[str, list[Future]], list[str]]:
        """For each worker that gets rows, its rank's function and blocks; and notes."""
        snapshot = self._data.load()
        notes = self._assign_partitions(snapshot)
        self._supervisor.enlist(self._assignments)
        self._data.watched |= self._assignments.keys()
        assigned = self._assignments.items()
        blocks = {at: self._data.blocks_for(at, sets, snapshot) for at, sets in assigned}
        self.events.record("phase", f"binning on {describe_workers(self._assignments)}")
        return {at: partial(function, sets) for at, sets in assigned}, blocks, notes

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

    def _assign_partitions(self, snapshot: ClusterSnapshot) -> list[str]:
        """Give every partition to a worker, and return notes for the report."""
        sets = self._data.plans
        workers, notes = self._choose_workers(snapshot)
        training_placement = assign_plans(
            sets[0], snapshot, workers, evenly=self._supervisor.members.has_trained
        )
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
        members = self._supervisor.members
        usable, notes = members.usable(), members.explain_unusable()
        if not usable:  # The last one has gone since the data was loaded.
            raise Interrupted
        holders = {at for plan in self._data.plans[0] for at in snapshot.holders[plan.keys[0]]}
        chosen = members.keep_to_gpus(usable, holders, self._device)
        if n_without := len(usable) - len(chosen):
            notes.append(f"no rows were moved from the GPUs to the {n_without} workers without one")
        return chosen, notes


def describe_workers(addresses: Collection[str]) -> str:
    return f"{len(addresses)} workers" if len(addresses) > 1 else next(iter(addresses))


def name_sets(job: Job, eval_data: Sequence[Partition]) -> dict[str, Partition]:
    """Each eval set, by the prefix with which errors and warnings about it start."""
    return dict(zip((f"eval set {name!r}: " for name in job.eval_names), eval_data, strict=True))


def assign_plans(
    plans: Sequence[PartitionPlan],
    snapshot: ClusterSnapshot,
    workers: Sequence[str],
    *,
    evenly: bool = False,
) -> list[str]:
    """One of these workers for each of a set's partitions."""
    holders = [snapshot.holders[plan.keys[0]] for plan in plans]
    return place_partitions([plan.n_rows for plan in plans], holders, workers, evenly=evenly)


def join_results(results: Mapping[str, RankResult], notes: Sequence[str]) -> Report:
    """The report of an attempt."""
    summaries = {address: result.summary for address, result in results.items()}
    transport = next(iter(results.values())).transport
    return join_summaries(summaries, transport, notes)
