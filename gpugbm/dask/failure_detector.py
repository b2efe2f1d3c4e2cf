"""Decides from the scheduler's snapshots which workers are lost, and which waits are hopeless.

The `supervisor` acts on these findings, and `cluster.recovery` tells what follows.
"""

from collections.abc import Collection
from time import monotonic

from gpugbm.cluster.recovery import Unrecoverable
from gpugbm.dask.snapshot import ClusterSnapshot, WorkerStatus

_MIN_MISSED_HEARTBEATS = 3  # before a worker counts as frozen, however short the timeout
# A scheduler that was busy has heartbeats to catch up on, so silence must outlast a second look.
_SECOND_LOOK_SECONDS = 0.4
_NEARLY_FULL = 0.8  # of the memory limit; a death above this is put down to lack of memory
_RESTART_SECONDS = 15.0  # the time that a nanny is given to replace the last worker


class FailureDetector:
    """Must be shown the snapshots of one fit in order, as it compares each with those before."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._last_statuses: dict[str, WorkerStatus] = {}
        self._has_seen_departure = False
        # For each condition, the subjects of which it holds, and the time at which that began.
        self._since: dict[str, dict[str, float]] = {}

    def find_departed(self, snapshot: ClusterSnapshot, watched: Collection[str]) -> dict[str, str]:
        """The watched workers that have left the cluster, and the likely cause for each."""
        causes = {
            address: _explain_departure(reason, self._last_statuses.get(address))
            for address, reason in snapshot.departed.items()
            if address in watched
        }
        self._last_statuses = snapshot.workers
        self._has_seen_departure |= bool(snapshot.departed)
        return causes

    def find_frozen(self, snapshot: ClusterSnapshot, watched: Collection[str]) -> dict[str, str]:
        """The watched workers that have been silent for too long, and the cause to report."""
        limit = max(self._timeout, _MIN_MISSED_HEARTBEATS * snapshot.heartbeat_seconds)
        silences = {
            at: each.silent_seconds for at, each in snapshot.workers.items() if at in watched
        }
        silent = [address for address, seconds in silences.items() if seconds > limit]
        return {
            address: f"it was silent for {silences[address]:.0f} s, so it froze or is cut off"
            for address in self._lasting("silent", silent, _SECOND_LOOK_SECONDS)
        }

    def check_can_start(self, snapshot: ClusterSnapshot, awaited: Collection[str]) -> None:
        """Raise if, for the whole timeout, tasks could not start although no worker was lost.

        A paused worker counts if the fit waits for a task on it (`awaited`), or if none is running.
        """
        states = {address: status.state for address, status in snapshot.workers.items()}
        paused = [address for address, state in states.items() if state == "paused"]
        if "running" in states.values():
            paused = [address for address in paused if address in awaited]
        for address in self._lasting("paused", paused, self._timeout):
            raise MemoryError(
                f"{address} has been paused for {self._timeout:g} s, at "
                f"{snapshot.workers[address].memory_share:.0%} of its memory limit; "
                "add workers, raise their memory_limit, or release other data"
            )
        max_empty_seconds = max(self._timeout, _RESTART_SECONDS * self._has_seen_departure)
        if self._lasting("empty", [] if states else ["cluster"], max_empty_seconds):
            raise Unrecoverable(f"the cluster has had no worker for {max_empty_seconds:g} s")
        if self._lasting("unrunnable", ["task"] if snapshot.unrunnable else [], self._timeout):
            raise Unrecoverable(
                f"for {self._timeout:g} s no worker has met the restrictions (workers= or "
                f"resources=) on the task {snapshot.unrunnable!r}, which the data needs"
            )

    def _lasting(self, condition: str, subjects: Collection[str], seconds: float) -> list[str]:
        """Record that the condition now holds of just these subjects.

        Returns those of which it has held in every snapshot for at least `seconds`.
        """
        now, before = monotonic(), self._since.get(condition, {})
        since = self._since[condition] = {each: before.get(each, now) for each in subjects}
        return [subject for subject in subjects if now - since[subject] >= seconds]


def _explain_departure(scheduler_reason: str, last: WorkerStatus | None) -> str:
    if scheduler_reason.startswith("retire") or (last and last.state.startswith("closing")):
        return "it was retired or shut down"
    if last and last.memory_share > _NEARLY_FULL:
        return f"it died, probably for lack of memory, at {last.memory_share:.0%} of its limit"
    return "its connection closed, so it was killed, crashed or was shut down"
