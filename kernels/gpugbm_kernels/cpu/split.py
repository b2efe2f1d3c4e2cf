"""Sibling subtraction and the search for numeric splits, while a feature's bins are in cache."""

import numpy as np

from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.cpu.machine import pointer
from gpugbm_kernels.gains import Split, Terms, no_split, scan_bins, sum_bins, terms_of
from gpugbm_kernels.intrinsics import shared
from gpugbm_kernels.layout import NONE, Books
from gpugbm_kernels.search import bins_of, fill_zero_bin, find_child, may_use, missing_sums, offer


@subroutine
def _scan(terms: Terms, bins: np.ndarray, feature: np.record, index: int, best: Split) -> Split:
    missing = missing_sums(bins, feature)
    return scan_bins(terms, bins, 0, feature.n_bins, (0, 0), missing, index, feature.monotone, best)


@shared
def search_numbers(books: Books, build: int, chunk: int) -> None:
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
                    fill_zero_bin(terms, bins, feature, sum_bins(bins, 0, feature.size))
                if not feature.categorical and may_use(books, node, at):
                    best = _scan(terms, bins, feature, at, best)
        offer(books.candidates[child, chunk], best)
