"""The Dask task that is one rank of one attempt.

`run_rank` is that task. It calls a rank function, which for a fit is `train_rank`, and sends the
client the result or the error. `check_cluster` runs other rank functions in the same way.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from dask.typing import Key
from distributed import Worker, get_worker, secede
from distributed.core import error_message

from gpugbm.backend import select_device
from gpugbm.callbacks.monitor import Monitor
from gpugbm.cluster.cancellation import POLL_SECONDS, AttemptCancelled
from gpugbm.cluster.gpus import releasing_gpu_memory, rmm_allocator
from gpugbm.cluster.sockets import PeerUnreachable
from gpugbm.collective import Collective, SingleRank
from gpugbm.dask.alignment import PartitionPlan
from gpugbm.dask.between_attempts import carrying_over
from gpugbm.dask.channel import Channel, RemoteObserver
from gpugbm.dask.connections import open_collective
from gpugbm.dask.messages import Disconnected, Done, Failed, Notify, RankInfo, Result
from gpugbm.dask.stored_block import take_blocks
from gpugbm.dask.worker_memory import WorkerCpuDevice
from gpugbm.data.partition import Partition
from gpugbm.job import Job, RankSummary
from gpugbm.notices import Notice, redirecting_warnings
from gpugbm.params import Params
from gpugbm.training.binned_shard import BinnedShard
from gpugbm.training.train import train
from gpugbm_kernels.cpu import CpuDevice
from gpugbm_kernels.device import Device

Blocks = Mapping[Key, Any]
RankFunction = Callable[[Channel, Blocks], Result]

_WARM_UP_ROWS = 1000

# Each is held by the rank that runs on that worker. Several workers may share one process.
_rank_locks: WeakKeyDictionary[Worker, threading.Lock] = WeakKeyDictionary()


def run_rank(
    info: RankInfo, function: RankFunction[object], keys: Sequence[Key], blocks: Sequence[Any]
) -> None:
    """Call the function on the blocks and, unless cancelled, tell the client how it ended."""
    worker = get_worker()
    # The worker's thread stays free for other tasks, and adaptive scaling spares the worker.
    secede()
    with suppress(AttemptCancelled), Channel(info, worker) as channel:
        with ExitStack() as stack:
            if info.is_exclusive:
                stack.enter_context(_after_previous_rank(channel))
                stack.enter_context(releasing_gpu_memory())
            outcome = _outcome_of(function, channel, keys, blocks)
        channel.send_last(outcome)


def _outcome_of(
    function: RankFunction[Result], channel: Channel, keys: Sequence[Key], blocks: Sequence[Any]
) -> Done[Result] | Disconnected | Failed:
    """The rank's last message. No exception gets out, as its traceback would keep memory alive."""
    rank = channel.info.rank
    try:
        return Done(rank, function(channel, take_blocks(keys, blocks, channel.worker)))
    except AttemptCancelled:
        return Disconnected(rank, "it was cancelled")
    except PeerUnreachable as error:
        return Disconnected(rank, str(error), error.address)
    except BaseException as error:
        if type(error) is MemoryError:  # The training code does not know where it runs.
            error.args = (f"On {channel.worker.address}: {error}",)
        return Failed(rank, error_message(error)["exception"].data)


@contextmanager
def _after_previous_rank(channel: Channel) -> Iterator[None]:
    """Wait until the worker's previous rank has freed its memory, but at most for the timeout.

    That rank was cancelled, but does not notice while it is deep in a kernel.
    """
    lock = _rank_locks.setdefault(channel.worker, threading.Lock())
    deadline = monotonic() + channel.info.timeout
    while not lock.acquire(timeout=POLL_SECONDS):
        channel.token.raise_if_cancelled()
        if monotonic() > deadline:
            lock = _rank_locks[channel.worker] = threading.Lock()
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
        device = WorkerCpuDevice(device.n_threads, worker)
    return device, [f"On {worker.address}, {text}" for text in warned]


def warm_up(device_request: str, n_jobs: int | None) -> None:
    """A task for a worker that is about to join a fit. It loads or compiles the main kernels."""
    device, _ = choose_device(get_worker(), device_request, n_jobs)
    X = np.arange(_WARM_UP_ROWS, dtype=np.float32).reshape(-1, 1)
    job = Job(Params(n_estimators=1), wants_digest=True)
    with (
        redirecting_warnings(lambda text: None),
        releasing_gpu_memory(),
        rmm_allocator(),
        device,
        Monitor() as monitor,
    ):
        train(job, [Partition(X, X[:, 0])], [], device, SingleRank(), monitor)


@dataclass(frozen=True)
class RankResult:
    """What `train_rank` returns. The trees have reached the client already, round by round."""

    summary: RankSummary
    transport: str


def train_rank(
    job: Job,
    device_request: str,
    n_jobs: int | None,
    plans: Sequence[Sequence[PartitionPlan]],
    channel: Channel,
    blocks: Blocks,
) -> RankResult:
    """One rank's part of a fit. With the first four arguments bound, it is a `RankFunction`.

    `plans` lists this rank's partitions of the training set, and then those of each eval set.
    """
    with open_rank(channel, device_request, n_jobs) as rank:
        partitions, *eval_partitions = assemble_sets(plans, blocks)
        return rank.train(job, partitions, eval_partitions)


def assemble_sets(
    plans: Sequence[Sequence[PartitionPlan]], blocks: Blocks
) -> list[list[Partition]]:
    return [[plan.assemble(blocks) for plan in plans_of_set] for plans_of_set in plans]


@dataclass(frozen=True)
class OpenRank:
    """A rank whose device is entered, and which is connected to the others."""

    channel: Channel
    device: Device
    collective: Collective

    def train(
        self,
        job: Job,
        data: Sequence[Partition] | BinnedShard,
        eval_partitions: Sequence[Sequence[Partition]],
    ) -> RankResult:
        observer = None
        if self.collective.rank == 0:
            observer = RemoteObserver(self.channel, has_callbacks=job.has_callbacks)
        with carrying_over(self.channel) as carryover:
            summary = train(
                job, data, eval_partitions, self.device, self.collective, observer, carryover
            )
        return RankResult(summary, self.collective.transport)


@contextmanager
def open_rank(channel: Channel, device_request: str, n_jobs: int | None) -> Iterator[OpenRank]:
    """All ranks of the attempt must call this."""
    device, warned = choose_device(channel.worker, device_request, n_jobs)
    opening = open_collective(channel, device, may_fall_back=device_request == "auto")
    with rmm_allocator(), device, opening as (collective, fallback_warning):
        if fallback_warning and collective.rank == 0:  # All ranks have the same one.
            warned.append(fallback_warning)
        if warned:
            channel.send(Notify(collective.rank, list(map(Notice, warned))))
        yield OpenRank(channel, device, collective)
