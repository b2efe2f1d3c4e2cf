"""Turns the `folds` and `groups` arguments into a rule by which the ranks make their folds.

A column that comes with raw data is read along with X, partition by partition, so even a graph that
shuffles keeps the two paired. One that comes beside a `Dataset` is read here, in the client.
"""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from numbers import Number
from typing import Any, Literal

import numpy as np

from gpugbm.checks import check_integer
from gpugbm.data.array_like import is_dask_collection
from gpugbm.data.partition import Partition
from gpugbm.data.per_row import read_column
from gpugbm.estimators.dataset import Dataset
from gpugbm.estimators.handle import Handle, in_memory
from gpugbm.fold_plan import (
    HELD_OUT,
    TRAINING,
    UNUSED,
    DealFolds,
    FoldRule,
    ListedFolds,
    NumberedFolds,
)
from gpugbm.limits import MAX_FOLDS, check_fold_count
from gpugbm_kernels.device import to_host


def attach_columns(data: Partition, folds: Any, groups: Any) -> Partition:
    """Check what needs no rows, and return the data with whichever of the two is a column."""
    if isinstance(folds, Number):
        check_integer("folds", folds, least=2, most=MAX_FOLDS)
        return replace(data, groups=groups)
    is_sequence = isinstance(folds, Iterable | Sized) or is_dask_collection(folds)
    if isinstance(folds, str | bytes | type) or not (is_sequence or _is_splitter(folds)):
        raise TypeError(
            "folds must be a number, each row's fold number, a scikit-learn splitter such as "
            f"TimeSeriesSplit(), or a list of (train, test) positions, not {folds!r}"
        )
    is_pair = isinstance(folds, tuple) and len(folds) == 2 and isinstance(folds[0], Sized)
    if is_pair and not _is_list_of_splits(folds):
        raise TypeError("folds is one (train, test) pair. Put it in a list: [(train, test)].")
    if groups is not None and not _is_splitter(folds):
        raise ValueError("groups has no use, as folds already says which rows are held out.")
    is_column = not _is_splitter(folds) and not _is_list_of_splits(folds)
    return replace(data, groups=groups, folds=folds if is_column else None)


def choose_rule(data: Partition, folds: Any, seed: int, handle: Handle) -> FoldRule:
    """The rule for the result of `attach_columns`, whose rows `handle` has binned."""

    def beside_dataset(name: Literal["groups", "folds"]) -> np.ndarray | None:
        if not isinstance(data.X, Dataset) or (given := getattr(data, name)) is None:
            return None
        column = read_column(name, handle.align(name, given))
        if len(column) != handle.n_rows:
            raise ValueError(
                f"The Dataset has {handle.n_rows:,} rows, but {name} has {len(column):,}."
            )
        return column

    if isinstance(folds, Number):
        return DealFolds(check_integer("folds", folds), seed, beside_dataset("groups"))
    if data.folds is not None:
        return NumberedFolds(beside_dataset("folds"))
    splits = _call_splitter(folds, data, handle) if _is_splitter(folds) else folds
    roles = []
    for fold, split in enumerate(splits):
        check_fold_count(fold + 1)
        roles.append(_roles_in(split, fold, handle.n_rows))
    if not roles:
        raise ValueError("folds has no split. A generator can be used only once.")
    return ListedFolds(np.stack(roles))


def _is_splitter(folds: Any) -> bool:
    return callable(getattr(folds, "split", None))  # A frame may have a column of that name.


def _is_list_of_splits(folds: Any) -> bool:
    if isinstance(folds, list | tuple):
        return all(isinstance(one, list | tuple) and len(one) == 2 for one in folds)
    return isinstance(folds, Iterator)


def _call_splitter(splitter: Any, data: Partition, handle: Handle) -> Iterable[Any]:
    """Call it once, on the client, so that even an unseeded one gives all fits the same folds."""
    X, groups = data.X, data.groups
    if groups is not None:
        groups = (
            handle.align("groups", groups) if isinstance(X, Dataset) else handle.fetch("groups")
        )
    if isinstance(X, Dataset) or is_dask_collection(X):
        X = np.empty((handle.n_rows, 0))  # scikit-learn's splitters only count its rows
    return splitter.split(X, handle.fetch("y"), groups)


def _roles_in(split: Any, fold: int, n_rows: int) -> np.ndarray:
    """What each row does in a pair of (train, test) positions or masks: uint8 [row]."""
    roles, n_listed = np.full(n_rows, UNUSED, np.uint8), 0
    for role, given in zip((TRAINING, HELD_OUT), split, strict=True):
        rows = to_host(in_memory(f"the rows of fold {fold}", given))
        try:
            n_listed += roles[rows].size if rows.size else 0
        except IndexError as error:
            raise ValueError(f"Fold {fold} must list positions of rows, but {error}.") from None
        if rows.size:
            roles[rows] = role
    if n_listed != np.count_nonzero(roles != UNUSED):
        raise ValueError(
            f"Fold {fold} lists a row twice. A row either trains, once, or is held out."
        )
    return roles
