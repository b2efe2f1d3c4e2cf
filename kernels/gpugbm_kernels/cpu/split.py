"""The `SEARCH_NUMBERS` stage: sibling subtraction, and the search for numeric splits.

Both happen in one pass over the features, while each one's bins are in the cache.
"""

from typing import Any

import numpy as np

from gpugbm_kernels.cpu.intrinsics import advance, pointer
from gpugbm_kernels.intrinsics import float64_bits, float64_from_bits, inlined, int64
from gpugbm_kernels.layout import NONE, TreeBuffers
from gpugbm_kernels.portable_math import ROUNDER
from gpugbm_kernels.split.gain import (
    NodeStats,
    Split,
    Totals,
    can_split,
    gain_of_children,
    has_enough_rows,
    is_promising,
    no_split,
    raised_to,
    scan_bins,
    stats_of,
    unbounded_gain,
)
from gpugbm_kernels.split.search import (
    bins_of,
    counts_of,
    fill_zero_bin,
    has_entries,
    locate_child,
    may_use,
    missing_totals,
    store_candidate,
)

_WINDOW = 32  # bins that one vectorised bound can rule out
_FEW_BINS = 8  # so few are scanned sooner than a window is bounded
_MAX_EXACT_SUM = 1 << 50  # below this, sums and their differences are exact as floats


def make_scratch(features: np.ndarray) -> np.ndarray:
    """A thread's own memory for `_scan`: int64 [3, bin], with whole windows of bins."""
    most_bins = (features["n_bins"] * (features["categorical"] == 0)).max()
    return np.zeros((3, most_bins + _WINDOW), np.int64)


@inlined
def _small_float(value: int) -> float:
    """`float(value)` for magnitudes below 2 ** 51, in operations that every vector unit has."""
    return float64_from_bits(value + float64_bits(ROUNDER)) - ROUNDER


@inlined
def _bound_window(stats: NodeStats, gradients: Any, hessians: Any, extra: Totals) -> int:
    """The bits of a bound on the gains of a window's cuts, with the best cut in the low ones.

    Positive floats compare as their bits do, and only a maximum of integers is vectorised. The
    pointers are to the window's running sums, and `extra` is added to the left child.
    """
    top, least = 0, float(stats.min_hessian)
    for cut in range(_WINDOW):
        left = _small_float(gradients[cut] + extra[0]), _small_float(hessians[cut] + extra[1])
        right = float(stats.gradient) - left[0], float(stats.hessian) - left[1]
        numerator, denominator = unbounded_gain(left, right, stats.reg_lambda)
        bits = float64_bits(numerator / denominator) & -_WINDOW | cut
        top = max(top, bits & -int64((left[1] >= least) & (right[1] >= least)))
    return top


@inlined
def _complete_entries(
    stats: NodeStats, bins: np.ndarray, feature: np.record, to_beat: float
) -> bool:
    """Fill in the zero bin of a feature that has entries, and return whether a cut might be best.

    One side of any cut has only some of the other bins, so its sums lie in a rectangle: between
    those of their negative and of their positive values. The gain is convex, and so is highest in a
    corner. In a small node, that rules out most features of sparse data.
    """
    words, gradient, hessian, most_gradient, most_hessian = pointer(bins), 0, 0, 0, 0
    words[2 * feature.zero_bin] = words[2 * feature.zero_bin + 1] = 0
    for bin_ in range(int64(feature.size)):
        gradient, hessian = gradient + words[2 * bin_], hessian + words[2 * bin_ + 1]
        most_gradient += max(words[2 * bin_], 0)
        most_hessian += max(words[2 * bin_ + 1], 0)
    fill_zero_bin(stats, bins, feature, (gradient, hessian))
    most_hessian, found = min(most_hessian, stats.hessian - stats.min_hessian), False
    for corner in range(4 if most_hessian >= stats.min_hessian else 0):
        side_gradient = most_gradient if corner & 1 else gradient - most_gradient
        side_hessian = most_hessian if corner & 2 else stats.min_hessian
        found |= is_promising(stats, side_gradient, side_hessian, to_beat)
    return found


