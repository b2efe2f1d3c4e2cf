"""Feeds a table's rows to the prediction kernels, block by block."""

from collections.abc import Callable, Sequence

from gpugbm.data.blocks import ALL, fixed_slices
from gpugbm.data.tables.base import Table
from gpugbm.model.forest import pack, to_device
from gpugbm.model.tree import Tree
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.predict import SparseRows

# Ctrl-C is heard only between blocks, so one takes up to a quarter of a second on a core. It still
# has rows enough for the CPU's vectors, or for the threads of a GPU.
_BLOCK_WALKS = {"cpu": 1 << 24, "cuda": 1 << 34}
_LEAST_ROWS = {"cpu": 32, "cuda": 1 << 16}


def read_rows(table: Table, rows: slice, device: Device) -> Array | SparseRows:
    if table.is_sparse:
        return to_device(SparseRows(*table.csr(rows)), device)
    return device.asarray(table.dense(rows, ALL))


def map_blocks(
    function: Callable[[slice], None], table: Table, width: int, walks: int, device: Device
) -> None:
    """Call `function(rows)` on blocks that are small as read, in their results and in their work.

    A row has `width` results, and takes as long as `walks` walks from a root to a leaf.
    """
    cells = table.block_cells(device)
    in_time = max(_BLOCK_WALKS[device.kind] // max(walks, 1), _LEAST_ROWS[device.kind])
    most_rows = min(cells // max(width, 1), in_time)
    blocks = [
        rows
        for block in table.row_blocks(cells)
        for rows in fixed_slices(block.start, block.stop, most_rows)
    ]
    if table.on_gpu:  # only this thread is on the caller's GPU and stream
        for rows in blocks:
            function(rows)
    else:
        device.map(function, blocks)


def add_scores(
    trees: Sequence[Tree], tables: Sequence[Table], scores: Array, device: Device
) -> None:
    """Add whole rounds of trees to the raw scores, [n_outputs, n_rows], of the tables' rows."""
    if not trees:
        return
    kinds = {table.is_sparse for table in tables}
    forests = {sparse: to_device(pack(trees, sparse=sparse), device) for sparse in kinds}

    def add_table(table: Table, first: int) -> None:
        def add_block(rows: slice) -> None:
            block = read_rows(table, rows, device)
            device.add_leaf_values(forests[table.is_sparse], block, scores, first + rows.start)

        map_blocks(add_block, table, 1, len(trees), device)

    first = 0
    for table in tables:
        add_table(table, first)
        first += table.n_rows
