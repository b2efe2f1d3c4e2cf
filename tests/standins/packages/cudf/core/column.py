"""A column in CuPy's memory, with a mask for its nulls.

Times are int64 ticks, and categoricals are codes. CuPy has no type for text, decimals, intervals or
lists, so their rows are positions in a table of distinct values, which stays on the host.
"""

from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import cupy as cp
import numpy as np
import pandas as pd
import pyarrow as pa

from cudf.core.dtypes import CategoricalDtype, Decimal128Dtype, IntervalDtype, ListDtype
from cudf.options import get_option

OBJECT = np.dtype(object)


def libcudf(function):
    """Work that cuDF leaves to libcudf, which always uses the default stream.

    It neither waits for CuPy's current stream, nor makes that wait, nor changes it.
    """

    @wraps(function)
    def on_default_stream(*arguments, **options):
        current = cp.cuda.get_current_stream()
        cp.cuda.Stream.null.use()
        try:
            return function(*arguments, **options)
        finally:
            current.use()

    return on_default_stream


def numpy_dtype(dtype):
    return getattr(dtype, "numpy_dtype", dtype)


@dataclass(eq=False)
class Column:
    dtype: Any
    data: cp.ndarray
    valid: cp.ndarray | None = None
    table: pd.Index | None = None

    def __post_init__(self):
        self.null_count = 0 if self.valid is None else len(self) - self._count_valid()

    @libcudf
    def _count_valid(self):
        return int(self.valid.sum()) if len(self) else 0

    def __len__(self):
        return len(self.data)

    def __reduce__(self):
        return _restore, (self.to_pandas(), self.dtype)

    @property
    def is_numeric(self):
        return self.dtype.kind in "biuf"

    @libcudf
    def select(self, rows):
        """A slice shares memory. An array of positions or a mask gathers."""
        rows = rows if isinstance(rows, slice) else cp.asarray(rows)
        valid = None if self.valid is None else self.valid[rows]
        return replace(self, data=cp.ascontiguousarray(self.data[rows]), valid=valid)

    @libcudf
    def copy(self):
        return replace(self, data=self.data.copy())

    @libcudf
    def isnull(self):
        missing = cp.zeros(len(self), bool) if self.valid is None else ~self.valid
        return Column(np.dtype(bool), missing)

    @libcudf
    def nans_to_nulls(self):
        if self.dtype.kind != "f":
            return self
        valid = self.data == self.data
        column = replace(self, valid=valid if self.valid is None else valid & self.valid)
        return column if column.null_count else self

    @libcudf
    def fillna(self, value):
        column = self.nans_to_nulls()
        if value is None or not column.null_count:
            return self.copy()
        if not self.is_numeric:
            return from_host(self.to_pandas().fillna(value))
        with np.errstate(invalid="ignore"):
            cast = np.asarray(value).astype(self.data.dtype)
        if self.dtype.kind != "f" and cast != value:
            raise TypeError(f"Cannot safely cast {type(value).__name__} to {self.dtype}")
        return Column(self.dtype, cp.where(column.valid, self.data, cast[()]))

    @libcudf
    def astype(self, dtype):
        dtype = dtype if isinstance(dtype, CategoricalDtype) else pd.api.types.pandas_dtype(dtype)
        if dtype == self.dtype:
            return self.copy()
        if dtype == np.float16:
            raise TypeError("Unsupported type float16")
        if isinstance(self.dtype, pd.DatetimeTZDtype) and isinstance(
            dtype, np.dtypes.DateTime64DType
        ):
            raise TypeError("Cannot use .astype to convert from a timezone-aware dtype.")
        if dtype.kind in "biuf" and self.dtype.kind in "biufmM":
            if get_option("mode.pandas_compatible"):
                self._check_cast_as_pandas_does(dtype)
            return Column(dtype, self.data.astype(numpy_dtype(dtype)), self.valid)
        if dtype.kind == "f" and isinstance(self.dtype, Decimal128Dtype):
            # libcudf scales the digits in floating point, which can miss the nearest float.
            digits = [float(one.scaleb(self.dtype.scale)) for one in self.table]
            scaled = cp.asarray(np.append(digits, 0) * 10.0**-self.dtype.scale, numpy_dtype(dtype))
            return Column(dtype, scaled[self.data], self.valid)
        if isinstance(dtype, pd.StringDtype) and self.table is not None:
            return replace(self, dtype=dtype, table=self.table.astype(dtype))
        wanted = dtype.to_pandas() if isinstance(dtype, CategoricalDtype) else dtype
        return from_host(self.to_pandas().astype(wanted))

    def _check_cast_as_pandas_does(self, dtype):
        if self.dtype.kind in "mM" and dtype.kind == "f":
            raise TypeError(f"Cannot cast times to dtype {dtype}")
        is_nullable = self.is_numeric and not isinstance(self.dtype, np.dtype)
        if is_nullable and self.null_count and isinstance(dtype, np.dtype) and dtype.kind != "f":
            raise ValueError("cannot convert NA to integer")

    @libcudf
    def factorize(self):
        """Codes, with -1 for nulls, and the distinct values. NaN is a value."""
        present = self.data if self.valid is None else self.data[self.valid]
        distinct = cp.unique(present) if len(present) else present
        # cuDF lists them as they first appear, so nothing may rely on their being sorted.
        codes = len(distinct) - 1 - cp.searchsorted(distinct, self.data)
        if self.valid is not None:
            codes = cp.where(self.valid, codes, -1)
        return codes, Column(self.dtype, distinct[::-1].copy(), None, self.table)

    @property
    def values(self):
        """What CuPy sees of it. Nothing makes CuPy's current stream wait until it is there."""
        if self.dtype.kind in "mM":
            if self.null_count:
                raise ValueError("cupy does not support NaT.")
            return self.data.view(numpy_dtype(getattr(self.dtype, "base", self.dtype)))
        if not self.is_numeric:
            family = TypeError if pd.api.types.is_string_dtype(self.dtype) else NotImplementedError
            raise family(f"cupy does not support {self.dtype}")
        if not self.null_count:
            return self.data
        if self.dtype.kind == "b":
            raise ValueError(f"Column must have no nulls for dtype={self.dtype}")
        return (self if self.dtype.kind == "f" else self.astype(np.float64)).fillna(np.nan).data

    @libcudf
    def to_pandas(self):
        """An index."""
        data = self.data.get()
        missing = ~self.valid.get() if self.null_count else np.zeros(len(self), bool)
        if isinstance(self.dtype, CategoricalDtype):
            codes = np.where(missing, -1, data)
            return pd.Index(pd.Categorical.from_codes(codes, dtype=self.dtype.to_pandas()))
        if self.table is not None:
            values = self.table.array.take(np.where(missing, -1, data), allow_fill=True)
            return pd.Index(values, dtype=None if missing.any() else self.table.dtype)
        if isinstance(self.dtype, pd.ArrowDtype):
            values = pa.array(data, mask=missing).cast(self.dtype.pyarrow_dtype)
            return pd.Index(pd.arrays.ArrowExtensionArray(values))
        if self.dtype.kind in "mM":
            times = pd.Index(np.where(missing, pd.NaT.value, data).view(self.dtype.base))
            zone = getattr(self.dtype, "tz", None)
            return times if zone is None else times.tz_localize("UTC").tz_convert(zone)
        values = pa.array(data, mask=missing)
        if isinstance(self.dtype, np.dtype):
            return pd.Index(values.to_numpy(zero_copy_only=False, writable=True))
        return pd.Index(self.dtype.__from_arrow__(values))

    @libcudf
    def to_arrow(self):
        if self.is_numeric:
            return pa.array(self.data.get(), mask=self.isnull().data.get())
        arrow_type = None
        if isinstance(self.dtype, Decimal128Dtype):
            arrow_type = pa.decimal128(self.dtype.precision, self.dtype.scale)
        elif self.dtype == OBJECT:
            arrow_type = pa.string()
        array = pa.array(self.to_pandas().array, arrow_type, from_pandas=True)
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _restore(values, dtype):
    """pandas gives integers and booleans with nulls another dtype, unless theirs is nullable."""
    if isinstance(dtype, np.dtype) and dtype.kind in "biu":
        return from_host(pa.array(values, pa.from_numpy_dtype(dtype), from_pandas=True))
    return replace(from_host(values), dtype=dtype)


