"""Copies a partition's X to a scratch file, from which a fit reads it as often as it needs to.

Cuts read a few columns of all rows, and binning reads all columns of a few rows. Both are a few
long reads if each column is stored in one piece. The result is an adapter like any other, so the
schema, the cuts and the bins are those of the same data in memory.
"""

import pickle
from typing import Any

import numpy as np

from gpugbm.data.adapters import Adapter, SparseAdapter
from gpugbm.data.blocks import ALL, bounded
from gpugbm.data.columns.base import Column, ValueColumn
from gpugbm.data.columns.stored import StoredColumn
from gpugbm.data.cudf_interop import to_pandas, unwrap
from gpugbm.data.scratch import ScratchArray, ScratchFile
from gpugbm.data.sparse_matrix import CompressedMatrix
from gpugbm.data.tables.sparse import SparseTable
from gpugbm_kernels.device import to_host


def store(X: Any, adapter: Adapter, file: ScratchFile) -> Adapter:
    """Write X, whose adapter is given. The result is on the host, and does not refer to X."""
    if isinstance(adapter, SparseAdapter):
        return SparseAdapter(StoredSparseTable(adapter.table, file))
    return StoredAdapter(unwrap(X), adapter, file)


class StoredAdapter(Adapter):
    """A dense array or a frame."""

    is_stored = True

    def __init__(self, X: Any, adapter: Adapter, file: ScratchFile) -> None:
        self.n_rows, self.n_columns = adapter.n_rows, adapter.n_columns
        self.names, self.is_frame = adapter.names, adapter.is_frame
        self._columns = [_write_column(adapter, at, file) for at in range(self.n_columns)]
        is_plain = [isinstance(column, ScratchArray) for column in self._columns]
        self.float_sizes = adapter.float_sizes * np.array(is_plain, bool)
        self._index = None
        if hasattr(X, "iloc"):
            self._index = file.append(np.frombuffer(pickle.dumps(to_pandas(X.index)), np.uint8))

    def column(self, position: int) -> Column:
        column = self._columns[position]
        if isinstance(column, ScratchArray):
            return ValueColumn(column.dtype, column.__getitem__)
        if isinstance(column, StoredColumn):
            return column.open()
        error_type, message = column
        raise error_type(message)

    def read_block(self, rows: slice, positions: np.ndarray, dtype: np.dtype) -> np.ndarray:
        rows = bounded(rows, self.n_rows)
        by_column = np.empty((len(positions), rows.stop - rows.start), dtype)
        for values, position in zip(by_column, positions.tolist(), strict=True):
            column = self._columns[position]
            assert isinstance(column, ScratchArray)
            column.read_into(values, rows.start)
        return by_column.T

    def without_columns(self) -> Any:
        if self._index is None:
            return None
        import pandas as pd

        return pd.DataFrame(index=pickle.loads(self._index[ALL].data))


def _write_column(
    adapter: Adapter, position: int, file: ScratchFile
) -> ScratchArray | StoredColumn | tuple[type[Exception], str]:
    """Plain numbers become an array. A column that cannot be used becomes the error that says so.

    That error waits until the column is read, as only the reader can say where the column is.
    """
    try:
        column = adapter.column(position)
    except (TypeError, ValueError) as error:
        return TypeError if isinstance(error, TypeError) else ValueError, str(error)
    stored = StoredColumn.write(column, file)
    if adapter.float_sizes[position] and stored.values is not None and stored.mask is None:
        return stored.values
    return stored


class StoredSparseTable(SparseTable):
    """A sparse matrix, stored both as CSR and as CSC, so that no read has to convert entries."""

    is_stored = True

    def __init__(self, table: SparseTable, file: ScratchFile) -> None:
        self.n_rows, self.n_columns, self.dtype = table.n_rows, table.n_columns, table.dtype
        self.on_gpu, self._by_rows = False, True
        self._matrix, self._transposed = (
            _write_matrix(table.whole(by_rows), file) for by_rows in (True, False)
        )

    def row_indptr(self) -> np.ndarray:
        return self._matrix.indptr[ALL]

    def _read(self, span: slice, by_rows: bool) -> CompressedMatrix:
        return (self._matrix if by_rows else self._transposed).major_slice(span)


def _write_matrix(matrix: CompressedMatrix, file: ScratchFile) -> CompressedMatrix:
    indptr, indices, values = (file.append(to_host(array)) for array in matrix[:3])
    return CompressedMatrix(indptr, indices, values, matrix.n_minor)
