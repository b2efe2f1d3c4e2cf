"""How much memory a worker has for a fit, and how the fit gets more: it has Dask spill.

Dask spills by itself, but only once memory is short, and more slowly than a rank allocates. By
default it starts once its results take 0.6 of the worker's limit, or the process takes 0.7. It
pauses the worker at 0.8, and kills it at 0.95.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import dask
import psutil
from dask.sizeof import sizeof
from distributed import Worker, get_worker
from distributed.system import MEMORY_LIMIT

from gpugbm.training.memory import megabytes
from gpugbm_kernels.cpu import CpuDevice

Result = TypeVar("Result")

SPILL_SHARE, PAUSE_SHARE, _KILL_SHARE = 0.7, 0.8, 0.95
# A fit's estimate may be a little low, so it stays this far from being killed: a share of the
# limit, but at least what the kernels take that it may still have to load.
_MARGIN_SHARE, _MARGIN_BYTES = 0.05, 100_000_000
# A fit's usual need, as `docs/data.md` gives it, with room for weights and a few classes.
_CELL_BYTES, _ROW_BYTES = 2, 128
_SPILL_SECONDS = 60.0  # for one result; an event loop that has stopped would never answer


def usual_need(n_rows: int, n_cells: int) -> int:
    """The bytes of a rank's bins and state, as far as that can be said without seeing its rows."""
    return _ROW_BYTES * n_rows + _CELL_BYTES * n_cells


def usable_bytes(limit: int) -> int:
    """How large a fit may make a process that has this limit."""
    kill_share = min(_KILL_SHARE, dask.config.get("distributed.worker.memory.terminate") or 1)
    return int(kill_share * limit - max(_MARGIN_SHARE * limit, _MARGIN_BYTES))


def memory_limit(worker: Worker) -> int:
    """The bytes that the worker may use: its limit, unless its machine has less to give."""
    limit = worker.memory_manager.memory_limit or MEMORY_LIMIT
    return min(limit, process_bytes() + psutil.virtual_memory().available)


def process_bytes() -> int:
    """The memory that a nanny compares with the limit."""
    return psutil.Process().memory_info().rss


def has_spilled(worker: Worker) -> bool:
    return bool(getattr(worker.data, "slow", None))


def make_room(worker: Worker, n_bytes: int) -> None:
    """Spill Dask's results, the least recently used first, until that much more fits easily."""

    async def spill_one() -> bool:
        # A worker that is set not to spill has a plain dict. A full disk gives -1.
        return bool(getattr(worker.data, "fast", None)) and worker.data.evict() != -1  # type: ignore[attr-defined]

    limit, loop = worker.memory_manager.memory_limit, worker.loop.asyncio_loop  # type: ignore[attr-defined]
    with suppress(TimeoutError):
        while limit and process_bytes() + n_bytes > SPILL_SHARE * limit:
            if not asyncio.run_coroutine_threadsafe(spill_one(), loop).result(_SPILL_SECONDS):
                break


def make_room_to_read_back(worker: Worker, n_bytes: int) -> None:
    """Dask reads spilled inputs back before a task starts, so the task before must make room."""
    if has_spilled(worker):
        make_room(worker, (worker.state.nthreads + 1) * n_bytes)  # one may be in transit


def leaving_room(function: Callable[..., Result], block: Any, *arguments: Any) -> Result:
    """A task that calls the function on a block, and makes room for more tasks of its kind."""
    result = function(block, *arguments)
    make_room_to_read_back(get_worker(), sizeof(block))
    return result


def require_room(n_bytes: int, purpose: str, remedy: str, earlier: object = None) -> None:
    """A task that makes room, or raises MemoryError. `earlier` only makes Dask run it later."""
    worker = get_worker()
    make_room(worker, n_bytes)
    limit, used = worker.memory_manager.memory_limit, process_bytes()
    if limit and n_bytes and used + n_bytes > usable_bytes(limit):
        raise MemoryError(
            f"This fit needs at least {megabytes(n_bytes)} on {worker.address}, whose limit is "
            f"{megabytes(limit)}, for {purpose}. Dask cannot spill the {megabytes(used)} that are "
            f"in use there. Raise the workers' memory_limit, or {remedy}."
        )


class WorkerCpuDevice(CpuDevice):
    """The CPU of a worker. It keeps to the worker's limit, and has Dask spill before it refuses."""

    def __init__(self, n_threads: int, worker: Worker) -> None:
        super().__init__(n_threads)
        self._worker = worker
        if limit := worker.memory_manager.memory_limit:
            self.memory_limit = max(usable_bytes(limit), 1)

    def memory_if_short(self, n_bytes: int) -> int | None:
        if self.memory_limit and n_bytes < self.memory_limit:  # or else nothing would help
            make_room(self._worker, n_bytes)
        return super().memory_if_short(n_bytes)
