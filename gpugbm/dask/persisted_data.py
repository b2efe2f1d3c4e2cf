"""Keeps a fit's training and eval sets on the cluster, for all of its attempts.

The client holds futures of the blocks, and learns only their lengths. When a worker is lost, Dask
computes its blocks again, and the next `load` waits for that. A lazy block of X is a
`StoredBlock`, whose data may be on its worker's disk.
"""

import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Self

from dask.typing import Key
from distributed import Future

from gpugbm.cluster.recovery import DATA_CHANGED, DataGone, Interrupted, Unrecoverable
from gpugbm.dask.alignment import (
    PartitionPlan,
    arguments_of,
    check_totals,
    plan_partitions,
)
from gpugbm.dask.graph_runner import building_graphs_for
from gpugbm.dask.rank_inputs import RankInputs, check_client_data, count_columns
from gpugbm.dask.read_graph import compute_blocks
from gpugbm.dask.row_order import RowSummary, check_order, indexes_to_compare, summarise_rows
from gpugbm.dask.snapshot import ClusterSnapshot
from gpugbm.dask.supervisor import Supervisor
from gpugbm.dask.worker_memory import leaving_room
from gpugbm.data.partition import Partition

_STEP = "compute the data"
_FAILED = ("error", "cancelled")  # statuses of a future


