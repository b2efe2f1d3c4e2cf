"""The client's side of a `Dataset` on a cluster. `held_shards` is the workers' side.

Binning takes a turn in the scheduler's queue, as a fit does, and so does each later use. Between
turns, the cluster has only the bins. If a worker that holds some is lost, the next attempt reads
and bins all of the data again, on the workers that there are then, and compares the digests.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import dask
import numpy as np
from distributed import Client, Future

from gpugbm.callbacks.monitor import Monitor
from gpugbm.cluster.recovery import (
    DATA_CHANGED,
    Unrecoverable,
    WorkerLoss,
    WorkersLost,
    refuse_drop,
    repeat_after_losses,
    train_with_recovery,
)
from gpugbm.dask.held_shards import BinsGone, bin_rank, fetch_from_held, token_key, train_on_held
from gpugbm.dask.launcher import DaskLauncher, assign_plans, join_results, name_sets
from gpugbm.dask.persisted_data import PersistedData
from gpugbm.dask.row_order import warn_if_sorted_apart
from gpugbm.dask.snapshot import ClusterSnapshot
from gpugbm.dask.supervisor import Supervisor, borrow_client
from gpugbm.data.cudf_interop import to_pandas
from gpugbm.data.partition import Partition
from gpugbm.data.per_row import check_same_order, identify_values
from gpugbm.estimators.handle import CLOSED, Execution, Fetchable, Handle, join_in_order
from gpugbm.job import Job, Observer, RankSummary
from gpugbm.notices import warn
from gpugbm.params import Params
from gpugbm.report import Report
from gpugbm_kernels.device import to_host

_LEFT = "it left the cluster with its part of the Dataset"
_RESTARTED = "it no longer has its part of the Dataset, so it was probably restarted"


@dataclass
class _Bins:
    """One binning of the data. The workers free it once its tokens are released."""

    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    tokens: dict[str, Future] = field(default_factory=dict)  # by address, in the order of the ranks
    n_rows: dict[str, int] = field(default_factory=dict)  # by address
    notes: list[str] = field(default_factory=list)  # on the placement, for each fit's report

    def release(self) -> None:
        for token in self.tokens.values():
            token.release()


class DaskHandle(Handle):
    """Bins on the workers. It keeps the user's collections, to compute them again after a loss."""

    def __init__(self, data: Partition, params: Params, execution: Execution) -> None:
        super().__init__(data, params)
        refuse_drop(execution.on_worker_loss)
        self._data: Partition | None = data
        self._execution = execution
        self._bins: _Bins | None = None
        self._digest: str | None = None
        with borrow_client(execution.client) as client:
            self._client: Client = client
            warn_if_sorted_apart(data)
            with Supervisor(client, execution.timeout) as supervisor:
                repeat_after_losses(partial(self.find_bins, supervisor), execution.on_worker_loss)

    def fetch(self, name: Fetchable) -> np.ndarray:
        def attempt() -> dict[str, dict[int, np.ndarray]]:
            bins = self.find_bins(supervisor)
            with self.watching(bins):
                _check_present(bins, supervisor.check_workers(bins.tokens))
                function = partial(fetch_from_held, bins.name, name)
                return supervisor.run_ranks(dict.fromkeys(bins.tokens, function))

        execution = self._execution
        with (
            self._borrow_client() as client,
            Supervisor(client, execution.timeout) as supervisor,
        ):
            by_rank = repeat_after_losses(attempt, execution.on_worker_loss).values()
        return join_in_order({index: part for held in by_rank for index, part in held.items()})

    def align(self, name: str, column: Any) -> Any:
        """It computes y along with the column. If y has another order now, then so has that."""
        if self._data is None:
            raise ValueError(CLOSED)
        with self._borrow_client() as client:
            y, column = dask.compute(self._data.y, column, traverse=False, scheduler=client)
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
            supervisor = Supervisor(client, execution.timeout)
            eval_sets = PersistedData(supervisor, sets)
            for prefix, collections in sets.items():
                warn_if_sorted_apart(collections, prefix)
            with supervisor, eval_sets:
                launcher = _HeldLauncher(self, supervisor, eval_sets, execution, job.wants_digest)
                policy = execution.on_worker_loss
                report = train_with_recovery(launcher, job, monitor, policy)
        return report, launcher.summaries

    def close(self) -> None:
        self._data = None
        self._release()

    def find_bins(self, supervisor: Supervisor) -> _Bins:
        """The bins that the workers hold, made now if there are none. It needs the fit's turn."""
        bins = self._bins = self._bins or self._bin(supervisor)
        if self._data is None:  # Another thread has closed the Dataset meanwhile.
            self._release()
            raise ValueError(CLOSED)
        return bins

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
        except WorkersLost as lost:
            if any(loss.worker in bins.tokens for loss in lost.losses):
                self._release()
            losses = [replace(loss, rows=bins.n_rows.get(loss.worker, 0)) for loss in lost.losses]
            raise WorkersLost(losses) from None

    def _borrow_client(self) -> AbstractContextManager[Client]:
        if self._client.status == "closed":
            raise ValueError("This Dataset is gone, as the Dask client that made it was closed.")
        return borrow_client(self._client)

    def _release(self) -> None:
        bins, self._bins = self._bins, None
        if bins:
            bins.release()

    def _bin(self, supervisor: Supervisor) -> _Bins:
        """One attempt. It computes all blocks anew, so that X and y come from one reading."""
        if self._data is None:
            raise ValueError(CLOSED)
        bins, device, n_jobs = _Bins(), self._execution.device, self._execution.n_jobs

        def make_token(address: str) -> list[Future]:
            bins.tokens[address] = supervisor.submit_to(address, token_key(bins.name, address), str)
            return [bins.tokens[address]]

        try:
            with PersistedData(supervisor, {"": self._data}) as data:
                launcher = DaskLauncher(supervisor, data, device, n_jobs)
                function = partial(bin_rank, bins.name, self.params, device, n_jobs)
                results, bins.notes = launcher.load_and_run(function, more_blocks=make_token)
            first, *_ = results.values()
            if self._digest not in (None, first.digest):
                raise Unrecoverable(DATA_CHANGED)
            for text in dict.fromkeys(text for one in results.values() for text in one.warnings):
                warn(text)
        except BaseException:
            bins.release()
            raise
        assert first.summary is not None
        self.summary, self._digest = first.summary, first.digest
        bins.n_rows = {address: result.n_given_rows for address, result in results.items()}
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
        self._wants_digest = wants_digest  # whether the fit does, apart from its recovery
        self._handle, self._supervisor = handle, supervisor
        self._eval_sets, self._execution = eval_sets, execution
        self.summaries: list[RankSummary] = []  # of the attempt that finished

    def run_attempt(self, job: Job, observer: Observer) -> Report:
        if not job.eval_names:  # The handle checks the bins, so recovery has nothing to compare.
            job = replace(job, wants_digest=self._wants_digest)
        supervisor, data = self._supervisor, self._eval_sets
        bins = self._handle.find_bins(supervisor)
        with self._handle.watching(bins):
            snapshot = data.load() if job.eval_names else supervisor.check_workers(bins.tokens)
            _check_present(bins, snapshot)
            placed = [assign_plans(plans, snapshot, list(bins.tokens)) for plans in data.plans]
            execution, functions, blocks = self._execution, {}, {}
            for address in bins.tokens:
                sets = [
                    [plan for plan, worker in zip(plans, workers, strict=True) if worker == address]
                    for plans, workers in zip(data.plans, placed, strict=True)
                ]
                functions[address] = partial(
                    train_on_held, bins.name, job, execution.device, execution.n_jobs, sets
                )
                blocks[address] = data.blocks_for(address, sets, snapshot)
            results = supervisor.run_ranks(functions, blocks, snapshot.storing, observer)
        self.summaries = [result.summary for result in results.values()]
        return join_results(results, bins.notes)

    def recompute_data(self) -> None:
        self._eval_sets.release()


def _check_present(bins: _Bins, snapshot: ClusterSnapshot) -> None:
    """A snapshot lists only those departures that happened during this turn."""
    if absent := [address for address in bins.tokens if address not in snapshot.workers]:
        raise WorkersLost([WorkerLoss(address, _LEFT) for address in absent])
