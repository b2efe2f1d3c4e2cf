"""Indexes, series and frames."""

import operator
from copy import copy

import cupy as cp
import numpy as np
import pandas as pd
import pyarrow as pa

from cudf.core.column import Column, as_column, concatenate, libcudf, numpy_dtype
from cudf.core.dtypes import CategoricalDtype, Decimal128Dtype, ListDtype, is_decimal_or_list
from cudf.options import get_option

_UNSET = object()


def _left_out(self, *arguments, **options):
    """Dask tells frames and series by these methods, though no test needs them."""
    raise NotImplementedError("The stand-in for cuDF leaves this method out.")


def _nan_as_null(choice):
    return not get_option("mode.pandas_compatible") if choice is _UNSET else choice is not False


class Frame:
    """Columns of one length, which never turn into host data unasked."""

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a host NumPy array via __array__ is not allowed.")

    def __arrow_array__(self, type=None):
        raise TypeError("Implicit conversion to a host PyArrow object is not allowed.")

    def __array_function__(self, function, types, arguments, options):
        return NotImplemented

    def __bool__(self):
        raise ValueError(f"The truth value of a {type(self).__name__} is ambiguous.")

    def __len__(self):
        return self.shape[0]

    def __repr__(self):
        return repr(self.to_pandas())

    def __dask_tokenize__(self):
        from dask.base import normalize_token

        return type(self).__name__, normalize_token(self.to_pandas())

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return int(np.prod(self.shape))

    @property
    def empty(self):
        return not self.size

    @property
    def values(self):
        return self.to_cupy()

    def to_numpy(self, dtype=None, copy=True, na_value=_UNSET):
        if not copy:
            raise ValueError("copy=False is not supported.")
        has_nulls = any(column.null_count for column in self._columns)
        if has_nulls and dtype not in (None, object) and na_value is _UNSET:
            raise ValueError(f"cannot convert to '{dtype}'-dtype NumPy array with missing values.")
        filled = self if na_value is _UNSET else self.fillna(na_value)
        return filled.to_pandas().to_numpy(dtype)

    def astype(self, dtype, copy=None):
        return self._with_columns([column.astype(dtype) for column in self._columns])

    def fillna(self, value):
        return self._with_columns([column.fillna(value) for column in self._columns])

    def isna(self):
        return self._with_columns([column.isnull() for column in self._columns])

    def copy(self, deep=True):
        return self._with_columns([one.copy() if deep else one for one in self._columns])

    def take(self, indices, axis=0):
        if axis not in (0, "index"):
            raise NotImplementedError("Only axis=0 is supported.")
        return self._select(cp.asnumpy(indices).astype(np.int64))

    def _with_columns(self, columns):
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), _columns=columns)
        return changed

    def _select(self, rows):
        selected = self._with_columns([column.select(rows) for column in self._columns])
        if not isinstance(self, Index):
            selected.index = self.index._select(rows)
        return selected


def _to_device_array(column, dtype, na_value):
    if na_value is not None:
        column = column.fillna(na_value)
    if isinstance(column.dtype, CategoricalDtype):
        column = column.astype(column.dtype.categories.dtype)
    if dtype is not None and column.dtype != dtype:
        column = column.astype(dtype)
    return cp.asarray(column.values, dtype)


class SingleColumnFrame(Frame):
    @property
    def _column(self):
        return self._columns[0]

    @property
    def dtype(self):
        return self._column.dtype

    @property
    def shape(self):
        return (len(self._column),)

    def __iter__(self):
        raise TypeError(f"{type(self).__name__} object is not iterable.")

    def tolist(self):
        raise TypeError("cuDF does not support conversion to host memory via `tolist()`.")

    to_list = tolist

    @property
    def __cuda_array_interface__(self):
        """It names no stream. CuPy refuses one that has a mask."""
        column = self._column
        if isinstance(self.dtype, CategoricalDtype):
            raise TypeError("Categorical does not support `__cuda_array_interface__`.")
        if column.table is not None:
            raise AttributeError("__cuda_array_interface__")
        dtype = numpy_dtype(self.dtype)
        interface = {"shape": self.shape, "typestr": dtype.str, "version": 3}
        interface |= {"data": (column.data.data.ptr, False), "strides": column.data.strides}
        return interface | ({"mask": column.valid} if column.null_count else {})

    def to_cupy(self, dtype=None, copy=False, na_value=None):
        if self._column.is_numeric and not copy:
            cp.can_cast(self.dtype, dtype or self.dtype)  # which raises for pandas' dtypes
        array = _to_device_array(self._column, dtype, na_value)
        return array.copy() if copy else array

    @property
    def values(self):
        if self._column.null_count and not isinstance(self.dtype, np.dtype):
            raise ValueError(f"cannot convert {self.dtype} with missing values.")
        return self._column.values

    def to_arrow(self):
        return self._column.to_arrow()

    def factorize(self, sort=False, use_na_sentinel=True):
        if sort or not use_na_sentinel:
            _left_out(self)
        codes, distinct = self._column.factorize()
        return codes, Index(distinct)

    def memory_usage(self, deep=False):
        return self._column.data.nbytes


