"""Where a fit ran, and what it cost."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

from gpugbm.job import RankSummary


@dataclass(frozen=True)
class Worker:
    """One process that took part in a fit. A local fit has one, at the address "local"."""

    address: str
    device: str
    rows: int


@dataclass(frozen=True)
class Recovery:
    """One loss of a worker that the fit survived.

    Attributes
    ----------
    worker : str
        The lost worker's address.
    cause : str
        How the loss showed itself.
    round : int
        The number of rounds that were complete, and kept.
    seconds : float
        The time from the loss until training went on.
    dropped_rows : int
        The rows that were given up under ``on_worker_loss="drop"``.
    """

    worker: str
    cause: str
    round: int
    seconds: float
    dropped_rows: int = 0

    def __str__(self) -> str:
        dropped = f", and {self.dropped_rows:,} rows" if self.dropped_rows else ""
        return (
            f"lost {self.worker} at round {self.round} ({self.cause}); "
            f"it cost {self.seconds:.1f} s{dropped}"
        )


@dataclass(frozen=True, repr=False)
class Report:
    """Where a fit ran, and what it cost. Prints as a table.

    Attributes
    ----------
    rows : int
        Training rows of nonzero weight, over all workers. Held-out rows are among them.
    workers : tuple
        The workers that finished the fit, each with `address`, `device` and `rows`.
    transport : str
        What carried the histograms between the workers.
    recoveries : tuple
        The workers lost on the way, each with `worker`, `cause`, `round`, `seconds` and
        `dropped_rows`.
    seconds : dict
        For each phase, the time that the slowest worker took, since the workers last changed.
        "compile" is the time in which Numba compiled kernels or loaded them, and no other phase
        includes that.
    collective_calls, collective_bytes : int
        How often the workers exchanged data, and how many bytes each one contributed.
    notes : tuple of str
        Whatever else shaped the run, such as a checkpoint that it resumed from.
    events : tuple of dict
        On a cluster, the fit's phases and waits, and what became of workers and connections. Each
        has the keys "seconds", "round", "kind", "worker" and "message".
    """

    rows: int
    workers: tuple[Worker, ...]
    transport: str
    recoveries: tuple[Recovery, ...]
    seconds: dict[str, float]
    collective_calls: int
    collective_bytes: int
    notes: tuple[str, ...]
    events: tuple[Mapping[str, Any], ...] = ()

    def __repr__(self) -> str:
        phases = ", ".join(f"{phase} {spent:.2f}" for phase, spent in self.seconds.items())
        transport = self.transport
        if self.collective_calls:
            transport += (
                f" ({self.collective_calls:,} calls, {self.collective_bytes / 1e6:,.1f} MB)"
            )
        return "\n".join(
            [
                *self._table(),
                f"transport: {transport}",
                f"seconds: {phases}",
                *(f"recovery: {recovery}" for recovery in self.recoveries),
                *(
                    f"{event['kind']} at round {event['round']}: {event['message']}"
                    for event in self.events
                    if event["kind"] in ("join", "drain", "exclusion")
                ),
                *(f"note: {note}" for note in self.notes),
            ]
        )

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"

    def _table(self) -> list[str]:
        cells = [("worker", "device", "rows")]
        cells += [(worker.address, worker.device, f"{worker.rows:,}") for worker in self.workers]
        if len(self.workers) > 1:
            cells.append(("all", "", f"{self.rows:,}"))
        first, second, third = (max(map(len, column)) for column in zip(*cells, strict=True))
        return [f"{a:<{first}}  {b:<{second}}  {c:>{third}}" for a, b, c in cells]


def join_summaries(
    summaries: Mapping[str, RankSummary], transport: str, notes: Iterable[str] = ()
) -> Report:
    """Make the report of one attempt. `summaries` has each rank's, by its worker's address."""
    ranks = summaries.values()
    seconds: dict[str, float] = {}
    for rank in ranks:
        for phase, spent in rank.seconds.items():
            seconds[phase] = max(seconds.get(phase, 0.0), spent)
    return Report(
        rows=sum(rank.rows for rank in ranks),
        workers=tuple(Worker(at, rank.device, rank.rows) for at, rank in summaries.items()),
        transport=transport,
        recoveries=(),
        seconds=seconds,
        collective_calls=max((rank.collective_calls for rank in ranks), default=0),
        collective_bytes=max((rank.collective_bytes for rank in ranks), default=0),
        notes=tuple(notes),
    )
