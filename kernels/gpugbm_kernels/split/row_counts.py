"""The `COMPLETE_COUNTS` stage, which gives the search the exact numbers of rows in each bin.

For `min_samples_leaf`, a histogram has a second half with the same bins. It is built by the same
kernels as the first, from `RowBuffers.unit_pairs`, so where the first has a bin's hessian it has
the bin's rows. The word of the gradient is free, and this stage writes the running total there:

    ROWS_BELOW   0  4  4  9       so the cut below the last bin sends 9 rows left
    ROWS_IN      4  0  5  2

A fit without row counts builds no second half, and never compiles this stage.
"""

import numpy as np

from gpugbm_kernels import lockstep, warp
from gpugbm_kernels.device import Array
from gpugbm_kernels.growth import total_histogram
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import NONE, ROWS_BELOW, ROWS_IN, TreeBuffers
from gpugbm_kernels.split.search import counts_of, has_entries, locate_child


@inlined
def count_rows_below(counts: Array, n_bins: int) -> None:
    """Write `ROWS_BELOW` for the first `n_bins`. Warp-wide."""
    n_before = 0
    for bin_ in lockstep.items(n_bins):
        in_lower_lanes, n_now = lockstep.add(
            counts[np.uint64(bin_), ROWS_IN] if bin_ < n_bins else 0
        )
        if bin_ < n_bins:
            counts[np.uint64(bin_), ROWS_BELOW] = n_before + in_lower_lanes
        n_before += n_now
    warp.sync()


@inlined
def _fill_zero_bin(counts: Array, feature: np.record, n_rows: int) -> None:
    """As `search.fill_zero_bin`. Warp-wide."""
    n_listed = 0
    for bin_ in warp.strided(len(counts)):
        n_listed += counts[np.uint64(bin_), ROWS_IN]
    n_listed = lockstep.add(n_listed)[1]
    warp.sync()
    if warp.is_leader():
        counts[feature.zero_bin, ROWS_IN] += n_rows - n_listed
    warp.sync()


@inlined
def complete_counts(
    buffers: TreeBuffers, columns: Array, is_needed: Array, build: int, chunk: int
) -> None:
    """Complete one chunk of consecutive features, for both children of a build. Warp-wide.

    As with the first half, the built child's counts are copied to its slot if it has one, and are
    subtracted from the parent's to give the sibling's.
    """
    settings, n_features = buffers.settings[0], len(buffers.features)
    histograms = buffers.histograms
    n_built = total_histogram(histograms[build][settings.n_bins :], columns, ROWS_IN)
    for child in range(2 * build, 2 * build + 2):
        node_id, slot = locate_child(buffers, child)
        if node_id == NONE:
            continue
        node = buffers.nodes[node_id]
        n_rows = n_built if slot == build else buffers.nodes[node.parent].n_rows - n_built
        if chunk == 0 and warp.is_leader():
            node.n_rows = n_rows
        if n_rows // 2 < settings.min_rows:
            continue
        start = n_features * chunk // settings.n_chunks
        for feature_id in range(start, n_features * (chunk + 1) // settings.n_chunks):
            if not (is_needed[feature_id] and buffers.is_held[feature_id]):
                continue
            feature = buffers.features[feature_id]
            own = counts_of(buffers, feature)
            counts, built = histograms[slot][own], histograms[build][own]
            if slot != build:
                for bin_ in warp.strided(len(counts)):
                    counts[np.uint64(bin_), ROWS_IN] -= built[np.uint64(bin_), ROWS_IN]
            elif node.slot != NONE:
                kept = histograms[node.slot][own]
                for bin_ in warp.strided(len(counts)):
                    kept[np.uint64(bin_), ROWS_IN] = built[np.uint64(bin_), ROWS_IN]
            if has_entries(feature):
                _fill_zero_bin(counts, feature, n_rows)
            if not feature.categorical:
                count_rows_below(counts, int64(feature.n_bins))
