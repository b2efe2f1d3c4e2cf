"""The client's side of a `Dataset` on a cluster. `held_shards` is the workers' side.

Binning takes a turn in the scheduler's queue, as a fit does, and so does each later use. Between
turns, the cluster has only the bins. When a fit has to run on other workers than hold them, it
reads and bins all of the data again, and compares the digests. Fits that are confined to separate
workers each have a binning of their own.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
from distributed import Client, Future

from gpugbm.callbacks.monitor import Monitor
from gpugbm.cluster.placement import Placement
from gpugbm.cluster.recovery import (
    DATA_CHANGED,
    ConnectionsLost,
    Unrecoverable,
    WorkerLoss,
    WorkersLeft,
    WorkersLost,
    refuse_drop,
    repeat_after_losses,
    train_with_recovery,
)
from gpugbm.cluster.scaling import Pace
from gpugbm.dask.attempt import run_ranks
from gpugbm.dask.graph_runner import GraphRunner
from gpugbm.dask.held_shards import BinsGone, bin_rank, fetch_from_held, hold_bins, train_on_held
from gpugbm.dask.launcher import (
    DaskLauncher,
    assign_plans,
    describe_workers,
    join_results,
    name_sets,
)
from gpugbm.dask.persisted_data import PersistedData
from gpugbm.dask.resizing import Resizer
from gpugbm.dask.row_order import warn_if_sorted_apart
from gpugbm.dask.supervisor import Supervisor, borrow_client
from gpugbm.dask.worker import RankFunction, RankResult
from gpugbm.data.cudf_interop import to_pandas
from gpugbm.data.partition import Partition
from gpugbm.data.per_row import check_same_order, identify_values
from gpugbm.estimators.execution import Execution
from gpugbm.estimators.handle import CLOSED, Fetchable, Handle, join_in_order
from gpugbm.job import Job, Observer, RankSummary
from gpugbm.notices import warn
from gpugbm.params import Params
from gpugbm.report import Report
from gpugbm_kernels.device import to_host

_RESTARTED = "it no longer has its part of the Dataset, so it was probably restarted"


@dataclass(eq=False)
class _Bins:
    """One binning of the data. The workers free it once its leases are released."""

    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    leases: dict[str, Future] = field(default_factory=dict)  # by address, in the order of the ranks
    placement: Placement = field(default_factory=lambda: Placement((), ()))
    binning_seconds: float = 0.0
    notes: list[str] = field(default_factory=list)  # on the placement, for each fit's report

    def release(self) -> None:
        for lease in self.leases.values():
            lease.release()


class DaskHandle(Handle):
    """Bins on the workers. It keeps the user's collections, to compute them again after a loss."""

    def __init__(self, data: Partition, params: Params, execution: Execution) -> None:
        super().__init__(data, params)
        refuse_drop(execution.on_worker_loss)
        self._data: Partition | None = data
        self._execution = execution
        self._binnings: list[_Bins] = []  # on separate workers
        self.may_grow = True
        self.training_seconds = 0.0  # that its fits have spent on trees
        self._digest: str | None = None
        with borrow_client(execution.client) as client:
            self._client: Client = client
            warn_if_sorted_apart(data)
            with Supervisor(client, execution.timeout, execution.workers) as supervisor:
                attempt = partial(self.find_bins, supervisor)
                repeat_after_losses(attempt, execution.on_worker_loss, supervisor.events)

    def fetch(self, name: Fetchable) -> np.ndarray:
        def attempt() -> dict[str, dict[int, np.ndarray]]:
            bins = self.find_bins(supervisor)
            with self.watching(bins):
                function = partial(fetch_from_held, bins.name, name)
                return run_ranks(supervisor, dict.fromkeys(bins.leases, function))

        execution = self._execution
        with (
            self._borrow_client() as client,
            Supervisor(client, execution.timeout, execution.workers) as supervisor,
        ):
            by_rank = repeat_after_losses(attempt, execution.on_worker_loss, supervisor.events)
        return join_in_order(
            {index: part for held in by_rank.values() for index, part in held.items()}
        )

    def align(self, name: str, column: Any) -> Any:
        """Computes y with the column, to see whether the graph still gives the binned order."""
        if self._data is None:
            raise ValueError(CLOSED)
        with self._borrow_client() as client:
            runner = GraphRunner(client, self._execution.timeout)
            y, column = runner.compute([self._data.y, column], f"compute {name}")
        check_same_order(y, name, column)
        now, binned = (
            identify_values(one, None) for one in (to_host(to_pandas(y)), self.fetch("y"))
        )
        if not np.array_equal(now, binned):
            raise ValueError(
                f"{name} cannot be paired with the Dataset's rows, as its y comes out different, "
                "or in another order, each time that it is computed. Persist the data first, or "
                "pass it in place of the Dataset."
            )
        return column

    def train(
        self, job: Job, eval_data: Sequence[Partition], monitor: Monitor, execution: Execution
    ) -> tuple[Report, list[RankSummary]]:
        refuse_drop(execution.on_worker_loss)
        sets = name_sets(job, eval_data)
        with self._borrow_client() as client:
            supervisor = Supervisor(client, execution.timeout, execution.workers)
            eval_sets = PersistedData(supervisor, sets)
            for prefix, collections in sets.items():
                warn_if_sorted_apart(collections, prefix)
            with supervisor, eval_sets:
                launcher = _HeldLauncher(self, supervisor, eval_sets, execution, job.wants_digest)
                policy = execution.on_worker_loss
                report = train_with_recovery(launcher, job, monitor, policy)
        self.training_seconds += report.seconds.get("trees", 0.0)
        return report, launcher.summaries

    def close(self) -> None:
        self._data = None
        for bins in list(self._binnings):
            self._release(bins)

    def find_bins(self, supervisor: Supervisor) -> _Bins:
        """Bins on workers that the fit may use, made now if there are none. It needs its turn."""
        members = supervisor.members
        snapshot = supervisor.check_workers(())
        members.versions.ask(snapshot.running, 0)  # for the decisions on workers during the fit
        supervisor.check_names()
        for bins in sorted(self._binnings, key=lambda bins: -len(bins.leases)):
            present = bins.leases.keys() & snapshot.workers.keys()
            if any(lease.status == "cancelled" for lease in bins.leases.values()):
                self._release(bins)  # as the client's connection was reset between two fits
            elif present <= snapshot.allowed and not any(map(members.is_excluded, present)):
                supervisor.link.keep("bins", bins.leases, on_gone=partial(self._release, bins))
                with self.watching(bins):
                    supervisor.enlist(bins.leases)
                    supervisor.check_workers(bins.leases)
                    supervisor.drain(bins.leases)
                if bins.leases.keys() <= members.snapshot.workers.keys():
                    return bins
        try:  # The old bins stay for as long as they can, since the data may not be readable again.
            bins = self._bin(supervisor)
        except MemoryError:
            if not self._release_on(snapshot.allowed):
                raise
            bins = self._bin(supervisor)
        self._release_on(snapshot.allowed, but=bins)
        return bins

    def grow(self, supervisor: Supervisor) -> None:
        """Bin on all the workers that there are now. The old bins stay until that has worked."""
        try:
            bins = self._bin(supervisor)
        except (WorkersLeft, ConnectionsLost):
            raise
        except (RuntimeError, OSError, MemoryError) as error:
            self.may_grow = False
            warn(f"The Dataset stays on its workers, as it could not be binned on more: {error}")
        else:
            self._release_on(supervisor.members.snapshot.allowed, but=bins)

    @contextmanager
    def watching(self, bins: _Bins) -> Iterator[None]:
        """If the block loses a worker that holds some of the bins, give up the others' too."""
        try:
            try:
                yield
            except BinsGone as gone:
                if self._data is None:
                    raise ValueError(CLOSED) from None
                raise WorkersLost([WorkerLoss(gone.args[0], _RESTARTED)]) from None
        except WorkersLeft as left:
            if any(loss.worker in bins.leases for loss in left.losses):
                self._release(bins)
            left.count_rows(bins.placement.n_rows)
            raise

    def _borrow_client(self) -> AbstractContextManager[Client]:
        if self._client.status == "closed":
            raise ValueError("This Dataset is gone, as the Dask client that made it was closed.")
        return borrow_client(self._client)

    def _release(self, bins: _Bins) -> None:
        with suppress(ValueError):  # Another thread may have done so.
            self._binnings.remove(bins)
        bins.release()

    def _release_on(self, addresses: set[str], but: _Bins | None = None) -> bool:
        """Release the binnings that lie on any of these workers, and say if there were some."""
        found = [one for one in self._binnings if one is not but and addresses & one.leases.keys()]
        for bins in found:
            self._release(bins)
        return bool(found)

    def _bin(self, supervisor: Supervisor) -> _Bins:
        """One attempt. It computes all blocks anew, so that X and y come from one reading."""
        if self._data is None:
            raise ValueError(CLOSED)
        bins, device, n_jobs = _Bins(), self._execution.device, self._execution.n_jobs
        started = monotonic()

        def make_lease(address: str) -> None:
            function = partial(hold_bins, bins.name, address)
            bins.leases[address] = supervisor.submit_to(address, "bins", function)

        try:
            with PersistedData(supervisor, {"": self._data}) as data:
                launcher = DaskLauncher(supervisor, data, device, n_jobs)
                function = partial(bin_rank, bins.name, self.params, device, n_jobs)
                results, bins.notes = launcher.load_and_run(function, make_lease)
            first, *_ = results.values()
            if self._digest not in (None, first.digest):
                raise Unrecoverable(DATA_CHANGED)
            bins.placement, bins.binning_seconds = launcher.placement, monotonic() - started
            supervisor.link.keep("bins", bins.leases, on_gone=partial(self._release, bins))
            self._binnings.append(bins)
            if self._data is None:  # Another thread has closed the Dataset meanwhile.
                raise ValueError(CLOSED)
        except BaseException:
            self._release(bins)
            raise
        assert first.summary is not None
        self.summary, self._digest = first.summary, first.digest
        return bins


