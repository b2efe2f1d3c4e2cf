"""A worker's part of a `Dataset`: how its rank bins it, holds it between fits, and trains on it.

The bins are no Dask result, since Dask would spill or move them, and would compute a lost one again
without the other ranks. The client holds a *token* for each worker instead: the future of a task
that does nothing. The worker keeps its bins for as long as Dask keeps that token there. So they are
freed whenever a result would be, as when the client lets go of it or dies.
"""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from dask.typing import Key
from distributed import Status, Worker

from gpugbm.cluster.gpus import releasing_gpu_memory
from gpugbm.dask.alignment import PartitionPlan
from gpugbm.dask.channel import Channel
from gpugbm.dask.worker import Blocks, RankResult, assemble_sets, open_rank
from gpugbm.job import Job
from gpugbm.params import Params
from gpugbm.training.binned_shard import BinnedShard, BinnedSummary

_WATCH_SECONDS = 0.1  # between two looks at a token

_shards: dict[Key, BinnedShard] = {}  # by token; several workers may share one process


class BinsGone(Exception):
    """A worker lacks its bins, as one does that was restarted at its old address: the argument."""


@dataclass(frozen=True)
class BinResult:
    summary: BinnedSummary | None  # only rank 0 sends it, as all have the same
    digest: str
    n_given_rows: int  # this rank's
    warnings: list[str]


def token_key(name: str, address: str) -> Key:
    """`name` stands for one binning of one Dataset."""
    return f"gpugbm-bins-{name}", address


def bin_rank(
    name: str,
    params: Params,
    device_request: str,
    n_jobs: int | None,
    plans: Sequence[Sequence[PartitionPlan]],
    channel: Channel,
    blocks: Blocks,
) -> BinResult:
    """Bin this rank's partitions, and keep them. The worker's token must be among the blocks."""
    with open_rank(channel, device_request, n_jobs) as rank:
        [partitions] = assemble_sets(plans, blocks)
        shard = BinnedShard(partitions, params, rank.device, rank.collective)
        digest = shard.digest(rank.device, rank.collective)
    key = token_key(name, _address_of(channel))
    _shards[key] = shard
    threading.Thread(
        target=_free_with_token, args=(channel.worker, key), name="gpugbm-bins", daemon=True
    ).start()
    summary = shard.summary if channel.info.rank == 0 else None
    return BinResult(summary, digest, shard.targets.n_rows, rank.warnings)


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
    if (shard := _shards.get(token_key(name, address))) is None:
        raise BinsGone(address)
    return shard


def _address_of(channel: Channel) -> str:
    """As the scheduler knows it. A worker may listen at another."""
    return channel.info.addresses[channel.info.rank]


def _free_with_token(worker: Worker, key: Key) -> None:
    while key in worker.state.tasks and worker.status != Status.closed:
        time.sleep(_WATCH_SECONDS)
    with releasing_gpu_memory():
        del _shards[key]
