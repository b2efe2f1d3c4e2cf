"""The first stage of a fit: from the user's partitions to a binned dataset.

Everything that depends on how users hold their data ends here. The steps go from cheap to dear, so
that bad input is refused before much time is spent.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import lay_out_bins
from gpugbm.data.binned_matrix import bin_rows
from gpugbm.data.cuts import find_cuts
from gpugbm.data.partition import Partition
from gpugbm.data.shard import Shard, read_eval_shard, read_training_shard
from gpugbm.data.tables.base import Mismatch
from gpugbm.job import Job
from gpugbm.model.class_labels import check_storable
from gpugbm.notices import Notice
from gpugbm.objectives import resolve_objective
from gpugbm.training.constraints import check_constraints
from gpugbm.training.data_digest import hash_eval_rows
from gpugbm.training.dataset import BinnedDataset, EvalDataset
from gpugbm.training.fit_checks import check_early_stopping, check_targets
from gpugbm.training.memory import check_memory, row_state_bytes, tree_bytes
from gpugbm.training.reporter import Reporter
from gpugbm_kernels.device import Device


def prepare(
    job: Job,
    partitions: Sequence[Partition],
    eval_partitions: Sequence[Sequence[Partition]],
    device: Device,
    collective: Collective,
    reporter: Reporter,
) -> tuple[BinnedDataset, list[EvalDataset]]:
    """Read, check and bin this rank's rows. All ranks end with the same schema and cuts."""
    params = job.params
    with reporter.phase("read"):
        notices: list[Notice] = []
        shard = read_training_shard(
            partitions, params, collective, notices, job.schema, job.classes
        )
        eval_shards = {
            name: read_eval_shard(name, of_set, params.task, shard.schema, shard.info, collective)
            for name, of_set in zip(job.eval_names, eval_partitions, strict=True)
        }
        objective = resolve_objective(params, shard.info.n_classes)
        check_storable(shard.info.classes)
        check_targets(objective, shard, eval_shards, collective)
        check_constraints(params, shard.schema, shard.info.n_classes, notices)
        reporter.notify(notices)

        eval_tables = [table for one in eval_shards.values() for table in one.tables]
        needs = row_state_bytes(params, shard.info, eval_tables, device)
        check_memory(needs, device)
        shard = replace(shard, info=shard.info.on(device))
        reporter.notify(
            check_early_stopping(params, objective, shard, eval_shards, device, collective)
        )

    with reporter.phase("cuts"):
        cuts = find_cuts(
            shard.tables, shard.info, shard.schema.n_features, params.max_bin, device, collective
        )
        layout = lay_out_bins(cuts, shard.schema, shard.info.n_global_rows)
        needs |= tree_bytes(params, shard.info, cuts.n_nonzero, layout, device, collective)
        check_memory(needs, device)

    with reporter.phase("bin"):
        bins = bin_rows(shard.tables, layout, device)
        mismatches = _gather_mismatches(shard, collective)
        raw_tables = shard.tables if job.continues_a_model else None
        dataset = BinnedDataset(shard.schema, shard.info, layout, bins, mismatches, raw_tables)
        return dataset, [
            _convert_eval_set(name, eval_shard, job, device, collective)
            for name, eval_shard in eval_shards.items()
        ]


def _convert_eval_set(
    name: str, shard: Shard, job: Job, device: Device, collective: Collective
) -> EvalDataset:
    """Convert the features once, since every round reads them."""
    row_hash = 0
    if job.wants_digest:
        # Whether a sparse frame is read as entries or as cells depends on its partitioning, which
        # must not change a checkpoint's name. So for that, it is hashed as cells.
        hashed = [table.as_given() if job.has_checkpoints else table for table in shard.tables]
        row_hash = hash_eval_rows(shard.info, hashed, device)
    tables = tuple(table.on(device) for table in shard.tables)
    mismatches = _gather_mismatches(shard, collective)
    return EvalDataset(name, shard.info.on(device), tables, mismatches, row_hash)


def _gather_mismatches(shard: Shard, collective: Collective) -> frozenset[Mismatch]:
    """Call this after the tables have been read, since they find mismatches as they go."""
    mine = {mismatch for table in shard.tables for mismatch in table.mismatches()}
    return frozenset().union(*collective.allgather(mine))
