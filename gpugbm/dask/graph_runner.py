"""Computes Dask collections for the client, with a deadline on each wait for the cluster.

Dask's own `compute` waits for ever if workers cannot fetch from each other. So whatever gpugbm
computes apart from a fit's blocks comes here, and `wait_for` does the waiting.

Dask also computes of its own accord. It reads a frame that comes from `set_index`, `sort_values` or
`repartition` as soon as it is asked for the frame's divisions or its graph. It does that on the
current client, so while gpugbm builds graphs, the current client is one that has deadlines.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
from dask.base import get_scheduler
from dask.core import flatten
from dask.typing import Key
from distributed import Client, Future
from distributed.client import _current_client
from distributed.utils_comm import pack_data
from distributed.worker import thread_state

from gpugbm.cluster.recovery import Interrupted, WorkersLost, repeat_after_losses
from gpugbm.dask.snapshot import ClusterSnapshot
from gpugbm.dask.supervisor import SNAPSHOT_SECONDS, Supervisor, borrow_client

_FIND_DIVISIONS = "find the divisions of a Dask frame"


@dataclass(frozen=True)
class GraphRunner:
    """Runs graphs outside a fit. No `client` means Dask's current scheduler, which may be local."""

    client: Client | None
    timeout: float

    def compute(self, collections: Sequence[Any], step: str) -> tuple[Any, ...]:
        """As `dask.compute`. `step` completes "in order to", in errors."""
        with self.building_graphs():
            return dask.compute(*collections, traverse=False, scheduler=self._scheduler(step))

    def persist(self, collections: Sequence[Any]) -> tuple[Any, ...]:
        """As `dask.persist`, which on a cluster does not wait for the blocks."""
        with self.building_graphs():
            return dask.persist(*collections, scheduler=self.client)

    def building_graphs(self) -> AbstractContextManager[None]:
        """Within the block, what Dask computes of its own accord has deadlines too."""
        scheduler = self._scheduler(_FIND_DIVISIONS)
        return _as_current(scheduler) if isinstance(scheduler, _SupervisedClient) else nullcontext()

    def _scheduler(self, step: str) -> Any:
        client = self.client or getattr(get_scheduler(), "__self__", None)
        if isinstance(client, _SupervisedClient):
            client = client.unsupervised
        if isinstance(client, Client) and client.status == "running":
            return _SupervisedClient(client, partial(self._run, client, step))
        return self.client

    def _run(self, client: Client, step: str, graph: Any, keys: list[Key]) -> list[Any]:
        with borrow_client(client), Supervisor(client, self.timeout, exclusive=False) as supervisor:
            attempt = partial(_run_graph, supervisor, step, graph, keys)
            return repeat_after_losses(attempt, "resume", supervisor.events)


def building_graphs_for(supervisor: Supervisor) -> AbstractContextManager[None]:
    """As `GraphRunner.building_graphs`, within an attempt of a fit, which a lost worker ends."""
    run = partial(_run_graph, supervisor, _FIND_DIVISIONS, workers=supervisor.members.for_data())
    return _as_current(_SupervisedClient(supervisor.client, run))


def _run_graph(
    supervisor: Supervisor, step: str, graph: Any, keys: list[Key], workers: list[str] | None = None
) -> list[Any]:
    futures = supervisor.client.get(graph, keys, workers=workers, sync=False)
    try:
        return wait_for(supervisor, futures, step)
    finally:
        for future in futures:
            future.release()


def wait_for(supervisor: Supervisor, futures: Sequence[Future], step: str) -> list[Any]:
    """The futures' results. `step` completes "in order to", in errors.

    Dask itself makes up for a worker that has left, so only a frozen one is an error. In a
    fit, which is exclusive, either ends the attempt as in `check_workers`.
    """
    keys = [future.key for future in futures]
    watched: set[str] = set()
    while True:
        statuses = [future.status for future in futures]
        snapshot = _watch_tasks(supervisor, watched, keys, step)
        for future, status in zip(futures, statuses, strict=True):
            if status in ("error", "cancelled"):
                future.result(supervisor.timeout)
        are_ready = all(key in snapshot.holders for key in keys)
        if are_ready and (results := supervisor.gather(list(futures), snapshot, step)) is not None:
            return results
        watched = snapshot.computing | snapshot.storing
        try:
            supervisor.check_tasks(snapshot, step)
        except (WorkersLost, Interrupted):
            if supervisor.ticket.is_exclusive:
                raise
            continue
        supervisor.detector.check_progress(step, snapshot.computing, snapshot.n_unfinished)


def _watch_tasks(
    supervisor: Supervisor, watched: set[str], keys: Sequence[Key], step: str
) -> ClusterSnapshot:
    if supervisor.ticket.is_exclusive:
        return supervisor.check_workers(watched, keys, wait=True)
    snapshot = supervisor.get_snapshot(keys, SNAPSHOT_SECONDS)
    for address, cause in supervisor.detector.find_frozen(snapshot, watched).items():
        raise TimeoutError(
            f"{address} is needed in order to {step}, but {cause}; restart it or retire it"
        )
    return snapshot


@dataclass(frozen=True)
class _SupervisedClient:
    """A client whose `get` has deadlines. Dask knows a client by that word in its class's name."""

    unsupervised: Client
    run_graph: Callable[[Any, list[Key]], list[Any]]  # gives the values of these keys of a graph

    def get(self, graph: Any, keys: Any, **options: Any) -> Any:
        flat = list(flatten([keys]))
        with _as_current(self.unsupervised):
            return pack_data(keys, dict(zip(flat, self.run_graph(graph, flat), strict=True)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unsupervised, name)


@contextmanager
def _as_current(client: Any) -> Iterator[None]:
    """As `Client.as_current`, which would also change a setting that all threads share.

    In a task it does nothing, since the worker would keep that client for all of its later tasks.
    """
    is_in_task = hasattr(thread_state, "execution_state")
    token = _current_client.set(_current_client.get() if is_in_task else client)
    try:
        yield
    finally:
        _current_client.reset(token)
