"""Judges the scheduler's surveys: which workers are lost, and which waits are hopeless."""

from collections.abc import Collection
from time import monotonic

from gpugbm.dask.board import Pulse, Survey
from gpugbm.dask.recovery import Unrecoverable

_MISSED_HEARTBEATS = 3  # the least silence that counts, however short the timeout
# A scheduler that was busy has heartbeats to catch up on, so silence must outlast a second look.
_SECOND_LOOK_SECONDS = 0.4
_NEARLY_FULL = 0.8
_RESTART_SECONDS = 15.0  # what a nanny is given to replace the last worker


class Liveness:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._last: dict[str, Pulse] = {}
        self._has_lost_one = False
        self._since: dict[str, dict[str, float]] = {}  # by condition and subject

    def departed(self, survey: Survey, watched: Collection[str]) -> dict[str, str]:
        """The watched workers that have left the cluster, and the likely cause for each."""
        causes = {
            address: _explain(reason, self._last.get(address))
            for address, reason in survey.departed.items()
            if address in watched
        }
        self._last = survey.workers
        self._has_lost_one |= bool(survey.departed)
        return causes

    def frozen(self, survey: Survey, watched: Collection[str]) -> dict[str, str]:
        limit = max(self._timeout, _MISSED_HEARTBEATS * survey.heartbeat)
        pulses = {at: pulse for at, pulse in survey.workers.items() if at in watched}
        silent = [address for address, pulse in pulses.items() if pulse.silence > limit]
        return {
            address: f"it was silent for {pulses[address].silence:.0f} s, so it froze or is cut off"
            for address in self._lasting("silent", silent, _SECOND_LOOK_SECONDS)
        }

    def check_can_start(self, survey: Survey, awaited: Collection[str]) -> None:
        """Raise if, for the whole timeout, tasks could not start although no worker was lost."""
        statuses = {address: pulse.status for address, pulse in survey.workers.items()}
        paused = [address for address, status in statuses.items() if status == "paused"]
        if "running" in statuses.values():
            paused = [address for address in paused if address in awaited]
        for address in self._lasting("paused", paused, self._timeout):
            raise MemoryError(
                f"{address} has been paused for {self._timeout:g} s, at "
                f"{survey.workers[address].memory_share:.0%} of its memory limit; "
                "add workers, raise their memory_limit, or release other data"
            )
        patience = max(self._timeout, _RESTART_SECONDS * self._has_lost_one)
        if self._lasting("empty", [] if statuses else ["cluster"], patience):
            raise Unrecoverable(f"the cluster has had no worker for {patience:g} s")
        if self._lasting("stranded", ["task"] if survey.stranded else [], self._timeout):
            raise Unrecoverable(
                f"for {self._timeout:g} s no worker has met the restrictions (workers= or "
                f"resources=) on the task {survey.stranded!r}, which the data needs"
            )

    def _lasting(self, condition: str, subjects: Collection[str], seconds: float) -> list[str]:
        """The subjects of which the condition has held at every look for that long."""
        now, before = monotonic(), self._since.get(condition, {})
        since = self._since[condition] = {each: before.get(each, now) for each in subjects}
        return [subject for subject in subjects if now - since[subject] >= seconds]


def _explain(reason: str, last: Pulse | None) -> str:
    if reason.startswith("retire") or (last and last.status.startswith("closing")):
        return "it was retired or shut down"
    if last and last.memory_share > _NEARLY_FULL:
        return f"it died, probably for lack of memory, at {last.memory_share:.0%} of its limit"
    return "its connection closed, so it was killed, crashed or was shut down"
