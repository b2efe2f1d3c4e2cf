"""Pairs the rows of y, the weights and the other per-row arguments with the partitions of X.

Each argument is a Dask collection of its own, and its blocks may end at other rows than X's do. The
client makes a `PartitionPlan` for each block of X, from the blocks' lengths alone. A worker follows
that plan to assemble a `Partition`:

    X   |0 1 2|3 4|       partition 0 takes y's block 0 whole, and row 0 of its block 1
    y   |0 1|2 3 4|       partition 1 takes rows 1 to 2 of block 1

Rows are matched by position, as in a local fit. X's blocks are used as they are, never copied.
"""

import uuid
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import isnan
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.typing import Key

from gpugbm.dask.stored_block import StoredBlock
from gpugbm.data.adapters import Adapter
from gpugbm.data.array_like import refuse_lazy
from gpugbm.data.partition import Partition

# The keys of a collection's blocks and their numbers of rows, in order.
BlockLengths = Sequence[tuple[Key, int]]


@dataclass(frozen=True)
class BlockSpan:
    """The rows from `start` up to `stop` of one block."""

    key: Key
    n_block_rows: int
    start: int
    stop: int


@dataclass(frozen=True)
class PartitionPlan:
    """How to put one partition together from blocks."""

    index: int
    n_rows: int
    spans: Mapping[str, Sequence[BlockSpan]]  # by argument, named as in `Partition`
    # The arguments whose whole index `row_order` has compared with X's. They are given X's index,
    # because one partition's labels can look reordered although those of the whole are not.
    compared: Collection[str] = ()

    @property
    def keys(self) -> list[Key]:
        """The blocks that the partition needs. X's block comes first."""
        return list(dict.fromkeys(span.key for spans in self.spans.values() for span in spans))

    @property
    def per_row_keys(self) -> list[Key]:
        """The blocks of the arguments other than X."""
        return [span.key for name, spans in self.spans.items() if name != "X" for span in spans]

    def assemble(self, blocks: Mapping[Key, Any]) -> Partition:
        fields = {
            name: concatenate([self._take(name, span, blocks[span.key]) for span in spans])
            for name, spans in self.spans.items()
        }
        fields |= {name: relabel(fields[name], fields["X"]) for name in self.compared}
        return Partition(**({"y": None} | fields), index=self.index)

    def _take(self, name: str, span: BlockSpan, block: Any) -> Any:
        if count_rows(block) != span.n_block_rows:
            raise ValueError(
                f"partition {self.index}: a block of {name} has {count_rows(block):,} rows, "
                f"but its collection declares {span.n_block_rows:,}"
            )
        if span.stop - span.start == span.n_block_rows:
            return block.open() if isinstance(block, StoredBlock) else block
        return take_rows(block, span.start, span.stop)


def plan_partitions(
    blocks: Mapping[str, BlockLengths], prefix: str = "", compared: Collection[str] = ()
) -> list[PartitionPlan]:
    """A plan for each of X's blocks, given the blocks of each argument by its name.

    Raises if the arguments differ in their numbers of rows. That message starts with `prefix`.
    """
    lengths = [n_rows for _, n_rows in blocks["X"]]
    check_totals({name: [n for _, n in each] for name, each in blocks.items()}, prefix)
    spans = {name: _split_into_spans(each, lengths) for name, each in blocks.items()}
    return [
        PartitionPlan(index, n_rows, {name: each[index] for name, each in spans.items()}, compared)
        for index, n_rows in enumerate(lengths)
    ]


def check_totals(lengths: Mapping[str, Sequence[int] | None], prefix: str = "") -> None:
    """Raise if an argument has another number of rows than X. None means not yet known."""
    totals = {name: sum(known) for name, known in lengths.items() if known is not None}
    for name, total in totals.items():
        if total != totals.get("X", total):
            raise ValueError(
                f"{prefix}X has {totals['X']} rows, but {name} has {total}. "
                "Was one of them filtered without the other?"
            )


def _split_into_spans(blocks: BlockLengths, lengths: Sequence[int]) -> list[list[BlockSpan]]:
    """For each partition of X, whose lengths are given, the spans of these blocks that it takes."""
    if [n_rows for _, n_rows in blocks] == lengths:
        return [[BlockSpan(key, n_rows, 0, n_rows)] for key, n_rows in blocks]
    starts = [0, *accumulate(n_rows for _, n_rows in blocks)][:-1]
    by_partition = []
    for start, stop in pairwise([0, *accumulate(lengths)]):
        spans: list[BlockSpan] = []
        while start < stop or not spans:  # even a partition of no rows needs a block, for its type
            block = bisect_right(starts, start) - 1
            (key, n_rows), first = blocks[block], starts[block]
            spans.append(BlockSpan(key, n_rows, start - first, min(stop - first, n_rows)))
            start = first + n_rows
        by_partition.append(spans)
    return by_partition


