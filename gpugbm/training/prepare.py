"""The first stage of a fit: from the user's partitions to a binned dataset.

Only this stage knows how users hold their data. Its cheap checks come first, so that bad input is
refused before much time is spent.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import lay_out_bins
from gpugbm.data.classes import (
    check_class_weight,
    refuse_multilabel_class_weight,
    refuse_zero_class_weight,
    warn_of_one_hot_labels,
    with_class_weight,
)
from gpugbm.data.cuts import find_cuts
from gpugbm.data.meta_info import MetaInfo, TargetKind
from gpugbm.data.partition import Partition
from gpugbm.data.shard import Shard, gather_mismatches, read_eval_shard, read_training_shard
from gpugbm.job import Job
from gpugbm.metrics import check_metrics
from gpugbm.model.class_labels import check_storable
from gpugbm.notices import Notice
from gpugbm.objectives import resolve_objective
from gpugbm.params import Params
from gpugbm.training.binned_shard import BinnedShard
from gpugbm.training.carryover import Carryover
from gpugbm.training.constraints import check_constraints
from gpugbm.training.data_digest import hash_eval_rows
from gpugbm.training.dataset import BinnedDataset, EvalDataset
from gpugbm.training.fit_checks import check_early_stopping, check_targets
from gpugbm.training.memory import EvalArrays, check_memory, row_state_bytes, tree_bytes
from gpugbm.training.observer_proxy import ObserverProxy
from gpugbm.training.upload import UploadedTables, is_to_upload, upload
from gpugbm_kernels.device import Device

_CUTS_DIFFER = Notice(
    "This Dataset was cut into bins without class_weight, which moves the cuts in a fit on the raw "
    "data, so that fit would give a slightly different model. To get that model, make the class "
    "weights the Dataset's sample_weight: sklearn.utils.class_weight.compute_sample_weight."
)


def prepare(
    job: Job,
    data: Sequence[Partition] | BinnedShard,
    eval_partitions: Sequence[Sequence[Partition]],
    device: Device,
    collective: Collective,
    observer: ObserverProxy,
    carryover: Carryover | None = None,
) -> tuple[BinnedDataset, list[EvalDataset]]:
    """Read, check and bin this rank's rows. All ranks end with the same schema and cuts.

    If the job holds rows out, no class weight is applied, since it depends on the rows' labels.
    """
    if isinstance(data, BinnedShard):
        return _prepare_binned(job, data, eval_partitions, device, collective, observer)
    params = job.params
    with observer.phase("read"):
        notices: list[Notice] = []
        to_read = params if job.folds is None else replace(params, class_weight=None)
        shard = read_training_shard(
            data, to_read, collective, notices, job.schema, job.classes, _target_kind(job)
        )
        shard = replace(shard, info=_count_outputs(params, shard.info))
        if job.folds is not None:
            _check_late_class_weight(params, shard.info)
        eval_shards = _read_eval_sets(job, shard, eval_partitions, collective)
        _check_job(job, shard, eval_shards, notices, collective, observer)
        needs = row_state_bytes(params, shard.info, _arrays_of(eval_shards), device)
        check_memory(needs, device)
        schema, tables, info = shard.schema, shard.tables, shard.info.on(device)
        shard = Shard(schema, tables, info)
        observer.notify(check_early_stopping(job, shard, eval_shards, device, collective))

    with observer.phase("cuts"):
        uploaded = UploadedTables(tables, info.weight is not None, device)
        kept = carryover.find_cuts(schema, info.n_global_rows, collective) if carryover else None
        cuts = kept or find_cuts(
            uploaded.tables, info, schema.n_features, params.max_bin, device, collective
        )
        layout = lay_out_bins(cuts, schema, info.n_global_rows)
        needs |= tree_bytes(params, info, cuts.n_nonzero, layout, device, collective)
        uploaded.make_room(sum(needs.values()))
        check_memory(needs, device)

    with observer.phase("bin"):
        bins = uploaded.bin_rows(layout)
        mismatches = gather_mismatches(tables, collective)
        raw_tables = tables if job.continues_a_model else None
        return BinnedDataset(schema, info, layout, bins, mismatches, raw_tables, cuts), [
            _convert_eval_set(name, eval_shard, job, device, collective)
            for name, eval_shard in eval_shards.items()
        ]


def _prepare_binned(
    job: Job,
    shard: BinnedShard,
    eval_partitions: Sequence[Sequence[Partition]],
    device: Device,
    collective: Collective,
    observer: ObserverProxy,
) -> tuple[BinnedDataset, list[EvalDataset]]:
    """The same checks for the rows of a `Dataset`, of which only the targets are yet to be read."""
    params = job.params
    with observer.phase("read"):
        notices: list[Notice] = []
        info = shard.targets.add_to(shard.info, _target_kind(job), job.classes, collective, notices)
        info = _count_outputs(params, info)
        _check_late_class_weight(params, info)
        class_weight = params.class_weight if job.folds is None else None
        weighted = with_class_weight(info, class_weight, collective)
        if not job.continues_a_model:
            notices += shard.notices
        if shard.has_cuts_by_weight and _differ_in_weight(info, weighted, device, collective):
            notices.append(_CUTS_DIFFER)

        training = Shard(job.schema or shard.schema, (), weighted)
        eval_shards = _read_eval_sets(job, training, eval_partitions, collective)
        _check_job(job, training, eval_shards, notices, collective, observer)
        needs = row_state_bytes(params, info, _arrays_of(eval_shards), device)
        needs |= tree_bytes(params, info, shard.n_nonzero, shard.layout, device, collective)
        if shard.is_on(device):
            del needs["bins"]
        check_memory(needs, device)
        bins = shard.bins_on(device)
        dataset = BinnedDataset(
            training.schema, weighted.on(device), shard.layout, bins, shard.mismatches
        )
        observer.notify(check_early_stopping(job, dataset, eval_shards, device, collective))
        if job.wants_digest:
            dataset = shard.with_row_hash(dataset, class_weight, device)
        return dataset, [
            _convert_eval_set(name, eval_shard, job, device, collective)
            for name, eval_shard in eval_shards.items()
        ]


def _target_kind(job: Job) -> TargetKind:
    return resolve_objective(job.params).target_kind


def _count_outputs(params: Params, info: MetaInfo) -> MetaInfo:
    return info.with_outputs(resolve_objective(params, info.n_classes).count_outputs(info))


def _check_late_class_weight(params: Params, info: MetaInfo) -> None:
    """Check a class weight that is applied only after the rows are binned."""
    if info.classes is None:
        return
    refuse_multilabel_class_weight(params.class_weight, len(info.target))
    if isinstance(params.class_weight, Mapping):
        refuse_zero_class_weight(params.class_weight)
        check_class_weight(params.class_weight, info.classes)


def _differ_in_weight(
    given: MetaInfo, weighted: MetaInfo, device: Device, collective: Collective
) -> bool:
    if weighted is given:
        return False
    before = 1.0 if given.weight is None else device.asarray(given.weight)
    return any(collective.allgather(bool((device.asarray(weighted.weight) != before).any())))


def _read_eval_sets(
    job: Job, shard: Shard, eval_partitions: Sequence[Sequence[Partition]], collective: Collective
) -> dict[str, Shard]:
    return {
        name: read_eval_shard(name, of_set, _target_kind(job), shard.schema, shard.info, collective)
        for name, of_set in zip(job.eval_names, eval_partitions, strict=True)
    }


def _check_job(
    job: Job,
    shard: Shard,
    eval_shards: Mapping[str, Shard],
    notices: list[Notice],
    collective: Collective,
    observer: ObserverProxy,
) -> None:
    """Check the objective, metrics and constraints against the data, and send the notices."""
    params, info = job.params, shard.info
    objective = resolve_objective(params, info.n_classes)
    check_storable(info.classes)
    notices += warn_of_one_hot_labels(info, collective)
    eval_infos = {name: one.info for name, one in eval_shards.items()}
    check_targets(objective, info, eval_infos, collective)
    notices += check_metrics(params, objective, info, eval_infos, holds_out=job.folds is not None)
    check_constraints(params, shard.schema, info.n_classes, notices)
    observer.notify(notices)


def _arrays_of(shards: Mapping[str, Shard]) -> list[EvalArrays]:
    return [(shard.info, shard.tables) for shard in shards.values()]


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
    tables = tuple(
        upload(table, device) if is_to_upload(table, device) else table.on(device)
        for table in shard.tables
    )
    mismatches = gather_mismatches(shard.tables, collective)
    return EvalDataset(name, shard.info.on(device), tables, mismatches, row_hash)
