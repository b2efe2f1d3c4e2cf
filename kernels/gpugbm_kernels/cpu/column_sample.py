"""Finds the features that a tree needs under `colsample_bytree`, and the columns with them."""

from typing import NamedTuple

import numpy as np

from gpugbm_kernels.cpu.histogram import QUAD
from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.layout import (
    NONE,
    BinnedMatrix,
    TreeBuffers,
)
from gpugbm_kernels.sampling import is_in_tree


class ActiveFeatures(NamedTuple):
    """The features that the current tree needs histograms of: all, or its sample of them."""

    features: np.ndarray  # bool [feature]
    columns: np.ndarray  # int64 [group, column in group]: the columns to sum first, ascending
    n_columns: np.ndarray  # int64 [group]: how many to sum
    fine_columns: np.ndarray  # int64 [fine column]: those to sum, ascending, and then padding


def activate_all(bins: BinnedMatrix, buffers: TreeBuffers) -> ActiveFeatures:
    """Return an `ActiveFeatures` that has every feature."""
    n_groups, _, width = bins.by_row.shape
    features, columns = np.ones(len(buffers.features), bool), np.empty((n_groups, width), np.int64)
    fine_columns = np.empty(len(bins.fine_columns), np.int64)
    active = ActiveFeatures(features, columns, np.empty(n_groups, np.int64), fine_columns)
    _list_columns(buffers, active)
    return active


def activate_tree_sample(buffers: TreeBuffers, active: ActiveFeatures) -> None:
    """Set `active` to the sample of the tree that is about to be grown."""
    n_drawn, n_features = buffers.settings[0]["features_per_tree"], len(buffers.features)
    if n_drawn == n_features:
        return
    active.features[:] = draw_features(n_features, n_drawn, buffers.state[0]["seed"])
    if len(buffers.categorical):
        active.features[buffers.noise_features] = True
    _list_columns(buffers, active)


def draw_features(n_features: int, n_drawn: int, seed: int) -> np.ndarray:
    """Which features `colsample_bytree` keeps for the tree with this seed: bool [feature]."""
    drawn = np.ones(n_features, bool)
    if n_drawn < n_features:
        _mark_drawn(int(n_drawn), int(seed), drawn)
    return drawn


@kernel
def _mark_drawn(n_drawn: int, seed: int, drawn: np.ndarray) -> None:
    for feature in range(len(drawn)):
        drawn[feature] = is_in_tree(n_drawn, seed, feature, len(drawn))


def _list_columns(buffers: TreeBuffers, active: ActiveFeatures) -> None:
    """Fill in the columns of `active` from its features.

    Inactive columns fill a group's list up to a length at which a histogram's loop can stop. So
    the active columns 2, 5, 6 become 0, 2, 5, 6, while a list of four or five stays as it is.
    """
    byte_columns = buffers.features["byte_column"][active.features]
    is_active = np.zeros(active.columns.shape, bool)
    is_active.flat[byte_columns[byte_columns != NONE]] = True
    is_active[0, 0] = True  # `growth.total_root` reads this column
    counts = is_active.sum(axis=1, keepdims=True)
    n_fillers = np.where(counts % QUAD == 1, 0, -counts % QUAD)
    is_summed = is_active | (np.cumsum(~is_active, axis=1) <= n_fillers)
    active.columns[:] = np.argsort(~is_summed, kind="stable")
    active.n_columns[:] = is_summed.sum(axis=1)
    if len(active.fine_columns):
        listed = buffers.features["fine_column"][active.features]
        active.fine_columns[:] = len(active.fine_columns)
        active.fine_columns[: np.count_nonzero(listed != NONE)] = listed[listed != NONE]