class Index(SingleColumnFrame):
    nlevels = 1

    def __init__(self, data, name=None):
        self.name = getattr(data, "name", None) if name is None else name
        data = getattr(data, "_column", data)
        self._columns = [data if isinstance(data, Column) else as_column(data)]
        if is_decimal_or_list(self.dtype):
            raise NotImplementedError("Unsupported column type passed to create an Index")

    @property
    def names(self):
        return (self.name,)

    @property
    def is_monotonic_increasing(self):
        return self.to_pandas().is_monotonic_increasing

    def __getitem__(self, rows):
        if isinstance(rows, int | np.integer):
            return self.take([rows]).to_pandas()[0]
        return self._select(rows)

    def isna(self):
        return self._column.isnull().data

    def to_series(self):
        return Series(self._column, self, name=self.name)

    def equals(self, other):
        return isinstance(other, Index) and self.to_pandas().equals(other.to_pandas())

    def isin(self, values):
        values = values.to_pandas() if isinstance(values, Frame) else values
        return as_column(self.to_pandas().isin(values)).data

    def to_pandas(self, *, nullable=False):
        return self._column.to_pandas().rename(self.name)


class RangeIndex(Index):
    """It takes no memory until its values are asked for."""

    dtype = np.dtype(np.int64)

    def __init__(self, start, stop=None, step=1, name=None):
        self.name = name
        if isinstance(start, range):
            self._range = start
        else:
            self._range = range(start) if stop is None else range(start, stop, step)

    @property
    def _columns(self):
        return [as_column(np.array(self._range, np.int64))]

    @property
    def shape(self):
        return (len(self._range),)

    def memory_usage(self, deep=False):
        return 0

    def copy(self, deep=True):
        return copy(self)

    def to_pandas(self, *, nullable=False):
        return pd.RangeIndex(self._range, name=self.name)

    def _with_columns(self, columns):
        return Index(columns[0], self.name)

    def _select(self, rows):
        if isinstance(rows, slice):
            return RangeIndex(self._range[rows], name=self.name)
        return super()._select(rows)


class MultiIndex(Index):
    """Only a name, which dask-cuda asks for. dask-cudf does not support it."""

    __init__ = _left_out


def _as_index(index, n_rows):
    if index is None:
        return RangeIndex(n_rows)
    if len(index) != n_rows:
        raise ValueError(f"Length of values ({n_rows}) does not match index ({len(index)})")
    return index if isinstance(index, Index) else from_pandas(pd.Index(index))


class _Positions:
    """`iloc`."""

    def __init__(self, frame):
        self._frame = frame

    def __getitem__(self, key):
        frame = self._frame
        if isinstance(key, tuple):
            key, columns = key
            labels = frame.columns[columns]
            frame = frame[list(labels) if isinstance(labels, pd.Index) else labels]
        if isinstance(key, int | np.integer):
            return frame.take([key]).to_pandas().iloc[0]
        return frame._select(key if isinstance(key, slice) else cp.asnumpy(key))


