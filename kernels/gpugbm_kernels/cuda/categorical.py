"""The search for categorical splits on a GPU. `split/categorical.py` has the method and formulas.

A warp shares one feature's bins. All functions here are warp-wide, and every lane gets the result.
"""

from gpugbm_kernels import warp
from gpugbm_kernels.cuda.jit import cuda, device_function
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import int64
from gpugbm_kernels.layout import N_BUCKETS, NONE, ROWS_IN, TreeBuffers
from gpugbm_kernels.split import categorical, search
from gpugbm_kernels.split.categorical import CategoryOrder, Sums, Zoom, effect_of, pair_of
from gpugbm_kernels.split.gain import NodeStats, Split, can_split, no_split, scan_bins, stats_of
from gpugbm_kernels.split.row_counts import count_rows_below


@device_function
def _totals(sums: Sums) -> Sums:
    return warp.reduce_sum(sums[0]), warp.reduce_sum(sums[1]), warp.reduce_sum(sums[2])


@device_function
def _compare_bins(bins: Array, n_bins: int, mean: float) -> Sums:
    """The sums of `categorical.add_bin` over a numeric feature's bins."""
    start, stop = warp.lane_range(cuda.laneid, n_bins)
    sums, last = (0.0, 0.0, 0.0), (0.0, 0.0)
    for bin_ in range(start, stop):
        gradient, hessian = pair_of(bins, bin_)
        if hessian <= 0.0:
            continue
        earlier = start - 1
        # The first pair may begin in another lane's range.
        while last[1] == 0.0 and earlier >= 0:
            other = pair_of(bins, earlier)
            if other[1] > 0.0:
                last = other[0] / other[1], other[1]
            earlier -= 1
        this = gradient / hessian, hessian
        sums, last = categorical.add_bin(sums, this, last, mean), this
    return _totals(sums)


@device_function
def _estimate_noise(buffers: TreeBuffers, stats: NodeStats, slot: int) -> float:
    histogram, mean, sums = buffers.histograms[slot], categorical.mean_of(stats), (0.0, 0.0, 0.0)
    for index in buffers.noise_features:
        feature = buffers.features[index]
        bins = histogram[feature.offset :]
        sums = categorical.added(sums, _compare_bins(bins, int64(feature.n_bins), mean))
    return categorical.noise_from(buffers, stats, sums)


@device_function
def _order_categories(stats: NodeStats, bins: Array, noise: float) -> CategoryOrder:
    """Choose a feature's prior, and find its centre and the range of its effects."""
    start, stop = warp.lane_range(cuda.laneid, len(bins))
    centre, sums = categorical.mean_of(stats), (0.0, 0.0, 0.0)
    for category in range(start, stop):
        sums = categorical.add_to_spread(sums, pair_of(bins, category), centre)
    sums = _totals(sums)
    if not categorical.is_spread_enough(sums, noise):
        return CategoryOrder(centre, 0.0, 0.0, 0.0)
    prior = categorical.choose_prior(stats, sums, noise)
    if prior > 0.0:
        sums = 0.0, 0.0, 0.0
        for category in range(start, stop):
            sums = categorical.add_to_centre(sums, pair_of(bins, category), prior)
        centre = categorical.centre_from(_totals(sums))
    lowest = highest = 0.0
    for category in warp.strided(len(bins)):
        effect = effect_of(pair_of(bins, category), centre, prior)
        lowest, highest = min(lowest, effect), max(highest, effect)
    lowest, highest = -warp.reduce_max(-lowest), warp.reduce_max(highest)
    return categorical.order_from(centre, prior, lowest, highest)