class PersistedData:
    """The blocks of a fit, and the plans that make partitions of them. Leaving releases the blocks.

    `sets` has the training set and then each eval set, each as one `Partition` of the user's whole
    collections. Its keys are the prefixes that name the sets in error messages.
    """

    def __init__(self, supervisor: Supervisor, sets: Mapping[str, Partition]) -> None:
        self._supervisor = supervisor
        self._arguments = {prefix: arguments_of(data) for prefix, data in sets.items()}
        for prefix, arguments in self._arguments.items():
            check_totals({name: argument.lengths for name, argument in arguments.items()}, prefix)
        self._sets = sets
        self._compared: dict[str, list[str]] = {}  # by set prefix, from `indexes_to_compare`
        self.blocks: dict[Key, Future] = {}
        self.plans: list[list[PartitionPlan]] = []  # for each set, once the lengths are known
        self.watched: set[str] = set()  # the workers whose loss would touch the data
        self.dropped_rows: Counter[str] = Counter()  # of the training set, by lost worker
        self._keys: dict[tuple[str, str], list[Key]] = {}  # by set prefix and argument name
        self._declared_lengths: dict[Key, int] = {}  # as a collection's chunks give them
        self._counted_lengths: dict[Key, int] = {}  # as tasks found them
        # The latest worker whose rows were dropped. Rows that are found to be gone count as its.
        self._dropped_worker: str | None = None
        self._confined_to: list[str] | None = None  # the workers that may compute the blocks
        self._name = uuid.uuid4().hex
        widths = [count_columns(data.X) for data in sets.values()]
        self._inputs = RankInputs(supervisor.link.submit, next(filter(None, widths), None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def load(self) -> ClusterSnapshot:
        """Wait until every block is in memory and `plans` is filled. The snapshot says where.

        Raises `WorkersLost` if a worker that computes or holds the data is lost meanwhile.
        """
        self._inputs.release()
        self._supervisor.await_workers(self.watched)
        self._supervisor.events.record("phase", "loading the data")
        if not self.blocks:
            self._persist()
        summaries = self._start_summaries()
        try:
            while True:
                snapshot = self._poll(summaries)
                if snapshot and self._gather_and_plan(summaries, snapshot):
                    return snapshot
        finally:
            for summary in summaries.values():
                summary.release()

    def blocks_for(
        self, worker: str, sets: Sequence[Sequence[PartitionPlan]], snapshot: ClusterSnapshot
    ) -> list[Future]:
        """What to give the rank that follows these plans, given the snapshot from `load`."""
        plans, n_blocks = [plan for of_set in sets for plan in of_set], sum(map(len, self.plans))
        return self._inputs.for_rank(worker, plans, self.blocks, n_blocks, snapshot)

    def drop(self, worker: str, indices: set[int]) -> None:
        """Give up these training partitions, and any others that turn out to be gone for good."""
        self._dropped_worker = worker
        if self.plans:
            self._remove_partitions([self.plans[0]], indices, set())

    def release(self) -> None:
        """Let go of the blocks. The next `load` computes those anew that the user does not hold."""
        self._inputs.release()
        for block in self.blocks.values():
            block.release()
        self.blocks.clear()
        self.plans, self._counted_lengths = [], {}

    def _persist(self) -> None:
        arguments = {
            (prefix, name): argument
            for prefix, by_name in self._arguments.items()
            for name, argument in by_name.items()
        }
        collections = [argument.collection for argument in arguments.values()]
        are_features = [name == "X" for _, name in arguments]
        self._confined_to = self._supervisor.members.for_data()
        client = self._supervisor.client
        with building_graphs_for(self._supervisor):
            self._compared = {name: indexes_to_compare(data) for name, data in self._sets.items()}
            computed = compute_blocks(
                client, collections, are_features, self._make_room, self._confined_to
            )
        for (field, argument), blocks in zip(arguments.items(), computed, strict=True):
            self.blocks |= {block.key: block for block in blocks}
            self._keys[field] = [block.key for block in blocks]
            if argument.lengths is not None:
                self._declared_lengths |= zip(self._keys[field], argument.lengths, strict=True)
        self._supervisor.link.keep(self._name, self.blocks, on_gone=self.release)

    def _make_room(self, carried_sizes: Sequence[int], persisted: Sequence[Key]) -> None:
        """Raise MemoryError unless the workers can take in the data, or read it back from disk."""
        supervisor = self._supervisor
        snapshot = supervisor.check_workers((), persisted)
        check_client_data(snapshot, carried_sizes)
        tasks = self._inputs.before_reading(snapshot)
        while tasks:
            snapshot = supervisor.check_workers(tasks, [t.key for t in tasks.values()], wait=True)
            statuses = {at: task.status for at, task in tasks.items()}
            for at, status in statuses.items():
                if status == "error":
                    raise tasks[at].exception(supervisor.timeout)
            tasks = {at: tasks[at] for at in snapshot.running if statuses.get(at) == "pending"}
            supervisor.check_tasks(snapshot, _STEP)
            supervisor.detector.check_progress(_STEP, tasks.keys(), len(tasks))

    def _start_summaries(self) -> dict[Key, Future]:
        """Start a task for each block whose length is unknown, or whose index is to be compared.

        Returns futures of `RowSummary`, by the key of the block.
        """
        fields = [(prefix, name) for prefix, names in self._compared.items() for name in names]
        indexed = set() if self.plans else {key for field in fields for key in self._keys[field]}
        return {
            key: self._supervisor.link.submit(
                partial(leaving_room, summarise_rows), block, key in indexed
            )
            for key, block in self.blocks.items()
            if key in indexed or key not in self._declared_lengths
        }

    def _poll(self, summaries: Mapping[Key, Future]) -> ClusterSnapshot | None:
        """Wait a moment. Returns a snapshot if all blocks and their summaries are in memory."""
        futures = [*self.blocks.items(), *self._still_needed(summaries).items()]
        wanted = [future.key for _, future in futures]
        # Read before the snapshot, which then shows any death that made a task fail.
        failed = {key: future for key, future in futures if future.status in _FAILED}
        snapshot = self._supervisor.check_workers(self.watched, wanted, wait=not failed)
        self.watched = snapshot.computing | snapshot.storing
        self._supervisor.reserve(self.watched | self._supervisor.members.current)
        if self._needs_other_workers(snapshot, has_failed=bool(failed)):
            self.release()
            raise Interrupted
        self._supervisor.check_tasks(snapshot, _STEP)
        self._supervisor.detector.check_progress(_STEP, snapshot.computing, snapshot.n_unfinished)
        # A worker that has just joined with another version may be why a task failed.
        if not self._supervisor.check_versions(snapshot):
            return None
        if failed and self._dropped_worker and self.plans:
            self._remove_partitions(self.plans, set(), set(failed))
        elif failed:
            raise self._error_for(*failed.popitem())
        is_loaded = all(key in snapshot.holders for key in wanted)
        return snapshot if snapshot.running and is_loaded else None

    def _needs_other_workers(self, snapshot: ClusterSnapshot, *, has_failed: bool) -> bool:
        """Whether the blocks should be computed anew, as the workers fit for that have changed."""
        if self.dropped_rows or not snapshot.running:
            return False
        if self._confined_to is not None:
            # With none of them left, a block cannot run, and its summary may fail on an unfit one.
            is_stuck = bool(snapshot.unrunnable) or (
                has_failed and self._supervisor.members.has_trained
            )
            return is_stuck and set(self._confined_to).isdisjoint(snapshot.running)
        # A task may have failed only because it ran on a newcomer of another build.
        if not (has_failed and self._supervisor.members.has_trained):
            return False
        versions = self._supervisor.versions
        versions.await_answers(snapshot.running)
        return bool(versions.difference(snapshot.running))

    def _still_needed(self, summaries: Mapping[Key, Future]) -> dict[Key, Future]:
        """The summaries of the blocks that have not been dropped."""
        return {key: summaries[key] for key in self.blocks if key in summaries}

    def _gather_and_plan(self, summaries: Mapping[Key, Future], snapshot: ClusterSnapshot) -> bool:
        """Learn the blocks' lengths and make the plans. False if a worker failed to answer."""
        wanted = self._still_needed(summaries)
        gathered = self._supervisor.gather(wanted, snapshot, _STEP) if wanted else {}
        if gathered is None:
            return False
        for key, summary in gathered.items():
            if self._counted_lengths.setdefault(key, summary.n_rows) != summary.n_rows:
                raise Unrecoverable(DATA_CHANGED)
        self.plans = self.plans or [self._plan(prefix, gathered) for prefix in self._arguments]
        return True

    def _plan(self, prefix: str, summaries: Mapping[Key, RowSummary]) -> list[PartitionPlan]:
        lengths, compared = self._declared_lengths | self._counted_lengths, self._compared[prefix]
        keys = {name: self._keys[prefix, name] for name in self._arguments[prefix]}
        check_order({name: [summaries[key] for key in keys[name]] for name in compared}, prefix)
        blocks = {name: [(key, lengths[key]) for key in keys[name]] for name in keys}
        return plan_partitions(blocks, prefix, compared)

    def _remove_partitions(
        self, sets: list[list[PartitionPlan]], indices: set[int], keys: set[Key]
    ) -> None:
        """Remove from these sets the partitions that have such an index, or need such a block."""
        assert self._dropped_worker is not None
        n_rows_before = sum(plan.n_rows for plan in self.plans[0])
        for plans in sets:
            plans[:] = [p for p in plans if p.index not in indices and keys.isdisjoint(p.keys)]
            if not any(plan.n_rows for plan in plans):
                raise Unrecoverable("no row of the training set, or of an eval set, is left")
        n_rows_left = sum(plan.n_rows for plan in self.plans[0])
        self.dropped_rows[self._dropped_worker] += n_rows_before - n_rows_left
        needed = {key for plans in self.plans for plan in plans for key in plan.keys}
        for key in self.blocks.keys() - needed:
            self.blocks.pop(key).release()

    def _error_for(self, key: Key, failed: Future) -> BaseException:
        """What to raise for the block `key`. `failed` is the block itself, or its summary."""
        if failed.status == "cancelled":
            return DataGone(
                f"the block {key!r} is gone and cannot be computed again, as it was "
                "scattered or cancelled; load the data through tasks, or replicate it"
            )
        error = failed.exception(self._supervisor.timeout)
        if not self.plans:  # the data has never been loaded, so this is no failure to recover
            return error
        unrecoverable = Unrecoverable(f"computing the block {key!r} again raised {error!r}")
        unrecoverable.__cause__ = error
        return unrecoverable
