"""Sibling subtraction and the search for numeric splits, while a feature's bins are in cache."""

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
    find_child,
    may_use,
    missing_sums,
    offer,
)

_STRETCH = 32  # bins that a vectorised test rules out at once
_EXACT = 1 << 50  # below this size, sums and their differences are exact as floats


@inlined
def _small_float(value: int) -> float:
    """`float` below 2 ** 51, in a form that every vector unit has."""
    return float64_from_bits(value + float64_bits(ROUNDER)) - ROUNDER


@inlined
def _any_promising(
    stats: NodeStats, sums: Any, start: int, more: tuple[int, int], score: float
) -> bool:
    found, least = False, float(stats.min_hessian)
    for bin_ in range(start, start + _STRETCH):
        left = _small_float(sums[bin_] + more[0]), _small_float(sums[BYTE_BINS + bin_] + more[1])
        right = float(stats.gradient) - left[0], float(stats.hessian) - left[1]
        is_allowed = (left[1] >= least) & (right[1] >= least)
        found |= is_allowed & might_beat(left, right, stats.reg_lambda, score)
    return found


@inlined
def _sum_pairs(words: Any, n_bins: int) -> tuple[int, int]:
    """`sum_bins` with a stride that is known, so that it is vectorised."""
    gradient = hessian = 0
    for bin_ in range(n_bins):
        gradient, hessian = gradient + words[2 * bin_], hessian + words[2 * bin_ + 1]
    return gradient, hessian


@subroutine
def _scan(
    stats: NodeStats,
    bins: np.ndarray,
    feature: np.record,
    index: int,
    best: Split,
    scratch: np.ndarray,
    is_small: bool,
) -> Split:
    """Most stretches of bins hold no cut as good as the best so far, and are never scanned."""
    missing, n_bins = missing_sums(bins, feature), int64(feature.n_bins)
    words, sums = pointer(bins), pointer(scratch)
    gradient = hessian = 0
    for bin_ in range(n_bins):
        sums[bin_], sums[BYTE_BINS + bin_] = gradient, hessian
        gradient += words[2 * bin_]
        hessian += words[2 * bin_ + 1]
    for start in range(0, n_bins, _STRETCH):
        # In a last, short stretch, stale sums can only cause a needless scan.
        if (
            not is_small
            or _any_promising(stats, sums, start, (0, 0), best.children_gain)
            or (
                missing != (0, 0)
                and _any_promising(stats, sums, start, missing, best.children_gain)
            )
        ):
            stop, before = min(start + _STRETCH, n_bins), (sums[start], sums[BYTE_BINS + start])
            best = scan_bins(
                stats, bins, start, stop, before, missing, index, feature.monotone, best
            )
    return best


@inlined
def search_numbers(
    buffers: TreeBuffers, build: int, chunk: int, is_needed: np.ndarray, scratch: np.ndarray
) -> None:
    state, n_chunks, histograms = buffers.state[0], buffers.settings[0].n_chunks, buffers.histograms
    n_features = len(buffers.features)
    for child in range(2 * build, 2 * build + 2):
        index, place = find_child(buffers, child)
        if index == NONE:
            continue
        node = buffers.nodes[index]
        stats = stats_of(state, node)
        best = no_split(stats, state.min_gain)
        if node.hessian // 2 >= state.min_hessian:
            for at in range(n_features * chunk // n_chunks, n_features * (chunk + 1) // n_chunks):
                if not is_needed[at]:
                    continue
                feature = buffers.features[at]
                bins = histograms[place][bins_of(feature)]
                sums = pointer(bins)
                if place != build:
                    built = pointer(histograms[build][bins_of(feature)])
                    for word in range(2 * feature.size):
                        sums[word] -= built[word]
                elif node.slot != NONE:
                    kept = pointer(histograms[node.slot][bins_of(feature)])
                    for word in range(2 * feature.size):
                        kept[word] = sums[word]
                if feature.column == NONE:
                    fill_zero_bin(stats, bins, feature, _sum_pairs(sums, int64(feature.size)))
                if not feature.categorical and may_use(buffers, node, at):
                    best = _scan(stats, bins, feature, at, best, scratch, state.sum_bound < _EXACT)
        offer(buffers.candidates[child, chunk], best)
