"""How an estimator's work runs, as opposed to what it computes; and the run in this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpugbm.backend import select_device
from gpugbm.callbacks.monitor import Monitor
from gpugbm.cluster.recovery import Policy
from gpugbm.collective import SingleRank
from gpugbm.data.partition import Partition
from gpugbm.job import Job, RankSummary
from gpugbm.report import Report, join_summaries
from gpugbm.training.binned_shard import BinnedShard
from gpugbm.training.train import train


@dataclass(frozen=True)
class Execution:
    """The parameters of an estimator that say how its work runs, and do not decide the model."""

    device: str = "auto"
    n_jobs: int | None = None
    is_distributed: bool = False  # whether it is a Dask estimator; only those set the rest
    client: Any = None
    timeout: float = 60.0
    on_worker_loss: Policy = "resume"
    workers: frozenset[str] | None = None


def train_locally(
    job: Job,
    data: Sequence[Partition] | BinnedShard,
    eval_data: Sequence[Partition],
    monitor: Monitor,
    execution: Execution,
) -> tuple[Report, list[RankSummary]]:
    """Run the job in this process, as a cluster of one rank. The monitor receives the trees."""
    collective = SingleRank()
    eval_partitions = [[partition] for partition in eval_data]
    with select_device(execution.device, execution.n_jobs) as device:
        summary = train(job, data, eval_partitions, device, collective, monitor)
    return join_summaries({"local": summary}, collective.transport), [summary]
