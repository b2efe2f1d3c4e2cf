"""Infers the schema of the training data: each column's kind, and its categories if it has any.

Each rank scans its own partitions. The ranks then exchange what they found, and each builds the
same schema from it. All ranks must therefore call `infer_schema` or `extend_schema` together.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import FLOAT64, apply_mask
from gpugbm.data.blocks import BLOCK_CELLS, fixed_slices, growing_slices
from gpugbm.data.categories import (
    Counts,
    add_counts,
    canonical,
    check_categories,
    choose_categories,
    count_few,
    count_values,
    explain_look_alikes,
    leading_counts,
)
from gpugbm.data.column_keys import chosen_columns, columns_to_order
from gpugbm.data.columns.base import KIND_WORDS, Column, Factorized
from gpugbm.data.error_messages import column_label, error_context, listed
from gpugbm.data.orders import Order, merge_orders
from gpugbm.data.partition import CheckedPartition, PartitionSummary
from gpugbm.data.schema import Inputs, Kind, Schema, check_unique
from gpugbm.limits import MAX_COLUMNS, check_limit
from gpugbm.notices import Notice
from gpugbm.params import Params
from gpugbm_kernels.device import to_host

# Values are counted for this many rows at a time, since each may become a Python object.
_COUNTED_ROWS = 2**18
_STAYS_UNORDERED = (
    "The {} is split without regard to its order, as it is in the model that this warm start "
    "continues. To use the order, train from the start."
)
_HAVE_NO_PLACE = (
    "The {} has values that count as missing, as they have no place in the model's order of its "
    "categories: {}. To learn them, give the column an ordered dtype that lists them."
)


class _ColumnType(NamedTuple):
    """What a column holds in one partition. All partitions in which it has values must agree."""

    kind: Kind
    is_categorical: bool = False
    is_ordered: bool = False

    def __str__(self) -> str:
        if self.is_ordered:
            return f"{KIND_WORDS[self.kind]} as ordered categories"
        as_categories = self.is_categorical and self.kind != "text"
        return KIND_WORDS[self.kind] + " as categories" * as_categories


_NUMBERS = _ColumnType("number")  # assumed of any column that a scan does not list
_EMPTY = _ColumnType("empty")


class _AgreedColumns(NamedTuple):
    """What all ranks found. A column that holds ordinary numbers everywhere is left out."""

    kinds: dict[int, Kind]
    counts: dict[int, Counts]  # of each categorical column's values
    orders: dict[int, Order]  # of those of them that are to be split in order
    has_zone: dict[int, bool]  # for each column of datetimes, whether any of them has a time zone

    def time_and_empty_kinds(self) -> dict[int, Kind]:
        """The kinds that belong in `Schema.kinds`."""
        return {at: kind for at, kind in self.kinds.items() if kind not in ("number", "text")}


def infer_schema(
    partitions: Sequence[CheckedPartition],
    summaries: Sequence[PartitionSummary],
    params: Params,
    collective: Collective,
    notices: list[Notice],
) -> Schema:
    """Infer the schema from this rank's partitions and the summaries of all ranks' partitions."""
    schema = _agree_names(summaries)
    chosen = chosen_columns(params.categorical_features, schema, notices)
    columns, to_order = np.arange(schema.n_features), columns_to_order(params, schema)
    scans = [_ColumnScan(partition, schema, columns, chosen, to_order) for partition in partitions]
    agreed = _agree_columns(scans, schema, collective)
    categories = {
        column: choose_categories(counts)
        for column, counts in agreed.counts.items()
        if column not in agreed.orders
    }
    for column, values in categories.items():
        label, n_values = column_label(schema.names, column), sum(agreed.counts[column].values())
        notices += check_categories(label, values, n_values, column in (chosen or ()))
    if empty := [column for column, kind in agreed.kinds.items() if kind == "empty"]:
        labels = listed([schema.names[column] for column in empty] if schema.names else empty)
        notices.append(Notice(f"columns with no value in any row: {labels}", is_warning=False))
    is_frame = all(summary.is_frame for summary in summaries)
    inputs = Inputs(is_frame, "base_margin" in summaries[0].widths, agreed.has_zone)
    kinds = agreed.time_and_empty_kinds()
    return replace(schema, categories=categories, kinds=kinds, inputs=inputs, orders=agreed.orders)


def extend_schema(
    earlier: Schema,
    partitions: Sequence[CheckedPartition],
    params: Params,
    collective: Collective,
    notices: list[Notice],
) -> Schema:
    """Extend the schema of a model that is being continued with what the new rows show.

    They may add categories, and give a kind to columns that had no values so far. A column that
    has categories stays ordered or unordered, whatever the parameters ask for now.
    """
    empty = [column for column, kind in earlier.kinds.items() if kind == "empty"]
    if not empty and not earlier.codes:
        return earlier
    chosen = chosen_columns(params.categorical_features, earlier, []) if empty else None
    to_order = columns_to_order(params, earlier)
    columns = np.array(sorted([*empty, *earlier.codes]))
    scans = [_ColumnScan(partition, earlier, columns, chosen, to_order) for partition in partitions]
    agreed = _agree_columns(scans, earlier, collective)
    categories, orders = dict(earlier.categories), dict(earlier.orders)
    for column, counts in agreed.counts.items():
        label = column_label(earlier.names, column)
        if earlier.kind(column) not in ("empty", agreed.kinds[column]):
            continue  # It is refused when it is read.
        if column in earlier.categories:
            categories[column] = choose_categories(counts, kept=categories[column])
            added = set(categories[column]) - set(earlier.categories[column])
            if earlier.find_look_alike(column, filter(added.__contains__, counts)) is not None:
                notices.append(Notice(explain_look_alikes(label)))
            if column in agreed.orders:
                notices.append(Notice(_STAYS_UNORDERED.format(label)))
        elif column in agreed.orders:
            orders[column] = agreed.orders[column]
        elif column not in orders:
            categories[column] = choose_categories(counts)
        elif unplaced := sorted(counts.keys() - orders[column]):
            notices.append(Notice(_HAVE_NO_PLACE.format(label, listed(unplaced))))
    kinds: dict[int, Kind] = {at: kind for at, kind in earlier.kinds.items() if kind != "empty"}
    kinds |= {
        at: kind
        for at, kind in agreed.time_and_empty_kinds().items()
        if earlier.kind(at) == "empty"
    }
    inputs = earlier.inputs
    if inputs is not None:
        zones = {at: flag for at, flag in agreed.has_zone.items() if earlier.kind(at) == "empty"}
        inputs = replace(inputs, has_zone=inputs.has_zone | zones)
    return replace(earlier, categories=categories, kinds=kinds, inputs=inputs, orders=orders)


def _agree_columns(
    scans: Sequence["_ColumnScan"], schema: Schema, collective: Collective
) -> _AgreedColumns:
    """Combine the scans of all ranks. `schema` supplies the columns' names, and earlier orders."""

    def blocks(column: int) -> Iterator[Factorized]:
        return (block for scan in scans for block in scan.blocks(column))

    # The counts of columns with few values travel with the types, which saves an allgather.
    counted = {column for scan in scans for column in scan.categorical}
    few = {column: count_few(blocks(column)) for column in counted}
    zoned = {column for scan in scans for column in scan.zoned}
    declared = {entry: scan.location for scan in scans for entry in scan.orders}
    types_here = [(scan.location, scan.types) for scan in scans]
    all_types, all_few, all_zoned, all_declared = zip(
        *collective.allgather((types_here, few, zoned, declared)), strict=True
    )
    types = _agree_types([one for of_rank in all_types for one in of_rank], schema)

    counts = {}
    for column in (column for column, column_type in types.items() if column_type.is_categorical):
        by_rank = [of_rank[column] for of_rank in all_few if column in of_rank]
        if None in by_rank:  # some rank has too many values to send at once
            by_rank = [leading_counts(count_values(blocks(column)), collective)]
        counts[column] = add_counts(filter(None, by_rank))
    kinds = {column: column_type.kind for column, column_type in types.items()}
    zoned = zoned.union(*all_zoned)
    has_zone = {at: at in zoned for at in kinds if kinds[at] == "datetime"}
    return _AgreedColumns(kinds, counts, _agree_orders(all_declared, kinds, schema), has_zone)


