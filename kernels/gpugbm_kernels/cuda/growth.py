"""The tree's bookkeeping, in kernels of one warp that also lay out the next kernel's rows.

`spans` has a line for each node that the next kernel works on: where its rows start in the
flattened `RowBuffers.order`, and how much work comes before it. One more line gives the total.
"""

from gpugbm_kernels import growth
from gpugbm_kernels.cuda.jit import cuda, device_function, kernel
from gpugbm_kernels.cuda.launch_shapes import WARP
from gpugbm_kernels.cuda.warp import prefix_sum
from gpugbm_kernels.device import Array
from gpugbm_kernels.layout import NONE, RowBuffers, TreeBuffers
from gpugbm_kernels.partition import holds_rows, order_buffer_of

FIRST, BEFORE = range(2)


@device_function
def _lay_out(
    rows: RowBuffers,
    buffers: TreeBuffers,
    spans: Array,
    line: int,
    index: int,
    unit: int,
    before: int,
) -> int:
    """Each lane fills in a line for a node, or NONE, whose work is its rows in whole units."""
    first = size = 0
    if index != NONE:
        first = (
            order_buffer_of(buffers.nodes[index]) * rows.order.shape[1] + rows.segments[0, index, 0]
        )
        size = (growth.count_rows(rows.segments, index) + unit - 1) // unit
    lower, total = prefix_sum(size)
    if line < len(spans):
        spans[line, FIRST], spans[line, BEFORE] = first, before + lower
    return before + total


@device_function
def _lay_out_builds(rows: RowBuffers, buffers: TreeBuffers, spans: Array, width: int) -> None:
    cuda.syncwarp()
    before = 0
    for base in range(0, width + 1, WARP):
        line = base + cuda.laneid
        index = buffers.builds[line].node if line < buffers.state[0].n_builds else NONE
        before = _lay_out(rows, buffers, spans, line, index, 1, before)


@kernel
def start_tree(rows: RowBuffers, buffers: TreeBuffers, spans: Array) -> None:
    if cuda.laneid == 0:
        growth.start_tree(buffers, rows.segments, rows.scores.shape[1])
    _lay_out_builds(rows, buffers, spans, 1)


@kernel
def total_root(buffers: TreeBuffers, columns: Array) -> None:
    growth.total_root(buffers, columns)


@kernel
def choose_nodes(
    rows: RowBuffers, buffers: TreeBuffers, spans: Array, width: int, strip: int
) -> None:
    """Also empties the children's segments at the two ends of the parent's, for rows to fill."""
    if cuda.laneid == 0:
        growth.choose_nodes(buffers, width)
    cuda.syncwarp()
    n_splits, segments, before = buffers.state[0].n_splits, rows.segments[0], 0
    for base in range(0, n_splits + 1, WARP):
        split, divided = base + cuda.laneid, NONE
        if split < n_splits:
            growth.open_children(buffers, split)
            index = buffers.splits[split]
            left = buffers.nodes[index].left
            segments[left, 0] = segments[left, 1] = segments[index, 0]
            segments[left + 1, 0] = segments[left + 1, 1] = segments[index, 1]
            divided = NONE if buffers.nodes[index].first_build == NONE else index
        before = _lay_out(rows, buffers, spans, split, divided, strip, before)


@kernel
def plan_builds(rows: RowBuffers, buffers: TreeBuffers, spans: Array, width: int) -> None:
    for split in range(cuda.laneid, buffers.state[0].n_splits, WARP):
        growth.plan_builds(buffers, rows.segments, split)
    _lay_out_builds(rows, buffers, spans, width)


@kernel
def lay_out_leaves(rows: RowBuffers, buffers: TreeBuffers, spans: Array, strip: int) -> None:
    n_nodes, before = buffers.state[0].n_nodes, 0
    for base in range(0, n_nodes + 1, WARP):
        line = base + cuda.laneid
        index = line if line < n_nodes and holds_rows(buffers.nodes, line) else NONE
        before = _lay_out(rows, buffers, spans, line, index, strip, before)
