"""Makes a fit follow the cluster's size. It ends an attempt, and the next uses the new workers.

A worker that joins is first warmed up beside the running fit, so that the others do not wait for
its imports, or for the kernels that every fit needs. It loads or compiles any others in its first
round. `cluster.scaling` decides whether the change is worth its cost.
"""

from collections.abc import Sequence
from functools import partial
from time import monotonic

from gpugbm.cluster.placement import Placement
from gpugbm.cluster.recovery import Interrupted
from gpugbm.cluster.scaling import Pace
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
        # Those that an attempt was ended for. If the next did not use one, it gets no second.
        self._invited: set[str] = set()
        self._process_ids: dict[str, str] = {}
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
            self._invited -= self._workers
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
        if (ready := self._warm_up(newcomers)) and self._can_restart():
            self._invited.update(ready)
            self.is_growing = True
            raise Interrupted

    def _can_restart(self) -> bool:
        """Whether the ranks would start again soon, and not wait for memory or for a long task."""
        statuses = [self._members.snapshot.workers.get(address) for address in self._workers]
        limit = self._pace.restart_seconds
        return all(one and one.state == "running" and one.busy_seconds <= limit for one in statuses)

    def _forget_absent(self) -> None:
        """Another process may take a worker's address, and is then a newcomer like any other."""
        ids = {at: status.process_id for at, status in self._members.snapshot.workers.items()}
        for address, process_id in self._process_ids.items():
            if ids.get(address) != process_id:
                self._invited.discard(address)
                self._warm_since.pop(address, None)
        self._process_ids = ids

    def _find_newcomers(self) -> list[str]:
        """The idle workers, if it would pay to give them rows."""
        members, snapshot = self._members, self._members.snapshot
        self._forget_absent()
        idle = [address for address in snapshot.running if address not in self._workers]
        members.versions.ask_again(idle)
        for address in idle:
            difference = members.versions.difference([address])
            if difference and address not in self._invited:
                self._invited.add(address)
                members.report_exclusion(address, f"is left out, as {difference}")
            elif not difference and members.is_excluded(address):
                self._invited.discard(address)
        candidates = members.keep_to_gpus(members.candidates(), self._workers, self._device)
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
