"""Builds graphs that apply a model to each partition. They run on any of Dask's schedulers.

The layers are written out, as `dask.delayed` would cull the graph once for each of its arguments,
and forget the futures of persisted blocks as it does.
"""

import pickle
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import dask
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from gpugbm.dask.alignment import (
    Argument,
    Recipe,
    arguments_of,
    check_totals,
    concatenate,
    count_rows,
    is_frame,
    persist_together,
    plan,
)
from gpugbm.dask.row_order import Rows, check_order, indexes_to_compare, measure_rows
from gpugbm.data.partition import Partition


def ship(model: Callable[..., Any]) -> Delayed:
    """One task that all partitions depend on, so that the model reaches each worker once."""
    key = f"gpugbm-model-{uuid.uuid4().hex}"
    return dask.delayed(pickle.loads)(cloudpickle.dumps(model), dask_key_name=key)


def map_partitions_with_model(
    function: Callable[[Any, Partition], Any], model: Delayed, data: Partition, scheduler: Any
) -> tuple[list[Delayed], list[float]]:
    """`function(model, part)` for each of X's partitions, and its rows (NaN if not known).

    If aligning takes lengths that are not known, the collections are persisted now to learn them.
    """
    sources = arguments_of(data)
    collections = [source.collection for source in sources.values()]
    lengths: list[Any] = [source.lengths for source in sources.values()]
    if len(sources) == 1:
        blocks = _blocks_of(collections[0])
        calls = [(_apply_to_X, function, TaskRef(model.key), TaskRef(x.key)) for x in blocks]
        return add_layer(calls, [model, blocks[0]]), lengths[0] or [np.nan] * len(blocks)

    if None in lengths:
        collections = persist_together(collections, lambda c: dask.persist(*c, scheduler=scheduler))
    fields = [_blocks_of(collection) for collection in collections]
    compared = indexes_to_compare(data)
    layouts, measures = {}, {}
    for name, blocks, known in zip(sources, fields, lengths, strict=True):
        if known is None or name in compared:
            measures[name] = _measure(blocks, name in compared, scheduler)
            known = [rows.count for rows in measures[name]]
        layouts[name] = [(block.key, n_rows) for block, n_rows in zip(blocks, known, strict=True)]
    recipes = plan(layouts, compared=compared)
    check_order({name: measures[name] for name in compared})
    steps = [
        (_apply, function, TaskRef(model.key), each, references(each.keys)) for each in recipes
    ]
    results = add_layer(steps, [model, *(blocks[0] for blocks in fields)])
    return results, [recipe.n_rows for recipe in recipes]


def compare_indexes(data: Partition, scheduler: Any) -> None:
    """Compute only the indexes that may order X's labels otherwise, and raise if one does."""
    measures = {}
    for name in indexes_to_compare(data):
        given = getattr(data, name)
        if is_frame(given):
            measures[name] = _measure(_blocks_of(given.index), True, scheduler)
        else:
            measures[name] = [measure_rows(given, with_index=True)]
    check_order(measures)


def _measure(blocks: Sequence[Delayed], with_index: bool, scheduler: Any) -> Sequence[Rows]:
    calls = [(measure_rows, TaskRef(block.key), with_index) for block in blocks]
    return dask.compute(*add_layer(calls, blocks[:1]), scheduler=scheduler)


def gather(name: str, given: Any, n_rows: int) -> Delayed:
    """One task that holds all of an argument, which must have as many rows as X."""
    source = Argument.of(name, given)
    check_totals({"X": [n_rows], name: source.lengths})
    blocks = _blocks_of(source.collection)
    call = (_join, name, n_rows, references([block.key for block in blocks]))
    return add_layer([call], blocks[:1])[0]


def _join(name: str, n_rows: int, blocks: list[Any]) -> Any:
    check_totals({"X": [n_rows], name: list(map(count_rows, blocks))})
    return concatenate(blocks)


def add_layer(calls: Sequence[tuple[Any, ...]], below: Sequence[Any]) -> list[Delayed]:
    """A task for each function and its arguments, which may refer to the graphs of `below`."""
    name = f"gpugbm-predict-{uuid.uuid4().hex}"
    layer: dict[Key, Any] = {(name, i): Task((name, i), *call) for i, call in enumerate(calls)}
    graph = HighLevelGraph.from_collections(name, layer, dependencies=below)
    return [Delayed(key, graph, layer=name) for key in layer]


def references(keys: Sequence[Key]) -> List:
    return List(*map(TaskRef, keys))


def _blocks_of(collection: Any) -> list[Delayed]:
    """All of them share one graph."""
    if isinstance(collection, Delayed):
        return [collection]
    if is_frame(collection):
        # Frames persisted together declare their old partitions, also if Dask has joined some.
        return [block for block in collection.to_delayed() if block.key in block.dask]
    return list(collection.to_delayed(optimize_graph=False).ravel())


def _apply(function: Callable[..., Any], model: Any, recipe: Recipe, blocks: list[Any]) -> Any:
    return function(model, recipe.assemble(dict(zip(recipe.keys, blocks, strict=True))))


def _apply_to_X(function: Callable[..., Any], model: Any, X: Any) -> Any:
    return function(model, Partition(X, None))
