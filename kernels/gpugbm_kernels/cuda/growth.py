"""Runs `growth` on the GPU, and lists the rows that the next kernel is to work on.

Each kernel here is a single warp, whose lanes take a node each.

Nodes differ greatly in size, so the kernels that read rows do not divide their work by node. They
number it from end to end and take equal shares, finding their place in `spans`: int64 [span, 2]. A
span has a node's first row, as an index into the flattened `RowBuffers.order`, and the amount of
work before it. One more span gives the total. For three nodes, and work counted in tiles of 32
rows:

    rows          70   0  40
    tiles          3   0   2
    WORK_BEFORE    0   3   3   5      so tile 4 is the second tile of the third node

Histograms count their work in rows, and partitioning counts it in tiles. Histograms read only
the first row slice. If the second has idle rows, the other kernels get two spans for each node.
"""

from gpugbm_kernels import growth, lockstep, warp
from gpugbm_kernels.cuda.jit import cuda, device_function, kernel
from gpugbm_kernels.cuda.warp import prefix_sum
from gpugbm_kernels.device import Array
from gpugbm_kernels.layout import NONE, RowBuffers, TreeBuffers
from gpugbm_kernels.partition import holds_rows, order_buffer_of

FIRST_ROW, WORK_BEFORE = range(2)  # `Span` in histogram.cu must match


@device_function
def locate_span(buffers: TreeBuffers, span: int) -> tuple[int, int]:
    """Which of the listed nodes a span of tiles belongs to, and which row slice."""
    return (span >> 1, span & 1) if buffers.settings[0].has_idle_rows else (span, 0)


@device_function
def count_spans(buffers: TreeBuffers, n_nodes: int) -> int:
    """How many spans of tiles this many nodes have."""
    return n_nodes << buffers.settings[0].has_idle_rows


@device_function
def _write_span(
    rows: RowBuffers,
    buffers: TreeBuffers,
    spans: Array,
    span: int,
    row_slice: int,
    node_id: int,
    unit: int,
    before: int,
) -> int:
    """Write one span for each lane, and return the work up to the end of all 32. Warp-wide.

    A node's work is its rows in whole `unit`s, and NONE has none. `before` is the earlier work.
    """
    first = size = 0
    if node_id != NONE:
        start, stop = rows.segments[row_slice, node_id, 0], rows.segments[row_slice, node_id, 1]
        first = order_buffer_of(buffers.nodes[node_id]) * rows.order.shape[1] + start
        size = (stop - start + unit - 1) // unit
    in_lower_lanes, total = prefix_sum(size)
    if span < len(spans):
        spans[span, FIRST_ROW], spans[span, WORK_BEFORE] = first, before + in_lower_lanes
    return before + total


@kernel
def start_tree(rows: RowBuffers, buffers: TreeBuffers) -> None:
    """Create the root. If rows can be idle, its segments start empty, for `separate_idle_rows`."""
    n_rows, segments = rows.scores.shape[1], rows.segments
    growth.start_tree(buffers, segments[:1], n_rows)
    if cuda.laneid == 0 and buffers.settings[0].has_idle_rows:
        segments[0, 0, 1] = 0
        segments[1, 0, 0] = segments[1, 0, 1] = n_rows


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
    growth.choose_nodes(buffers, width)
    n_splits, before = buffers.state[0].n_splits, 0
    for split in warp.strided(n_splits):
        growth.create_children(buffers, split)
    for span in lockstep.items(count_spans(buffers, n_splits) + 1):
        (split, row_slice), to_partition = locate_span(buffers, span), NONE
        if split < n_splits:
            node_id, segments = buffers.splits[split], rows.segments[row_slice]
            left = buffers.nodes[node_id].left
            segments[left, 0] = segments[left, 1] = segments[node_id, 0]
            segments[left + 1, 0] = segments[left + 1, 1] = segments[node_id, 1]
            to_partition = NONE if buffers.nodes[node_id].first_build == NONE else node_id
        before = _write_span(rows, buffers, spans, span, row_slice, to_partition, tile_size, before)


@kernel
def plan_builds(rows: RowBuffers, buffers: TreeBuffers, spans: Array) -> None:
    """Fill in this step's builds, and write their spans for `BUILD_HISTOGRAMS`."""
    state, before = buffers.state[0], 0
    for split in warp.strided(state.n_splits):
        growth.plan_builds(buffers, rows.segments[:1], split)
    cuda.syncwarp()
    for span in lockstep.items(state.n_builds + 1):
        node_id = buffers.builds[span].node if span < state.n_builds else NONE
        before = _write_span(rows, buffers, spans, span, 0, node_id, 1, before)


@kernel
def plan_leaves(rows: RowBuffers, buffers: TreeBuffers, spans: Array, tile_size: int) -> None:
    """Write the spans of all nodes, for `REACH_LEAVES`. Only nodes that hold rows have work."""
    n_nodes, before = buffers.state[0].n_nodes, 0
    for span in lockstep.items(count_spans(buffers, n_nodes) + 1):
        node_id, row_slice = locate_span(buffers, span)
        holder = node_id if node_id < n_nodes and holds_rows(buffers.nodes, node_id) else NONE
        before = _write_span(rows, buffers, spans, span, row_slice, holder, tile_size, before)
