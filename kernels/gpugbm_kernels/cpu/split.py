"""The `SEARCH_NUMBERS` stage: sibling subtraction, and the search for numeric splits.

Both happen in one pass over the features, while each one's bins are in the cache.
"""

from typing import Any

import numpy as np

from gpugbm_kernels.cpu.intrinsics import pointer
from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.intrinsics import float64_bits, float64_from_bits, inlined, int64
from gpugbm_kernels.layout import BYTE_BINS, NONE, TreeBuffers
from gpugbm_kernels.portable_math import ROUNDER
from gpugbm_kernels.split.gain import NodeStats, Split, might_beat, no_split, scan_bins, stats_of
from gpugbm_kernels.split.search import (
    bins_of,
    fill_zero_bin,
    locate_child,
    may_use,
    missing_sums,
    store_candidate,
)

_WINDOW = 32  # bins that one vectorised test can rule out
_MAX_EXACT_SUM = 1 << 50  # below this, sums and their differences are exact as floats


@inlined
def _small_float(value: int) -> float:
    """`float(value)` for magnitudes below 2 ** 51, in operations that every vector unit has."""
    return float64_from_bits(value + float64_bits(ROUNDER)) - ROUNDER


@inlined
def _any_promising(
    stats: NodeStats, sums: Any, start: int, extra: tuple[int, int], to_beat: float
) -> bool:
    """Whether any cut in the window at `start` might beat `to_beat`. The loop is vectorised.

    `sums` are the running sums of `_scan`, and `extra` is added to the left child.
    """
    found, least = False, float(stats.min_hessian)
    for bin_ in range(start, start + _WINDOW):
        left = _small_float(sums[bin_] + extra[0]), _small_float(sums[BYTE_BINS + bin_] + extra[1])
        right = float(stats.gradient) - left[0], float(stats.hessian) - left[1]
        is_allowed = (left[1] >= least) & (right[1] >= least)
        found |= is_allowed & might_beat(left, right, stats.reg_lambda, to_beat)
    return found


@inlined
def _sum_pairs(words: Any, n_bins: int) -> tuple[int, int]:
    """`gain.sum_bins` through a pointer, whose known stride lets the loop be vectorised."""
    gradient = hessian = 0
    for bin_ in range(n_bins):
        gradient, hessian = gradient + words[2 * bin_], hessian + words[2 * bin_ + 1]
    return gradient, hessian


@subroutine
def _scan(
    stats: NodeStats,
    bins: np.ndarray,
    feature: np.record,
    feature_id: int,
    best: Split,
    scratch: np.ndarray,
    is_exact: bool,
) -> Split:
    """Return the better of `best` and one feature's best cut.

    Most windows of bins have no cut as good as the best so far, and are skipped after a quick test.
    That test needs floats, so it is used only if the tree's sums are exact as floats. `scratch`
    holds the sums before each bin: `BYTE_BINS` gradients, and then the hessians.
    """
    missing, n_bins = missing_sums(bins, feature), int64(feature.n_bins)
    words, sums = pointer(bins), pointer(scratch)
    gradient = hessian = 0
    for bin_ in range(n_bins):
        sums[bin_], sums[BYTE_BINS + bin_] = gradient, hessian
        gradient += words[2 * bin_]
        hessian += words[2 * bin_ + 1]
    for start in range(0, n_bins, _WINDOW):
        # A last, short window also tests stale sums, which can only cause a needless scan.
        if (
            not is_exact
            or _any_promising(stats, sums, start, (0, 0), best.children_gain)
            or (
                missing != (0, 0)
                and _any_promising(stats, sums, start, missing, best.children_gain)
            )
        ):
            stop, before = min(start + _WINDOW, n_bins), (sums[start], sums[BYTE_BINS + start])
            best = scan_bins(
                stats, bins, start, stop, before, missing, feature_id, feature.monotone, best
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
        # A node too light for two children will never be split, so its histogram is not needed.
        if node.hessian // 2 >= state.min_hessian:
            start, stop = n_features * chunk // n_chunks, n_features * (chunk + 1) // n_chunks
            for feature_id in range(start, stop):
                if not is_active[feature_id]:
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
                if feature.byte_column == NONE:
                    fill_zero_bin(stats, bins, feature, _sum_pairs(sums, int64(feature.size)))
                if not feature.categorical and may_use(buffers, node, feature_id):
                    is_exact = state.sum_bound < _MAX_EXACT_SUM
                    best = _scan(stats, bins, feature, feature_id, best, scratch, is_exact)
        store_candidate(buffers.candidates[child, chunk], best)
