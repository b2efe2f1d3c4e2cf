"""The features that a tree needs histograms of: fewer than all, if it draws a sample of them."""

from typing import NamedTuple

import numpy as np

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.layout import NONE, Bins, Books
from gpugbm_kernels.sampling import is_in_tree

QUAD = 4  # the histogram loop can stop after the first or the last of so many columns


class Needed(NamedTuple):
    features: np.ndarray  # bool [feature]
    columns: np.ndarray  # int64 [group, column in group]: those to sum come first, ascending
    n_columns: np.ndarray  # int64 [group]: how many they are


def need_all(bins: Bins, books: Books) -> Needed:
    n_groups, _, width = bins.by_row.shape
    features, columns = np.ones(len(books.features), bool), np.empty((n_groups, width), np.int64)
    needed = Needed(features, columns, np.empty(n_groups, np.int64))
    _list_columns(books, needed)
    return needed


def follow_sample(books: Books, needed: Needed) -> None:
    """Narrow what is needed to the sample of the tree that begins."""
    if books.settings[0]["n_in_tree"] == len(books.features):
        return
    _mark_drawn(books.settings, books.state, needed.features)
    if len(books.categorical):
        needed.features[books.gauges] = True
    _list_columns(books, needed)
    # Ranks also sum the bins that nobody writes, and stale ones would outgrow 32 bits on the wire.
    books.histograms[: len(books.builds)] = 0


@kernel
def _mark_drawn(settings: np.ndarray, states: np.ndarray, drawn: np.ndarray) -> None:
    for feature in range(len(drawn)):
        drawn[feature] = is_in_tree(settings[0], states[0].seed, feature, len(drawn))


def _list_columns(books: Books, needed: Needed) -> None:
    holders = books.features["column"][needed.features]
    is_needed = np.zeros(needed.columns.shape, bool)
    is_needed.flat[holders[holders != NONE]] = True
    is_needed[0, 0] = True  # for the root's totals
    counts = is_needed.sum(axis=1, keepdims=True)
    n_fillers = np.where(counts % QUAD == 1, 0, -counts % QUAD)
    is_summed = is_needed | (np.cumsum(~is_needed, axis=1) <= n_fillers)
    needed.columns[:] = np.argsort(~is_summed, kind="stable")
    needed.n_columns[:] = is_summed.sum(axis=1)
