"""A stand-in for dask-cudf: Dask's collections over the stand-in for cuDF. See `tests/standins`.

Dask imports it by this name when it first meets a cuDF object.
"""

from decimal import Decimal

import cudf
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.dataframe import concat, dispatch, from_delayed, get_collection_type
from dask.dataframe.backends import PandasBackendEntrypoint, make_meta_object
from dask.sizeof import sizeof
from dask.utils import is_arraylike

__all__ = ["DataFrame", "Index", "Series", "concat", "from_cudf", "from_delayed"]


class DataFrame(dd.DataFrame):
    pass


class Series(dd.Series):
    pass


class Index(dd.Index):
    pass


def from_cudf(data, npartitions=None, chunksize=None, sort=True):
    return dd.from_pandas(data, npartitions=npartitions, chunksize=chunksize, sort=sort)


for _container, _collection in (
    (cudf.DataFrame, DataFrame),
    (cudf.Series, Series),
    (cudf.Index, Index),
):
    for _dispatch in dispatch.get_parallel_type, get_collection_type:
        _dispatch.register(_container, lambda _, collection=_collection: collection)

_CONTAINERS = cudf.DataFrame, cudf.Series, cudf.Index


@dispatch.make_meta_dispatch.register(_CONTAINERS)
def _without_rows(data, index=None):
    return data[:0]


@dispatch.make_meta_obj.register(object)
def _describe(description, index=None):
    """Dask comes here for whatever derives from a cuDF object, such as `meta=("a", float)`."""
    if is_arraylike(description) and description.shape:
        return description[:0]
    meta = make_meta_object(description, None if index is None else index.to_pandas())
    return cudf.from_pandas(meta) if isinstance(meta, pd.DataFrame | pd.Series) else meta


@dispatch.meta_nonempty.register(_CONTAINERS)
def _with_two_rows(data):
    if data.ndim == 2:
        columns = {label: _with_two_rows(series) for label, series in data.items()}
        return cudf.DataFrame(columns, _with_two_rows(data.index))
    sample = dispatch.meta_nonempty(data.to_pandas())
    if sample.dtype == np.dtype(object):  # which Dask fills with what no GPU can hold
        is_decimal = isinstance(data.dtype, cudf.Decimal128Dtype)
        sample = sample.map(lambda _: Decimal(1) if is_decimal else "cat").astype(object)
    return cudf.from_pandas(sample)


@dispatch.concat_dispatch.register(_CONTAINERS)
def _concat(pieces, axis=0, join="outer", ignore_index=False, ignore_order=False, **options):
    if ignore_order:
        raise NotImplementedError("ignore_order parameter is not yet supported in dask-cudf")
    return cudf.concat(pieces, axis=axis, ignore_index=ignore_index)


@dispatch.categorical_dtype_dispatch.register(_CONTAINERS)
def _categorical_dtype(categories=None, ordered=False):
    return cudf.CategoricalDtype(categories, ordered)


@dispatch.is_categorical_dtype_dispatch.register((cudf.Series, cudf.Index, cudf.CategoricalDtype))
def _is_categorical(value):
    return isinstance(getattr(value, "dtype", value), cudf.CategoricalDtype)


@dispatch.tolist_dispatch.register((cudf.Series, cudf.Index))
def _to_list(values):
    return values.to_pandas().tolist()


@PandasBackendEntrypoint.to_backend_dispatch().register(_CONTAINERS)
def _to_pandas(data, nullable=False):
    return data.to_pandas(nullable=nullable)


@sizeof.register(_CONTAINERS)
def _count_bytes(data):
    columns = [series for _, series in data.items()] if data.ndim == 2 else [data]
    return sum(column.memory_usage() for column in columns)


@get_collection_type.register_lazy("cupy")
def _register_cupy():
    """A partition that turns into a CuPy array makes a Dask array, as a NumPy one does."""
    import cupy

    get_collection_type.register(cupy.ndarray, get_collection_type.dispatch(np.ndarray))
