"""Runs `growth` on the GPU, and lists the rows that the next kernel is to work on.

Each kernel here is a single warp, or a single thread. Lane 0 does what is serial, and then the
lanes take a node each.

Nodes differ greatly in size, so the kernels that read rows do not divide their work by node. They
number it from end to end and take equal shares, finding their place in `spans`: int64 [span, 2]. A
span has a node's first row, as an index into the flattened `RowBuffers.order`, and the amount of
work before it. One more span gives the total. For three nodes, and work counted in tiles of 32
rows:

    rows          70   0  40
    tiles          3   0   2
    WORK_BEFORE    0   3   3   5      so tile 4 is the second tile of the third node

Histograms count their work in rows, and partitioning counts it in tiles.
"""

from gpugbm_kernels import growth
from gpugbm_kernels.cuda.jit import cuda, device_function, kernel
from gpugbm_kernels.cuda.warp import prefix_sum
from gpugbm_kernels.device import Array
from gpugbm_kernels.layout import NONE, RowBuffers, TreeBuffers
from gpugbm_kernels.partition import holds_rows, order_buffer_of
from gpugbm_kernels.warp import WARP_SIZE

FIRST_ROW, WORK_BEFORE = range(2)  # `Span` in histogram.cu must match


@device_function
def _write_span(
    rows: RowBuffers,
    buffers: TreeBuffers,
    spans: Array,
    span: int,
    node_id: int,
    unit: int,
    before: int,
) -> int:
    """Write one span for each lane, and return the work up to the end of all 32. Warp-wide.

    A node's work is its rows in whole `unit`s, and NONE has none. `before` is the earlier work.
    """
    first = size = 0
    if node_id != NONE:
        buffer_start = order_buffer_of(buffers.nodes[node_id]) * rows.order.shape[1]
        first = buffer_start + rows.segments[0, node_id, 0]
        size = (growth.count_rows(rows.segments, node_id) + unit - 1) // unit
    in_lower_lanes, total = prefix_sum(size)
    if span < len(spans):
        spans[span, FIRST_ROW], spans[span, WORK_BEFORE] = first, before + in_lower_lanes
    return before + total


@device_function
def _write_build_spans(rows: RowBuffers, buffers: TreeBuffers, spans: Array, width: int) -> None:
    """Write a span for each of `width` builds, and the total. Unused builds get no rows."""
    cuda.syncwarp()
    before = 0
    for base in range(0, width + 1, WARP_SIZE):
        span = base + cuda.laneid
        node_id = buffers.builds[span].node if span < buffers.state[0].n_builds else NONE
        before = _write_span(rows, buffers, spans, span, node_id, 1, before)


@kernel
def start_tree(rows: RowBuffers, buffers: TreeBuffers, spans: Array) -> None:
    """Create the root, and write its span for `BUILD_HISTOGRAMS`."""
    if cuda.laneid == 0:
        growth.start_tree(buffers, rows.segments, rows.scores.shape[1])
    _write_build_spans(rows, buffers, spans, 1)


@kernel
def total_root(buffers: TreeBuffers, columns: Array) -> None:
    growth.total_root(buffers, columns)


@kernel
def choose_nodes(
    rows: RowBuffers, buffers: TreeBuffers, spans: Array, width: int, tile_size: int
) -> None:
    """Choose this step's splits, create their children, and write their spans for `PARTITION`.

    The children's segments start empty, at the two ends of the parent's, and grow towards each
    other as rows are partitioned.
    """
    if cuda.laneid == 0:
        growth.choose_nodes(buffers, width)
    cuda.syncwarp()
    n_splits, segments, before = buffers.state[0].n_splits, rows.segments[0], 0
    for base in range(0, n_splits + 1, WARP_SIZE):
        split, to_partition = base + cuda.laneid, NONE
        if split < n_splits:
            growth.create_children(buffers, split)
            node_id = buffers.splits[split]
            left = buffers.nodes[node_id].left
            segments[left, 0] = segments[left, 1] = segments[node_id, 0]
            segments[left + 1, 0] = segments[left + 1, 1] = segments[node_id, 1]
            to_partition = NONE if buffers.nodes[node_id].first_build == NONE else node_id
        before = _write_span(rows, buffers, spans, split, to_partition, tile_size, before)


@kernel
def plan_builds(rows: RowBuffers, buffers: TreeBuffers, spans: Array, width: int) -> None:
    """Fill in this step's builds, and write their spans for `BUILD_HISTOGRAMS`."""
    for split in range(cuda.laneid, buffers.state[0].n_splits, WARP_SIZE):
        growth.plan_builds(buffers, rows.segments, split)
    _write_build_spans(rows, buffers, spans, width)


@kernel
def plan_leaves(rows: RowBuffers, buffers: TreeBuffers, spans: Array, tile_size: int) -> None:
    """Write a span for each node, for `REACH_LEAVES`. Only nodes that hold rows have work."""
    n_nodes, before = buffers.state[0].n_nodes, 0
    for base in range(0, n_nodes + 1, WARP_SIZE):
        span = base + cuda.laneid
        node_id = span if span < n_nodes and holds_rows(buffers.nodes, span) else NONE
        before = _write_span(rows, buffers, spans, span, node_id, tile_size, before)
