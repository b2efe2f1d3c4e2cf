"""Sibling subtraction and the search for splits."""

import numpy as np

from gpugbm_kernels import lanes, search
from gpugbm_kernels.cuda import warp
from gpugbm_kernels.cuda.jit import cuda, device_function, kernel
from gpugbm_kernels.cuda.shapes import ALL_LANES, WARP
from gpugbm_kernels.device import Array
from gpugbm_kernels.gains import Split, Terms, no_split, outranks, scan_bins, sum_bins, terms_of
from gpugbm_kernels.layout import N_BUCKETS, NONE, Books

# Few warps to a block, as these kernels need many registers and have little work to spread.
WARPS_PER_BLOCK = 4


@device_function
def _complete(books: Books, child: int, node: np.record, feature: np.record, bins: Array) -> None:
    """Subtract the sibling's bins from the parent's, or keep a copy of those that were built."""
    if child & 1:
        built = books.histograms[child >> 1][search.bins_of(feature)]
        for word in range(cuda.laneid, 2 * feature.size, WARP):
            bins[word >> 1, word & 1] -= built[word >> 1, word & 1]
    elif node.slot != NONE:
        kept = books.histograms[node.slot][search.bins_of(feature)]
        for word in range(cuda.laneid, 2 * feature.size, WARP):
            kept[word >> 1, word & 1] = bins[word >> 1, word & 1]
    cuda.syncwarp()


@device_function
def _scan(terms: Terms, bins: Array, feature: np.record, index: int, best: Split) -> Split:
    start, stop = lanes.stretch(cuda.laneid, feature.n_bins)
    gradient, hessian = sum_bins(bins, start, stop)
    before = warp.scan(gradient)[0], warp.scan(hessian)[0]
    missing = search.missing_sums(bins, feature)
    return scan_bins(terms, bins, start, stop, before, missing, index, feature.monotone, best)


@device_function
def _search_child(books: Books, child: int, chunk: int) -> None:
    index, place = search.find_child(books, child)
    if index == NONE:
        return
    state, node = books.state[0], books.nodes[index]
    terms = terms_of(state, node)
    best = no_split(terms, state.min_gain)
    if node.hessian // 2 >= state.min_hessian:
        for at in range(chunk, len(books.features), books.settings[0].n_chunks):
            feature = books.features[at]
            bins = books.histograms[place][search.bins_of(feature)]
            _complete(books, child, node, feature, bins)
            if feature.column == NONE:
                start, stop = lanes.stretch(cuda.laneid, feature.size)
                gradient, hessian = sum_bins(bins, start, stop)
                summed = warp.scan(gradient)[1], warp.scan(hessian)[1]
                if cuda.laneid == 0:
                    search.fill_zero_bin(terms, bins, feature, summed)
                cuda.syncwarp()
            if not feature.categorical and search.may_use(books, node, at):
                best = _scan(terms, bins, feature, at, best)
    winner = best
    for level in range(5):
        score = cuda.shfl_xor_sync(ALL_LANES, winner.score, 1 << level)
        feature_index = cuda.shfl_xor_sync(ALL_LANES, winner.feature, 1 << level)
        bin_ = cuda.shfl_xor_sync(ALL_LANES, winner.bin, 1 << level)
        if outranks(score, feature_index, bin_, winner):
            winner = Split(score, 0, 0, feature_index, bin_, 0)
    mine = best.feature == winner.feature and best.bin == winner.bin
    if warp.count(mine)[0] == 0 and mine:
        search.offer(books.candidates[child, chunk], best)


@kernel
def search_numbers(books: Books) -> None:
    """A warp takes a chunk of features for a build's two children; a lane, a stretch of bins."""
    build, chunk = divmod(cuda.grid(1) >> 5, books.settings[0].n_chunks)
    if build < books.state[0].n_builds:
        for child in range(2 * build, 2 * build + 2):
            _search_child(books, child, chunk)


@kernel
def search_categories(books: Books) -> None:
    """A warp takes a chunk of features for one child."""
    buckets = cuda.shared.array((WARPS_PER_BLOCK, N_BUCKETS, 2), np.int64)
    n_chunks = books.candidates.shape[1] - books.settings[0].n_chunks
    child, chunk = divmod(cuda.grid(1) >> 5, n_chunks)
    if child < 2 * books.state[0].n_builds:
        search.search_categories(books, child, chunk, buckets[cuda.threadIdx.x >> 5])


@kernel
def pick_splits(books: Books) -> None:
    child = cuda.grid(1) >> 5
    if child < 2 * books.state[0].n_builds:
        search.pick_split(books, child)
