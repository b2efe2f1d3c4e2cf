"""Joins a rank's partitions into a shard, under the columns and classes that all ranks agree on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import concatenate_rows
from gpugbm.data.classes import (
    agree_classes,
    as_classes,
    check_class_weight,
    check_classes,
    class_codes,
    refuse_multilabel_class_weight,
    with_class_weight,
)
from gpugbm.data.cudf_interop import to_pandas
from gpugbm.data.error_messages import describe_location, error_context
from gpugbm.data.infer_schema import extend_schema, infer_schema
from gpugbm.data.meta_info import GivenRows, MetaInfo, TargetKind
from gpugbm.data.partition import PER_ROW, CheckedPartition, Partition, PartitionSummary
from gpugbm.data.per_row import RowValues, identify_values, read_target
from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import Mismatch, Table
from gpugbm.data.tables.read import read_adapter
from gpugbm.data.tables.subset import select_rows
from gpugbm.limits import check_rows_on_worker
from gpugbm.notices import Notice
from gpugbm.params import Params
from gpugbm_kernels.device import Array, to_host


@dataclass(frozen=True, eq=False)
class Shard:
    """One rank's rows of the training data or of an eval set, without those of weight zero."""

    schema: Schema
    tables: tuple[Table, ...]  # the features, still in the user's memory; one for each partition
    info: MetaInfo


def read_training_shard(
    partitions: Sequence[Partition],
    params: Params,
    collective: Collective,
    notices: list[Notice],
    schema: Schema | None = None,
    classes: Sequence[object] | None = None,
    kind: TargetKind | None = None,
) -> Shard:
    """Check this rank's partitions, and agree with the other ranks on what their values mean.

    `schema` and `classes` are those of a model that is being continued, and are otherwise inferred.
    `kind` is needed only if y is not to be read as the task usually has it.
    Whatever the user should know about their data is added to `notices`, alike on every rank.
    """
    kind = kind or params.task
    class_weight = params.class_weight if kind == "classification" else None
    builder = _ShardBuilder(partitions, kind, None, class_weight, collective)
    summaries = builder.summaries
    refuse_multilabel_class_weight(class_weight, builder.widths["y"])
    agreed = _find_classes(summaries, kind, classes, notices)
    if agreed is not None and isinstance(class_weight, Mapping):
        check_class_weight(class_weight, agreed)

    if schema is None:
        schema = infer_schema(builder.partitions, summaries, params, collective, notices)
    else:
        schema = extend_schema(schema, builder.partitions, params, collective, notices)

    shard = builder.build(schema, agreed)
    if class_weight == "balanced":  # A dict has been applied already, as its zeros remove rows.
        shard = replace(shard, info=with_class_weight(shard.info, class_weight, collective))
    return shard


def read_shard_without_task(
    partitions: Sequence[Partition],
    params: Params,
    collective: Collective,
    notices: list[Notice],
) -> tuple[Shard, "GivenTargets"]:
    """As `read_training_shard`, for rows that any task may use. Their info has no targets yet."""
    builder = _ShardBuilder(partitions, None, None, None, collective)
    checked, summaries = builder.partitions, builder.summaries
    schema = infer_schema(checked, summaries, params, collective, notices)
    return builder.build(schema, None), GivenTargets(builder.all_partitions, builder.widths["y"])


