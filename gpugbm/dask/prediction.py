"""Lazy predictions, a task for each partition."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from gpugbm.dask.alignment import is_frame, whole_rows
from gpugbm.dask.gpus import rmm_allocator
from gpugbm.dask.graphs import map_parts, ship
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
    block = partial(_predict_block, framing=framing)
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
    if as_frame and (margin is None or _are_paired(X, margin)):
        return X.map_partitions(
            block, model, margin, meta=template, enforce_metadata=False, token="gpugbm-predict"
        )

    data = Part(X, None, base_margin=margin)
    results, lengths = map_parts(partial(_predict_part, block), model, data, scheduler)
    if as_frame:
        import dask.dataframe as dd

        divisions = X.divisions if len(results) == X.npartitions else None
        return dd.from_delayed(results, meta=template, divisions=divisions, verify_meta=False)
    arrays = [
        da.from_delayed(result, (n_rows, *shape), meta=template)
        for result, n_rows in zip(results, lengths, strict=True)
    ]
    return da.concatenate(arrays)


def _are_paired(X: Any, margin: Any) -> bool:
    """Whether Dask itself would pair their partitions, as it does a frame's with its column's."""
    return is_frame(margin) and (margin.npartitions, margin.divisions) == (
        X.npartitions,
        X.divisions,
    )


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
