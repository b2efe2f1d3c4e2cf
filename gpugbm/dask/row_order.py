"""Finds arguments whose rows are in another order than X's, without gathering their indexes.

Rows are paired by position, so `check_same_order` refuses an index that has X's labels in another
order. On a cluster no partition can see that, as the two sides' labels lie in different partitions.
Instead each block gives two sums over the hashes of its labels, and the client adds them up. One
sum ignores the order and the other does not, and neither depends on where the blocks end. If the
first agrees with X's and the second does not, the rows are in another order. Where there are few
distinct labels, their hashes are also listed, so that it does not matter how often each occurs.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from gpugbm.dask.alignment import are_paired, count_rows, is_frame
from gpugbm.data.partition import Partition
from gpugbm.notices import warn

_MODULUS = 2**64  # at which uint64 wraps
_BASE = 0x9E3779B97F4A7C15  # odd, so that none of its powers is zero
_MAX_LISTED_LABELS = 1024
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


@dataclass(frozen=True)
class RowSummary:
    """How many rows there are and, if their index was read, sums over its labels.

    Adding the summaries of consecutive blocks gives the summary of all their rows.
    """

    n_rows: int = 0
    unordered: int = 0  # the sum of the labels' hashes
    ordered: int = 0  # the same, with the hash of row i multiplied by _BASE ** (i + 1)
    distinct: frozenset[int] | None = frozenset()  # the hashes themselves, if they are few

    def __add__(self, later: "RowSummary") -> "RowSummary":
        distinct = None
        if self.distinct is not None and later.distinct is not None:
            distinct = _if_few(self.distinct | later.distinct)
        return RowSummary(
            self.n_rows + later.n_rows,
            (self.unordered + later.unordered) % _MODULUS,
            (self.ordered + later.ordered * pow(_BASE, self.n_rows, _MODULUS)) % _MODULUS,
            distinct,
        )

    def reorders(self, other: "RowSummary") -> bool:
        """Whether the two have the same labels in another order.

        If the labels are too many to list, each must also occur equally often on both sides.
        """
        if self.n_rows != other.n_rows or self.ordered == other.ordered:
            return False
        if self.distinct is None:
            return self.unordered == other.unordered
        return self.distinct == other.distinct


def _if_few(hashes: Collection[int]) -> frozenset[int] | None:
    return frozenset(map(int, hashes)) if len(hashes) <= _MAX_LISTED_LABELS else None


def summarise_rows(block: Any, with_index: bool) -> RowSummary:
    """Count a block's rows and, if asked, hash its index. The block may itself be an index."""
    if not with_index:
        return RowSummary(count_rows(block))
    import pandas as pd

    hashes = _hash_labels(getattr(block, "index", block))
    powers = np.full(len(hashes), _BASE, np.uint64).cumprod()
    return RowSummary(
        len(hashes), int(hashes.sum()), int(hashes @ powers), _if_few(pd.unique(hashes))
    )


def indexes_to_compare(partition: Partition) -> list[str]:
    """The names of X and of the arguments whose index may be in another order; [] if none may."""
    names = [
        name
        for name, given in partition.arguments.items()
        if _has_index(partition.X) and _has_index(given) and not are_paired(partition.X, given)
    ]
    return ["X", *names] if names else []


def check_order(blocks: Mapping[str, Sequence[RowSummary]], prefix: str = "") -> None:
    """Raise if an argument has X's labels in another order.

    `blocks` has a summary of each block, for each name from `indexes_to_compare`. The message
    starts with `prefix`.
    """
    totals = {name: sum(summaries, RowSummary()) for name, summaries in blocks.items()}
    for name, rows in totals.items():
        if rows.reorders(totals["X"]):
            raise ValueError(
                f"{prefix}The index of {name} has the labels of X's index in another order. Make "
                f"{name} a column of the frame that X comes from, and pass that column. If the "
                "rows were in step before dd.from_pandas sorted them, give it sort=False."
            )


def warn_if_sorted_apart(partition: Partition, prefix: str = "") -> None:
    """Warn if `dd.from_pandas` sorted one argument by its index, and another has no index.

    The second is then likely to be in the order from before. This is no error, as it may also have
    been made from the sorted frame.
    """
    fields = {"X": partition.X} | partition.arguments
    moved = [name for name, given in fields.items() if _was_sorted(given)]
    unlabelled = [name for name, given in fields.items() if moved and _is_plain_data(given)]
    if unlabelled:
        warn(
            f"{prefix}dd.from_pandas sorted the rows of {moved[0]} by their index, but "
            f"{unlabelled[0]} has no index and is paired with them by position. If it is in the "
            "order from before, give from_pandas sort=False; if not, sort the pandas frame first."
        )


def _has_index(given: Any) -> bool:
    return hasattr(given._meta if is_frame(given) else given, "iloc")


def _is_plain_data(given: Any) -> bool:
    """Whether it has no index, and cannot have been computed from a Dask frame."""
    if not isinstance(given, da.Array):
        return not (is_frame(given) or _has_index(given))
    # Dask gives this name to the layer of `da.from_array`.
    inputs = (name for name, below in given.dask.dependencies.items() if not below)
    return all(name.startswith(("array-", "original-array-")) for name in inputs)


def _was_sorted(given: Any) -> bool:
    """Whether its rows are those of a frame that `dd.from_pandas` put in another order."""
    if not is_frame(given):
        return False
    from dask.dataframe.dask_expr._expr import are_co_aligned
    from dask.dataframe.dask_expr.io.io import FromPandas

    return any(
        source.sort
        and not source.operand("frame").index.is_monotonic_increasing
        and are_co_aligned(given.expr, source)
        for source in given.expr.find_operations(FromPandas)
    )


def _hash_labels(index: Any) -> np.ndarray:
    """A uint64 for each row. In each level, a missing label adds 0 and any other an odd number."""
    from pandas.util import hash_array

    index = index.to_pandas() if hasattr(index, "to_pandas") else index  # cuDF's
    hashes = np.zeros(len(index), np.uint64)
    for number in range(index.nlevels):
        level = index.get_level_values(number)
        is_present = ~level.isna()
        hashes *= np.uint64(_BASE)
        hashes[is_present] += hash_array(_comparable(level[is_present]), categorize=False) | 1
    return hashes


def _comparable(labels: Any) -> np.ndarray:
    """Integers or text that do not depend on the dtype, which Dask and Parquet often change."""
    import pandas as pd

    if not isinstance(labels, pd.DatetimeIndex):
        values = labels.to_numpy()
        if pd.api.types.infer_dtype(values) == "string":
            return values
        labels = pd.Index(values, tupleize_cols=False).infer_objects()
    values = (labels.tz_convert(None) if getattr(labels, "tz", None) else labels).to_numpy()
    match values.dtype.kind:
        case "b" | "i" | "u":
            return values.astype(np.int64)
        case "m" | "M":
            return values.view(np.int64) * _NANOSECONDS[labels.unit]
        case "f":
            values = values.astype(np.float64)
            with np.errstate(invalid="ignore"):
                whole = values.astype(np.int64)
            return np.where(whole == values, whole, values.view(np.int64))
    return np.array([str(label) for label in values], object)
