"""Lazy predictions: graphs with a task for each partition, which run on any of Dask's schedulers.

`map_rows` makes the graph of a prediction, and `scoring` reuses `map_partitions_with_model`.
Where Dask's own `blockwise` and `map_partitions` cannot pair the arguments, the graph's layers are
written out. `dask.delayed` would cull the graph once for each of its arguments, and forget the
futures of persisted blocks as it does.
"""

import pickle
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import cloudpickle
import dask
import dask.array as da
import distributed
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from gpugbm.cluster.gpus import rmm_allocator
from gpugbm.dask.alignment import (
    Argument,
    PartitionPlan,
    are_paired,
    arguments_of,
    check_totals,
    concatenate,
    count_rows,
    is_frame,
    persist_together,
    plan_partitions,
    relabel,
    take_rows,
    whole_rows,
)
from gpugbm.dask.graph_runner import GraphRunner
from gpugbm.dask.row_order import RowSummary, check_order, indexes_to_compare, summarise_rows
from gpugbm.dask.versions import refuse_old_client
from gpugbm.dask.worker_memory import WorkerCpuDevice
from gpugbm.data.cudf_interop import is_cudf, is_proxy, on_default_stream
from gpugbm.data.partition import Partition
from gpugbm.data.sparse_matrix import is_sparse
from gpugbm.estimators.prediction import Predict, RowResult
from gpugbm.model.result_memory import check_room
from gpugbm.notices import redirecting_warnings
from gpugbm_kernels.device import Array, is_on_gpu

ToFrame = Callable[[Any, Array], Any]  # makes a partition's results a series or frame like it
_NAME = "prediction"


def map_rows(function: Predict, X: Any, margin: Any, output: RowResult, runner: GraphRunner) -> Any:
    """Apply `function(X, base_margin=margin)` to each partition, lazily.

    A frame gives a series or frame with its index and divisions, unless a row's result has two
    axes. An array gives an array with its chunks of rows.
    """
    shape = output.shape
    as_frame = is_frame(X) and len(shape) < 2
    to_frame: ToFrame | None = None
    empty = np.empty((0, *shape), output.dtype)
    if as_frame and output.labels is not None:
        # An array on a GPU cannot hold text or times, but a series there can.
        function, empty = partial(function, as_codes=True), np.empty(0, np.intp)
        to_frame = partial(_take_labels, _series_of_labels(output.labels, is_cudf(X._meta)))
    elif as_frame:
        naming = {"columns": list(output.names)} if shape else {"name": _NAME}
        to_frame = partial(_like_frame, **naming)
    template = _template(X._meta, empty, to_frame)
    predict: Callable[..., Any] = partial(_predict_rows, to_frame=to_frame, empty=empty)
    model = model_task(function)
    if margin is None and isinstance(X, da.Array):
        axes = tuple(range(2, 2 + len(shape)))
        return da.blockwise(
            *(predict, (0, *axes), whole_rows(X), (0, 1), model, None),
            new_axes=dict(zip(axes, shape, strict=True)),
            concatenate=True,
            meta=template,
            token="gpugbm-predict",
        )
    if as_frame:
        arguments = [margin]
        if margin is not None and not are_paired(X, margin):
            predict = partial(_predict_span, predict)
            n_rows = int(*runner.compute([X.shape[0]], "count the rows of X"))
            arguments = [_gather_argument("base_margin", margin, n_rows), _spans_of(X)]
        # Only a result that descends from X alone is joined to X's frame by position. Dask joins
        # any other by its index, which may repeat.
        return X.map_partitions(
            predict,
            model,
            *arguments,
            meta=template,
            enforce_metadata=False,
            token="gpugbm-predict",
        )

    data = Partition(X, None, base_margin=margin)
    results, lengths = map_partitions_with_model(
        partial(_predict_partition, predict), model, data, runner
    )
    arrays = [
        da.from_delayed(result, (n_rows, *shape), meta=template)
        for result, n_rows in zip(results, lengths, strict=True)
    ]
    return da.concatenate(arrays)


