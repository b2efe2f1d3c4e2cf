"""Which workers a fit may give rows to.

A worker must be allowed by `workers`, running, of the client's build, and not excluded. A fit
excludes a worker that it can do without, rather than fail on its account.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from time import monotonic

from distributed import Future

from gpugbm.cluster.events import EventLog
from gpugbm.cluster.recovery import ConnectionsLost, Interrupted, Unrecoverable, WorkersLost
from gpugbm.dask.snapshot import ClusterSnapshot
from gpugbm.dask.versions import WorkerVersions
from gpugbm.notices import warn

# A worker is excluded for this multiple of `timeout`, and for twice as long each further time.
# Trying it again costs about one `timeout`, if its fault has not gone.
_EXCLUSION_TIMEOUTS = 10


class Membership:
    """Answers by the latest snapshot that it was given."""

    def __init__(
        self, versions: WorkerVersions, events: EventLog, timeout: float, *, is_confined: bool
    ) -> None:
        self.versions = versions
        self.is_confined = is_confined  # by the parameter `workers`
        self.has_trained = False  # whether any attempt has completed a round
        self.snapshot = ClusterSnapshot({}, set(), 0.0)
        self.current: set[str] = set()  # the workers of the latest attempt
        self.proven: set[str] = set()  # those that have completed a round of this fit
        # By address, the tasks that prepare newcomers. Until then, they would hold an attempt up.
        self.warm_ups: dict[str, Future] = {}
        self._events = events
        self._timeout = timeout
        self._exclusions: dict[str, tuple[str, float]] = {}  # the reason, and when it ends
        self._n_exclusions: Counter[str] = Counter()

    def update(self, snapshot: ClusterSnapshot) -> None:
        """Forget what is known of workers that have left, as new ones may take their addresses."""
        now = {(at, status.process_id) for at, status in snapshot.workers.items()}
        before = self.snapshot.workers.items()
        gone = {at for at, status in before if (at, status.process_id) not in now}
        self.versions.forget(gone)
        self.proven -= gone
        for address in gone & self.warm_ups.keys():
            self.warm_ups.pop(address).release()
        self.snapshot = snapshot

    def close(self) -> None:
        self.versions.close()
        while self.warm_ups:
            self.warm_ups.popitem()[1].release()

    def note_round(self) -> None:
        """The current workers have completed a round, so none of them is a newcomer any more."""
        for address in sorted(self.current - self.proven) if self.has_trained else ():
            self._events.record("join", f"{address} has joined the fit", address)
        self.proven |= self.current
        self.has_trained = True

    def candidates(self) -> list[str]:
        """The running workers that have the client's build, without those that are excluded."""
        matching = self.versions.matching(self.snapshot.running)
        return [address for address in matching if not self.is_excluded(address)] or matching

    def usable(self) -> list[str]:
        """The workers for an attempt that starts now."""
        candidates = self.candidates()
        return [address for address in candidates if address not in self.warm_ups] or candidates

    def keep_to_gpus(self, workers: list[str], holders: Collection[str], device: str) -> list[str]:
        """Of these workers, only those with a GPU if all that hold rows now are among them.

        Each level of a tree waits for the slowest rank, and one rank on a CPU would rule out NCCL.
        """
        with_gpu = [address for address in workers if self.snapshot.workers[address].has_gpu]
        return with_gpu if device != "cpu" and set(holders) <= set(with_gpu) else workers

    def for_data(self) -> list[str] | None:
        """The workers that may compute the data, or None if that is all there are or will be."""
        snapshot = self.snapshot
        unfit = set(snapshot.running) - set(self.candidates())
        if not self.is_confined and not unfit:
            return None
        return sorted(snapshot.allowed - unfit)

    def explain_unusable(self) -> list[str]:
        """A note for the report on each allowed worker that gets no rows."""
        snapshot, notes = self.snapshot, []
        for address in sorted(snapshot.allowed - set(self.usable()) - self.warm_ups.keys()):
            if self.is_excluded(address):
                reason, _ = self._exclusions[address]
            elif address not in snapshot.running:
                if snapshot.workers[address].is_leaving:
                    continue
                reason = f"it was {snapshot.workers[address].state}"
            else:
                reason = self.versions.difference([address]) or "it was silent"
            notes.append(f"{address} was left out, as {reason}")
        return notes

    def is_excluded(self, address: str) -> bool:
        return address in self._exclusions and monotonic() < self._exclusions[address][1]

    def exclude(self, address: str, reason: str) -> None:
        seconds = _EXCLUSION_TIMEOUTS * self._timeout * 2 ** self._n_exclusions[address]
        self._n_exclusions[address] += 1
        self._exclusions[address] = reason, monotonic() + seconds
        self.proven.discard(address)
        self.report_exclusion(address, f"is left out for {seconds:g} s, as {reason}")

    def report_exclusion(self, address: str, text: str) -> None:
        self._events.record("exclusion", f"{address} {text}", address)
        warn(f"The fit goes on: {address} {text}")

    @contextmanager
    def excluding_culprits(self) -> Iterator[None]:
        """Around an attempt. If it fails on account of some workers, have it run without them."""
        self.current = set()
        try:
            yield
        except (Interrupted, WorkersLost, Unrecoverable):
            raise
        except Exception as error:
            pairs = error.unreachable if isinstance(error, ConnectionsLost) else ()
            if not self.proven or not (culprits := self._find_culprits(pairs)):
                raise
            for address in culprits:
                self.exclude(address, f"the fit failed with it: {type(error).__name__}: {error}")
            raise Interrupted from None

    def _find_culprits(self, unreachable: Collection[tuple[str, str]]) -> list[str]:
        """The newcomers, or else an end of the broken links. A proven worker has to remain."""
        candidates = set(self.candidates())
        counts = Counter(at for pair in unreachable if set(pair) <= candidates for at in pair)
        if counts:
            culprits = [max(counts, key=lambda at: (at not in self.proven, counts[at], at))]
        else:
            culprits = [] if unreachable else sorted(self.current - self.proven)
        return culprits if self.proven & candidates - set(culprits) else []