class GivenTargets:
    """Copies of a rank's y as the user gave it, since only a task decides how it is read."""

    def __init__(self, partitions: Sequence[CheckedPartition], width: int) -> None:
        # By partition index, each partition's y and any groups, with the rows of weight zero.
        self._copies = {one.summary.partition_index: one.values.copies for one in partitions}
        self.n_rows = sum(one.summary.n_given_rows for one in partitions)
        self._partitions = [
            (one.summary, one.values.copies["y"], one.values.row_mask)
            for one in partitions
            if one.summary.n_rows
        ]
        self._width = width
        # Only work that needs no other rank is cached. A fit that fails may leave the ranks with
        # different caches, and they must still make the same collective calls in the next.
        self._read: dict[TargetKind, list[RowValues]] = {}
        if any(one.values.has_text for one in partitions if one.summary.n_rows):
            # Text can only be labels, and is slow to read, so the first fit need not wait for that.
            self._read["classification"] = list(self._read_for("classification"))

    def add_to(
        self,
        info: MetaInfo,
        kind: TargetKind,
        classes: Sequence[object] | None,
        collective: Collective,
        notices: list[Notice],
    ) -> MetaInfo:
        """The rows' info as `read_training_shard` would give it, apart from class weights."""
        if kind not in self._read:
            self._read[kind] = list(self._read_for(kind))
        read = self._read[kind]
        mine = [
            summary._replace(
                labels=values.labels_in_use, are_labels_stringified=values.are_labels_stringified
            )
            for (summary, _, _), values in zip(self._partitions, read, strict=True)
        ]
        agreed = _find_classes(_with_rows(collective.allgather(mine)), kind, classes, notices)
        target = _join_targets(mine, read, agreed, self._width)
        return replace(info, target=target, classes=agreed)

    def fetch(self, name: str) -> dict[int, np.ndarray]:
        """Each partition's y or groups as a host array, by the partition's index."""
        return {index: to_host(to_pandas(copies[name])) for index, copies in self._copies.items()}

    def identify(self) -> np.ndarray:
        """A stand-in for the targets that needs no task, to be hashed: int64 [column, row]."""
        found = [identify_values(y, row_mask) for _, y, row_mask in self._partitions]
        return concatenate_rows(found, np.empty((self._width, 0), np.int64))

    def _read_for(self, kind: TargetKind) -> Iterator[RowValues]:
        for summary, y, row_mask in self._partitions:
            with error_context(summary.location):
                yield read_target(y, row_mask, kind)


def read_eval_shard(
    name: str,
    partitions: Sequence[Partition],
    kind: TargetKind,
    schema: Schema,
    training: MetaInfo,
    collective: Collective,
) -> Shard:
    """Check this rank's partitions of an eval set against the training data's schema and info."""
    builder = _ShardBuilder(partitions, kind, name, None, collective)
    if (width := builder.widths["y"]) != (n_targets := len(training.target)):
        with error_context(builder.location):
            raise ValueError(f"y has {width} column(s), but {n_targets} in the training data.")
    shard = builder.build(schema, training.classes)
    with error_context(builder.location):
        return replace(shard, info=shard.info.with_outputs(training.n_outputs))


def gather_mismatches(tables: Sequence[Table], collective: Collective) -> frozenset[Mismatch]:
    """Call this after the tables have been read, since they find mismatches as they go."""
    mine = {mismatch for table in tables for mismatch in table.mismatches()}
    return frozenset().union(*collective.allgather(mine))


class _ShardBuilder:
    """This rank's checked partitions of one data set, and the summaries of all ranks' partitions.

    Both leave out partitions without rows of nonzero weight. All ranks must make it together.
    """

    def __init__(
        self,
        partitions: Sequence[Partition],
        kind: TargetKind | None,
        eval_name: str | None,
        class_weight: Any,
        collective: Collective,
    ) -> None:
        self.location = describe_location(None, eval_name)
        self._has_task = kind is not None
        self._has_class_weights = isinstance(class_weight, Mapping)
        checked = [CheckedPartition(one, kind, eval_name, class_weight) for one in partitions]
        self.all_partitions = [one for one in checked if one.summary.n_given_rows]
        self.partitions = [one for one in checked if one.summary.n_rows]

        by_rank = collective.allgather([one.summary for one in checked])
        all_summaries = [summary for of_rank in by_rank for summary in of_rank]
        with error_context(self.location):
            # Only a partition without any rows has no per-row argument, not even y.
            if not any(summary.widths for summary in all_summaries):
                raise ValueError("X has 0 sample(s) while a minimum of 1 is required.")
            if not any(summary.n_rows for summary in all_summaries):
                raise ValueError("Every row's weight is zero. At least one must be positive.")
            check_rows_on_worker(sum(one.summary.n_rows for one in self.partitions))
        self.summaries = _with_rows(by_rank)
        self.widths = self.summaries[0].widths
        self.n_global_rows = sum(summary.n_rows for summary in self.summaries)
        self._row_ranges = _number_rows(by_rank, collective.rank, attrgetter("n_rows"))
        self._given_ranges = _number_rows(by_rank, collective.rank, attrgetter("n_given_rows"))
        self._check_widths_agree()

    def build(self, schema: Schema, classes: np.ndarray | None) -> Shard:
        tables = []
        for partition in self.partitions:
            row_mask = partition.values.row_mask
            with error_context(partition.location):
                table = read_adapter(partition.adapter, schema)
                tables.append(table if row_mask is None else select_rows(table, row_mask))
        return Shard(schema, tuple(tables), self._join_values(classes))

    def _join_values(self, classes: np.ndarray | None) -> MetaInfo:
        read = [partition.values for partition in self.partitions]

        def join(name: str, empty: np.ndarray) -> Array:
            return concatenate_rows([getattr(values, name) for values in read], empty)

        weight = base_margin = None
        if self._has_class_weights or "sample_weight" in self.widths:
            weight = join("weight", np.empty(0))
        if width := self.widths.get("base_margin"):
            base_margin = join("base_margin", np.empty((width, 0)))
        qid, groups, folds = (
            join(name, np.empty(0, np.int64)) if name in self.widths else None
            for name in ("qid", "groups", "folds")
        )
        info = MetaInfo(
            np.empty((0, sum(values.n_rows for values in read))),
            weight,
            base_margin,
            qid,
            classes,
            self._row_ranges,
            self.n_global_rows,
            groups,
            folds,
            tuple(map(GivenRows, self._given_ranges, (values.row_mask for values in read))),
        )
        if not self._has_task:
            return info
        summaries = [partition.summary for partition in self.partitions]
        return replace(info, target=_join_targets(summaries, read, classes, self.widths["y"]))

    def _check_widths_agree(self) -> None:
        first = self.summaries[0]
        for summary in self.summaries:
            for name in PER_ROW:
                found, expected = summary.widths.get(name, 0), first.widths.get(name, 0)
                if found != expected:
                    raise ValueError(
                        f"{name} has {found or 'no'} column(s) in {summary.location}, but "
                        f"{expected or 'none'} in {first.location}."
                    )