def _spans_of(X: Any) -> Any:
    """For each partition, the positions at which its rows start and stop.

    They are counted in the graph, because the partitions are not settled until it is computed: how
    many files Dask joins into one depends on the columns that the whole query reads.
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
    predict: Callable[..., Any], X: Any, function: Predict, margin: Any, span: Any
) -> Any:
    """Predict one partition, given the margins of all rows and the span of its own."""
    start, stop = span
    if stop - start != len(X):
        raise ValueError(
            "base_margin cannot be paired with this selection of X's partitions. Make it a column "
            "of the frame that X comes from, and pass that column."
        )
    return predict(X, function, relabel(take_rows(margin, start, stop), X))


def _predict_rows(
    X: Any, function: Predict, margin: Any = None, *, to_frame: ToFrame | None, empty: np.ndarray
) -> Any:
    _check_worker_room(X, empty)
    with rmm_allocator(), _stream_for(X):
        values = function(X, base_margin=margin)
        return values if to_frame is None else to_frame(X, values)


def _check_worker_room(X: Any, empty: np.ndarray) -> None:
    """Refuse a partition whose result would have the worker killed, and then the next one too.

    `empty` is a result of no rows. The prediction itself checks the memory of the host or the GPU.
    """
    try:
        worker = distributed.get_worker()
    except ValueError:  # Dask's local schedulers have no workers.
        return
    if not _gets_gpu_arrays(X):
        check_room(
            (count_rows(X), *empty.shape[1:]),
            empty.dtype,
            partial(WorkerCpuDevice, 1, worker),
            "It is one partition's, on a Dask worker. Make X's partitions smaller, with "
            "repartition or rechunk, or raise the workers' memory_limit.",
        )


def _stream_for(X: Any) -> AbstractContextManager[None]:
    """cuDF's containers belong to the default stream, even if Dask computes on the caller's."""
    return on_default_stream() if is_cudf(X) else nullcontext()


def _predict_partition(predict: Callable[..., Any], function: Predict, partition: Partition) -> Any:
    return predict(partition.X, function, partition.base_margin)


def _template(meta: Any, empty: np.ndarray, to_frame: ToFrame | None) -> Any:
    """An empty result, from which Dask learns its type."""
    if to_frame is not None:
        with _stream_for(meta):
            return to_frame(meta, empty)
    if empty.dtype.kind in "biuf" and _gets_gpu_arrays(meta):
        import cupy

        return cupy.asarray(empty)
    return empty


def _gets_gpu_arrays(meta: Any) -> bool:
    if is_proxy(meta):
        return False
    return is_cudf(meta) or is_on_gpu(meta.data if is_sparse(meta) else meta)


def _series_of_labels(labels: np.ndarray, for_cudf: bool) -> Any:
    """The classes as a series with a definite dtype.

    Dask cannot tell what a column of objects holds, and so cannot write it to Parquet.
    """
    import pandas as pd
    import pyarrow as pa

    dtype = None
    if isinstance(labels[0], str):
        dtype = "string"
    elif labels.dtype == object and not for_cudf:  # cuDF takes time zones only in pandas' dtype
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


def model_task(model: Callable[..., Any]) -> Delayed:
    """One task that all partitions depend on, so that the model reaches each worker once."""
    key = f"gpugbm-model-{uuid.uuid4().hex}"
    return dask.delayed(pickle.loads)(cloudpickle.dumps(model), dask_key_name=key)


def map_partitions_with_model(
    function: Callable[[Any, Partition], Any], model: Delayed, data: Partition, runner: GraphRunner
) -> tuple[list[Delayed], list[float]]:
    """Return a lazy `function(model, partition)` for each of X's partitions, and their lengths.

    A length is NaN if it is not known. If pairing the arguments takes lengths that are not known,
    the collections are persisted now to learn them.
    """
    arguments = arguments_of(data)
    collections = [argument.collection for argument in arguments.values()]
    lengths: list[Any] = [argument.lengths for argument in arguments.values()]
    if len(arguments) == 1:
        blocks = _blocks_of(collections[0])
        calls = [(_apply_to_X, function, TaskRef(model.key), TaskRef(x.key)) for x in blocks]
        return add_layer(calls, [model, blocks[0]]), lengths[0] or [np.nan] * len(blocks)

    if None in lengths:
        collections = persist_together(collections, runner.persist)
    fields = [_blocks_of(collection) for collection in collections]
    compared = indexes_to_compare(data)
    block_lengths, summaries = {}, {}
    for name, blocks, known in zip(arguments, fields, lengths, strict=True):
        if known is None or name in compared:
            summaries[name] = _summarise_blocks(name, blocks, name in compared, runner)
            known = [summary.n_rows for summary in summaries[name]]
        block_lengths[name] = [
            (block.key, n_rows) for block, n_rows in zip(blocks, known, strict=True)
        ]
    plans = plan_partitions(block_lengths, compared=compared)
    check_order({name: summaries[name] for name in compared})
    steps = [(_apply, function, TaskRef(model.key), each, task_refs(each.keys)) for each in plans]
    results = add_layer(steps, [model, *(blocks[0] for blocks in fields)])
    return results, [plan.n_rows for plan in plans]


def compare_indexes(data: Partition, runner: GraphRunner) -> None:
    """Raise if an argument has X's labels in another order. Only the indexes are computed."""
    summaries = {}
    for name in indexes_to_compare(data):
        given = getattr(data, name)
        if is_frame(given):
            summaries[name] = _summarise_blocks(name, _blocks_of(given.index), True, runner)
        else:
            summaries[name] = [summarise_rows(given, with_index=True)]
    check_order(summaries)


