"""One rank's whole fit. A local fit is a cluster of one rank, and runs exactly this."""

from collections.abc import Sequence

from gpugbm.collective import Collective
from gpugbm.data.partition import Partition
from gpugbm.job import Job, Observer, RankSummary
from gpugbm.training.boost import boost
from gpugbm.training.prepare import prepare
from gpugbm.training.reporter import Reporter
from gpugbm_kernels.device import Device


def train(
    job: Job,
    partitions: Sequence[Partition],
    eval_partitions: Sequence[Sequence[Partition]],
    device: Device,
    collective: Collective,
    observer: Observer | None,
) -> RankSummary:
    """Train on this rank's partitions, in step with the other ranks.

    `eval_partitions` has a list for each of `job.eval_names`. Only rank 0 has an observer, and the
    trees reach the caller through it.
    """
    reporter = Reporter(observer, collective)
    dataset, eval_datasets = prepare(job, partitions, eval_partitions, device, collective, reporter)
    boost(job, dataset, eval_datasets, device, collective, reporter)
    return RankSummary(
        device.name, dataset.info.n_rows, reporter.seconds, collective.calls, collective.bytes
    )