class IndexedFrame(Frame):
    groupby = mean = _left_out

    @property
    def index(self):
        return self._index

    @index.setter
    def index(self, labels):
        self._index = _as_index(labels, len(self._columns[0]) if self._columns else len(labels))

    @property
    def iloc(self):
        return _Positions(self)

    def head(self, n=5):
        return self.iloc[:n]

    def sort_index(self):
        return self.take(self.index.to_pandas().argsort(kind="stable"))

    def reset_index(self, *, drop=False):
        return from_pandas(self.to_pandas().reset_index(drop=drop))

    def _filter(self, mask):
        return self.take(np.flatnonzero(mask.fillna(False).to_numpy()))


def _elementwise(operation):
    @libcudf
    def apply(self, other):
        other = other.to_pandas() if isinstance(other, Series) else other
        return from_pandas(operation(self.to_pandas(), other))

    return apply


class Series(SingleColumnFrame, IndexedFrame):
    __add__, __sub__, __mul__ = map(_elementwise, (operator.add, operator.sub, operator.mul))
    __eq__, __gt__, __lt__ = map(_elementwise, (operator.eq, operator.gt, operator.lt))
    __hash__ = None

    def __init__(self, data, index=None, dtype=None, name=None, nan_as_null=_UNSET):
        if isinstance(data, pd.Series):
            index, name = data.index, data.name if name is None else name
        column = data if isinstance(data, Column) else as_column(data, _nan_as_null(nan_as_null))
        self._columns = [column if dtype is None else column.astype(dtype)]
        self.index, self.name = _as_index(index, len(column)), name

    @property
    def _constructor(self):
        return Series

    @property
    def _constructor_expanddim(self):
        return DataFrame

    @property
    def dtypes(self):
        return self.dtype

    @property
    def null_count(self):
        return self._column.null_count

    @property
    def has_nulls(self):
        return self.null_count > 0

    @property
    def cat(self):
        if not isinstance(self.dtype, CategoricalDtype):
            raise AttributeError("Can only use .cat accessor with a 'category' dtype")
        return _Categories(self)

    def __getitem__(self, key):
        return self._filter(key) if isinstance(key, Series) else self.iloc[key]

    def rename(self, index=None):
        return Series(self._column, self.index, name=index)

    def to_frame(self, name=None):
        name = self.name if name is None else name
        return DataFrame({0 if name is None else name: self})

    def to_pandas(self, *, nullable=False):
        return pd.Series(self._column.to_pandas(), self.index.to_pandas(), name=self.name)


class _Categories:
    """`cat`."""

    def __init__(self, series):
        self._series = series
        self.categories, self.ordered = series.dtype.categories, series.dtype.ordered

    @property
    def codes(self):
        """Unlike pandas', they are null where the value is."""
        column = self._series._column
        narrowest = np.min_scalar_type(-len(self.categories) - 1)
        codes = Column(column.data.dtype, column.data, column.valid).astype(narrowest)
        return Series(codes, self._series.index)


