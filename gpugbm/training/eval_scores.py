"""The raw scores of an eval set's rows, which each tree is added to as soon as it is grown."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpugbm.data.blocks import ALL, BLOCK_CELLS
from gpugbm.training.dataset import EvalDataset
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.eval_rows import EvalRows
from gpugbm_kernels.layout import TreeBuffers


class EvalScores:
    """Updates `scores`, float64 [fold * output, row], in place."""

    def __init__(self, dataset: EvalDataset, scores: Array, device: Device) -> None:
        self.dataset, self.scores, self._device = dataset, scores, device
        n_outputs = dataset.info.n_outputs
        self._by_fold = scores.reshape(len(scores) // n_outputs, n_outputs, scores.shape[1])
        # Reading a sparse table waits for a GPU, so it is done once. The blocks are views, except
        # those of a stored table, which only a CPU has.
        is_stored = any(table.is_stored for table in dataset.tables)
        self._blocks = None if is_stored else list(self._read_blocks())
        self._trees: list[tuple[Array, Array, Array]] = []  # those that have yet to be added

    def add_grown_tree(self, buffers: TreeBuffers, branches: Array) -> None:
        """`branches` are from `Device.list_branches`. This can be recorded."""
        if self._blocks is not None:
            self._add([(buffers.state, branches, buffers.category_sets)], self._blocks)
            return
        # A stored table is read from its file, so that is done once for a round's trees.
        sets = buffers.category_sets[: len(branches)]
        self._trees.append((buffers.state.copy(), branches, sets.copy()))
        if len(self._trees) == len(self.scores):
            self._add(self._trees, self._read_blocks())
            self._trees.clear()

    def _add(self, trees: list[tuple[Array, Array, Array]], blocks: Iterable[EvalRows]) -> None:
        for rows in blocks:
            for tree in trees:
                self._device.add_grown_tree(*tree, rows, self._by_fold)

    def _read_blocks(self) -> Iterator[EvalRows]:
        xp, first = self._device.xp, 0
        for table in self.dataset.tables:
            for rows in (
                table.row_blocks(BLOCK_CELLS) if table.is_stored else [slice(0, table.n_rows)]
            ):
                if table.is_sparse:
                    indptr, indices, values = map(xp.ascontiguousarray, table.csr(rows))
                else:
                    indptr, indices = xp.empty(0, np.int64), xp.empty(0, np.int32)
                    values = table.dense(rows, ALL).ravel()
                n_rows = int(rows.stop - rows.start)
                yield EvalRows(values, indptr, indices, n_rows, table.n_columns, first)
                first += n_rows
