"""The schema of the training data, agreed over all partitions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import FLOAT64, apply_mask
from gpugbm.data.blocks import BLOCK_CELLS, fixed_slices, growing_slices
from gpugbm.data.categories import (
    Counts,
    add_counts,
    check_categories,
    choose_categories,
    count_few,
    count_values,
    explain_look_alikes,
    leading_counts,
)
from gpugbm.data.column_keys import chosen_columns
from gpugbm.data.columns.base import KIND_WORDS, Column, Factors
from gpugbm.data.error_messages import column_label, error_context, listed
from gpugbm.data.partition import CheckedPartition, PartitionSummary
from gpugbm.data.schema import Inputs, Kind, Schema, check_unique
from gpugbm.limits import MAX_COLUMNS, check_limit
from gpugbm.notices import Notice
from gpugbm_kernels.device import to_host

COUNTED_ROWS = 2**18  # at a time; each may become a Python object


class Finding(NamedTuple):
    """What one partition shows of a column."""

    kind: Kind
    is_categorical: bool = False

    def __str__(self) -> str:
        as_categories = self.is_categorical and self.kind != "text"
        return KIND_WORDS[self.kind] + " as categories" * as_categories


NUMBERS = Finding("number")  # of any column that a partition does not mention
EMPTY = Finding("empty")


class _Agreed(NamedTuple):
    """What all ranks' partitions show of the columns that hold anything but plain numbers."""

    kinds: dict[int, Kind]
    counts: dict[int, Counts]  # of the categorical columns' values
    has_zone: dict[int, bool]

    def unusual_kinds(self) -> dict[int, Kind]:
        """Those that a schema lists."""
        return {at: kind for at, kind in self.kinds.items() if kind not in ("number", "text")}


def infer_schema(
    partitions: Sequence[CheckedPartition],
    summaries: Sequence[PartitionSummary],
    categorical_features: Any,
    collective: Collective,
    notices: list[Notice],
) -> Schema:
    """Find each column's kind and categories, from this rank's partitions and all summaries."""
    bare = _agree_columns(summaries)
    chosen = chosen_columns(categorical_features, bare, notices)
    scans = [
        _ColumnScan(partition, bare, np.arange(bare.n_features), chosen) for partition in partitions
    ]
    agreed = _agree(scans, bare, collective)
    categories = {column: choose_categories(counts) for column, counts in agreed.counts.items()}
    for column, values in categories.items():
        label, n_values = column_label(bare.names, column), sum(agreed.counts[column].values())
        notices += check_categories(label, values, n_values, column in (chosen or ()))
    if empty := [column for column, kind in agreed.kinds.items() if kind == "empty"]:
        labels = listed([bare.names[column] for column in empty] if bare.names else empty)
        notices.append(Notice(f"columns with no value in any row: {labels}", is_warning=False))
    is_frame = all(summary.is_frame for summary in summaries)
    inputs = Inputs(is_frame, "base_margin" in summaries[0].widths, agreed.has_zone)
    return Schema(bare.n_features, bare.names, categories, agreed.unusual_kinds(), inputs)


def extend_schema(
    earlier: Schema,
    partitions: Sequence[CheckedPartition],
    categorical_features: Any,
    collective: Collective,
    notices: list[Notice],
) -> Schema:
    """A continued model's schema, with what the new rows add: categories, and empty columns."""
    empty = [column for column, kind in earlier.kinds.items() if kind == "empty"]
    if not empty and not earlier.categories:
        return earlier
    chosen = chosen_columns(categorical_features, earlier, []) if empty else None
    columns = np.array(sorted([*empty, *earlier.categories]))
    agreed = _agree(
        [_ColumnScan(partition, earlier, columns, chosen) for partition in partitions],
        earlier,
        collective,
    )
    categories = dict(earlier.categories)
    for column, counts in agreed.counts.items():
        # A column of another kind is refused when it is read.
        if earlier.kind(column) in ("empty", agreed.kinds[column]):
            categories[column] = choose_categories(counts, kept=categories.get(column, ()))
        if column in earlier.categories and earlier.kind(column) == agreed.kinds[column]:
            added = set(categories[column]) - set(earlier.categories[column])
            if earlier.find_look_alike(column, filter(added.__contains__, counts)) is not None:
                notices.append(Notice(explain_look_alikes(column_label(earlier.names, column))))
    kinds: dict[int, Kind] = {at: kind for at, kind in earlier.kinds.items() if kind != "empty"}
    kinds |= {
        at: kind for at, kind in agreed.unusual_kinds().items() if earlier.kind(at) == "empty"
    }
    inputs = earlier.inputs
    if inputs is not None:
        zones = {at: flag for at, flag in agreed.has_zone.items() if earlier.kind(at) == "empty"}
        inputs = replace(inputs, has_zone=inputs.has_zone | zones)
    return replace(earlier, categories=categories, kinds=kinds, inputs=inputs)


