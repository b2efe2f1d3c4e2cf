"""Harrell's concordance index, extended to times that are censored on either side."""

import numpy as np


def concordance_index(bounds: np.ndarray, predicted: np.ndarray, weight: np.ndarray) -> float:
    """Of the pairs of rows whose order in time is known, the share that is predicted in that order.

    `bounds` is [row, 2]. A pair weighs the product of its rows' weights, and counts half if their
    predictions are equal. A censored time lies above its lower bound, so a row that was last seen
    at t comes after an event at t.
    """
    lower, upper = bounds.T
    # Each row has two marks in time. One row is known to come before another if the mark of its
    # upper bound precedes that of the other's lower bound.
    on_a_tie = np.concatenate([np.ones(len(upper)), np.where(lower < upper, 2, 0)])
    order = np.lexsort((on_a_tie, np.concatenate([upper, lower])))
    ranks = np.tile(np.unique(predicted, return_inverse=True)[1], 2)[order]
    weights, is_upper = np.tile(weight, 2)[order], order < len(upper)
    earlier, later = weights * is_upper, weights * ~is_upper

    known = _weigh_pairs(np.zeros_like(ranks), earlier, later)
    if not known:
        raise ValueError("No row's time is known to precede another's, so nothing can be scored.")
    concordant = _weigh_pairs(ranks, earlier, later) / 2
    # A pair counts at the highest bit in which its ranks differ, if the later one has a 1 there.
    for bit in range(int(ranks.max()).bit_length()):
        is_set = ranks >> bit & 1
        concordant += _weigh_pairs(ranks >> bit + 1, earlier * (1 - is_set), later * is_set)
    return concordant / known


def _weigh_pairs(groups: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> float:
    """The sum of `earlier[i] * later[j]` over all i < j that are in the same group."""
    order = np.argsort(groups, kind="stable")
    groups, before = groups[order], np.append(0.0, earlier[order][:-1].cumsum())
    return float((later[order] * (before - before[np.searchsorted(groups, groups)])).sum())
