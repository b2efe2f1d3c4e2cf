"""The cluster at one moment, as the scheduler describes it to the client.

The scheduler runs `take_snapshot`. The client reads the result to find lost workers
(`failure_detector`), and to learn where the fit's blocks are (`persisted_data`).
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dask.typing import Key
from distributed import Scheduler
from distributed.metrics import time
from distributed.scheduler import WorkerState, heartbeat_interval


@dataclass(frozen=True)
class WorkerStatus:
    """A worker, as of its last heartbeat."""

    silent_seconds: float  # since that heartbeat
    state: str  # the name of its `distributed.Status`, such as "running" or "paused"
    has_gpu: bool
    memory_limit: int  # in bytes; 0 if it has none
    memory_share: float  # the part of its memory limit that is in use; 0 if it has no limit


@dataclass(frozen=True)
class ClusterSnapshot:
    """The workers, by address, and the state of the keys that the client asked about."""

    workers: dict[str, WorkerStatus]
    heartbeat_seconds: float  # between two heartbeats of a healthy worker
    # The workers that have left since the fit's previous snapshot, with the scheduler's reason.
    departed: dict[str, str]
    holders: dict[Key, list[str]]  # the workers that have each key, for those that are in memory
    n_bytes: dict[Key, int]  # the size of each of those
    computing: set[str]  # the workers that run tasks which the keys wait for
    storing: set[str]  # the workers that hold the keys, or inputs of those tasks
    unrunnable: Key | None  # one of those tasks whose restrictions no worker meets

    @property
    def running(self) -> list[str]:
        """The addresses of the workers that are neither paused nor closing, in order."""
        return sorted(at for at, status in self.workers.items() if status.state == "running")


def take_snapshot(
    scheduler: Scheduler, keys: Sequence[Key], departed: dict[str, str]
) -> ClusterSnapshot:
    wanted = [scheduler.tasks[key] for key in keys if key in scheduler.tasks]
    holders = {task.key: sorted(w.address for w in task.who_has or ()) for task in wanted}
    computing: set[str] = set()
    storing: set[str] = set()
    unrunnable = None
    # Walk from the keys towards their inputs, as far as the results that are in memory.
    to_visit, seen = list(wanted), set(wanted)
    while to_visit:
        task = to_visit.pop()
        if task.who_has:
            storing.update(worker.address for worker in task.who_has)
            continue
        if task.processing_on:
            computing.add(task.processing_on.address)
        if task.state == "no-worker":
            unrunnable = task.key
        to_visit += task.dependencies - seen
        seen |= task.dependencies
    return ClusterSnapshot(
        workers={address: _status_of(worker) for address, worker in scheduler.workers.items()},
        heartbeat_seconds=heartbeat_interval(len(scheduler.workers)),
        departed=departed,
        holders={key: addresses for key, addresses in holders.items() if addresses},
        n_bytes={task.key: task.nbytes for task in wanted if task.who_has},
        computing=computing,
        storing=storing,
        unrunnable=unrunnable,
    )


def _status_of(worker: WorkerState) -> WorkerStatus:
    limit = worker.memory_limit
    return WorkerStatus(
        silent_seconds=time() - worker.last_seen,
        state=worker.status.name,
        has_gpu="gpu" in worker.extra or "GPU" in worker.resources,
        memory_limit=limit or 0,
        memory_share=worker.metrics.get("memory", 0) / limit if limit else 0.0,
    )