def _agree(scans: Sequence["_ColumnScan"], bare: Schema, collective: Collective) -> _Agreed:
    def blocks(column: int) -> Iterator[Factors]:
        return (block for scan in scans for block in scan.blocks(column))

    counted = {column for scan in scans for column in scan.categorical}
    few = {column: count_few(blocks(column)) for column in counted}
    zoned = {column for scan in scans for column in scan.zoned}
    found, all_few, all_zoned = zip(
        *collective.allgather(([(one.location, one.findings) for one in scans], few, zoned)),
        strict=True,
    )
    findings = _agree_findings([one for of_rank in found for one in of_rank], bare)

    counts = {}
    for column in (column for column, finding in findings.items() if finding.is_categorical):
        by_rank = [of_rank[column] for of_rank in all_few if column in of_rank]
        if None in by_rank:
            by_rank = [leading_counts(count_values(blocks(column)), collective)]
        counts[column] = add_counts(filter(None, by_rank))
    kinds = {column: finding.kind for column, finding in findings.items()}
    zoned = zoned.union(*all_zoned)
    return _Agreed(kinds, counts, {at: at in zoned for at in kinds if kinds[at] == "datetime"})


class _ColumnScan:
    """Some of one partition's columns, numbered as in the schema."""

    def __init__(
        self,
        partition: CheckedPartition,
        schema: Schema,
        columns: np.ndarray,
        chosen: frozenset[int] | None,
    ) -> None:
        self._partition = partition
        self.location = partition.location
        self.categorical: dict[int, Column] = {}
        self.findings: dict[int, Finding] = {}
        self.zoned: list[int] = []
        adapter = partition.adapter
        with error_context(partition.location):
            positions = schema.match_columns(adapter)
        is_plain = adapter.float_sizes[positions] > 0
        is_plain[[*(chosen or ()), *schema.categories]] = False
        for column in self._without_values(columns[is_plain[columns]], positions).tolist():
            self.findings[column] = EMPTY
        for column in columns[~is_plain[columns]].tolist():
            with (
                error_context(partition.location),
                error_context(column_label(schema.names, column)),
            ):
                values = adapter.column(int(positions[column]))
                if not values.has_any_value(adapter.n_rows, partition.values.row_mask):
                    self.findings[column] = EMPTY
                    continue
            is_chosen = values.is_categorical if chosen is None else column in chosen
            if is_chosen or values.kind == "text" or column in schema.categories:
                self.categorical[column] = values
            if True in values.zones:
                self.zoned.append(column)
            if (finding := Finding(values.kind, column in self.categorical)) != NUMBERS:
                self.findings[column] = finding

    def _without_values(self, columns: np.ndarray, positions: np.ndarray) -> np.ndarray:
        adapter, row_mask = self._partition.adapter, self._partition.values.row_mask
        for rows in growing_slices(adapter.n_rows, BLOCK_CELLS // adapter.n_columns):
            if not len(columns):
                break
            block = adapter.numbers(rows, positions[columns], FLOAT64)
            block = apply_mask(block, None if row_mask is None else row_mask[rows])
            columns = columns[~to_host((block == block).any(axis=0))]
        return columns

    def blocks(self, column: int) -> Iterator[Factors]:
        if column not in self.categorical:
            return
        row_mask = self._partition.values.row_mask
        for rows in fixed_slices(0, self._partition.adapter.n_rows, COUNTED_ROWS):
            codes, levels = self.categorical[column].factors(rows)
            yield Factors(apply_mask(codes, None if row_mask is None else row_mask[rows]), levels)


def _agree_columns(summaries: Sequence[PartitionSummary]) -> Schema:
    first = summaries[0]
    check_limit(first.n_columns, MAX_COLUMNS, "columns", "Select or hash the features.")
    for summary in summaries:
        if summary.names != first.names and (
            differing := sorted(set(summary.names or ()) ^ set(first.names or ()))
        ):
            raise ValueError(
                f"The columns of {summary.location} and {first.location} differ: "
                f"{listed(differing)}."
            )
        if summary.n_columns != first.n_columns:
            raise ValueError(
                f"X has {summary.n_columns} features in {summary.location}, but {first.n_columns} "
                f"in {first.location}."
            )
    check_unique(first.names or ())
    return Schema(first.n_columns, first.names)


def _agree_findings(
    partitions: Sequence[tuple[str, dict[int, Finding]]], bare: Schema
) -> dict[int, Finding]:
    agreed = {}
    for column in sorted({column for _, findings in partitions for column in findings}):
        location_of: dict[Finding, str] = {}
        for location, findings in partitions:
            location_of.setdefault(findings.get(column, NUMBERS), location)
        location_of.pop(EMPTY, None)
        if len(location_of) > 1:
            conflict = " but ".join(f"{one} in {where}" for one, where in location_of.items())
            label = column_label(bare.names, column)
            raise TypeError(f"The partitions disagree: {label} holds {conflict}.")
        agreed[column] = next(iter(location_of), EMPTY)
    return agreed
