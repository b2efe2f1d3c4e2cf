"""Sibling subtraction and the search for splits."""

import numpy as np

from gpugbm_kernels import warp
from gpugbm_kernels.cuda.jit import cuda, device_function, kernel
from gpugbm_kernels.cuda.launch_shapes import ALL_LANES, WARP
from gpugbm_kernels.cuda.warp import prefix_count, prefix_sum
from gpugbm_kernels.device import Array
from gpugbm_kernels.layout import N_BUCKETS, NONE, TreeBuffers
from gpugbm_kernels.split import search
from gpugbm_kernels.split.gain import (
    NodeStats,
    Split,
    no_split,
    outranks,
    scan_bins,
    stats_of,
    sum_bins,
)

# Few warps to a block, as these kernels need many registers and have little work to spread.
WARPS_PER_BLOCK = 4


@device_function
def _complete(
    buffers: TreeBuffers, child: int, node: np.record, feature: np.record, bins: Array
) -> None:
    """Subtract the sibling's bins from the parent's, or keep a copy of those that were built."""
    if child & 1:
        built = buffers.histograms[child >> 1][search.bins_of(feature)]
        for word in range(cuda.laneid, 2 * feature.size, WARP):
            bins[word >> 1, word & 1] -= built[word >> 1, word & 1]
    elif node.slot != NONE:
        kept = buffers.histograms[node.slot][search.bins_of(feature)]
        for word in range(cuda.laneid, 2 * feature.size, WARP):
            kept[word >> 1, word & 1] = bins[word >> 1, word & 1]
    cuda.syncwarp()


@device_function
def _scan(stats: NodeStats, bins: Array, feature: np.record, index: int, best: Split) -> Split:
    start, stop = warp.stretch(cuda.laneid, feature.n_bins)
    gradient, hessian = sum_bins(bins, start, stop)
    before = prefix_sum(gradient)[0], prefix_sum(hessian)[0]
    missing = search.missing_sums(bins, feature)
    return scan_bins(stats, bins, start, stop, before, missing, index, feature.monotone, best)


@device_function
def _search_child(buffers: TreeBuffers, child: int, chunk: int) -> None:
    index, place = search.find_child(buffers, child)
    if index == NONE:
        return
    state, node = buffers.state[0], buffers.nodes[index]
    stats = stats_of(state, node)
    best = no_split(stats, state.min_gain)
    if node.hessian // 2 >= state.min_hessian:
        for at in range(chunk, len(buffers.features), buffers.settings[0].n_chunks):
            feature = buffers.features[at]
            bins = buffers.histograms[place][search.bins_of(feature)]
            _complete(buffers, child, node, feature, bins)
            if feature.column == NONE:
                start, stop = warp.stretch(cuda.laneid, feature.size)
                gradient, hessian = sum_bins(bins, start, stop)
                summed = prefix_sum(gradient)[1], prefix_sum(hessian)[1]
                if cuda.laneid == 0:
                    search.fill_zero_bin(stats, bins, feature, summed)
                cuda.syncwarp()
            if not feature.categorical and search.may_use(buffers, node, at):
                best = _scan(stats, bins, feature, at, best)
    winner = best
    for level in range(5):
        score = cuda.shfl_xor_sync(ALL_LANES, winner.children_gain, 1 << level)
        feature_index = cuda.shfl_xor_sync(ALL_LANES, winner.feature, 1 << level)
        bin_ = cuda.shfl_xor_sync(ALL_LANES, winner.bin, 1 << level)
        if outranks(score, feature_index, bin_, winner):
            winner = Split(score, 0, 0, feature_index, bin_, 0)
    mine = best.feature == winner.feature and best.bin == winner.bin
    if prefix_count(mine)[0] == 0 and mine:
        search.offer(buffers.candidates[child, chunk], best)


@kernel
def search_numbers(buffers: TreeBuffers) -> None:
    """A warp takes a chunk of features for a build's two children; a lane, a stretch of bins."""
    build, chunk = divmod(cuda.grid(1) >> 5, buffers.settings[0].n_chunks)
    if build < buffers.state[0].n_builds:
        for child in range(2 * build, 2 * build + 2):
            _search_child(buffers, child, chunk)


@kernel
def search_categories(buffers: TreeBuffers) -> None:
    """A warp takes a chunk of features for one child."""
    buckets = cuda.shared.array((WARPS_PER_BLOCK, N_BUCKETS, 2), np.int64)
    n_chunks = buffers.candidates.shape[1] - buffers.settings[0].n_chunks
    child, chunk = divmod(cuda.grid(1) >> 5, n_chunks)
    if child < 2 * buffers.state[0].n_builds:
        search.search_categories(buffers, child, chunk, buckets[cuda.threadIdx.x >> 5])


@kernel
def pick_splits(buffers: TreeBuffers) -> None:
    child = cuda.grid(1) >> 5
    if child < 2 * buffers.state[0].n_builds:
        search.pick_split(buffers, child)