@inlined
def _scan(
    stats: NodeStats,
    bins: np.ndarray,
    counts: np.ndarray,
    feature: np.record,
    feature_id: int,
    best: Split,
    scratch: np.ndarray,
    is_exact: bool,
) -> Split:
    """Return the better of `best` and one feature's best cut.

    Most windows of bins have no cut as good as the best so far, or as the feature's most promising
    one, and are skipped. Their bounds need floats, and so sums that are exact as floats. `scratch`
    gets the sums of the gradients before each bin, those of the hessians, and the windows' bounds.
    """
    missing, monotone = missing_totals(stats, bins, counts, feature), feature.monotone
    gradients, hessians, bounds = pointer(scratch), pointer(scratch[1]), pointer(scratch[2])
    n_bins = size = int64(feature.n_bins)
    gradients[0], hessians[0], bounds[0], n_windows = 0, 0, float64_bits(np.inf), 1
    if is_exact and n_bins > _FEW_BINS:
        n_windows, size = (n_bins + _WINDOW - 1) // _WINDOW, _WINDOW
        words, gradient, hessian = pointer(bins), 0, 0
        for bin_ in range(n_bins):
            gradients[bin_], hessians[bin_] = gradient, hessian
            gradient += words[2 * bin_]
            hessian += words[2 * bin_ + 1]
        for bin_ in range(n_bins, n_windows * _WINDOW):
            hessians[bin_] = stats.hessian  # This leaves no right child.
        top, top_bin, extra = 0, 0, (0, 0, 0)
        for side in range(2 if missing[0] | missing[1] else 1):
            added = missing if side else (0, 0, 0)
            for window in range(n_windows):
                at = window * _WINDOW
                bound = _bound_window(stats, advance(gradients, at), advance(hessians, at), added)
                bounds[window] = max(bounds[window], bound) if side else bound
                if bound > top:
                    top, top_bin, extra = bound, at + (bound & _WINDOW - 1), added
        if top <= float64_bits(best.children_gain):
            return best
        if top_bin < n_bins and has_enough_rows(stats, counts, top_bin, extra[2]):
            gradient, hessian = gradients[top_bin] + extra[0], hessians[top_bin] + extra[1]
            best = raised_to(best, gain_of_children(stats, gradient, hessian, monotone))
    for window in range(n_windows):
        if bounds[window] > float64_bits(best.children_gain):
            start = window * size
            stop, before = min(start + size, n_bins), (gradients[start], hessians[start])
            best = scan_bins(
                stats, bins, counts, start, stop, before, missing, feature_id, monotone, best
            )
    return best


@inlined
def search_numbers(
    buffers: TreeBuffers, build: int, chunk: int, is_active: np.ndarray, scratch: np.ndarray
) -> None:
    """Complete and search one chunk of consecutive features, for both children of a build.

    For each active feature, the built child's bins are copied to its slot if it has one, and are
    subtracted from the parent's to give the sibling's. This covers categorical features too, which
    the next stage searches. Each child's best split goes to `buffers.candidates[child, chunk]`.
    """
    state, n_chunks, histograms = buffers.state[0], buffers.settings[0].n_chunks, buffers.histograms
    n_features = len(buffers.features)
    for child in range(2 * build, 2 * build + 2):
        node_id, slot = locate_child(buffers, child)
        if node_id == NONE:
            continue
        node = buffers.nodes[node_id]
        stats = stats_of(state, node)
        best = no_split(stats, state.min_gain)
        if can_split(stats):
            start, stop = n_features * chunk // n_chunks, n_features * (chunk + 1) // n_chunks
            for feature_id in range(start, stop):
                if not (is_active[feature_id] and buffers.is_held[feature_id]):
                    continue
                feature = buffers.features[feature_id]
                bins = histograms[slot][bins_of(feature)]
                sums = pointer(bins)
                if slot != build:
                    built = pointer(histograms[build][bins_of(feature)])
                    for word in range(2 * feature.size):
                        sums[word] -= built[word]
                elif node.slot != NONE:
                    kept = pointer(histograms[node.slot][bins_of(feature)])
                    for word in range(2 * feature.size):
                        kept[word] = sums[word]
                to_beat = best.children_gain
                if has_entries(feature) and not _complete_entries(stats, bins, feature, to_beat):
                    continue
                if not feature.categorical and may_use(buffers, node, feature_id):
                    counts = histograms[slot][counts_of(buffers, feature)]
                    is_exact = state.sum_bound < _MAX_EXACT_SUM
                    best = _scan(stats, bins, counts, feature, feature_id, best, scratch, is_exact)
        store_candidate(buffers.candidates[child, chunk], best)
