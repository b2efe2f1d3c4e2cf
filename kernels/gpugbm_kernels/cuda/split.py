"""The three stages of the split search on a GPU. `split.search` explains children and chunks.

The unit of work is a warp, whose lanes share one feature's bins. Warps never wait for each other.
"""

import numpy as np

from gpugbm_kernels import warp
from gpugbm_kernels.cuda.jit import cuda, device_function, kernel
from gpugbm_kernels.cuda.warp import FULL_MASK, prefix_count, prefix_sum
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
from gpugbm_kernels.warp import WARP_SIZE

# Thread blocks are small, as these kernels need many registers and have little work to spread.
WARPS_PER_BLOCK = 4


@device_function
def _subtract_or_keep(
    buffers: TreeBuffers, child: int, node: np.record, feature: np.record, bins: Array
) -> None:
    """Bring one feature's `bins` up to date for a child. Warp-wide.

    For the sibling, they still hold the parent's sums, so the built child's sums are subtracted.
    For the built child, they are copied to its slot, if any, before the next step overwrites them.
    """
    if child & 1:
        built = buffers.histograms[child >> 1][search.bins_of(feature)]
        for word in range(cuda.laneid, 2 * feature.size, WARP_SIZE):
            bins[word >> 1, word & 1] -= built[word >> 1, word & 1]
    elif node.slot != NONE:
        kept = buffers.histograms[node.slot][search.bins_of(feature)]
        for word in range(cuda.laneid, 2 * feature.size, WARP_SIZE):
            kept[word >> 1, word & 1] = bins[word >> 1, word & 1]
    cuda.syncwarp()


@device_function
def _scan(stats: NodeStats, bins: Array, feature: np.record, feature_id: int, best: Split) -> Split:
    """The better of this lane's `best` and the cuts in its range of the bins. Warp-wide."""
    start, stop = warp.lane_range(cuda.laneid, feature.n_bins)
    gradient, hessian = sum_bins(bins, start, stop)
    before = prefix_sum(gradient)[0], prefix_sum(hessian)[0]
    missing = search.missing_sums(bins, feature)
    return scan_bins(stats, bins, start, stop, before, missing, feature_id, feature.monotone, best)


@device_function
def _search_child(buffers: TreeBuffers, child: int, chunk: int) -> None:
    """Write one child's candidate for the features chunk, chunk + n_chunks and so on. Warp-wide."""
    node_id, slot = search.locate_child(buffers, child)
    if node_id == NONE:
        return
    state, node = buffers.state[0], buffers.nodes[node_id]
    stats = stats_of(state, node)
    best = no_split(stats, state.min_gain)
    # A node too light for two children will never be split, so its histogram is not needed.
    if node.hessian // 2 >= state.min_hessian:
        for feature_id in range(chunk, len(buffers.features), buffers.settings[0].n_chunks):
            feature = buffers.features[feature_id]
            bins = buffers.histograms[slot][search.bins_of(feature)]
            _subtract_or_keep(buffers, child, node, feature, bins)
            if feature.byte_column == NONE:
                start, stop = warp.lane_range(cuda.laneid, feature.size)
                gradient, hessian = sum_bins(bins, start, stop)
                summed = prefix_sum(gradient)[1], prefix_sum(hessian)[1]
                if cuda.laneid == 0:
                    search.fill_zero_bin(stats, bins, feature, summed)
                cuda.syncwarp()
            if not feature.categorical and search.may_use(buffers, node, feature_id):
                best = _scan(stats, bins, feature, feature_id, best)
    # Each lane has its own best. A butterfly exchange of only what `outranks` compares tells all
    # lanes the winner, and the first lane that holds it writes the whole split.
    winner = best
    for level in range(5):
        children_gain = cuda.shfl_xor_sync(FULL_MASK, winner.children_gain, 1 << level)
        other_feature = cuda.shfl_xor_sync(FULL_MASK, winner.feature, 1 << level)
        other_bin = cuda.shfl_xor_sync(FULL_MASK, winner.bin, 1 << level)
        if outranks(children_gain, other_feature, other_bin, winner):
            winner = Split(children_gain, 0, 0, other_feature, other_bin, 0)
    is_mine = best.feature == winner.feature and best.bin == winner.bin
    if prefix_count(is_mine)[0] == 0 and is_mine:
        search.store_candidate(buffers.candidates[child, chunk], best)


@kernel
def search_numbers(buffers: TreeBuffers) -> None:
    """One warp for each build and chunk: completes both children's bins, and writes candidates.

    It completes the bins of categorical features too, which the next stage searches.
    """
    build, chunk = divmod(cuda.grid(1) >> 5, buffers.settings[0].n_chunks)
    if build < buffers.state[0].n_builds:
        for child in range(2 * build, 2 * build + 2):
            _search_child(buffers, child, chunk)


@kernel
def search_categories(buffers: TreeBuffers) -> None:
    """One warp for each child and categorical chunk, with its buckets in shared memory."""
    buckets = cuda.shared.array((WARPS_PER_BLOCK, N_BUCKETS, 2), np.int64)
    n_chunks = buffers.candidates.shape[1] - buffers.settings[0].n_chunks
    child, chunk = divmod(cuda.grid(1) >> 5, n_chunks)
    if child < 2 * buffers.state[0].n_builds:
        search.search_categories(buffers, child, chunk, buckets[cuda.threadIdx.x >> 5])


@kernel
def pick_splits(buffers: TreeBuffers) -> None:
    """One warp for each child: writes its best split to its node."""
    child = cuda.grid(1) >> 5
    if child < 2 * buffers.state[0].n_builds:
        search.pick_split(buffers, child)
