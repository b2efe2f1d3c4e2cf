"""A partition: some rows as the user holds them, and the checks that need no other partition."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from gpugbm.data.adapters import open_adapter
from gpugbm.data.error_messages import describe_location, error_context
from gpugbm.data.meta_info import TargetKind
from gpugbm.data.per_row import read_row_values
from gpugbm.limits import check_rows_on_worker

# The arguments that go with X's rows.
PER_ROW = ("y", "sample_weight", "base_margin", "qid", "groups", "folds")


@dataclass(frozen=True)
class Partition:
    """The arguments of `fit`, unchecked, for one Dask partition. Local data is one partition."""

    X: Any
    y: Any
    sample_weight: Any = None
    base_margin: Any = None
    qid: Any = None
    # Its number in a Dask collection, which orders the rows and names the partition in errors.
    index: int | None = None
    _: KW_ONLY
    groups: Any = None  # for cross-validation: rows of one group are held out together
    folds: Any = None  # likewise: each row's fold, or -1 if it is never held out

    @property
    def arguments(self) -> dict[str, Any]:
        """The per-row arguments that were given, by name."""
        return {name: given for name in PER_ROW if (given := getattr(self, name)) is not None}


class PartitionSummary(NamedTuple):
    """What every rank is told of a partition, so that all can agree on columns and classes."""

    partition_index: int
    location: str  # for messages, such as "partition 3"
    n_rows: int  # of nonzero weight
    n_given_rows: int
    n_columns: int
    names: tuple[str, ...] | None
    is_frame: bool
    widths: dict[str, int]  # the number of columns of each per-row argument that was given
    labels: np.ndarray  # the classes that occur in it
    are_labels_stringified: bool  # see `Column.is_stringified`


class CheckedPartition:
    """A partition whose X is opened, though not yet read, and whose other arguments are read.

    Without a `kind`, y is only copied; see `RowValues.copies`.
    """

    def __init__(
        self,
        partition: Partition,
        kind: TargetKind | None,
        eval_name: str | None = None,
        class_weight: Any = None,
    ) -> None:
        self.location = describe_location(partition.index, eval_name)
        with error_context(self.location):
            self.adapter = adapter = open_adapter(partition.X)
            _check_size(adapter.n_rows, adapter.n_columns)
            self.values = read_row_values(
                partition.X, adapter.n_rows, partition.arguments, kind, class_weight
            )
        self.summary = PartitionSummary(
            partition.index or 0,
            self.location,
            self.values.n_rows,
            adapter.n_rows,
            adapter.n_columns,
            adapter.names,
            adapter.is_frame,
            self.values.widths,
            self.values.labels_in_use,
            self.values.are_labels_stringified,
        )


def _check_size(n_rows: int, n_columns: int) -> None:
    check_rows_on_worker(n_rows)
    if n_rows and not n_columns:
        raise ValueError(
            f"X has 0 feature(s) (shape=({n_rows}, 0)) while a minimum of 1 is required."
        )


def target_names(y: Any) -> list[str]:
    """The labels of y's columns, if it is a frame or an Arrow table."""
    attribute = "column_names" if hasattr(type(y), "column_names") else "columns"
    return list(map(str, getattr(y, attribute, ())))
