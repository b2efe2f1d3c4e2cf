"""Adapters put one interface on the containers that users pass: arrays, frames and sparse matrices.

An adapter knows a container's shape, labels and dtypes, and reads its values on request. It knows
nothing of the schema, which is inferred from adapters and then turns them into tables.
`open_adapter` is the entry point for X, and `open_columns` for y and the other per-row arguments.
"""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np

from gpugbm.data.array_like import as_array, refuse_lazy
from gpugbm.data.arrays import REAL, as_floats, float_dtype
from gpugbm.data.columns.arrow import arrow_column, numpy_dtype
from gpugbm.data.columns.base import Column
from gpugbm.data.columns.cudf import cudf_column, numpy_dtype_of
from gpugbm.data.columns.numpy import array_column
from gpugbm.data.columns.pandas import (
    is_sparse_dtype,
    pandas_column,
    sparse_column,
    stored_cells,
)
from gpugbm.data.columns.polars import NUMBER_DTYPES, polars_column
from gpugbm.data.cudf_interop import adopt, is_cudf, on_default_stream, unwrap
from gpugbm.data.sparse_matrix import as_compressed, is_sparse
from gpugbm.data.tables.base import ArrayTable, Table
from gpugbm.data.tables.sparse import SparseTable
from gpugbm_kernels.device import Array, is_on_gpu

# A frame with more than this share of zeros is quicker to read as entries than as cells.
_SPARSE_SHARE = 0.75

# The dtypes that `PolarsAdapter` reads in bulk. With one of the other three in a block, a library
# may fall back on objects or 128-bit integers.
_BULK_DTYPES = {
    family: dtype
    for family, dtype in NUMBER_DTYPES.items()
    if dtype.name not in ("bool", "uint64", "float16")
}