def take_rows(block: Any, start: int, stop: int) -> Any:
    return getattr(block, "iloc", block)[start:stop]


def concatenate(blocks: list[Any]) -> Any:
    if len(blocks) == 1:
        return blocks[0]
    if hasattr(blocks[0], "iloc") or hasattr(blocks[0], "nlevels"):  # a frame, series or index
        from dask.dataframe.dispatch import concat  # which also unites their categories

        return concat(blocks)
    if any(map(np.ma.isMaskedArray, blocks)):
        return np.ma.concatenate(blocks)  # NumPy's own would uncover the missing values
    return np.concatenate(blocks)


def relabel(values: Any, X: Any) -> Any:
    """Give per-row values the index of X's partition, so that they are paired by position."""
    X = X.without_columns() if isinstance(X, Adapter) else X
    if values is X or not (hasattr(values, "iloc") and hasattr(X, "iloc")):
        return values
    values = values.copy(deep=False)
    # cuDF takes pandas' indexes, but pandas cannot read cuDF's.
    is_foreign = hasattr(X, "to_pandas") and not hasattr(values, "to_pandas")
    values.index = X.index.to_pandas() if is_foreign else X.index
    return values


def count_rows(block: Any) -> int:
    return block.shape[0] if hasattr(block, "shape") else len(block)


def is_frame(collection: Any) -> bool:
    """Whether it is a Dask frame or series, told without `dask.dataframe`, which needs PyArrow."""
    return hasattr(type(collection), "map_partitions")


def are_paired(X: Any, other: Any) -> bool:
    """Whether Dask itself would pair their partitions, as it does a frame's with its column's."""
    if not (is_frame(X) and is_frame(other)) or other.divisions != X.divisions:
        return False
    from dask.dataframe.dask_expr._expr import are_co_aligned

    return X.known_divisions or are_co_aligned(X.expr, other.expr)


def whole_rows(array: da.Array) -> da.Array:
    """Join a Dask array's chunks along every axis but the first."""
    return array.rechunk(dict.fromkeys(range(1, array.ndim), -1), method="tasks")


@dataclass(frozen=True)
class Argument:
    """One of the user's arguments, as a collection with whole rows in each block."""

    collection: Any
    lengths: Sequence[int] | None  # of the blocks, if known without computing them

    @staticmethod
    def of(name: str, given: Any) -> "Argument":
        if is_frame(given):
            return Argument(given, None)
        if isinstance(given, da.Array) and given.ndim:
            lengths = given.chunks[0]
            return Argument(whole_rows(given), None if any(map(isnan, lengths)) else lengths)
        if dask.is_dask_collection(given) or not hasattr(given, "__len__") or np.isscalar(given):
            raise TypeError(
                f"{name} must be a Dask array, frame or series, or data in memory, with a value "
                f"for each row; got {type(given).__name__}"
            )
        refuse_lazy(given)
        one_block = dask.delayed(given, name=f"{name}-{uuid.uuid4().hex}", traverse=False)
        return Argument(one_block, [count_rows(given)])


def check_has_columns(X: Any) -> None:
    if is_frame(X) and X.ndim != 2:
        raise TypeError("X must have rows and columns, but is a Dask series. Use X.to_frame().")
    if isinstance(X, da.Array) and X.ndim != 2:
        raise ValueError(
            f"X must have rows and columns, but has the shape {X.shape}. "
            "Use X[:, None] if it is one feature."
        )


def arguments_of(partition: Partition) -> dict[str, Argument]:
    """X and each per-row argument that was given, by name. `partition` holds them whole."""
    check_has_columns(partition.X)
    given = {"X": partition.X} | partition.arguments
    return {name: Argument.of(name, value) for name, value in given.items()}


def persist_together(collections: Sequence[Any], persist: Any) -> list[Any]:
    """Compute what the collections share only once, so that even a random graph keeps rows paired.

    Frames, arrays and data in memory each get a call of their own. In one call with the others,
    Dask would optimise each frame alone, and so copy their source. It would also regroup arrays and
    delayed objects by kind, and then hand their blocks back in the order of the arguments.
    """
    positions_by_kind = defaultdict(list)
    for position, collection in enumerate(collections):
        positions_by_kind[is_frame(collection), isinstance(collection, Delayed)].append(position)
    persisted = list(collections)
    for positions in positions_by_kind.values():
        of_one_kind = persist([collections[position] for position in positions])
        for position, collection in zip(positions, of_one_kind, strict=True):
            persisted[position] = collection
    return persisted