def _summarise_blocks(
    name: str, blocks: Sequence[Delayed], with_index: bool, runner: GraphRunner
) -> Sequence[RowSummary]:
    calls = [(summarise_rows, TaskRef(block.key), with_index) for block in blocks]
    return runner.compute(add_layer(calls, blocks[:1]), f"measure the partitions of {name}")


def _gather_argument(name: str, given: Any, n_rows: int) -> Delayed:
    """One task that holds all of an argument, which must have as many rows as X."""
    argument = Argument.of(name, given)
    check_totals({"X": [n_rows], name: argument.lengths})
    blocks = _blocks_of(argument.collection)
    call = (_concatenate_checked, name, n_rows, task_refs([block.key for block in blocks]))
    return add_layer([call], blocks[:1])[0]


def _concatenate_checked(name: str, n_rows: int, blocks: list[Any]) -> Any:
    check_totals({"X": [n_rows], name: list(map(count_rows, blocks))})
    return concatenate(blocks)


def add_layer(calls: Sequence[tuple[Any, ...]], below: Sequence[Any]) -> list[Delayed]:
    """A task for each function and its arguments, which may refer to the graphs of `below`."""
    name = f"gpugbm-predict-{uuid.uuid4().hex}"
    layer: dict[Key, Any] = {(name, i): Task((name, i), *call) for i, call in enumerate(calls)}
    graph = HighLevelGraph.from_collections(name, layer, dependencies=below)
    return [Delayed(key, graph, layer=name) for key in layer]


def task_refs(keys: Sequence[Key]) -> List:
    return List(*map(TaskRef, keys))


def _blocks_of(collection: Any) -> list[Delayed]:
    """A delayed object for each block, in order. All of them share one graph."""
    if isinstance(collection, Delayed):
        return [collection]
    if is_frame(collection):
        # Frames that were persisted together still declare their old partitions, even those that
        # Dask has since joined to others, and which are no longer in the graph.
        return [block for block in collection.to_delayed() if block.key in block.dask]
    return list(collection.to_delayed(optimize_graph=False).ravel())


def _apply(function: Callable[..., Any], model: Any, plan: PartitionPlan, blocks: list[Any]) -> Any:
    return function(model, plan.assemble(dict(zip(plan.keys, blocks, strict=True))))


def _apply_to_X(function: Callable[..., Any], model: Any, X: Any) -> Any:
    return function(model, Partition(X, None))


class ForwardingWarnings:
    """A function whose warnings reach the cluster's clients, each once from each worker.

    `already_warned` are the texts that the caller has had already, which are not sent again.
    """

    def __init__(self, function: Callable[..., Any], already_warned: Iterable[str] = ()) -> None:
        self._function = function
        self._sent = set(already_warned)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with redirecting_warnings(self._send):
            return self._function(*arguments, **options)

    def _send(self, text: str) -> None:
        if text not in self._sent:
            self._sent.add(text)
            distributed.warn(text)


def _predict_block(*arguments: object, **options: object) -> NoReturn:
    """What the graphs of a client of release 0.1.0 call. It learns that the versions differ."""
    refuse_old_client("predict")
