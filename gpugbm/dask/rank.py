"""The task that a worker runs for one attempt at a fit."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from dask.typing import Key
from distributed import Worker, get_worker, secede
from distributed.core import error_message

from gpugbm.backend import select_device
from gpugbm.dask.alignment import Recipe
from gpugbm.dask.courier import Courier, RemoteObserver
from gpugbm.dask.gpus import returning_memory, rmm_allocator
from gpugbm.dask.letters import CutOff, Done, Failed, Letter, Seat
from gpugbm.dask.transport import connect
from gpugbm.dask.vigil import TICK_SECONDS, Dismissed, LinkBroken
from gpugbm.job import Job, RankSummary
from gpugbm.notices import redirecting_warnings
from gpugbm.training.train import train
from gpugbm_kernels.cpu import CpuDevice
from gpugbm_kernels.device import Device

Blocks = Mapping[Key, Any]
Work = Callable[[Courier, Blocks], Any]

_occupied: WeakKeyDictionary[Worker, threading.Lock] = WeakKeyDictionary()


def run_rank(seat: Seat, work: Work, keys: Sequence[Key], blocks: Sequence[Any]) -> None:
    """Do the work, and tell the client how it ended."""
    worker = get_worker()
    # The worker's thread stays free for other tasks, and adaptive scaling spares the worker.
    secede()
    with suppress(Dismissed), Courier(seat, worker) as courier:
        with _after_predecessor(courier), returning_memory():
            outcome = _outcome_of(work, courier, dict(zip(keys, blocks, strict=True)))
        courier.send_last(outcome)


def _outcome_of(work: Work, courier: Courier, blocks: Blocks) -> Letter:
    """No exception gets out, so that no traceback keeps the rank's memory alive."""
    rank = courier.seat.rank
    try:
        return Done(rank, work(courier, blocks))
    except (Dismissed, LinkBroken) as error:
        return CutOff(rank, str(error))
    except BaseException as error:
        return Failed(rank, error_message(error)["exception"].data)


@contextmanager
def _after_predecessor(courier: Courier) -> Iterator[None]:
    """A dismissed rank may be deep in a kernel. Give it the timeout to free its memory."""
    lock = _occupied.setdefault(courier.worker, threading.Lock())
    deadline = monotonic() + courier.seat.timeout
    while not lock.acquire(timeout=TICK_SECONDS):
        courier.vigil.check()
        if monotonic() > deadline:
            lock = _occupied[courier.worker] = threading.Lock()
    try:
        yield
    finally:
        lock.release()


def choose_device(worker: Worker, request: str, n_jobs: int | None) -> tuple[Device, list[str]]:
    """The worker's device, and the warnings that the client should repeat."""
    warned: list[str] = []
    with redirecting_warnings(warned.append):
        device = select_device(request, worker.state.nthreads if n_jobs is None else n_jobs)
    if isinstance(device, CpuDevice):
        device.memory_limit = worker.memory_manager.memory_limit
    return device, [f"On {worker.address}, {text}" for text in warned]


@dataclass(frozen=True)
class Trained:
    summary: RankSummary
    transport: str
    warnings: list[str]


@dataclass(frozen=True)
class Training:
    """One rank's share of a fit, as its `Work`."""

    job: Job
    device: str
    n_jobs: int | None
    recipes: Sequence[Sequence[Recipe]]  # of the training set, then of each eval set

    def __call__(self, courier: Courier, blocks: Blocks) -> Trained:
        device, warned = choose_device(courier.worker, self.device, self.n_jobs)
        is_first = courier.seat.rank == 0
        observer = (
            RemoteObserver(courier, has_callbacks=self.job.has_callbacks) if is_first else None
        )
        joining = connect(courier, device, may_fall_back=self.device == "auto")
        with rmm_allocator(), device, joining as (collective, fallback):
            partitions, *eval_partitions = (
                [recipe.assemble(blocks) for recipe in recipes] for recipes in self.recipes
            )
            summary = train(self.job, partitions, eval_partitions, device, collective, observer)
        return Trained(summary, collective.transport, [*warned, fallback] if fallback else warned)
