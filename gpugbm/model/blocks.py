"""Feeds a table's rows to the prediction kernels, block by block.

Work is counted in *walks*. A walk takes one row from the root of one tree to a leaf.
"""

from collections.abc import Callable, Iterator, Sequence

from gpugbm.data.blocks import ALL, fixed_slices
from gpugbm.data.tables.base import Table
from gpugbm.model.forest import pack, to_device
from gpugbm.model.tree import Tree
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.predict import SparseRows

# Python notices Ctrl-C only between blocks, so a block's work is limited to about a quarter of a
# second on one core. However large the model, a block still has enough rows to fill a CPU's vectors
# or a GPU's threads.
_BLOCK_WALKS = {"cpu": 1 << 24, "cuda": 1 << 34}
_MIN_BLOCK_ROWS = {"cpu": 32, "cuda": 1 << 16}
# A block's results stay in a CPU's cache. A GPU needs room for many rows, even of wide results.
_RESULT_CELLS = {"cpu": 1 << 20, "cuda": 1 << 25}


def read_rows(table: Table, rows: slice, device: Device) -> Array | SparseRows:
    """A block of rows on the device, as the kernels take it: [row, column], or in CSR form."""
    if table.is_sparse:
        return to_device(SparseRows(*table.csr(rows)), device)
    return device.asarray(table.dense(rows, ALL))


def map_blocks(
    function: Callable[[slice], None], table: Table, width: int, walks: int, device: Device
) -> None:
    """Call `function(rows)` for each block of the table, perhaps on several threads at once.

    A block is limited in three ways: by the memory for its features, by the memory for its results,
    of which a row has `width`, and by its time, of which a row takes `walks` walks.
    """
    cells = table.block_cells(device)
    rows_by_time = max(_BLOCK_WALKS[device.kind] // max(walks, 1), _MIN_BLOCK_ROWS[device.kind])
    max_rows = min(_RESULT_CELLS[device.kind] // max(width, 1), rows_by_time)
    blocks = [
        rows
        for block in table.row_blocks(cells)
        for rows in fixed_slices(block.start, block.stop, max_rows)
    ]
    if table.on_gpu:  # Only this thread has the caller's GPU and stream as its current ones.
        for rows in blocks:
            function(rows)
    else:
        device.map(function, blocks)


def divide_rounds(trees: slice, n_outputs: int, walks: int, device: Device) -> Iterator[slice]:
    """Slices of whole rounds, for a block whose `walks` take too long although it has few rows."""
    n_rounds = (trees.stop - trees.start) // n_outputs
    at_once = max(n_rounds * _BLOCK_WALKS[device.kind] // max(walks, 1), 1)
    return fixed_slices(trees.start, trees.stop, at_once * n_outputs)


def add_scores(
    trees: Sequence[Tree], tables: Sequence[Table], scores: Array, device: Device
) -> None:
    """Add the leaf values of whole rounds of trees to `scores`, in place. Training uses this.

    `scores` is float64 [output, row] on the device, and has the tables' rows one after another.
    """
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