def _agree_orders(
    by_rank: Sequence[dict[tuple[int, Order], str]], kinds: dict[int, Kind], schema: Schema
) -> dict[int, Order]:
    """Each column's one order, from the pairs of a column and an order, with their locations."""
    by_column: dict[int, dict[Order, str]] = {}
    for declared in by_rank:
        for (column, order), location in declared.items():
            by_column.setdefault(column, {})[order] = location
    agreed = {}
    for column, location_of in sorted(by_column.items()):
        if column in schema.orders and schema.kind(column) == kinds[column]:
            location_of[schema.orders[column]] = "the earlier model"
        with error_context(column_label(schema.names, column)):
            agreed[column] = merge_orders(location_of)
    return agreed


class _ColumnScan:
    """Finds the types of some of a partition's columns, which are numbered as in the schema.

    `chosen` holds the columns that `categorical_features` names, or is None if their dtypes decide.
    Text is categorical in either case. A categorical column is ordered if its dtype is, and it is
    in `to_order` or was ordered before. Rows of weight zero are ignored.
    """

    def __init__(
        self,
        partition: CheckedPartition,
        schema: Schema,
        columns: np.ndarray,
        chosen: frozenset[int] | None,
        to_order: Container[int],
    ) -> None:
        self._partition = partition
        self.location = partition.location
        self.categorical: dict[int, Column] = {}
        self.types: dict[int, _ColumnType] = {}
        self.orders: list[tuple[int, Order]] = []  # each with its column
        self.zoned: list[int] = []  # the columns that have datetimes with a time zone
        adapter = partition.adapter
        with error_context(partition.location):
            positions = schema.match_columns(adapter)
        in_bulk = adapter.float_sizes[positions] > 0
        in_bulk[[*(chosen or ()), *schema.codes]] = False
        for column in self._without_values(columns[in_bulk[columns]], positions).tolist():
            self.types[column] = _EMPTY
        for column in columns[~in_bulk[columns]].tolist():
            with (
                error_context(partition.location),
                error_context(column_label(schema.names, column)),
            ):
                values = adapter.column(int(positions[column]))
                if not values.has_any_value(adapter.n_rows, partition.values.row_mask):
                    self.types[column] = _EMPTY
                    continue
            is_chosen = values.is_categorical if chosen is None else column in chosen
            column_type = _ColumnType(values.kind)
            if is_chosen or values.kind == "text" or column in schema.codes:
                self.categorical[column] = values
                column_type = _ColumnType(values.kind, is_categorical=True)
                if values.read_orders and (column in to_order or column in schema.orders):
                    column_type = column_type._replace(is_ordered=True)
                    for order in values.read_orders():
                        self.orders.append((column, tuple(dict.fromkeys(map(canonical, order)))))
            if True in values.zones:
                self.zoned.append(column)
            if column_type != _NUMBERS:
                self.types[column] = column_type

    def _without_values(self, columns: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Those of these numeric columns in which every value is missing."""
        adapter, row_mask = self._partition.adapter, self._partition.values.row_mask
        for rows in growing_slices(adapter.n_rows, BLOCK_CELLS // adapter.n_columns):
            if not len(columns):
                break
            block = adapter.read_block(rows, positions[columns], FLOAT64)
            block = apply_mask(block, None if row_mask is None else row_mask[rows])
            columns = columns[~to_host((block == block).any(axis=0))]
        return columns

    def blocks(self, column: int) -> Iterator[Factorized]:
        """A column's values, block by block, or nothing unless it is categorical here."""
        if column not in self.categorical:
            return
        row_mask = self._partition.values.row_mask
        for rows in fixed_slices(0, self._partition.adapter.n_rows, _COUNTED_ROWS):
            codes, levels = self.categorical[column].factorize(rows)
            yield Factorized(
                apply_mask(codes, None if row_mask is None else row_mask[rows]), levels
            )


def _agree_names(summaries: Sequence[PartitionSummary]) -> Schema:
    """Check that all partitions have the same columns, in any order. The first one's order counts.

    The schema that this returns has only the columns' number and names.
    """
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


def _agree_types(
    partitions: Sequence[tuple[str, dict[int, _ColumnType]]], schema: Schema
) -> dict[int, _ColumnType]:
    """Each column's type, from every partition's location and types. Raises if they conflict."""
    agreed = {}
    for column in sorted({column for _, types in partitions for column in types}):
        location_of: dict[_ColumnType, str] = {}
        for location, types in partitions:
            location_of.setdefault(types.get(column, _NUMBERS), location)
        location_of.pop(_EMPTY, None)
        if len(location_of) > 1:
            conflict = " but ".join(f"{one} in {where}" for one, where in location_of.items())
            label = column_label(schema.names, column)
            raise TypeError(f"The partitions disagree: {label} holds {conflict}.")
        agreed[column] = next(iter(location_of), _EMPTY)
    return agreed