class _HeldLauncher:
    """Implements `cluster.recovery.Launcher`. Each worker that holds bins runs a rank."""

    def __init__(
        self,
        handle: DaskHandle,
        supervisor: Supervisor,
        eval_sets: PersistedData,
        execution: Execution,
        wants_digest: bool,
    ) -> None:
        self.events = supervisor.events
        self._wants_digest = wants_digest  # whether the fit does, apart from its recovery
        self._handle, self._supervisor = handle, supervisor
        self._eval_sets, self._execution = eval_sets, execution
        self._resizer = Resizer(supervisor, execution.device, execution.n_jobs)
        self.summaries: list[RankSummary] = []  # of the attempt that finished

    def run_attempt(self, job: Job, observer: Observer) -> Report:
        if not job.eval_names:  # The handle checks the bins, so recovery has nothing to compare.
            job = replace(job, wants_digest=self._wants_digest)
        handle, supervisor, resizer = self._handle, self._supervisor, self._resizer
        if resizer.is_growing:
            resizer.is_growing = False
            handle.grow(supervisor)
        resizer.may_grow = handle.may_grow
        bins = handle.find_bins(supervisor)
        with supervisor.members.excluding_culprits(), handle.watching(bins):
            supervisor.enlist(bins.leases)
            functions, blocks = self._plan_ranks(job, bins)
            self.events.record("phase", f"using the Dataset on {describe_workers(bins.leases)}")
            # Guess that the Dataset's later fits will take as long as its earlier ones did.
            pace = Pace(job, bins.binning_seconds, later_seconds=handle.training_seconds)
            resizer.begin(job, pace, bins.placement)
            results = run_ranks(supervisor, functions, blocks, observer, resizer.after_round)
        self.summaries = [result.summary for result in results.values()]
        return join_results(results, bins.notes)

    def _plan_ranks(
        self, job: Job, bins: _Bins
    ) -> tuple[dict[str, RankFunction[RankResult]], dict[str, list[Future]]]:
        """Each rank's function, and its blocks of the eval sets."""
        data, execution = self._eval_sets, self._execution
        data.watched |= bins.leases.keys()
        snapshot = data.load() if job.eval_names else self._supervisor.members.snapshot
        if not bins.leases.keys() <= snapshot.workers.keys():
            self._supervisor.check_workers(bins.leases)
        placed = [assign_plans(plans, snapshot, list(bins.leases)) for plans in data.plans]
        functions: dict[str, RankFunction[RankResult]] = {}
        blocks = {}
        for address in bins.leases:
            sets = [
                [plan for plan, worker in zip(plans, workers, strict=True) if worker == address]
                for plans, workers in zip(data.plans, placed, strict=True)
            ]
            functions[address] = partial(
                train_on_held, bins.name, job, execution.device, execution.n_jobs, sets
            )
            blocks[address] = data.blocks_for(address, sets, snapshot)
        return functions, blocks

    def recompute_data(self) -> None:
        self._eval_sets.release()
