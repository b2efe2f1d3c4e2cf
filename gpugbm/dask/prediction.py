"""Lazy predictions, a task for each partition."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from gpugbm.dask.alignment import is_frame, take_rows, whole_rows
from gpugbm.dask.gpus import rmm_allocator
from gpugbm.dask.graphs import gather, map_parts, ship
from gpugbm.data.part import Part
from gpugbm.estimators.rows import Output, Predict
from gpugbm_kernels.device import Array, is_on_gpu

Framing = dict[str, Any] | None  # keywords for a series' or frame's constructor; None for an array


def map_rows(function: Predict, X: Any, margin: Any, output: Output, scheduler: Any) -> Any:
    """`function(X, base_margin=margin)` by partition.

    A frame gives a series or frame with its index and divisions, unless a row's result has two
    axes. An array gives an array with its chunks of rows.
    """
    shape = output.shape
    as_frame = is_frame(X) and len(shape) < 2
    framing = _framing_of(output) if as_frame else None
    template = _template(X._meta, np.empty((0, *shape), output.dtype), framing)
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
        if margin is not None and not _are_paired(X, margin):
            block = partial(_predict_span, block)
            n_rows = int(X.shape[0].compute(scheduler=scheduler))
            arguments = [gather("base_margin", margin, n_rows), _spans_of(X)]
        # Only a result that descends from X alone is joined to X's frame by position. Dask joins
        # any other by its index, which may repeat.
        return X.map_partitions(
            block, model, *arguments, meta=template, enforce_metadata=False, token="gpugbm-predict"
        )

    data = Part(X, None, base_margin=margin)
    results, lengths = map_parts(partial(_predict_part, block), model, data, scheduler)
    arrays = [
        da.from_delayed(result, (n_rows, *shape), meta=template)
        for result, n_rows in zip(results, lengths, strict=True)
    ]
    return da.concatenate(arrays)


def _are_paired(X: Any, margin: Any) -> bool:
    """Whether Dask itself would pair their partitions, as it does a frame's with its column's."""
    from dask.dataframe.dask_expr._expr import are_co_aligned

    if not is_frame(margin) or margin.divisions != X.divisions:
        return False
    return X.known_divisions or are_co_aligned(X.expr, margin.expr)


def _spans_of(X: Any) -> Any:
    """For each partition, the positions at which its rows start and stop.

    They are counted in the graph, as Dask joins files into partitions by the columns that the whole
    of a query reads.
    """
    import pandas as pd

    meta = pd.Series(dtype=np.int64)
    return X.map_partitions(_zero_and_length, meta=meta, enforce_metadata=False).cumsum()


def _zero_and_length(X: Any) -> Any:
    import pandas as pd

    return pd.Series([0, len(X)])


def _predict_span(
    block: Callable[..., Any], X: Any, function: Predict, margin: Any, span: Any
) -> Any:
    start, stop = span
    if stop - start != len(X):
        raise ValueError(
            "base_margin cannot be paired with this selection of X's partitions. Make it a column "
            "of the frame that X comes from, and pass that column."
        )
    return block(X, function, take_rows(margin, start, stop))


def _predict_block(X: Any, function: Predict, margin: Any = None, *, framing: Framing) -> Any:
    with rmm_allocator():
        values = function(X, base_margin=margin)
    return values if framing is None else _like_frame(X, values, framing)


def _predict_part(block: Callable[..., Any], function: Predict, part: Part) -> Any:
    return block(part.X, function, part.base_margin)


def _template(meta: Any, empty: np.ndarray, framing: Framing) -> Any:
    """An empty result, from which Dask learns its type."""
    if framing is not None:
        return _like_frame(meta, empty, framing)
    if empty.dtype.kind in "biuf" and (is_on_gpu(getattr(meta, "data", meta)) or is_on_gpu(meta)):
        import cupy

        return cupy.asarray(empty)
    return empty


def _framing_of(output: Output) -> dict[str, Any]:
    if output.shape:
        return {"columns": list(output.names)}
    if output.labels is None or output.labels.dtype != object:
        return {"name": "prediction"}
    import pandas as pd
    import pyarrow as pa

    # Dask cannot tell what a column of objects holds, and so cannot write it to Parquet.
    is_text = isinstance(output.labels[0], str)
    dtype = "string" if is_text else pd.ArrowDtype(pa.array(output.labels).type)
    return {"name": "prediction", "dtype": dtype}


def _like_frame(X: Any, values: Array, framing: dict[str, Any]) -> Any:
    from dask.dataframe.utils import meta_frame_constructor, meta_series_constructor

    constructor = meta_series_constructor if values.ndim == 1 else meta_frame_constructor
    return constructor(X)(values, index=X.index, **framing)
