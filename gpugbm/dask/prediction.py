"""Lazy predictions, a task for each partition."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import dask.array as da
import numpy as np

from gpugbm.dask.alignment import are_paired, is_frame, relabel, take_rows, whole_rows
from gpugbm.dask.gpus import rmm_allocator
from gpugbm.dask.graphs import gather, map_partitions_with_model, ship
from gpugbm.data.cudf_interop import is_cudf, is_proxy, on_default_stream
from gpugbm.data.partition import Partition
from gpugbm.data.sparse_matrix import is_sparse
from gpugbm.estimators.prediction import Predict, RowResult
from gpugbm_kernels.device import Array, is_on_gpu

Framing = Callable[[Any, Array], Any]  # makes a partition's results a series or frame like it
_NAME = "prediction"


def map_rows(function: Predict, X: Any, margin: Any, output: RowResult, scheduler: Any) -> Any:
    """`function(X, base_margin=margin)` by partition.

    A frame gives a series or frame with its index and divisions, unless a row's result has two
    axes. An array gives an array with its chunks of rows.
    """
    shape = output.shape
    as_frame = is_frame(X) and len(shape) < 2
    framing: Framing | None = None
    empty = np.empty((0, *shape), output.dtype)
    if as_frame and output.labels is not None:
        # An array on a GPU cannot hold text or times, but a series there can.
        function, empty = partial(function, as_codes=True), np.empty(0, np.intp)
        framing = partial(_take_labels, _series_of_labels(output.labels, is_cudf(X._meta)))
    elif as_frame:
        naming = {"columns": list(output.names)} if shape else {"name": _NAME}
        framing = partial(_like_frame, **naming)
    template = _template(X._meta, empty, framing)
    block: Callable[..., Any] = partial(_predict_block, framing=framing)
    model = ship(function)
    if margin is None and isinstance(X, da.Array):
        axes = tuple(range(2, 2 + len(shape)))
        return da.blockwise(
            *(block, (0, *axes), whole_rows(X), (0, 1), model, None),
            new_axes=dict(zip(axes, shape, strict=True)),
            concatenate=True,
            meta=template,
            token="gpugbm-predict",
        )
    if as_frame:
        arguments = [margin]
        if margin is not None and not are_paired(X, margin):
            block = partial(_predict_span, block)
            n_rows = int(X.shape[0].compute(scheduler=scheduler))
            arguments = [gather("base_margin", margin, n_rows), _spans_of(X)]
        # Only a result that descends from X alone is joined to X's frame by position. Dask joins
        # any other by its index, which may repeat.
        return X.map_partitions(
            block, model, *arguments, meta=template, enforce_metadata=False, token="gpugbm-predict"
        )

    data = Partition(X, None, base_margin=margin)
    results, lengths = map_partitions_with_model(
        partial(_predict_part, block), model, data, scheduler
    )
    arrays = [
        da.from_delayed(result, (n_rows, *shape), meta=template)
        for result, n_rows in zip(results, lengths, strict=True)
    ]
    return da.concatenate(arrays)


def _spans_of(X: Any) -> Any:
    """For each partition, the positions at which its rows start and stop.

    They are counted in the graph, as Dask joins files into partitions by the columns that the whole
    of a query reads.
    """
    import pandas as pd

    # Dask would give a series made from X itself X's index, which pandas cannot take from cuDF.
    index = X.map_partitions(attrgetter("index"), meta=X._meta.index, enforce_metadata=False)
    meta = pd.Series(dtype=np.int64)
    return index.map_partitions(_zero_and_length, meta=meta, enforce_metadata=False).cumsum()


def _zero_and_length(index: Any) -> Any:
    import pandas as pd

    return pd.Series([0, len(index)])


def _predict_span(
    block: Callable[..., Any], X: Any, function: Predict, margin: Any, span: Any
) -> Any:
    start, stop = span
    if stop - start != len(X):
        raise ValueError(
            "base_margin cannot be paired with this selection of X's partitions. Make it a column "
            "of the frame that X comes from, and pass that column."
        )
    return block(X, function, relabel(take_rows(margin, start, stop), X))


def _predict_block(
    X: Any, function: Predict, margin: Any = None, *, framing: Framing | None
) -> Any:
    with rmm_allocator(), _stream_for(X):
        values = function(X, base_margin=margin)
        return values if framing is None else framing(X, values)


def _stream_for(X: Any) -> AbstractContextManager[None]:
    """cuDF's containers belong to the default stream, even if Dask computes on the caller's."""
    return on_default_stream() if is_cudf(X) else nullcontext()


def _predict_part(block: Callable[..., Any], function: Predict, partition: Partition) -> Any:
    return block(partition.X, function, partition.base_margin)


def _template(meta: Any, empty: np.ndarray, framing: Framing | None) -> Any:
    """An empty result, from which Dask learns its type."""
    if framing is not None:
        with _stream_for(meta):
            return framing(meta, empty)
    if empty.dtype.kind in "biuf" and _gets_gpu_arrays(meta):
        import cupy

        return cupy.asarray(empty)
    return empty


def _gets_gpu_arrays(meta: Any) -> bool:
    if is_proxy(meta):
        return False
    return is_cudf(meta) or is_on_gpu(meta.data if is_sparse(meta) else meta)


def _series_of_labels(labels: np.ndarray, for_cudf: bool) -> Any:
    """Dask cannot tell what a column of objects holds, and so cannot write it to Parquet."""
    import pandas as pd
    import pyarrow as pa

    dtype = None
    if isinstance(labels[0], str):
        dtype = "string"
    elif labels.dtype == object and not for_cudf:  # which takes time zones only in pandas' dtype
        dtype = pd.ArrowDtype(pa.array(labels).type)
    return pd.Series(labels, dtype=dtype, name=_NAME)


def _take_labels(labels: Any, X: Any, codes: Array) -> Any:
    from dask.dataframe.utils import meta_series_constructor

    predicted = meta_series_constructor(X)(labels).take(codes)
    predicted.index = X.index
    return predicted


def _like_frame(X: Any, values: Array, **naming: Any) -> Any:
    from dask.dataframe.utils import meta_frame_constructor, meta_series_constructor

    constructor = meta_series_constructor if values.ndim == 1 else meta_frame_constructor
    return constructor(X)(values, index=X.index, **naming)
