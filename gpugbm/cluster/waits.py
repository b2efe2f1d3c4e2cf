"""Times the client's waits, so that each one is reported while it lasts, and has a deadline."""

from collections.abc import Collection, Hashable
from time import monotonic

from gpugbm.cluster.events import EventLog

_QUIET_SECONDS = 5.0  # a shorter wait is not reported
_REPORT_FACTOR = 4  # a wait is reported again once it has lasted this many times as long
# A longer gap between two looks means that the client was stopped, or in a callback. Nothing is
# known of that time, so it does not count.
_LONGEST_GAP_SECONDS = 5.0
SETTING = "gpugbm.wait-timeout"  # in Dask's configuration
DEFAULT_WAIT_TIMEOUT = "6 hours"  # a batch queue may take hours to start a worker


class Stopwatch:
    """For each condition, how long it has held of each of its subjects, look after look."""

    def __init__(self) -> None:
        self._seconds: dict[str, dict[Hashable, float]] = {}
        self._looked_at: dict[str, float] = {}

    def look(self, condition: str, subjects: Collection[Hashable]) -> dict[Hashable, float]:
        """Record that the condition now holds of just these subjects."""
        now, before = monotonic(), self._seconds.get(condition, {})
        gap = min(now - self._looked_at.get(condition, now), _LONGEST_GAP_SECONDS)
        self._looked_at[condition] = now
        found = {one: before[one] + gap if one in before else 0.0 for one in subjects}
        self._seconds[condition] = found
        return found

    def lasting(self, condition: str, subjects: Collection[str], seconds: float) -> list[str]:
        """As `look`. Returns the subjects of which it has held for at least this long."""
        held = self.look(condition, subjects)
        return [subject for subject in subjects if held[subject] >= seconds]

    def reset(self) -> None:
        self._seconds.clear()


class Waits:
    """`wait_timeout` is the deadline of the waits that are no sign of a fault, however long."""

    def __init__(self, events: EventLog, timeout: float, wait_timeout: float) -> None:
        self.wait_timeout = wait_timeout
        self.stopwatch = Stopwatch()
        self._events = events
        self._quiet_seconds = min(timeout, _QUIET_SECONDS)
        self._reported_at: dict[str, float] = {}  # by wait, its length at its latest report

    def time(
        self, name: str, awaited: str | None, progress: Hashable = None, quiet_seconds: float = 0
    ) -> float:
        """Call on each turn of a wait, and with None if nothing is awaited. Returns its seconds.

        `awaited` completes "waiting for". The time starts again whenever `progress` changes.
        """
        held = self.stopwatch.look(name, [] if awaited is None else [progress])
        seconds = held.get(progress, 0.0)
        if not seconds:
            self._reported_at.pop(name, None)
        due = _REPORT_FACTOR * self._reported_at.get(name, 0)
        if seconds >= max(due, quiet_seconds, self._quiet_seconds):
            self._reported_at[name] = seconds
            self._events.record("wait", f"has waited {seconds:.0f} s for {awaited}")
        return seconds

    def limit(
        self,
        name: str,
        awaited: str | None,
        remedy: str,
        progress: Hashable = None,
        quiet_seconds: float = 0,
        error: type[Exception] = TimeoutError,
    ) -> None:
        """As `time`, but raises `error` once the wait has lasted for `wait_timeout`."""
        if self.time(name, awaited, progress, quiet_seconds) >= self.wait_timeout:
            raise error(
                f"gave up after waiting {self.wait_timeout:g} s for {awaited}. {remedy}, or raise "
                f"Dask's setting {SETTING!r}"
            )
