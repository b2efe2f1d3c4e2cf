"""One rank's whole fit. A local fit is a cluster of one rank, and runs exactly this."""

from collections.abc import Sequence
from dataclasses import replace

from gpugbm.collective import Collective
from gpugbm.data.partition import Partition
from gpugbm.job import Job, Observer, RankSummary
from gpugbm.notices import Notice
from gpugbm.training.binned_shard import BinnedShard
from gpugbm.training.boost import boost
from gpugbm.training.carryover import Carryover
from gpugbm.training.make_folds import make_folds
from gpugbm.training.observer_proxy import ObserverProxy
from gpugbm.training.prepare import prepare
from gpugbm_kernels.device import Device


def train(
    job: Job,
    data: Sequence[Partition] | BinnedShard,
    eval_partitions: Sequence[Sequence[Partition]],
    device: Device,
    collective: Collective,
    observer: Observer | None,
    carryover: Carryover | None = None,
) -> RankSummary:
    """Train on this rank's partitions or its part of a `Dataset`, in step with the other ranks.

    `eval_partitions` has a list for each of `job.eval_names`. Only rank 0 is given the observer,
    which is the client's side of the fit and receives the trees. Only a fit that may take
    several attempts has a `carryover`.
    """
    proxy = ObserverProxy(observer, collective)
    dataset, eval_datasets = prepare(
        job, data, eval_partitions, device, collective, proxy, carryover
    )
    if job.folds:
        with proxy.phase("folds"):
            notices: list[Notice] = []
            folds = make_folds(job.folds, job.params, dataset.info, device, collective, notices)
            dataset = replace(dataset, folds=folds)
            proxy.notify(notices)
    held_out = boost(job, dataset, eval_datasets, device, collective, proxy, carryover)
    return RankSummary(
        device.name,
        dataset.info.n_rows,
        proxy.seconds,
        collective.calls,
        collective.bytes,
        held_out,
    )