class DataFrame(IndexedFrame):
    merge = _left_out

    def __init__(self, data, index=None, columns=None, nan_as_null=_UNSET):
        if isinstance(data, cp.ndarray | np.ndarray):
            columns = pd.RangeIndex(data.shape[1]) if columns is None else columns
            n_rows, values = len(data), list(data.T)
        else:
            columns = data.columns if isinstance(data, pd.DataFrame) else list(data)
            values = [one for _, one in data.items()]
            first = data if isinstance(data, pd.DataFrame) else values[0]
            n_rows = len(first)
            if index is None and isinstance(first, pd.DataFrame | pd.Series | Series):
                index = first.index
        self.columns = pd.Index(columns)
        if not self.columns.is_unique:
            raise ValueError("Duplicate column names are not allowed")
        self._columns = [
            one._column if isinstance(one, Series) else as_column(one, _nan_as_null(nan_as_null))
            for one in values
        ]
        self.index = _as_index(index, n_rows)

    @property
    def _constructor(self):
        return DataFrame

    @property
    def _constructor_sliced(self):
        return Series

    @property
    def shape(self):
        return len(self.index), len(self._columns)

    @property
    def dtypes(self):
        dtypes = [column.dtype for column in self._columns]
        is_foreign = any(isinstance(one, Decimal128Dtype | ListDtype) for one in dtypes)
        if is_foreign and get_option("mode.pandas_compatible"):
            raise TypeError("A column has a dtype which is not supported in pandas.")
        return pd.Series(dtypes, self.columns, object)

    def __iter__(self):
        return iter(self.columns)

    def __getitem__(self, key):
        if isinstance(key, slice):
            return self.iloc[key]
        if isinstance(key, Series):
            return self._filter(key)
        if not isinstance(key, list | pd.Index):
            return Series(self._columns[self.columns.get_loc(key)], self.index, name=key)
        positions = [self.columns.get_loc(label) for label in key]
        selected = self._with_columns([self._columns[position] for position in positions])
        selected.columns = self.columns[positions]
        return selected

    def __setitem__(self, label, values):
        if isinstance(values, Series) and not values.index.equals(self.index):
            values = Series(values.to_pandas().reindex(self.index.to_pandas()))
        elif np.isscalar(values):
            values = np.full(len(self), values)
        vars(self).update(vars(DataFrame(dict(self.items()) | {label: values}, self.index)))

    def items(self):
        return ((label, self[label]) for label in self)

    def drop(self, *, columns, errors="raise"):
        return self[self.columns.drop(columns, errors)]

    def astype(self, dtype, copy=None):
        if not isinstance(dtype, dict):
            return super().astype(dtype)
        pairs = zip(self, self._columns, strict=True)
        return self._with_columns([one.astype(dtype.get(label, one.dtype)) for label, one in pairs])

    def to_cupy(self, dtype=None, copy=False, na_value=None):
        """The matrix comes from CuPy's current stream, and libcudf or CuPy fills it."""
        columns, first = self._columns, self._columns[0]
        if len(columns) == 1:
            return self.iloc[:, 0].to_cupy(dtype, copy, na_value)[:, None]
        is_uniform = all(one.valid is None and one.dtype == first.dtype for one in columns)
        if is_uniform and first.is_numeric and na_value is None and dtype in (None, first.dtype):
            matrix = cp.empty(self.shape, first.dtype, order="F")
            libcudf(_fill)(matrix, [column.data for column in columns])
            return matrix
        if dtype is None:
            dtype = np.result_type(*(numpy_dtype(column.dtype) for column in columns))
            if any(column.null_count for column in columns):
                if any(column.dtype.kind == "b" for column in columns):
                    raise ValueError("Cannot convert to cupy bool array with nulls.")
                dtype = dtype if dtype.kind == "f" else np.dtype(np.float64)
        matrix = cp.empty(self.shape, dtype, order="F")
        _fill(matrix, (_to_device_array(column, dtype, na_value) for column in columns))
        return matrix

    def to_arrow(self, preserve_index=None):
        return pa.table({str(label): series.to_arrow() for label, series in self.items()})

    def to_pandas(self, *, nullable=False):
        by_position = dict(enumerate(pd.Series(one.to_pandas()) for one in self._columns))
        frame = pd.DataFrame(by_position, pd.RangeIndex(len(self)))
        return frame.set_axis(self.columns, axis=1).set_axis(self.index.to_pandas())


def _fill(matrix, arrays):
    for position, array in enumerate(arrays):
        matrix[:, position] = array


def from_pandas(value, nan_as_null=_UNSET):
    if isinstance(value, pd.DataFrame):
        return DataFrame(value, nan_as_null=nan_as_null)
    if isinstance(value, pd.Series):
        return Series(value, nan_as_null=nan_as_null)
    if isinstance(value, pd.MultiIndex):
        return MultiIndex()
    if isinstance(value, pd.RangeIndex):
        return RangeIndex(value.start, value.stop, value.step, value.name)
    if isinstance(value, pd.Index):
        return Index(value)
    raise TypeError(f"from_pandas unsupported for object of type {type(value).__name__}")


def concat(pieces, axis=0, ignore_index=False):
    if not all(isinstance(piece, Frame) for piece in pieces):
        raise TypeError("can only concatenate objects which are instances of cuDF's")
    if axis != 0:
        return from_pandas(pd.concat([piece.to_pandas() for piece in pieces], axis=1))
    by_column = zip(*(piece._columns for piece in pieces), strict=True)
    joined = pieces[0]._with_columns([concatenate(columns) for columns in by_column])
    if not isinstance(joined, Index):
        index = concat([piece.index for piece in pieces])
        joined.index = RangeIndex(len(index)) if ignore_index else index
    return joined
