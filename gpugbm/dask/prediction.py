"""Lazy predictions, a task for each partition. They run on any of Dask's schedulers."""

import pickle
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle
import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from gpugbm.dask.alignment import is_frame, persist_together, plan, sources_of, whole_rows
from gpugbm.dask.gpus import rmm_allocator
from gpugbm.data.part import Part
from gpugbm_kernels.device import Array, is_on_gpu


def ship(function: Callable[..., Any]) -> Delayed:
    """One task that all partitions depend on, so that the model reaches each worker once."""
    key = f"gpugbm-model-{uuid.uuid4().hex}"
    return dask.delayed(pickle.loads)(cloudpickle.dumps(function), dask_key_name=key)


def map_rows(
    function: Callable[..., Array],
    X: Any,
    margins: tuple[Any, ...],
    shape: tuple[int, ...],
    dtype: Any,
    scheduler: Any,
) -> Any:
    """`function(X, *margins)` by partition. `margins` holds a base margin, None, or nothing.

    A frame gives a series or frame with its index and divisions, unless a row's result has two
    axes. An array gives an array with its chunks of rows.
    """
    margin = margins[0] if margins else None
    template = _template(X, shape, dtype)
    block = partial(_predict_block, n_margins=len(margins), as_frame=is_frame(X) and len(shape) < 2)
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
    if len(shape) < 2 and is_frame(X) and (margin is None or _are_paired(X, margin)):
        return X.map_partitions(
            block, model, margin, meta=template, enforce_metadata=False, token="gpugbm-predict"
        )

    parts, lengths = delayed_parts(Part(X, None, base_margin=margin), scheduler)
    results = [dask.delayed(block)(part["X"], model, part.get("base_margin")) for part in parts]
    if hasattr(template, "iloc"):
        import dask.dataframe as dd

        divisions = X.divisions if len(results) == X.npartitions else None
        return dd.from_delayed(results, meta=template, divisions=divisions, verify_meta=False)
    arrays = [
        da.from_delayed(result, (n_rows, *shape), meta=template)
        for result, n_rows in zip(results, lengths, strict=True)
    ]
    return da.concatenate(arrays)


def delayed_parts(data: Part, scheduler: Any) -> tuple[list[dict[str, Any]], list[float]]:
    """Each partition's fields, cut alike, and its number of rows (NaN if that is not known).

    If that takes lengths which are not known, the collections are persisted now to learn them.
    """
    sources = sources_of(data)
    collections = [source.collection for source in sources.values()]
    lengths: Any = [source.lengths for source in sources.values()]
    if len(sources) > 1 and None in lengths:
        collections = persist_together(collections, lambda c: dask.persist(*c, scheduler=scheduler))
    blocks = [_delayed_blocks(collection) for collection in collections]
    if len(sources) == 1:
        return [{"X": x} for x in blocks[0]], list(lengths[0] or [np.nan] * len(blocks[0]))

    unknown = [
        known or [dask.delayed(np.shape)(block)[0] for block in field]
        for known, field in zip(lengths, blocks, strict=True)
    ]
    lengths = dask.compute(*unknown, scheduler=scheduler)
    layouts = {
        name: [(block.key, n_rows) for block, n_rows in zip(field, known, strict=True)]
        for name, field, known in zip(sources, blocks, lengths, strict=True)
    }
    by_key = {block.key: block for field in blocks for block in field}
    parts = [
        {
            name: dask.delayed(partial(recipe.join, name))([by_key[span.key] for span in spans])
            for name, spans in recipe.spans.items()
        }
        for recipe in plan(layouts)
    ]
    return parts, list(lengths[0])


def _delayed_blocks(collection: Any) -> list[Delayed]:
    if isinstance(collection, Delayed):
        return [collection]
    if is_frame(collection):
        return collection.to_delayed()
    return list(collection.to_delayed(optimize_graph=False).ravel())


def _are_paired(X: Any, margin: Any) -> bool:
    """Whether Dask itself would pair their partitions, as it does a frame's with its column's."""
    return is_frame(margin) and (margin.npartitions, margin.divisions) == (
        X.npartitions,
        X.divisions,
    )


def _predict_block(
    X: Any, function: Callable[..., Array], margin: Any = None, *, n_margins: int, as_frame: bool
) -> Any:
    with rmm_allocator():
        values = function(X, *[margin][:n_margins])
    return _like_frame(X, values) if as_frame else values


def _template(X: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """An empty result, from which Dask learns its type."""
    empty = np.empty((0, *shape), dtype)
    if is_frame(X) and len(shape) < 2:
        return _like_frame(X._meta, empty)
    meta = X._meta
    if empty.dtype.kind in "biuf" and (is_on_gpu(getattr(meta, "data", meta)) or is_on_gpu(meta)):
        import cupy

        return cupy.asarray(empty)
    return empty


def _like_frame(X: Any, values: Array) -> Any:
    from dask.dataframe.utils import meta_frame_constructor, meta_series_constructor

    constructor = meta_series_constructor if values.ndim == 1 else meta_frame_constructor
    return constructor(X)(values, index=X.index)
