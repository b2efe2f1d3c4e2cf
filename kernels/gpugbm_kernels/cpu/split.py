"""Sibling subtraction and the search for numeric splits, while a feature's bins are in cache."""

from typing import Any

import numpy as np

from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.cpu.machine import pointer
from gpugbm_kernels.formulas import ROUNDER
from gpugbm_kernels.gains import Split, Terms, might_beat, no_split, scan_bins, terms_of
from gpugbm_kernels.intrinsics import bits_of, float_from, int64, shared
from gpugbm_kernels.layout import BYTE_BINS, NONE, Books
from gpugbm_kernels.search import bins_of, fill_zero_bin, find_child, may_use, missing_sums, offer

_STRETCH = 32  # bins that a vectorised test rules out at once
_EXACT = 1 << 50  # below this size, sums and their differences are exact as floats


@shared
def _small_float(value: int) -> float:
    """`float` below 2 ** 51, in a form that every vector unit has."""
    return float_from(value + bits_of(ROUNDER)) - ROUNDER


@shared
def _any_promising(
    terms: Terms, sums: Any, start: int, more: tuple[int, int], score: float
) -> bool:
    found, least = False, float(terms.min_hessian)
    for bin_ in range(start, start + _STRETCH):
        left = _small_float(sums[bin_] + more[0]), _small_float(sums[BYTE_BINS + bin_] + more[1])
        right = float(terms.gradient) - left[0], float(terms.hessian) - left[1]
        is_allowed = (left[1] >= least) & (right[1] >= least)
        found |= is_allowed & might_beat(left, right, terms.reg_lambda, score)
    return found


@shared
def _sum_pairs(words: Any, n_bins: int) -> tuple[int, int]:
    """`sum_bins` with a stride that is known, so that it is vectorised."""
    gradient = hessian = 0
    for bin_ in range(n_bins):
        gradient, hessian = gradient + words[2 * bin_], hessian + words[2 * bin_ + 1]
    return gradient, hessian


@subroutine
def _scan(
    terms: Terms,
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
            or _any_promising(terms, sums, start, (0, 0), best.score)
            or (missing != (0, 0) and _any_promising(terms, sums, start, missing, best.score))
        ):
            stop, before = min(start + _STRETCH, n_bins), (sums[start], sums[BYTE_BINS + start])
            best = scan_bins(
                terms, bins, start, stop, before, missing, index, feature.monotone, best
            )
    return best


@shared
def search_numbers(
    books: Books, build: int, chunk: int, is_needed: np.ndarray, scratch: np.ndarray
) -> None:
    state, n_chunks, histograms = books.state[0], books.settings[0].n_chunks, books.histograms
    n_features = len(books.features)
    for child in range(2 * build, 2 * build + 2):
        index, place = find_child(books, child)
        if index == NONE:
            continue
        node = books.nodes[index]
        terms = terms_of(state, node)
        best = no_split(terms, state.min_gain)
        if node.hessian // 2 >= state.min_hessian:
            for at in range(n_features * chunk // n_chunks, n_features * (chunk + 1) // n_chunks):
                if not is_needed[at]:
                    continue
                feature = books.features[at]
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
                    fill_zero_bin(terms, bins, feature, _sum_pairs(sums, int64(feature.size)))
                if not feature.categorical and may_use(books, node, at):
                    best = _scan(terms, bins, feature, at, best, scratch, state.total_size < _EXACT)
        offer(books.candidates[child, chunk], best)
