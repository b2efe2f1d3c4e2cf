"""A lazy block of X on a worker: in memory if all of them fit easily, or else in a scratch file.

To Dask, a `StoredBlock` is a result like any other, and has the size of its data wherever that is.
So Dask weighs the cost of moving it, moves few at a time, and hands it over when a worker retires.
Its data travels with it. Only Dask's spilling gets a reference, as the data is then in the file.
"""

import errno
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import numpy as np
from dask.sizeof import sizeof
from dask.typing import Key
from distributed import Status, Worker, get_worker
from distributed.protocol import dask_deserialize, dask_serialize

from gpugbm.dask.worker_memory import make_room, memory_limit, process_bytes, usual_need
from gpugbm.data.adapters import Adapter, open_adapter
from gpugbm.data.arrays import array_module
from gpugbm.data.scratch import ScratchFile, pack, unpack
from gpugbm.data.stored import store
from gpugbm.training.memory import megabytes

# Blocks stay in memory while they take at most the first share of the worker's limit (or of its
# GPU), and the whole process at most the second. Dask starts to spill at 0.6.
_KEPT_SHARE, _PROCESS_SHARE = 0.25, 0.5
# If a fit's usual need would take the process over this share of its limit, no block stays.
_FIT_SHARE = 0.7
REFERENCE_PREFIX = "gpugbm-reference-"  # see `hold_for_rank`
_WATCH_SECONDS = 0.1
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_lock = threading.RLock()  # for the stores and what they hold
_stores: "WeakValueDictionary[str, _Store]" = WeakValueDictionary()  # by `Origin.load`


@dataclass(frozen=True)
class Origin:
    """Where a block belongs."""

    load: str  # names one computation of a fit's data
    n_blocks: int  # of features in that computation, on all workers
    keys: tuple[Key, ...]  # the Dask results that may hold this block


class StoredBlock:
    """Stands in for a block of X. `open` returns what a `Partition` takes as its X."""

    def __init__(self, origin: Origin, shape: tuple[int, int], n_bytes: int) -> None:
        self.origin, self.shape, self.n_bytes = origin, shape, n_bytes
        self.on_gpu = False
        self._content: Any = None  # the block, an adapter of its file, or why it was not written
        self._lock = threading.Lock()
        self._store = _Store.of(origin)

    @staticmethod
    def of(block: Any, origin: Origin) -> Any:
        """Wrap a block. One that cannot be stored is returned as it is, for the rank to judge."""
        try:
            adapter = open_adapter(block)
        except (TypeError, ValueError):
            return block
        if not adapter.n_rows or adapter.is_mostly_zeros():
            return block
        shape = adapter.n_rows, adapter.n_columns
        stored = StoredBlock(origin, shape, _count_bytes(block, adapter))
        stored._content, stored.on_gpu = block, adapter.on_gpu
        stored._store.add(stored)
        return stored

    def open(self) -> Any:
        if isinstance(self._content, OSError):
            raise OSError(*self._content.args)
        return self._content

    @property
    def is_in_memory(self) -> bool:
        return not isinstance(self._content, Adapter | OSError)

    @property
    def index(self) -> Any:
        """A frame's index."""
        X = self.open()
        return (X.without_columns() if isinstance(X, Adapter) else X).index

    def write(self) -> None:
        """Move the data to the scratch file, unless it is there."""
        with self._lock:
            if not self.is_in_memory:
                return
            block = self._content
            try:
                self._content = store(block, open_adapter(block), self._store.file)
            except OSError as error:
                raise self._store.explain(error, self) from None

    def reference(self, *keys: Key) -> "_Reference":
        """Write the data, and return a small stand-in for the block, which these keys may hold."""
        self.write()
        with _lock:
            self._store.keys.update(keys)
            self._store.referenced[id(self)] = self
        return _Reference(self.origin.load, id(self))

    def __sizeof__(self) -> int:
        return self.n_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        """All of the data, for another process. Stored arrays go beside the pickle, uncopied."""
        content = self._content
        content, arrays = pack(content) if isinstance(content, Adapter) else (content, [])
        return _receive, (self.origin, self.shape, self.n_bytes, self.on_gpu, content, arrays)


@dataclass(frozen=True)
class _Reference:
    """It means something only in the process that made it."""

    load: str
    number: int

    def resolve(self) -> StoredBlock:
        return _stores[self.load].referenced[self.number]


def _count_bytes(block: Any, adapter: Adapter) -> int:
    """Unlike `sizeof`, this counts what a matrix takes once it is stored."""
    if (table := adapter.table) is None:
        return sizeof(block)
    itemsize = getattr(block, "dtype", table.dtype).itemsize  # A list of rows has no dtype.
    if table.is_sparse:  # a value and an index, by rows and by columns
        return 2 * table.n_entries * (itemsize + 4)
    return table.n_entries * itemsize


def _receive(
    origin: Origin,
    shape: tuple[int, int],
    n_bytes: int,
    on_gpu: bool,
    content: Any,
    arrays: Sequence[np.ndarray],
) -> StoredBlock:
    block = StoredBlock(origin, shape, n_bytes)
    block._content, block.on_gpu = content, on_gpu
    try:
        if isinstance(content, bytes):
            block._content = unpack(content, arrays, block._store.file)
        block._store.add(block)
    except OSError as error:
        # Dask would take this for a fault of the network, and fetch the block again and again.
        block._content = OSError(*block._store.explain(error, block).args)
    return block


