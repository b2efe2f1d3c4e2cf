"""The cluster at one moment, as the scheduler describes it to the client.

The scheduler runs the functions here. The client reads their results to find lost workers
(`failure_detector`), and to learn where the fit's blocks are (`persisted_data`).
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from dask.typing import Key
from distributed import Scheduler
from distributed.metrics import time
from distributed.scheduler import TaskState, WorkerState, heartbeat_interval

EVICTION_REASON = "gpugbm-worker-silent"


@dataclass(frozen=True)
class WorkerStatus:
    """A worker, as of its last heartbeat."""

    silent_seconds: float  # since that heartbeat
    state: str  # the name of its `distributed.Status`, such as "running" or "paused"
    has_gpu: bool
    memory_limit: int  # in bytes; 0 if it has none
    memory_share: float  # the part of its memory limit that is in use; 0 if it has no limit
    n_threads: int = 1
    managed_bytes: int = 0  # of Dask's results, in memory or spilled
    unmanaged_bytes: int = 0  # of its memory, which hold no result and so cannot be spilled
    name: str = ""
    process_id: str = ""  # differs from that of an earlier worker at the same address
    busy_seconds: float = 0.0  # for how long the same tasks have occupied all of its threads

    @property
    def is_leaving(self) -> bool:
        """Whether it is being retired or shut down, and so starts no more tasks."""
        return self.state.startswith("clos")


@dataclass(frozen=True)
class Departure:
    """How a worker has left the cluster."""

    is_orderly: bool  # whether it was retired or shut down
    has_lost_results: bool  # whether it had the only copy of any


@dataclass(frozen=True)
class ClusterSnapshot:
    """The workers, by address, and the state of the keys that the client asked about."""

    workers: dict[str, WorkerStatus]
    allowed: set[str]  # those that the fit's `workers` parameter lets it use
    heartbeat_seconds: float  # between two heartbeats of a healthy worker
    holders: dict[Key, list[str]] = field(default_factory=dict)  # of each key that is in memory
    n_bytes: dict[Key, int] = field(default_factory=dict)  # the size of each of those
    # The rest is about the unfinished tasks that the keys wait for, their own included.
    n_unfinished: int = 0
    computing: set[str] = field(default_factory=set)  # the workers that they are assigned to
    busy: set[str] = field(default_factory=set)  # those of them whose threads all run other tasks
    storing: set[str] = field(default_factory=set)  # the workers that hold the keys, or inputs
    # For each worker that lacks an input, the workers that it has to fetch from.
    fetching: dict[str, set[str]] = field(default_factory=dict)
    unrunnable: Key | None = None  # a task whose restrictions no worker meets

    @property
    def running(self) -> list[str]:
        """The addresses of the allowed workers that are neither paused nor leaving, in order."""
        return sorted(at for at in self.allowed if self.workers[at].state == "running")

    def is_alive(self, address: str) -> bool:
        """Whether the worker's heartbeats are on time."""
        status = self.workers.get(address)
        return status is not None and status.silent_seconds < 2 * self.heartbeat_seconds


def worker_names(scheduler: Scheduler) -> dict[str, str]:
    return {address: str(worker.name) for address, worker in scheduler.workers.items()}


def spellings(address: str, name: str) -> set[str]:
    """What may stand for a worker in the parameter `workers`."""
    return {name, address, address.partition("://")[2]}


def allowed_workers(given: Collection[str] | None, names: Mapping[str, str]) -> set[str]:
    """The addresses that the parameter `workers` allows. `names` is from `worker_names`."""
    return {at for at in names if given is None or not spellings(at, names[at]).isdisjoint(given)}


def take_snapshot(
    scheduler: Scheduler, keys: Sequence[Key], workers: Collection[str] | None
) -> ClusterSnapshot:
    wanted = [scheduler.tasks[key] for key in keys if key in scheduler.tasks]
    unfinished: set[TaskState] = set()
    storing: set[str] = set()
    # Walk from the keys towards their inputs, as far as the results that are in memory.
    to_visit, seen = list(wanted), set(wanted)
    while to_visit:
        task = to_visit.pop()
        if task.who_has:
            storing.update(worker.address for worker in task.who_has)
        else:
            unfinished.add(task)
            to_visit += task.dependencies - seen
            seen |= task.dependencies
    computing = {task.processing_on for task in unfinished if task.processing_on}
    return ClusterSnapshot(
        workers={address: _status_of(worker) for address, worker in scheduler.workers.items()},
        allowed=allowed_workers(workers, worker_names(scheduler)),
        heartbeat_seconds=heartbeat_interval(len(scheduler.workers)),
        holders={t.key: sorted(w.address for w in t.who_has) for t in wanted if t.who_has},
        n_bytes={task.key: task.nbytes for task in wanted if task.who_has},
        n_unfinished=len(unfinished),
        computing={worker.address for worker in computing},
        busy={worker.address for worker in computing if _is_busy(worker, seen)},
        storing=storing,
        fetching=_find_transfers(unfinished),
        unrunnable=next((task.key for task in unfinished if task.state == "no-worker"), None),
    )


def _status_of(worker: WorkerState) -> WorkerStatus:
    limit = worker.memory_limit
    running = [spent for task, spent in worker.executing.items() if task not in worker.long_running]
    return WorkerStatus(
        silent_seconds=time() - worker.last_seen,
        state=worker.status.name,
        has_gpu="gpu" in worker.extra or "GPU" in worker.resources,
        memory_limit=limit or 0,
        memory_share=worker.metrics.get("memory", 0) / limit if limit else 0.0,
        n_threads=worker.nthreads,
        managed_bytes=worker.nbytes,
        unmanaged_bytes=worker.memory.unmanaged,
        name=str(worker.name),
        process_id=worker.server_id,
        busy_seconds=min(running) if len(running) >= worker.nthreads else 0.0,
    )


def _is_busy(worker: WorkerState, ours: set[TaskState]) -> bool:
    return len(worker.executing.keys() - worker.long_running - ours) >= worker.nthreads


def _find_transfers(tasks: Collection[TaskState]) -> dict[str, set[str]]:
    fetching: dict[str, set[str]] = defaultdict(set)
    for task in tasks:
        if worker := task.processing_on:
            for needed in task.dependencies:
                if needed.who_has and worker not in needed.who_has:
                    fetching[worker.address].update(holder.address for holder in needed.who_has)
    return dict(fetching)


def explain_departure(scheduler: Scheduler, address: str) -> Departure:
    """Read the worker's latest departure from Dask's event log, which keeps it for an hour."""
    departure, is_leaving = Departure(is_orderly=False, has_lost_results=True), False
    for _, event in scheduler.get_events(address):
        match event:
            case {"action": "worker-status-change", "status": str(status)}:
                is_leaving = status.startswith("clos")
            case {"action": "remove-worker"}:
                departure = Departure(
                    is_leaving and event["stimulus_id"] != EVICTION_REASON,
                    bool(event["lost-computed-tasks"] or event["lost-scattered-tasks"]),
                )
                is_leaving = False
    return departure