class Adapter(ABC):
    """A container of rows and columns. A `position` is a column's index in the container.

    Columns of real numbers are read in bulk by `read_block`. Any column can be read by `column`.
    """

    n_rows: int
    n_columns: int
    names: tuple[str, ...] | None = None  # None if there are no labels, or only 0, 1, 2, ...
    is_frame = False  # its columns have labels, even if these are only 0, 1, 2, ...
    on_gpu = False
    is_stored = False  # it reads from a scratch file; see `stored.py`
    # int8 [column]: the size of the float that holds its values, 4 or 8, if `read_block` can read
    # it. Otherwise 0.
    float_sizes: np.ndarray
    table: Table | None = None  # the container as it is, if it is a matrix of real numbers

    @abstractmethod
    def column(self, position: int) -> Column:
        """Open one column. Raises TypeError or ValueError if its dtype cannot be used."""

    def read_block(self, rows: slice, positions: np.ndarray, dtype: np.dtype) -> Array:
        """Columns with nonzero `float_sizes` as floats [row, column], with NaN where missing."""
        raise NotImplementedError

    def is_mostly_zeros(self) -> bool:
        """Whether `entries` leaves out so many cells that a sparse table is the cheaper kind."""
        return False

    def entries(self, position: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The rows and values of a column's nonzero cells, or None unless it is stored sparsely."""
        return None

    def without_columns(self) -> Any:
        """For a stored frame, a pandas frame that has only its index. Otherwise None."""
        return None


class ArrayAdapter(Adapter):
    """A 2-D NumPy or CuPy array of any dtype."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.n_rows, self.n_columns = array.shape
        self.on_gpu = is_on_gpu(array)
        self.table = ArrayTable(array) if array.dtype.kind in REAL else None
        size = self.table.dtype.itemsize if self.table else 0
        self.float_sizes = np.broadcast_to(np.int8(size), self.n_columns)

    def column(self, position: int) -> Column:
        return array_column(self._array[:, position])

    def read_block(self, rows: slice, positions: np.ndarray, dtype: np.dtype) -> Array:
        return as_floats(self._array[rows, _as_slice(positions)], dtype)


class RecordAdapter(Adapter):
    """A NumPy array with a field for each column."""

    def __init__(self, records: np.ndarray) -> None:
        self._records = records
        self.names, self.is_frame = records.dtype.names, True
        self.n_rows, self.n_columns = len(records), len(self.names or ())
        self.float_sizes = np.zeros(self.n_columns, np.int8)

    def column(self, position: int) -> Column:
        field = self._records[(self.names or ())[position]]
        if field.ndim > 1:
            raise TypeError("It holds several values for each row.")
        return array_column(field)


class SparseAdapter(Adapter):
    """A SciPy or CuPy sparse matrix."""

    table: SparseTable

    def __init__(self, table: SparseTable) -> None:
        self.table, self.is_stored = table, table.is_stored
        self.n_rows, self.n_columns, self.on_gpu = table.n_rows, table.n_columns, table.on_gpu
        self.float_sizes = np.broadcast_to(np.int8(table.dtype.itemsize), self.n_columns)

    def column(self, position: int) -> Column:
        return array_column(self.table.column(position))

    def read_block(self, rows: slice, positions: np.ndarray, dtype: np.dtype) -> Array:
        first, last = int(positions.min()), int(positions.max())
        block = self.table.dense(rows, slice(first, last + 1))
        return as_floats(block[:, _as_slice(positions - first)], dtype)


class PandasAdapter(Adapter):
    """pandas is read without narwhals, as it slices many columns of a dtype as cheaply as one."""

    is_frame = True

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.n_rows, self.n_columns = frame.shape
        self.names = column_names(frame.columns.tolist())
        dtypes = list(frame.dtypes)
        self.float_sizes = _float_sizes(dtypes)
        self._sparse = {
            position: self._series(position).array
            for position in np.flatnonzero(self.float_sizes == 0).tolist()
            if is_sparse_dtype(dtypes[position])
        }

    def column(self, position: int) -> Column:
        if position in self._sparse:
            return sparse_column(self._sparse[position])
        return pandas_column(self._series(position))

    def is_mostly_zeros(self) -> bool:
        arrays = (array for array in self._sparse.values() if array.fill_value == 0)
        n_zeros = sum(self.n_rows - array.npoints for array in arrays)
        return n_zeros > _SPARSE_SHARE * self.n_rows * self.n_columns

    def entries(self, position: int) -> tuple[np.ndarray, np.ndarray] | None:
        array = self._sparse.get(position)
        if array is None or array.fill_value != 0:
            return None
        rows, values = stored_cells(array)
        return rows[values != 0], values[values != 0]

    def _series(self, position: int) -> Any:
        label = self._frame.columns[position]
        is_name = isinstance(label, str) and self._frame.columns.is_unique
        return self._frame[label] if is_name else self._frame.iloc[:, position]

    def read_block(self, rows: slice, positions: np.ndarray, dtype: np.dtype) -> Array:
        return as_floats(self._block(rows, positions).to_numpy(dtype), dtype)

    def _block(self, rows: slice, positions: np.ndarray) -> Any:
        # Rows first: given both at once, pandas copies the whole columns.
        whole = len(range(self.n_rows)[rows]) == self.n_rows
        block = self._frame if whole else self._frame.iloc[rows]
        columns = _as_slice(positions)
        if isinstance(columns, slice):
            return block if len(positions) == self.n_columns else block.iloc[:, columns]
        return block.take(columns, axis=1)


class CudfAdapter(Adapter):
    """A cuDF frame. Every column is read on the GPU."""

    is_frame = on_gpu = True

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.n_rows, self.n_columns = frame.shape
        self.names = column_names(frame.columns.tolist())
        # Not `frame.dtypes`, which refuses decimals under `cudf.pandas`.
        self._series = [frame[label] for label in frame.columns]
        self._has_nulls = np.array([series.has_nulls for series in self._series], bool)
        self.float_sizes = _float_sizes([numpy_dtype_of(series.dtype) for series in self._series])

    def column(self, position: int) -> Column:
        return cudf_column(self._series[position])

    def read_block(self, rows: slice, positions: np.ndarray, dtype: np.dtype) -> Array:
        # cuDF copies all columns in one call only if it is given no value for nulls.
        null = np.nan if self._has_nulls[positions].any() else None
        with on_default_stream():
            block = self._frame.iloc[rows, positions.tolist()].astype(dtype, copy=False)
            values = block.to_cupy(na_value=null)
        return adopt(values)


class ArrowAdapter(Adapter):
    """A PyArrow table."""

    is_frame = True

    def __init__(self, table: Any) -> None:
        self._columns = table.columns
        self.n_rows, self.n_columns = table.shape
        self.names = column_names(table.column_names)
        self.float_sizes = _float_sizes(list(map(numpy_dtype, table.schema.types)))

    def column(self, position: int) -> Column:
        return arrow_column(self._columns[position])

    def read_block(self, rows: slice, positions: np.ndarray, dtype: np.dtype) -> Array:
        by_column = np.empty((len(positions), len(range(self.n_rows)[rows])), dtype)
        for at, position in enumerate(positions.tolist()):
            # Integers with nulls arrive as floats with NaNs, and booleans as objects with Nones.
            by_column[at] = self._columns[position][rows].to_numpy()
        return by_column.T


class PolarsAdapter(Adapter):
    """Polars, and whatever else narwhals reads eagerly."""

    is_frame = True

    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self.n_rows, self.n_columns = frame.shape
        self.names = column_names(frame.columns)
        if "" in frame.columns:  # on selection Polars would invent a name, which may be taken
            frame = frame.rename({"": nw.generate_temporary_column_name(8, frame.columns)})
        self._frame = frame
        self.float_sizes = _float_sizes(
            [_BULK_DTYPES.get(type(one)) for one in frame.schema.dtypes()]
        )

    def column(self, position: int) -> Column:
        return polars_column(self._frame[:, position])

    def read_block(self, rows: slice, positions: np.ndarray, dtype: np.dtype) -> Array:
        in_order = len(positions) == self.n_columns and isinstance(_as_slice(positions), slice)
        frame = self._frame if in_order else self._frame[:, positions.tolist()]
        return as_floats(frame[rows].to_numpy(), dtype)


def open_adapter(X: Any) -> Adapter:
    """Return the adapter for X. Raises if its type or shape cannot be used."""
    if isinstance(X, Adapter):
        return X
    X = unwrap(X)
    if not isinstance(X, np.ndarray):
        if is_sparse(X):
            _check_shape(X.shape, X)
            return SparseAdapter(SparseTable(*as_compressed(X)))
        if frame := _open_frame(X):
            return frame
        if is_cudf(X):  # a series, which CuPy may not be able to read
            _check_shape(X.shape, X)
    array = as_array(X)
    if array.ndim == 1 and array.dtype.names:
        return RecordAdapter(array)
    if array.dtype == object and array.ndim < 2 and array.size:
        _refuse_dicts(array.flat[0])
    if array.shape == (0,):  # an empty list has no width
        array = array.reshape(0, 0)
    _check_shape(array.shape, X)
    return ArrayAdapter(array)


def open_columns(values: Any) -> tuple[int, list[Column], bool]:
    """Open a per-row argument, such as y, which may be a series, a frame or an array-like.

    Returns its number of rows, its columns, and whether it is a 2-D array.
    """
    if is_sparse(values):
        raise TypeError("A sparse matrix cannot be used here. Convert it with toarray().")
    if column := _open_series(values):
        return len(values), [column], False
    adapter, is_matrix = _open_frame(values), False
    if adapter is None:
        array = as_array(values)
        if array.ndim not in (1, 2):
            raise ValueError(f"Expected a value for each row, but got the shape {array.shape}.")
        is_matrix = array.ndim == 2
        adapter = ArrayAdapter(array if is_matrix else array[:, None])
    columns = [adapter.column(position) for position in range(adapter.n_columns)]
    return adapter.n_rows, columns, is_matrix


def copy_columns(values: Any) -> Any:
    """A per-row argument that reads as `values` does, but shares no memory with it."""
    if is_cudf(values):
        with on_default_stream():
            return values.copy(deep=True)
    if _open_series(values) or _open_frame(values):
        return pickle.loads(pickle.dumps(values))  # Polars's own copies share their buffers.
    return as_array(values).copy()


def _open_series(values: Any) -> Column | None:
    """The column in a frame library's one-dimensional container, or None for anything else."""
    pd, pa = nw.dependencies.get_pandas(), nw.dependencies.get_pyarrow()
    if pd and isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return pandas_column(values)
    if pa and isinstance(values, pa.Array | pa.ChunkedArray):
        return arrow_column(values)
    if is_cudf(values) and values.ndim == 1:
        return cudf_column(values if hasattr(values, "iloc") else values.to_series())
    series = nw.from_native(values, series_only=True, pass_through=True)
    return polars_column(series) if isinstance(series, nw.Series) else None


def _open_frame(X: Any) -> Adapter | None:
    """None unless X is a data frame."""
    if nw.dependencies.is_pandas_dataframe(X):
        return PandasAdapter(X)
    if nw.dependencies.is_cudf_dataframe(X):
        return CudfAdapter(X)
    if (pa := nw.dependencies.get_pyarrow()) and isinstance(X, pa.Table | pa.RecordBatch):
        return ArrowAdapter(X if isinstance(X, pa.Table) else pa.Table.from_batches([X]))
    refuse_lazy(X)
    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(
            f"A {type(X).__name__} of {frame.implementation} is lazy. Collect it first."
        )
    return PolarsAdapter(frame) if isinstance(frame, nw.DataFrame) else None


def _refuse_dicts(first: object) -> None:
    if isinstance(first, Mapping):
        raise TypeError(
            f"X must be an array, a frame or a sparse matrix, not {type(first).__name__}s. Make a "
            "frame of it. Only predictions take rows as dicts, one or in a list."
        )


def _check_shape(shape: tuple[int, ...], X: object) -> None:
    if not shape:
        raise TypeError(f"X must be an array, a frame or a sparse matrix, not {type(X).__name__}.")
    if len(shape) != 2:
        raise ValueError(
            f"X must have rows and columns, but has the shape {shape}. Reshape your data, with "
            "X.reshape(-1, 1) if it is one feature or X.reshape(1, -1) if it is one row."
        )


def column_names(labels: list[Any]) -> tuple[str, ...] | None:
    """The labels as text, or None for the 0, 1, 2, ... that pandas gives to unnamed columns."""
    return None if labels == list(range(len(labels))) else tuple(map(str, labels))


def _float_sizes(dtypes: list[Any]) -> np.ndarray:
    sizes = [
        float_dtype(dtype).itemsize if isinstance(dtype, np.dtype) and dtype.kind in REAL else 0
        for dtype in dtypes
    ]
    return np.array(sizes, np.int8)


def _as_slice(positions: np.ndarray) -> slice | np.ndarray:
    """The positions as a slice if they are consecutive, since that gives a view and not a copy."""
    first = int(positions[0])
    consecutive = (positions[1:] - positions[:-1] == 1).all()
    return slice(first, first + len(positions)) if consecutive else positions