def _with_rows(by_rank: Sequence[Sequence[PartitionSummary]]) -> list[PartitionSummary]:
    """All ranks' partitions that have rows of nonzero weight, in the user's order."""
    with_rows = (summary for of_rank in by_rank for summary in of_rank if summary.n_rows)
    return sorted(with_rows, key=attrgetter("partition_index"))


def _find_classes(
    summaries: Sequence[PartitionSummary],
    kind: TargetKind,
    earlier: Sequence[object] | None,
    notices: list[Notice],
) -> np.ndarray | None:
    """The classes of all ranks' partitions, unless a model that is being continued has its own."""
    if kind != "classification" and earlier is None:
        return None
    if kind == "classification" and summaries[0].widths["y"] > 1:
        return np.arange(2)
    labels = [(summary.location, summary.labels) for summary in summaries]
    classes = agree_classes(labels) if earlier is None else as_classes(earlier)
    are_stringified = any(summary.are_labels_stringified for summary in summaries)
    n_rows = sum(summary.n_rows for summary in summaries)
    notices += check_classes(classes, n_rows, are_stringified)
    return classes


def _join_targets(
    summaries: Sequence[PartitionSummary],
    read: Sequence[RowValues],
    classes: np.ndarray | None,
    width: int,
) -> Array:
    """`MetaInfo.target`, from the summary and the values of each of this rank's partitions."""
    targets = []
    for summary, values in zip(summaries, read, strict=True):
        if classes is None or values.labels is None:
            targets.append(values.target)
        else:
            with error_context(summary.location):
                targets.append(class_codes(values.labels, values.labels_in_use, classes)[None])
    return concatenate_rows(targets, np.empty((width, 0)))


def _number_rows(
    by_rank: Sequence[Sequence[PartitionSummary]],
    rank: int,
    count: Callable[[PartitionSummary], int],
) -> tuple[range, ...]:
    """The global row numbers of each partition of one rank that has rows of nonzero weight.

    Rows are numbered in the order of the partitions, of which `count` gives the lengths. If rank 0
    has the partitions 0 and 2, rank 1 has partition 1, and each has 10 rows, then rank 0 gets
    range(0, 10) and range(20, 30).
    """
    in_order = sorted(
        (summary.partition_index, holder, position, count(summary))
        for holder, summaries in enumerate(by_rank)
        for position, summary in enumerate(summaries)
    )
    ranges, start = {}, 0
    for _, holder, position, n_rows in in_order:
        if holder == rank and by_rank[rank][position].n_rows:
            ranges[position] = range(start, start + n_rows)
        start += n_rows
    return tuple(ranges[position] for position in sorted(ranges))
