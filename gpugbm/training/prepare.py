"""The first stage of a fit: from the user's partitions to a binned dataset.

Only this stage knows how users hold their data. Its cheap checks come first, so that bad input is
refused before much time is spent.
"""

from collections.abc import Sequence

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import lay_out_bins
from gpugbm.data.binned_matrix import bin_rows
from gpugbm.data.cuts import find_cuts
from gpugbm.data.partition import Partition
from gpugbm.data.shard import Shard, read_eval_shard, read_training_shard
from gpugbm.data.tables.base import Mismatch, Table
from gpugbm.job import Job
from gpugbm.model.class_labels import check_storable
from gpugbm.notices import Notice
from gpugbm.objectives import resolve_objective
from gpugbm.training.constraints import check_constraints
from gpugbm.training.data_digest import hash_eval_rows
from gpugbm.training.dataset import BinnedDataset, EvalDataset
from gpugbm.training.fit_checks import check_early_stopping, check_targets
from gpugbm.training.memory import check_memory, row_state_bytes, tree_bytes
from gpugbm.training.observer_proxy import ObserverProxy
from gpugbm_kernels.device import Device


def prepare(
    job: Job,
    partitions: Sequence[Partition],
    eval_partitions: Sequence[Sequence[Partition]],
    device: Device,
    collective: Collective,
    observer: ObserverProxy,
) -> tuple[BinnedDataset, list[EvalDataset]]:
    """Read, check and bin this rank's rows. All ranks end with the same schema and cuts."""
    params = job.params
    with observer.phase("read"):
        notices: list[Notice] = []
        shard = read_training_shard(
            partitions, params, collective, notices, job.schema, job.classes
        )
        eval_shards = {
            name: read_eval_shard(name, of_set, params.task, shard.schema, shard.info, collective)
            for name, of_set in zip(job.eval_names, eval_partitions, strict=True)
        }
        schema, tables, info = shard.schema, shard.tables, shard.info
        objective = resolve_objective(params, info.n_classes)
        check_storable(info.classes)
        eval_infos = {name: one.info for name, one in eval_shards.items()}
        check_targets(objective, info, eval_infos, collective)
        check_constraints(params, schema, info.n_classes, notices)
        observer.notify(notices)

        eval_tables = [table for one in eval_shards.values() for table in one.tables]
        needs = row_state_bytes(params, info, eval_tables, device)
        check_memory(needs, device)
        info = info.on(device)
        shard = Shard(schema, tables, info)
        observer.notify(
            check_early_stopping(params, objective, shard, eval_shards, device, collective)
        )

    with observer.phase("cuts"):
        cuts = find_cuts(tables, info, schema.n_features, params.max_bin, device, collective)
        layout = lay_out_bins(cuts, schema, info.n_global_rows)
        needs |= tree_bytes(params, info, cuts.n_nonzero, layout, device, collective)
        check_memory(needs, device)

    with observer.phase("bin"):
        bins = bin_rows(tables, layout, device)
        mismatches = _gather_mismatches(tables, collective)
        raw_tables = tables if job.continues_a_model else None
        return BinnedDataset(schema, info, layout, bins, mismatches, raw_tables), [
            _convert_eval_set(name, eval_shard, job, device, collective)
            for name, eval_shard in eval_shards.items()
        ]


def _convert_eval_set(
    name: str, shard: Shard, job: Job, device: Device, collective: Collective
) -> EvalDataset:
    """Convert the features once, since every round reads them."""
    row_hash = 0
    if job.wants_digest:
        # A frame of sparse columns may be read as sparse or as dense, depending on its partitions.
        # That must not change a checkpoint's name, so with checkpoints it is hashed as dense.
        hashed = [table.as_given() if job.has_checkpoints else table for table in shard.tables]
        row_hash = hash_eval_rows(shard.info, hashed, device)
    tables = tuple(table.on(device) for table in shard.tables)
    mismatches = _gather_mismatches(shard.tables, collective)
    return EvalDataset(name, shard.info.on(device), tables, mismatches, row_hash)


def _gather_mismatches(tables: Sequence[Table], collective: Collective) -> frozenset[Mismatch]:
    """Call this after the tables have been read, since they find mismatches as they go."""
    mine = {mismatch for table in tables for mismatch in table.mismatches()}
    return frozenset().union(*collective.allgather(mine))
