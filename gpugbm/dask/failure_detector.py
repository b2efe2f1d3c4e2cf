"""Decides from the scheduler's snapshots which workers are lost, and which waits are hopeless.

The `supervisor` acts on these findings, and `cluster.recovery` tells what follows.
"""

from collections.abc import Collection

from gpugbm.cluster.recovery import Unrecoverable
from gpugbm.cluster.waits import Waits
from gpugbm.dask.snapshot import ClusterSnapshot, WorkerStatus
from gpugbm.data.error_messages import listed

_MIN_MISSED_HEARTBEATS = 3  # before a worker counts as frozen, however short the timeout
# A scheduler that was busy has heartbeats to catch up on, so silence must outlast a second look.
_SECOND_LOOK_SECONDS = 0.4
_NEARLY_FULL = 0.8  # of the memory limit; a death above this is put down to lack of memory
_RESTART_SECONDS = 15.0  # the time that a nanny is given to replace a worker
_QUIET_TIMEOUTS = 10  # living workers are reported as slow only after this many times `timeout`


class FailureDetector:
    """Must be shown the snapshots of one fit in order, as it compares each with those before.

    `workers` is the estimator's parameter.
    """

    def __init__(self, timeout: float, waits: Waits, workers: Collection[str] | None) -> None:
        self._timeout = timeout
        self._waits, self._lasting = waits, waits.stopwatch.lasting
        self._workers = workers
        self._last_statuses: dict[str, WorkerStatus] = {}  # of absent workers too
        self._has_worker = True  # as of the latest `check_can_start`
        self._departed: set[str] = set()  # those that have been reported, and are not back

    def find_departed(self, snapshot: ClusterSnapshot, watched: Collection[str]) -> dict[str, str]:
        """The watched workers that have left since the last call. For each, the cause if it died.

        One that is shutting down has left already, as it may stop its rank at any moment.
        """
        present = {
            at: status.process_id
            for at, status in snapshot.workers.items()
            if status.state not in ("closing", "closed")
        }
        causes = {}
        for address in set(watched) - self._departed:
            last = self._last_statuses.get(address)
            if address not in present or (last and last.process_id != present[address]):
                causes[address] = _explain_death(last)
        self._last_statuses |= snapshot.workers
        self._departed = (self._departed | causes.keys()) - present.keys()
        return causes

    def find_frozen(self, snapshot: ClusterSnapshot, watched: Collection[str]) -> dict[str, str]:
        """The watched workers that have been silent for too long, and the cause to report."""
        limit = max(self._timeout, _MIN_MISSED_HEARTBEATS * snapshot.heartbeat_seconds)
        silences = {
            at: each.silent_seconds for at, each in snapshot.workers.items() if at in watched
        }
        silent = [address for address, seconds in silences.items() if seconds > limit]
        frozen = self._lasting("silent", silent, _SECOND_LOOK_SECONDS)
        self._departed.update(frozen)
        return {
            at: f"it was silent for {silences[at]:.0f} s, so it froze or is cut off"
            for at in frozen
        }

    def find_stuck_transfers(self, snapshot: ClusterSnapshot) -> dict[str, set[str]]:
        """For each worker that has had to fetch from the same ones for `timeout`, those ones."""
        pairs = [(at, holder) for at, holders in snapshot.fetching.items() for holder in holders]
        held = self._waits.stopwatch.look("fetching", pairs)
        stuck: dict[str, set[str]] = {}
        for pair in pairs:
            # A silent worker explains the wait, and is for `find_frozen` to judge.
            if held[pair] >= self._timeout and all(map(snapshot.is_alive, pair)):
                stuck.setdefault(pair[0], set()).add(pair[1])
        if stuck:  # They are checked now, and again after another `timeout`.
            self._waits.stopwatch.look("fetching", ())
        return stuck

    def check_can_start(self, snapshot: ClusterSnapshot, awaited: Collection[str]) -> None:
        """Raise if tasks could not start for too long, although no worker was lost.

        A paused worker counts if the fit waits for a task on it (`awaited`), or if none is running.
        """
        paused = [at for at, status in snapshot.workers.items() if status.state == "paused"]
        counted = {*awaited, *(() if snapshot.running else snapshot.allowed)}
        paused = [address for address in paused if address in counted]
        for address in self._lasting("paused", paused, self._timeout):
            raise MemoryError(
                f"{address} has been paused for {self._timeout:g} s, at "
                f"{snapshot.workers[address].memory_share:.0%} of its memory limit; "
                "add workers, raise their memory_limit, or release other data"
            )
        self._check_has_worker(snapshot)
        is_unrunnable = bool(snapshot.unrunnable and snapshot.running)
        if self._lasting("unrunnable", ["task"] if is_unrunnable else [], self._timeout):
            raise Unrecoverable(
                f"for {self._timeout:g} s no worker has met the restrictions (workers= or "
                f"resources=) on the task {snapshot.unrunnable!r}, which the data needs"
            )
        busy = ", ".join(sorted(snapshot.busy))
        self._waits.limit(
            "thread",
            f"a free thread on {busy}, where other tasks are running" if busy else None,
            "End those tasks, or name other workers in `workers`",
            snapshot.n_unfinished,
        )

    def check_progress(self, step: str, workers: Collection[str], progress: int) -> None:
        """Raise if living workers have spent too long on a step, with no change in `progress`."""
        awaited = f"{', '.join(sorted(workers)) or 'the scheduler'} to {step}"
        self._waits.limit(
            "progress",
            awaited if self._has_worker else None,  # The wait for one has a deadline of its own.
            "Client.call_stack() shows what the workers are doing. Mend that",
            (step, progress),
            _QUIET_TIMEOUTS * self._timeout,
        )

    def _check_has_worker(self, snapshot: ClusterSnapshot) -> None:
        staying = {at for at, status in snapshot.workers.items() if not status.is_leaving}
        self._has_worker = bool(staying)
        # A name that no worker has is more likely misspelt than late, if others have arrived.
        is_misnamed = bool(staying) and staying.isdisjoint(snapshot.allowed)
        given = f"workers={sorted(self._workers or ())}"
        limit = max(self._timeout, _RESTART_SECONDS * bool(self._departed))
        if self._waits.time("named", f"one of {given}" if is_misnamed else None) >= limit:
            names = [snapshot.workers[at].name for at in sorted(staying)]
            text = f"for {limit:g} s the cluster has had none of {given}; it has {listed(names)}"
            raise Unrecoverable(text) if self._departed else ValueError(text)
        self._waits.limit(
            "worker",
            None if staying else "a worker to join, as the cluster has no worker",
            "Start one, as with cluster.scale(1)",
            error=Unrecoverable,
        )


def _explain_death(last: WorkerStatus | None) -> str:
    if last is None:
        return "it left the cluster before this fit"
    if last.memory_share > _NEARLY_FULL:
        return f"it died, probably for lack of memory, at {last.memory_share:.0%} of its limit"
    return "its connection closed, so it was killed or has crashed"
