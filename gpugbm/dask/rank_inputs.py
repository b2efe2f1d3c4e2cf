"""Brings a rank's blocks to its worker, without overfilling that worker or those that send them.

Before a task starts, Dask fetches all of its inputs, and reads back those that it has spilled. It
cannot spill them while the task runs. So a rank takes its blocks of X as they are only if there is
room for them beside its bins. Otherwise a task for each block moves it to the scratch file, and the
rank takes references. These tasks wait for each other, so that few blocks are in memory at once:

    make room -> X 0 -> X 2 -> make room for y -> the rank
              -> X 1 -> X 3 ->
"""

import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from dask.typing import Key
from distributed import Future

from gpugbm.dask.alignment import PartitionPlan, is_frame
from gpugbm.dask.snapshot import ClusterSnapshot, WorkerStatus
from gpugbm.dask.stored_block import REFERENCE_PREFIX, Origin, hold_for_rank
from gpugbm.dask.worker_memory import (
    PAUSE_SHARE,
    SPILL_SHARE,
    require_room,
    usable_bytes,
    usual_need,
)
from gpugbm.training.memory import megabytes

_CODE_BYTES = 300_000_000  # what a worker may still take to import gpugbm and compile its kernels
_IDLE_BYTES = 330_000_000  # a worker that has imported gpugbm, and holds no data
_MESSAGE_BYTES = 50_000_000  # Dask sends several results at once, up to this much
# Of a worker's limit: what it may take in or send at once, however full it is.
_SMALL_SHARE = 0.05
# Before it can check its memory, a rank reads each per-row argument into up to three arrays.
_READ_BYTES = 24


