"""Makes a fit follow the cluster's size. It ends an attempt, and the next uses the new workers.

A worker that joins is first warmed up beside the running fit, so that the others never wait for its
imports or its compiler. `cluster.scaling` decides whether the change is worth its cost.
"""

from collections.abc import Collection, Sequence
from functools import partial
from time import monotonic

from gpugbm.cluster.placement import Placement
from gpugbm.cluster.recovery import Interrupted
from gpugbm.cluster.scaling import Pace
from gpugbm.dask.snapshot import ClusterSnapshot
from gpugbm.dask.supervisor import Supervisor
from gpugbm.dask.worker import warm_up
from gpugbm.job import CallbackResult, Job, RoundResult

_LOOK_SECONDS = 0.25  # between two decisions, however fast the rounds come


class Resizer:
    """Lasts for a fit. `begin` starts an attempt, and `after_round` may end it."""

    def __init__(self, supervisor: Supervisor, device: str, n_jobs: int | None) -> None:
        self._supervisor, self._members = supervisor, supervisor.members
        self._device, self._n_jobs = device, n_jobs
        self._warm_ups = self._members.warm_ups
        self._warm_since: dict[str, float] = {}
        self._invited: set[str] = set()  # Each worker ends one attempt at most, unless excluded.
        self.is_growing = False  # whether the latest attempt was ended for newcomers
        self.may_grow = True

    def begin(self, job: Job, pace: Pace, placement: Placement) -> None:
        self._job, self._pace, self._placement = job, pace, placement
        self._workers = set(placement.workers)
        self._shares: dict[tuple[str, ...], float] = {}  # of a round that newcomers would save
        self._looked_at: float | None = None
        self.is_growing = False

    def after_round(self, result: RoundResult, answer: CallbackResult) -> None:
        """Raises `Interrupted` if the next round should run on other workers."""
        self._pace.add_round(result.index + 1)
        if self._looked_at is None:
            self._welcome()
        elif monotonic() - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = monotonic()
        if answer.stop or result.index + 1 >= self._job.params.n_estimators:
            return
        self._supervisor.drain(self._workers)
        if not self.may_grow:
            return
        n_wanted = self._pace.n_useful_workers(len(self._workers), len(self._placement.sizes))
        newcomers = self._find_newcomers()
        self._supervisor.reserve({*self._workers, *newcomers}, n_wanted)
        if ready := self._warm_up(newcomers):
            self._invited.update(ready)
            self.is_growing = True
            raise Interrupted

    def _welcome(self) -> None:
        """The attempt has completed its first round."""
        members = self._members
        if self._supervisor.has_trained:
            n_rows = self._placement.n_rows
            for address in sorted(self._workers - members.proven):
                text = f"{address} has joined, with {n_rows[address]:,} rows"
                self._supervisor.events.record("join", text, address)
        members.proven |= self._workers
        self._supervisor.has_trained = True

    def _find_newcomers(self) -> list[str]:
        """The idle workers, if it would pay to give them rows."""
        members, snapshot = self._members, self._members.snapshot
        idle = [address for address in snapshot.running if address not in self._workers]
        members.versions.ask_again(idle)
        for address in idle:
            difference = members.versions.difference([address])
            if difference and address not in self._invited:
                self._invited.add(address)
                members.report_exclusion(address, f"is left out, as {difference}")
            elif not difference and members.is_excluded(address):
                self._invited.discard(address)
        candidates = keep_to_gpus(members.candidates(), self._workers, snapshot, self._device)
        found = tuple(at for at in candidates if at in idle and at not in self._invited)
        return list(found) if found and self._pays(found) else []

    def _pays(self, newcomers: tuple[str, ...]) -> bool:
        if newcomers not in self._shares:
            self._shares[newcomers] = self._placement.share_saved_by(newcomers)
        return self._pace.pays(self._shares[newcomers])

    def _warm_up(self, newcomers: Sequence[str]) -> tuple[str, ...]:
        """Returns those that are warm, once it is time to take them in."""
        for address in newcomers:
            if address not in self._warm_ups and address not in self._warm_since:
                function = partial(warm_up, self._device, self._n_jobs)
                self._warm_ups[address] = self._supervisor.submit_to(address, "warm-up", function)
        for address, task in list(self._warm_ups.items()):
            # One that has failed is tried all the same, and its rank then reports the cause.
            if task.status in ("finished", "error"):
                self._warm_since[address] = monotonic()
            if task.status != "pending":
                self._warm_ups.pop(address).release()
        warm = tuple(address for address in newcomers if address in self._warm_since)
        if not warm or not self._pays(warm):
            return ()
        # Workers tend to come together, and one restart can serve them all.
        waited = monotonic() - min(self._warm_since[address] for address in warm)
        return warm if len(warm) == len(newcomers) or waited > self._pace.restart_seconds else ()


def keep_to_gpus(
    workers: Sequence[str], holders: Collection[str], snapshot: ClusterSnapshot, device: str
) -> list[str]:
    """Of these workers, only those with a GPU if all that hold rows now are among them.

    Each level of a tree waits for the slowest rank, and a single rank on a CPU would rule out NCCL.
    """
    with_gpu = [address for address in workers if snapshot.workers[address].has_gpu]
    return with_gpu if device != "cpu" and set(holders) <= set(with_gpu) else list(workers)
