"""Joins a rank's partitions into a shard, under the columns and classes that all ranks agree on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import concatenate_rows
from gpugbm.data.classes import (
    agree_classes,
    as_classes,
    balanced_weights,
    check_class_weight,
    check_classes,
    class_codes,
)
from gpugbm.data.error_messages import describe_location, error_context
from gpugbm.data.infer_schema import extend_schema, infer_schema
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.partition import PER_ROW, CheckedPartition, Partition, PartitionSummary
from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import Table
from gpugbm.data.tables.read import read_adapter
from gpugbm.data.tables.subset import select_rows
from gpugbm.limits import check_rows_on_worker
from gpugbm.notices import Notice
from gpugbm.params import Params, Task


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
) -> Shard:
    """Check this rank's partitions, and agree with the other ranks on what their values mean.

    `schema` and `classes` are those of a model that is being continued, and are otherwise inferred.
    Whatever the user should know about their data is added to `notices`, alike on every rank.
    """
    class_weight = params.class_weight if params.task == "classification" else None
    builder = _ShardBuilder(partitions, params.task, None, class_weight, collective)
    summaries = builder.summaries

    agreed = None
    if params.task == "classification" or classes is not None:
        labels = [(summary.location, summary.labels) for summary in summaries]
        agreed = agree_classes(labels) if classes is None else as_classes(classes)
        are_stringified = any(summary.are_labels_stringified for summary in summaries)
        notices += check_classes(agreed, builder.n_global_rows, are_stringified)
        if isinstance(class_weight, Mapping):
            check_class_weight(class_weight, agreed)

    categorical = params.categorical_features
    if schema is None:
        schema = infer_schema(builder.partitions, summaries, categorical, collective, notices)
    else:
        schema = extend_schema(schema, builder.partitions, categorical, collective, notices)

    shard = builder.build(schema, agreed)
    if agreed is not None and class_weight == "balanced":
        weight = balanced_weights(shard.info.weight, shard.info.target[0], len(agreed), collective)
        shard = replace(shard, info=replace(shard.info, weight=weight))
    return shard


def read_eval_shard(
    name: str,
    partitions: Sequence[Partition],
    task: Task,
    schema: Schema,
    training: MetaInfo,
    collective: Collective,
) -> Shard:
    """Check this rank's partitions of an eval set against the training data's schema and info."""
    builder = _ShardBuilder(partitions, task, name, None, collective)
    if (width := builder.widths["y"]) != (n_targets := len(training.target)):
        with error_context(builder.location):
            raise ValueError(f"y has {width} column(s), but {n_targets} in the training data.")
    return builder.build(schema, training.classes)


class _ShardBuilder:
    """This rank's checked partitions of one data set, and the summaries of all ranks' partitions.

    Both leave out partitions without rows. All ranks must make it together.
    """

    def __init__(
        self,
        partitions: Sequence[Partition],
        task: Task,
        eval_name: str | None,
        class_weight: Any,
        collective: Collective,
    ) -> None:
        self.location = describe_location(None, eval_name)
        self._has_class_weights = isinstance(class_weight, Mapping)
        checked = [CheckedPartition(one, task, eval_name, class_weight) for one in partitions]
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
        with_rows = (summary for summary in all_summaries if summary.n_rows)
        self.summaries = sorted(with_rows, key=attrgetter("partition_index"))
        self.widths = self.summaries[0].widths
        self.n_global_rows = sum(summary.n_rows for summary in self.summaries)
        self._row_ranges = _number_rows(by_rank, collective.rank)
        self._check_widths_agree()

    def build(self, schema: Schema, classes: np.ndarray | None) -> Shard:
        tables, targets = [], []
        for partition in self.partitions:
            values = partition.values
            with error_context(partition.location):
                table = read_adapter(partition.adapter, schema)
                tables.append(
                    table if values.row_mask is None else select_rows(table, values.row_mask)
                )
                if classes is None or values.labels is None:
                    targets.append(values.target)
                else:
                    targets.append(class_codes(values.labels, values.labels_in_use, classes)[None])

        all_values = [partition.values for partition in self.partitions]
        weight = base_margin = qid = None
        if self._has_class_weights or "sample_weight" in self.widths:
            weight = concatenate_rows([values.weight for values in all_values], np.empty(0))
        if width := self.widths.get("base_margin"):
            margins = [values.base_margin for values in all_values]
            base_margin = concatenate_rows(margins, np.empty((width, 0)))
        if "qid" in self.widths:
            qid = concatenate_rows([values.qid for values in all_values], np.empty(0, np.int64))
        target = concatenate_rows(targets, np.empty((self.widths["y"], 0)))
        info = MetaInfo(
            target, weight, base_margin, qid, classes, self._row_ranges, self.n_global_rows
        )
        if width and width != info.n_outputs:
            with error_context(self.location):
                raise ValueError(
                    f"base_margin has {width} column(s), but the model has {info.n_outputs} "
                    "output(s)."
                )
        return Shard(schema, tuple(tables), info)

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


def _number_rows(by_rank: Sequence[Sequence[PartitionSummary]], rank: int) -> tuple[range, ...]:
    """The global row numbers of each partition of one rank that has rows.

    Rows are numbered in the order of the partitions. If rank 0 has the partitions 0 and 2, rank 1
    has partition 1, and each has 10 rows, then rank 0 gets range(0, 10) and range(20, 30).
    """
    in_order = sorted(
        (summary.partition_index, holder, position, summary.n_rows)
        for holder, summaries in enumerate(by_rank)
        for position, summary in enumerate(summaries)
    )
    ranges, start = {}, 0
    for _, holder, position, n_rows in in_order:
        if holder == rank and n_rows:
            ranges[position] = range(start, start + n_rows)
        start += n_rows
    return tuple(ranges[position] for position in sorted(ranges))