def as_column(values, nan_as_null=True):
    if isinstance(values, cp.ndarray):
        if values.ndim != 1:
            raise ValueError("Data must be 1-dimensional")
        column = Column(values.dtype, cp.ascontiguousarray(values))  # it shares the memory
        return column.nans_to_nulls() if nan_as_null else column
    return from_host(values, nan_as_null)


@libcudf
def from_host(values, nan_as_null=True):
    if isinstance(values, list | tuple):
        values = pa.array(values, from_pandas=nan_as_null)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        if pa.types.is_integer(values.type) or pa.types.is_boolean(values.type):
            filled = np.asarray(values.fill_null(pa.scalar(0).cast(values.type)))
            return _upload(filled.dtype, filled, np.asarray(values.is_null()))
        values = values.to_pandas()
    if isinstance(values, np.ndarray) and values.dtype.kind == "U":
        values = pd.array(values, "str")
    values = pd.Series(values, dtype=values.dtype if values.dtype == OBJECT else None)
    dtype, missing = values.dtype, values.isna().to_numpy()
    if isinstance(dtype, pd.SparseDtype | pd.PeriodDtype):
        raise NotImplementedError(f"cuDF does not yet support {type(dtype).__name__}")
    arrow_type = getattr(dtype, "pyarrow_dtype", pa.null())
    if pa.types.is_date(arrow_type) or getattr(arrow_type, "tz", None):
        raise NotImplementedError(f"cuDF does not yet support {dtype}")
    if dtype == np.float16:
        raise TypeError("Unsupported type float16")
    if isinstance(dtype, pd.CategoricalDtype):
        ours = CategoricalDtype(dtype.categories, dtype.ordered)
        return _upload(ours, values.cat.codes.to_numpy(np.int64), missing)
    if dtype.kind in "mM":
        ticks = pa.array(values).cast(pa.int64()).fill_null(0)
        return _upload(dtype, np.asarray(ticks), missing)
    if dtype.kind in "biuf":
        if isinstance(dtype, np.dtype):
            return _upload(dtype, values.to_numpy(), missing & nan_as_null)
        return _upload(dtype, values.to_numpy(dtype.numpy_dtype, na_value=0), missing)
    return _from_objects(values, missing)