@device_function
def _fill_buckets(
    stats: NodeStats, order: CategoryOrder, bins: Array, counts: Array, zoom: Zoom, buckets: Array
) -> None:
    """Overwrite `buckets` with the sums of the categories' shrunk gradients, hessians and rows."""
    cuda.syncwarp()
    for bucket in warp.strided(N_BUCKETS):
        buckets[0, bucket, 0] = buckets[0, bucket, 1] = buckets[1, bucket, ROWS_IN] = 0
    cuda.syncwarp()
    for category in warp.strided(len(bins)):
        gradient, hessian = bins[category, 0], bins[category, 1]
        n_rows = counts[category, ROWS_IN] if stats.min_rows else 0
        if gradient | hessian | n_rows:
            effect = effect_of(pair_of(bins, category), order.centre, order.prior)
            bucket = categorical.bucket_of(order, effect, zoom)
            shrunk = categorical.shrunk_gradient(order, gradient, hessian, effect)
            cuda.atomic.add(buckets, (0, bucket, 0), shrunk)
            cuda.atomic.add(buckets, (0, bucket, 1), hessian)
            if n_rows:
                cuda.atomic.add(buckets, (1, bucket, ROWS_IN), n_rows)
    cuda.syncwarp()


@device_function
def _scan_categories(
    stats: NodeStats,
    bins: Array,
    counts: Array,
    noise: float,
    feature: int,
    buckets: Array,
    best: Split,
) -> Split:
    """The better of `best` and this feature's best set of categories, with its shrunk sums."""
    order = _order_categories(stats, bins, noise)
    if order.buckets_per_unit == 0.0:
        return best
    sums, bucket_counts, zoom = buckets[0], buckets[1], categorical.WHOLE_RANGE
    while True:
        _fill_buckets(stats, order, bins, counts, zoom, buckets)
        closer = categorical.zoom_in(stats, sums, bucket_counts, zoom)
        if closer[1] == zoom[1]:
            break
        zoom = closer
    if stats.min_rows:
        count_rows_below(bucket_counts, N_BUCKETS)
    best = scan_bins(stats, sums, bucket_counts, 0, N_BUCKETS, (0, 0), (0, 0, 0), feature, 0, best)
    return categorical.split_at(best, best.bin, zoom) if best.feature == feature else best


@device_function
def search_categories(buffers: TreeBuffers, child: int, chunk: int, buckets: Array) -> None:
    """Write the candidate of one child for one categorical chunk.

    `buckets` is scratch that the lanes share: int64 [2, N_BUCKETS, 2], for sums and row counts.
    """
    node_id, slot = search.locate_child(buffers, child)
    if node_id == NONE:
        return
    state, node, n_chunks = buffers.state[0], buffers.nodes[node_id], buffers.settings[0].n_chunks
    stats = stats_of(state, node)
    best = no_split(stats, state.min_gain)
    if can_split(stats):
        noise = _estimate_noise(buffers, stats, slot)
        for i in range(chunk, len(buffers.categorical), buffers.candidates.shape[1] - n_chunks):
            feature = int64(buffers.categorical[i])
            if search.may_use(buffers, node, feature):
                record, histogram = buffers.features[feature], buffers.histograms[slot]
                bins = histogram[search.bins_of(record)]
                counts = histogram[search.counts_of(buffers, record)]
                best = _scan_categories(stats, bins, counts, noise, feature, buckets, best)
    if cuda.laneid == 0:
        search.store_candidate(buffers.candidates[child, n_chunks + chunk], best)


@device_function
def pick_split(buffers: TreeBuffers, child: int) -> None:
    """Store the best of a child's candidates.

    If it is categorical, its order is worked out again, which spares keeping every candidate's.
    """
    best, chunk = search.best_candidate(buffers, child, buffers.candidates.shape[1])
    if chunk >= buffers.settings[0].n_chunks:
        node_id, slot = search.locate_child(buffers, child)
        stats = stats_of(buffers.state[0], buffers.nodes[node_id])
        bins = buffers.histograms[slot][search.bins_of(buffers.features[best.feature])]
        order = _order_categories(stats, bins, _estimate_noise(buffers, stats, slot))
        best = search.choose_categories(buffers, child, order, best)
    if cuda.laneid == 0:
        search.store_split(buffers, child, best)
