"""The stages of the split search on a GPU. `split.search` explains children and chunks.

The unit of work is a warp, whose lanes share one feature's bins. Warps never wait for each other.

A lane scans consecutive bins, but a warp reads global memory fastest if neighbouring lanes take
neighbouring words. So a feature's bins are first loaded that way into shared memory: *staged*.
"""

import numpy as np

from gpugbm_kernels.cuda import categorical
from gpugbm_kernels.cuda.jit import cuda, device_function, kernel
from gpugbm_kernels.cuda.warp import FULL_MASK, prefix_count, prefix_sum
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import int64
from gpugbm_kernels.layout import BYTE_BINS, N_BUCKETS, NONE, TreeBuffers
from gpugbm_kernels.split import row_counts, search
from gpugbm_kernels.split.gain import (
    NodeStats,
    Split,
    can_split,
    no_split,
    outranks,
    scan_bins,
    stats_of,
    sum_bins,
)
from gpugbm_kernels.warp import WARP_SIZE

# Thread blocks are small, as these kernels need many registers and have little work to spread.
WARPS_PER_BLOCK = 4
_STAGED_BINS = BYTE_BINS  # A feature with more is staged in pieces.
_AHEAD = 4  # words whose loads a lane has in flight, to hide their latency


@device_function
def _stage(words: Array, source: int, minus: int, target: int, n_words: int, staged: Array) -> None:
    """Stage `n_words` of `words` from `source` on, less those at `minus`, and store at `target`.

    `minus` and `target` may be NONE. Warp-wide.
    """
    loaded = cuda.local.array(_AHEAD, np.int64)
    first, side = int64(cuda.laneid), cuda.laneid & 1
    while first < n_words:  # Numba would make far more instructions of a `range` with a step.
        for k in range(_AHEAD):
            word = first + k * WARP_SIZE
            loaded[k] = words[np.uint64(source + word)] if word < n_words else 0
        for k in range(_AHEAD):
            word = first + k * WARP_SIZE
            loaded[k] -= words[np.uint64(minus + word)] if word < n_words and minus != NONE else 0
        for k in range(_AHEAD):
            word = first + k * WARP_SIZE
            if word < n_words:
                staged[np.uint64((first >> 1) + k * WARP_SIZE // 2), side] = loaded[k]
                if target != NONE:
                    words[np.uint64(target + word)] = loaded[k]
        first += _AHEAD * WARP_SIZE


@device_function
def _my_bins(n_bins: int) -> tuple[int, int]:
    """This lane's start and stop. An odd length spreads the lanes over the shared-memory banks."""
    length = (n_bins + WARP_SIZE - 1) >> 5 | 1
    start = min(cuda.laneid * length, n_bins)
    return start, min(start + length, n_bins)


@device_function
def _complete_bins(
    buffers: TreeBuffers,
    words: Array,
    stats: NodeStats,
    feature: np.record,
    build: int,
    slot: int,
    kept_slot: int,
    staged: Array,
) -> None:
    """Work out a child's bins for one feature, and store them in `kept_slot` unless it is NONE.

    The sibling's `slot` still holds the parent's sums, so the build's are subtracted. The bins pass
    through `staged`, and are left there if they fit. Warp-wide.
    """
    histograms, gradient, hessian = buffers.histograms, 0, 0
    n_bins, first = histograms.shape[1], feature.offset
    while first < feature.offset + feature.size:
        size = min(_STAGED_BINS, feature.offset + feature.size - first)
        minus = NONE if slot == build else 2 * (build * n_bins + first)
        target = NONE if kept_slot == NONE else 2 * (kept_slot * n_bins + first)
        cuda.syncwarp()
        _stage(words, 2 * (slot * n_bins + first), minus, target, 2 * size, staged)
        cuda.syncwarp()
        first += size
        if search.has_entries(feature):
            start, stop = _my_bins(size)
            more = sum_bins(staged, start, stop)
            gradient, hessian = gradient + more[0], hessian + more[1]
    if search.has_entries(feature):
        summed = prefix_sum(gradient)[1], prefix_sum(hessian)[1]
        if cuda.laneid == 0:
            search.fill_zero_bin(stats, histograms[slot][feature.offset :], feature, summed)
            if feature.size <= _STAGED_BINS:
                search.fill_zero_bin(stats, staged, feature, summed)
        cuda.syncwarp()


@device_function
def _scan(
    buffers: TreeBuffers,
    words: Array,
    stats: NodeStats,
    feature_id: int,
    slot: int,
    staged: Array,
    best: Split,
) -> Split:
    """The better of this lane's `best` and the cuts in its ranges of a feature's bins. Warp-wide.

    Bins that are too many to have stayed in `staged` are staged again, a piece at a time.
    """
    feature, histogram = buffers.features[feature_id], buffers.histograms[slot]
    counts = histogram[search.counts_of(buffers, feature)]
    is_staged = feature.size <= _STAGED_BINS
    if is_staged:
        missing = search.missing_totals(stats, staged, counts, feature)
    else:
        missing = search.missing_totals(stats, histogram[feature.offset :], counts, feature)
    first = gradient = hessian = 0
    while first < feature.n_bins:
        size = min(_STAGED_BINS, feature.n_bins - first)
        if not is_staged:
            source = 2 * (slot * len(histogram) + feature.offset + first)
            cuda.syncwarp()
            _stage(words, source, NONE, NONE, 2 * size, staged)
            cuda.syncwarp()
        start, stop = _my_bins(size)
        own = sum_bins(staged, start, stop)
        gradients, hessians = prefix_sum(own[0]), prefix_sum(own[1])
        before = gradient + gradients[0], hessian + hessians[0]
        found = scan_bins(
            stats,
            staged,
            counts[first:],
            start,
            stop,
            before,
            missing,
            feature_id,
            feature.monotone,
            best,
        )
        if found.children_gain > best.children_gain:
            gain, left_gradient, left_hessian, _, bin_, missing_left = found
            best = Split(gain, left_gradient, left_hessian, feature_id, first + bin_, missing_left)
        first, gradient, hessian = first + size, gradient + gradients[1], hessian + hessians[1]
    return best


@device_function
def _search_child(
    buffers: TreeBuffers, words: Array, is_needed: Array, child: int, chunk: int, staged: Array
) -> None:
    """Write one child's candidate for the features chunk, chunk + n_chunks and so on. Warp-wide."""
    node_id, slot = search.locate_child(buffers, child)
    if node_id == NONE:
        return
    state, node = buffers.state[0], buffers.nodes[node_id]
    stats = stats_of(state, node)
    best = no_split(stats, state.min_gain)
    settings = buffers.settings[0]
    # The built child's sums are kept in its slot, if any, before the next step overwrites them. The
    # sibling's are read again by a categorical search, if its children get histograms, or if they
    # are too many to stay staged.
    is_read_again = len(buffers.categorical) > 0 or node.depth + 1 < settings.max_depth
    if can_split(stats):
        for feature_id in range(chunk, len(buffers.features), settings.n_chunks):
            if not (is_needed[feature_id] and buffers.is_held[feature_id]):
                continue
            feature = buffers.features[feature_id]
            kept_slot = node.slot if is_read_again or feature.size > _STAGED_BINS else NONE
            _complete_bins(buffers, words, stats, feature, child >> 1, slot, kept_slot, staged)
            if not feature.categorical and search.may_use(buffers, node, feature_id):
                best = _scan(buffers, words, stats, feature_id, slot, staged, best)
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
def complete_counts(buffers: TreeBuffers, columns: Array, is_needed: Array) -> None:
    """One warp for each build and chunk."""
    build, chunk = divmod(cuda.grid(1) >> 5, buffers.settings[0].n_chunks)
    if build < buffers.state[0].n_builds:
        row_counts.complete_counts(buffers, columns, is_needed, build, chunk)


@kernel
def search_numbers(buffers: TreeBuffers, words: Array, is_needed: Array) -> None:
    """One warp for each build and chunk: completes both children's bins, and writes candidates.

    It completes the bins of categorical features too, which the next stage searches. `words` is
    `buffers.histograms` flattened, and `is_needed` is that of `ColumnSample`.
    """
    staged = cuda.shared.array((WARPS_PER_BLOCK, _STAGED_BINS, 2), np.int64)
    build, chunk = divmod(cuda.grid(1) >> 5, buffers.settings[0].n_chunks)
    if build < buffers.state[0].n_builds:
        for child in range(2 * build, 2 * build + 2):
            _search_child(buffers, words, is_needed, child, chunk, staged[cuda.threadIdx.x >> 5])


@kernel
def search_categories(buffers: TreeBuffers) -> None:
    """One warp for each child and categorical chunk, with its buckets in shared memory."""
    buckets = cuda.shared.array((WARPS_PER_BLOCK, 2, N_BUCKETS, 2), np.int64)
    n_chunks = buffers.candidates.shape[1] - buffers.settings[0].n_chunks
    child, chunk = divmod(cuda.grid(1) >> 5, n_chunks)
    if child < 2 * buffers.state[0].n_builds:
        categorical.search_categories(buffers, child, chunk, buckets[cuda.threadIdx.x >> 5])


@kernel
def pick_numeric_splits(buffers: TreeBuffers) -> None:
    """`pick_splits` for data without categories, which is spared compiling their search."""
    child = cuda.grid(1) >> 5
    if child < 2 * buffers.state[0].n_builds and cuda.laneid == 0:
        best, _ = search.best_candidate(buffers, child, buffers.candidates.shape[1])
        search.store_split(buffers, child, best)


@kernel
def pick_splits(buffers: TreeBuffers) -> None:
    """One warp for each child: writes its best split to its node."""
    child = cuda.grid(1) >> 5
    if child < 2 * buffers.state[0].n_builds:
        categorical.pick_split(buffers, child)


@kernel
def accept_proposals(buffers: TreeBuffers) -> None:
    """One thread for each child."""
    if cuda.grid(1) < 2 * buffers.state[0].n_builds:
        search.accept_proposal(buffers, cuda.grid(1))