def _from_objects(values, missing):
    dtype = values.dtype
    if isinstance(dtype, pd.IntervalDtype):
        dtype = IntervalDtype(dtype.subtype, dtype.closed)
    elif dtype == OBJECT:
        inferred = pd.api.types.infer_dtype(values[~missing])
        if inferred not in ("string", "empty", "decimal", "boolean", "mixed"):
            raise TypeError(f"Cannot convert a {inferred} of object type")
        arrow = pa.array(values, from_pandas=True)
        if inferred == "boolean":
            return from_host(arrow)
        if inferred == "decimal":
            dtype = Decimal128Dtype(arrow.type.precision, arrow.type.scale)
        elif pa.types.is_list(arrow.type):
            dtype = ListDtype(np.dtype(arrow.type.value_type.to_pandas_dtype()))
            return replace(_upload(dtype, np.arange(len(values)), missing), table=pd.Index(values))
    positions, table = values.factorize()
    return replace(_upload(dtype, positions, missing), table=pd.Index(table, dtype=values.dtype))


def _upload(dtype, data, missing):
    # Whatever lies under a null is undefined, so here it is something that shows if it is read.
    data = np.where(missing, np.ones((), data.dtype), data)
    return Column(dtype, cp.asarray(data), cp.asarray(~missing) if missing.any() else None)


@libcudf
def concatenate(columns):
    first = columns[0]
    if all(column.table is None and column.dtype == first.dtype for column in columns):
        data = cp.concatenate([column.data for column in columns])
        if not any(column.null_count for column in columns):
            return Column(first.dtype, data)
        return Column(first.dtype, data, ~cp.concatenate([one.isnull().data for one in columns]))
    pieces = [column.to_pandas() for column in columns]
    if isinstance(first.dtype, CategoricalDtype):
        return from_host(pd.api.types.union_categoricals(pieces, sort_categories=True))
    joined = from_host(pieces[0].append(pieces[1:]))
    return (
        replace(joined, dtype=first.dtype) if isinstance(first.dtype, Decimal128Dtype) else joined
    )
