"""A worker's part of a `Dataset`: how its rank bins it, holds it between fits, and trains on it.

The bins are no Dask result, since Dask would spill or move them, and would compute a lost one again
without the other ranks. The client holds a *lease* for each worker instead: the future of a task
that runs until Dask cancels it, and then frees the bins. So they are freed whenever a result would
be, as when the client lets go of it or dies. Adaptive scaling spares a worker with such a task.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from distributed import Status, get_worker, secede

from gpugbm.cluster.gpus import releasing_gpu_memory
from gpugbm.dask.alignment import PartitionPlan
from gpugbm.dask.channel import Channel
from gpugbm.dask.worker import Blocks, RankResult, assemble_sets, open_rank
from gpugbm.job import Job
from gpugbm.params import Params
from gpugbm.training.binned_shard import BinnedShard, BinnedSummary

_WATCH_SECONDS = 0.1  # between two looks at a lease
_ENDED = (Status.closing, Status.closed, Status.failed)

# By the binning's name and the address, as several workers may share one process. A lease makes the
# list, and a rank adds the shard.
_shards: dict[tuple[str, str], list[BinnedShard]] = {}


class BinsGone(Exception):
    """A worker lacks its bins, as one does that was restarted at its old address: the argument."""


@dataclass(frozen=True)
class BinResult:
    summary: BinnedSummary | None  # only rank 0 sends it, as all have the same
    digest: str


def hold_bins(name: str, address: str) -> None:
    """The lease's task. `name` stands for one binning of one Dataset."""
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    held = _shards[name, address] = []
    secede()
    while task.state in ("executing", "long-running") and worker.status not in _ENDED:
        time.sleep(_WATCH_SECONDS)
    with releasing_gpu_memory():
        del _shards[name, address]
        held.clear()


def bin_rank(
    name: str,
    params: Params,
    device_request: str,
    n_jobs: int | None,
    plans: Sequence[Sequence[PartitionPlan]],
    channel: Channel,
    blocks: Blocks,
) -> BinResult:
    """Bin this rank's partitions, and keep them. The worker's lease must have been submitted."""
    with open_rank(channel, device_request, n_jobs) as rank:
        [partitions] = assemble_sets(plans, blocks)
        shard = BinnedShard(partitions, params, rank.device, rank.collective)
        digest = shard.digest(rank.device, rank.collective)
    while (held := _shards.get((name, _address_of(channel)))) is None:  # it may have yet to start
        channel.token.raise_if_cancelled()
        time.sleep(_WATCH_SECONDS)
    held.append(shard)
    summary = shard.summary if channel.info.rank == 0 else None
    return BinResult(summary, digest)


def train_on_held(
    name: str,
    job: Job,
    device_request: str,
    n_jobs: int | None,
    eval_plans: Sequence[Sequence[PartitionPlan]],
    channel: Channel,
    blocks: Blocks,
) -> RankResult:
    shard = _shard_of(name, channel)
    with open_rank(channel, device_request, n_jobs) as rank:
        return rank.train(job, shard, assemble_sets(eval_plans, blocks))


def fetch_from_held(
    name: str, argument: str, channel: Channel, blocks: Blocks
) -> dict[int, np.ndarray]:
    return _shard_of(name, channel).targets.fetch(argument)


def _shard_of(name: str, channel: Channel) -> BinnedShard:
    address = _address_of(channel)
    if not (held := _shards.get((name, address))):
        raise BinsGone(address)
    return held[0]


def _address_of(channel: Channel) -> str:
    """As the scheduler knows it. A worker may listen at another."""
    return channel.info.addresses[channel.info.rank]
