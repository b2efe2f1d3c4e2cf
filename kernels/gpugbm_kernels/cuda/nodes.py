"""The tree's bookkeeping, in kernels of one warp that also lay out the next kernel's rows.

`spans` has a line for each node that the next kernel works on: where its rows start in the
flattened `Rows.order`, and how much work comes before it. One more line gives the total.
"""

from gpugbm_kernels import nodes
from gpugbm_kernels.cuda import warp
from gpugbm_kernels.cuda.jit import cuda, device_function, kernel
from gpugbm_kernels.cuda.shapes import WARP
from gpugbm_kernels.device import Array
from gpugbm_kernels.layout import NONE, Books, Rows
from gpugbm_kernels.routing import holds_rows, line_of

FIRST, BEFORE = range(2)


@device_function
def _lay_out(
    rows: Rows, books: Books, spans: Array, line: int, index: int, unit: int, before: int
) -> int:
    """Each lane fills in a line for a node, or NONE, whose work is its rows in whole units."""
    first = size = 0
    if index != NONE:
        first = line_of(books.nodes[index]) * rows.order.shape[1] + rows.segments[0, index, 0]
        size = (nodes.count_rows(rows.segments, index) + unit - 1) // unit
    lower, total = warp.scan(size)
    if line < len(spans):
        spans[line, FIRST], spans[line, BEFORE] = first, before + lower
    return before + total


@device_function
def _lay_out_builds(rows: Rows, books: Books, spans: Array, width: int) -> None:
    cuda.syncwarp()
    before = 0
    for base in range(0, width + 1, WARP):
        line = base + cuda.laneid
        index = books.builds[line].node if line < books.state[0].n_builds else NONE
        before = _lay_out(rows, books, spans, line, index, 1, before)


@kernel
def start_tree(rows: Rows, books: Books, spans: Array) -> None:
    if cuda.laneid == 0:
        nodes.start_tree(books, rows.segments, rows.scores.shape[1])
    _lay_out_builds(rows, books, spans, 1)


@kernel
def total_root(books: Books, columns: Array) -> None:
    nodes.total_root(books, columns)


@kernel
def choose_nodes(rows: Rows, books: Books, spans: Array, width: int, strip: int) -> None:
    """Also empties the children's segments at the two ends of the parent's, for rows to fill."""
    if cuda.laneid == 0:
        nodes.choose_nodes(books, width)
    cuda.syncwarp()
    n_splits, segments, before = books.state[0].n_splits, rows.segments[0], 0
    for base in range(0, n_splits + 1, WARP):
        split, divided = base + cuda.laneid, NONE
        if split < n_splits:
            nodes.open_children(books, split)
            index = books.splits[split]
            left = books.nodes[index].left
            segments[left, 0] = segments[left, 1] = segments[index, 0]
            segments[left + 1, 0] = segments[left + 1, 1] = segments[index, 1]
            divided = NONE if books.nodes[index].build == NONE else index
        before = _lay_out(rows, books, spans, split, divided, strip, before)


@kernel
def plan_builds(rows: Rows, books: Books, spans: Array, width: int) -> None:
    for split in range(cuda.laneid, books.state[0].n_splits, WARP):
        nodes.plan_builds(books, rows.segments, split)
    _lay_out_builds(rows, books, spans, width)


@kernel
def lay_out_leaves(rows: Rows, books: Books, spans: Array, strip: int) -> None:
    n_nodes, before = books.state[0].n_nodes, 0
    for base in range(0, n_nodes + 1, WARP):
        line = base + cuda.laneid
        index = line if line < n_nodes and holds_rows(books.nodes, line) else NONE
        before = _lay_out(rows, books, spans, line, index, strip, before)