def hold_for_rank(origin: Origin, key: Key, n_next_bytes: int, block: Any, earlier: object) -> Any:
    """The task `key`: a reference to a block of X, which is stored now if it was not before.

    A block that cannot be stored is returned as it is. `key` is a pair of a name that starts with
    `REFERENCE_PREFIX`, and the block's own key. The task runs after the `earlier` ones, and leaves
    room for the blocks of the next.
    """
    if not isinstance(block, StoredBlock):
        block = StoredBlock.of(block, replace(origin, keys=(key,)))
    if isinstance(block, StoredBlock):
        block = block.reference(key)
    make_room(get_worker(), n_next_bytes)
    return block


def take_blocks(keys: Sequence[Key], values: Sequence[Any], worker: Worker) -> dict[Key, Any]:
    """A rank's blocks by their keys, from its task's inputs, of which some may be references."""
    blocks = {}
    for key, value in zip(keys, values, strict=True):
        if isinstance(key, tuple) and str(key[0]).startswith(REFERENCE_PREFIX):
            blocks[key[1]] = value.resolve() if isinstance(value, _Reference) else value
        else:
            blocks[key] = value
    _store_if_tight(list(blocks.values()), worker)
    return blocks


def _store_if_tight(blocks: Sequence[object], worker: Worker) -> None:
    """Write a rank's blocks to the scratch file, unless its bins will easily fit beside them."""
    kept = [block for block in blocks if isinstance(block, StoredBlock) and block.is_in_memory]
    needed = sum(usual_need(one.shape[0], one.shape[0] * one.shape[1]) for one in kept)
    if any(block.on_gpu for block in kept):
        has_room = needed <= _PROCESS_SHARE * array_module(True).cuda.runtime.memGetInfo()[1]
    else:
        has_room = process_bytes() + needed <= _FIT_SHARE * memory_limit(worker)
    if not has_room:
        for block in kept:
            block.write()


class _Store:
    """One process's blocks from one computation.

    Either all of them are in memory or none is, so data that is large leaves all the memory to the
    bins, and data that is small is never written.
    """

    def __init__(self, load: str) -> None:
        # Dask does not say which worker receives a block. A process usually has only one, and if it
        # has several, they share their memory and their disk.
        self._worker = _workers_of_process()[0]
        self._load = load
        self.keys: set[Key] = set()  # of the Dask results that hold or refer to the blocks
        self.referenced: dict[int, StoredBlock] = {}
        self._kept: WeakSet[StoredBlock] = WeakSet()
        self._file: ScratchFile | None = None

    @staticmethod
    def of(origin: Origin) -> "_Store":
        with _lock:
            found = _stores.get(origin.load) or _stores.setdefault(origin.load, _Store(origin.load))
            found.keys.update(origin.keys)
            return found

    @property
    def file(self) -> ScratchFile:
        with _lock:
            if self._file is None:
                max_bytes = self._worker.memory_manager.max_spill
                folder = self._worker.local_directory
                self._file = ScratchFile(folder, None if max_bytes is False else max_bytes)
                threading.Thread(target=self._watch, name="gpugbm-scratch", daemon=True).start()
            return self._file

    def _watch(self) -> None:
        """Close the file once Dask has let go of all blocks, for whatever reason it has.

        Dask tells a result nothing of that, and a traceback may refer to a block for much longer.
        """
        while True:
            time.sleep(_WATCH_SECONDS)
            with _lock:
                tasks = [worker.state.tasks for worker in _workers_of_process()]
                if not any(key in known for key in self.keys for known in tasks):
                    del _stores[self._load]
                    self.referenced.clear()
                    break
        self.file.close()

    def add(self, block: StoredBlock) -> None:
        with _lock:
            self._kept.add(block)
            if self._file is None and self._fit_easily():
                return
            to_write = [block, *self._kept]
            self._kept.clear()
        for one in to_write:
            one.write()
        if pyarrow := sys.modules.get("pyarrow"):  # its pool would keep what its readers have freed
            pyarrow.default_memory_pool().release_unused()

    def _fit_easily(self) -> bool:
        on_gpu = sum(block.n_bytes for block in self._kept if block.on_gpu)
        on_host = sum(block.n_bytes for block in self._kept) - on_gpu
        if on_gpu and on_gpu > _KEPT_SHARE * array_module(True).cuda.runtime.memGetInfo()[1]:
            return False
        limit = memory_limit(self._worker)
        return not on_host or (
            on_host <= _KEPT_SHARE * limit and process_bytes() <= _PROCESS_SHARE * limit
        )

    def explain(self, error: OSError, block: StoredBlock) -> OSError:
        """For a full disk, an error that says how much is needed if all blocks are like this."""
        if error.errno not in _DISK_FULL or self._file is None:
            return error
        needed, file = block.n_bytes * block.origin.n_blocks, self._file
        return OSError(
            error.errno,
            f"X does not fit in the workers' memory, and needs about {megabytes(needed)} of disk "
            f"space, shared among them. {self._worker.address} ran out after "
            f"{megabytes(file.n_bytes)} in {file.folder}. Add workers, free some space, or give "
            "them another local_directory or a higher distributed.worker.memory.max-spill.",
        )


def _workers_of_process() -> list[Worker]:
    """Unlike `get_worker`, this also works outside a task."""
    return [worker for worker in Worker._instances if worker.status != Status.closed]


@dask_serialize.register(StoredBlock)
def _serialize(block: StoredBlock, context: object = None) -> tuple[dict[str, Any], list[Any]]:
    """For Dask's spilling. A connection gives a context, and is left to `__reduce__`."""
    if context is not None:
        raise NotImplementedError
    return asdict(block.reference()), []


@dask_deserialize.register(StoredBlock)
def _deserialize(header: dict[str, Any], frames: list[Any]) -> StoredBlock:
    return _Reference(**header).resolve()