def check_client_data(snapshot: ClusterSnapshot, sizes: Sequence[int]) -> None:
    """Raise MemoryError unless the workers can hold blocks of these sizes, which are in a graph.

    Any worker may get any of them, and keeps it with its task, where Dask cannot spill it.
    """
    limits = {at: snapshot.workers[at].memory_limit or sys.maxsize for at in snapshot.running}
    rooms = {
        at: max(PAUSE_SHARE * limit - _IDLE_BYTES, _SMALL_SHARE * limit)
        for at, limit in limits.items()
    }
    if not sizes or not rooms:
        return
    smallest = min(rooms, key=rooms.__getitem__)
    needed = max(*sizes, sum(sizes) // len(rooms))
    if needed > rooms[smallest]:
        raise MemoryError(
            f"This fit needs at least {megabytes(needed)} on {smallest}, whose limit is "
            f"{megabytes(limits[smallest])}, for its share of the {megabytes(sum(sizes))} that "
            "come from the client's memory, which Dask cannot spill. Let the workers read the data "
            "from files, as with dd.read_parquet, or raise their memory_limit."
        )


def count_columns(X: Any) -> int | None:
    """The width of a collection or of data in memory, if that is known without computing it."""
    shape: Any = (None, len(X.columns)) if is_frame(X) else getattr(X, "shape", ())
    return shape[1] if len(shape) == 2 and isinstance(shape[1], int) else None


class RankInputs:
    """Submits the tasks that one attempt waits for. `submit` is as `Client.submit`.

    `n_columns` is the width of X, if it is known.
    """

    def __init__(self, submit: Callable[..., Future], n_columns: int | None) -> None:
        self._submit, self._n_columns = submit, n_columns
        self._tasks: list[Future] = []
        self._sent: defaultdict[str, list[Future]] = defaultdict(list)  # by the block's holder

    def release(self) -> None:
        self._sent.clear()
        while self._tasks:
            self._tasks.pop().release()

    def before_reading(self, snapshot: ClusterSnapshot) -> dict[str, Future]:
        """For each worker that is short of memory, a task that makes room for the first tasks.

        The snapshot has the keys that the user persisted. Each thread may read one back at once,
        while another is on its way to or from a peer.
        """
        sizes = defaultdict(list)
        for key, holders in snapshot.holders.items():
            for holder in holders:
                sizes[holder].append(snapshot.n_bytes[key])
        tasks = {}
        for worker in sizes.keys() & snapshot.running:
            status = snapshot.workers[worker]
            n_bytes = sum(sorted(sizes[worker])[-status.n_threads - 1 :])
            used = status.managed_bytes + status.unmanaged_bytes + _IDLE_BYTES
            if (
                0 < _SMALL_SHARE * status.memory_limit < n_bytes
                and used > SPILL_SHARE * status.memory_limit
            ):
                purpose = "the partitions that its threads read at once"
                remedy = "make partitions smaller, or give the workers fewer threads"
                tasks[worker] = self._require_room(worker, n_bytes, purpose, remedy)
        return tasks

    def for_rank(
        self,
        worker: str,
        plans: Sequence[PartitionPlan],
        blocks: Mapping[Key, Future],
        n_blocks: int,
        snapshot: ClusterSnapshot,
    ) -> list[Future]:
        """The inputs of the rank that follows these plans. `n_blocks` is as in `Origin`."""
        keys = dict.fromkeys(key for plan in plans for key in plan.keys)
        per_row = {key for plan in plans for key in plan.per_row_keys}
        features = [key for key in keys if key not in per_row]
        n_rows = sum(plan.n_rows for plan in plans)
        n_cells = min(n_rows * (self._n_columns or sys.maxsize), _total(features, snapshot))
        if _has_room(worker, keys, usual_need(n_rows, n_cells), snapshot):
            paced = [key for key in features if _strains_sender(key, worker, snapshot)]
            if not paced:
                return [blocks[key] for key in keys]
        else:
            paced = features
        references = self._store(worker, {key: blocks[key] for key in paced}, n_blocks, snapshot)
        direct = keys.keys() - paced
        n_values = sum(plan.n_rows * (len(plan.spans) - 1) for plan in plans)
        room = self._require_room(
            worker,
            _total(per_row, snapshot) + _READ_BYTES * n_values,
            f"the targets of {n_rows:,} rows",
            "add workers, or drop rows",
            references,
        )
        return [room, *references, *(blocks[key] for key in direct)]

    def _store(
        self, worker: str, blocks: Mapping[Key, Future], n_blocks: int, snapshot: ClusterSnapshot
    ) -> list[Future]:
        """Have the worker store these blocks, a few at a time. Returns references to them."""
        if not blocks:
            return []
        keys = list(blocks)
        largest = max(snapshot.n_bytes[key] for key in keys)
        holders = {key: _sender(key, worker, snapshot) for key in keys}
        limits = [snapshot.workers[at].memory_limit for at in {worker, *holders.values()}]
        at_once = max(1, int(_SMALL_SHARE * min(filter(None, limits))) // max(largest, 1))
        # A block that the worker holds has been in its memory before, and may be there now.
        moved = max((snapshot.n_bytes[key] for key in keys if holders[key] != worker), default=0)
        first = self._require_room(worker, moved, "one partition of X", "make partitions smaller")
        name = f"{REFERENCE_PREFIX}{uuid.uuid4().hex}"
        origin, references = Origin(name, n_blocks, ()), [first] * at_once
        for key in sorted(keys, key=lambda key: holders[key] != worker):  # its own come first
            sent = self._sent[holders[key]] if holders[key] != worker else []
            earlier = [tasks[-at_once] for tasks in (references, sent) if len(tasks) >= at_once]
            hold = partial(hold_for_rank, origin, (name, key), at_once * largest)
            references.append(self._start(worker, (name, key), hold, blocks[key], earlier))
            sent.append(references[-1])
        return references[at_once:]

    def _require_room(
        self, worker: str, n_bytes: int, purpose: str, remedy: str, earlier: Sequence[Future] = ()
    ) -> Future:
        task = partial(require_room, n_bytes, purpose, remedy)
        return self._start(worker, f"gpugbm-room-{uuid.uuid4().hex}", task, list(earlier))

    def _start(
        self, worker: str, key: Key, function: Callable[..., object], *arguments: object
    ) -> Future:
        self._tasks.append(self._submit(function, *arguments, key=key, workers=[worker]))
        return self._tasks[-1]


def _total(keys: Iterable[Key], snapshot: ClusterSnapshot) -> int:
    return sum(snapshot.n_bytes[key] for key in keys)


def _used_bytes(status: WorkerStatus) -> float:
    return status.memory_share * status.memory_limit


def _has_room(worker: str, keys: Collection[Key], needed: int, snapshot: ClusterSnapshot) -> bool:
    """Whether the worker can have all these blocks in memory, and `needed` bytes beside them."""
    status, given = snapshot.workers[worker], _total(keys, snapshot)
    if not status.memory_limit or given + needed <= _SMALL_SHARE * status.memory_limit:
        return True
    absent = _total((key for key in keys if worker not in snapshot.holders[key]), snapshot)
    # The first misses the blocks that are spilled. The second misses what a view keeps alive.
    used = max(_used_bytes(status) + absent, status.unmanaged_bytes + given)
    return used + needed + _CODE_BYTES <= PAUSE_SHARE * status.memory_limit


def _sender(key: Key, worker: str, snapshot: ClusterSnapshot) -> str:
    holders = snapshot.holders[key]
    return worker if worker in holders else holders[0]


def _strains_sender(key: Key, worker: str, snapshot: ClusterSnapshot) -> bool:
    """Whether its holder would overflow, if it read back such blocks for all workers at once."""
    sender = _sender(key, worker, snapshot)
    status = snapshot.workers[sender]
    if sender == worker or not status.memory_limit:
        return False
    held = status.managed_bytes
    sending = min(held, (len(snapshot.workers) - 1) * max(snapshot.n_bytes[key], _MESSAGE_BYTES))
    is_small = sending <= _SMALL_SHARE * status.memory_limit
    return not is_small and _used_bytes(status) + sending > usable_bytes(status.memory_limit)
