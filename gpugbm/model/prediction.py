"""Applies a model to the user's rows: predictions, SHAP values and leaf indices.

Each function reads `X` under the model's schema, picks a device, and works through the rows a block
at a time, so only the result has to fit in memory. `Booster` documents the arguments.

Predictions for a few rows take the shorter way of `few_rows.py`.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpugbm.backend import check_request, select_device
from gpugbm.checks import check_flag
from gpugbm.data.arrays import array_module
from gpugbm.data.cudf_interop import is_proxy
from gpugbm.data.per_row import read_margin
from gpugbm.data.tables.base import Table
from gpugbm.data.tables.read import read_table
from gpugbm.model import blocks, few_rows, forest, scan_tables, shap_values
from gpugbm.model.model import Model
from gpugbm.model.result_memory import new_result
from gpugbm.model.shap_paths import find_pairs
from gpugbm.notices import warn
from gpugbm.objectives.links import IDENTITY, Link
from gpugbm_kernels.cpu.scan import ScanForest
from gpugbm_kernels.device import Array, Device, to_host
from gpugbm_kernels.predict import Forest

# Work is counted in walks, each of one row from a root to a leaf. Under device="auto", rows on the
# host go to a GPU only from this many: they take one core about a second, as does starting CUDA.
_LEAST_GPU_WALKS = 1 << 27
_NO_MARGIN = (
    "This model was trained with a base_margin, but is given none, so its raw scores start from "
    "zero. Pass base_margin, or zeros if you mean that, as for the rate at unit exposure. In "
    "scikit-learn's searches, sklearn.set_config(enable_metadata_routing=True) passes it to score."
)
_UNEXPECTED_MARGIN = (
    "This model was trained without a base_margin, so the one given replaces its base score, and "
    "is not added to it. To add an offset, add it to the raw scores. Exposures "
    "belong in fit too."
)


def predict(model: Model, X: Any, *, raw: bool = False, **options: Any) -> Array:
    """Predictions on the target's scale, or raw scores: float64 [row] or [row, output]."""
    link = IDENTITY if check_flag("raw", raw) else model.link
    result = _predict_if_few(model, link, X, **options)
    if result is None:
        result = _map_scores(model, link.inverse, (model.n_outputs,), np.float64, X, **options)
    return result[:, 0] if model.n_outputs == 1 else result


def predict_class_codes(model: Model, X: Any, **options: Any) -> Array:
    """The position in `model.classes` of each row's most likely class.

    With several labels, it is 1 for each that a row probably has, and else 0: [row, label].
    """
    if model.is_multilabel:
        return (predict(model, X, raw=True, **options) > 0).astype(np.intp)
    scores = _predict_if_few(model, IDENTITY, X, **options)
    if scores is None:
        return _map_scores(model, _most_likely_class, (), np.intp, X, **options)
    if scores.size == 1:  # Python compares one number in a fifth of NumPy's time.
        return np.array([scores.item() > 0], np.intp)
    return _most_likely_class(scores.T).astype(np.intp)


def predict_contributions(
    model: Model,
    X: Any,
    *,
    base_margin: Any = None,
    iteration_range: Any = None,
    device: str = "auto",
    n_jobs: int | None = None,
) -> Array:
    """SHAP values with the bias last: float64 [row, feature + 1] or [row, output, feature + 1]."""
    table, trees = read_table(X, model.schema), tree_range(model, iteration_range)
    initial_scores = _initial_scores(model, base_margin, X, table)
    shape = (model.n_outputs, model.schema.n_features + 1)
    n_walks = shap_values.count_walks(model, trees, with_pairs=False)
    with (
        _choose_device(device, n_jobs, table, n_walks) as chosen,
        shap_values.block_explainer(model, trees, table, initial_scores, chosen) as explain_block,
    ):
        result = _join_blocks(model, explain_block, X, table, shape, np.float64, n_walks, chosen)
    return result[:, 0] if model.n_outputs == 1 else result


def predict_interactions(
    model: Model,
    X: Any,
    *,
    base_margin: Any = None,
    iteration_range: Any = None,
    device: str = "auto",
    n_jobs: int | None = None,
) -> Array:
    """SHAP interaction values: float64 [row, feature + 1, feature + 1], or [row, output, ...]."""
    table, trees = read_table(X, model.schema), tree_range(model, iteration_range)
    initial_scores = _initial_scores(model, base_margin, X, table)
    n_features = model.schema.n_features
    result, move = _new_result(X, table, (model.n_outputs, n_features + 1, n_features + 1))
    pairs = find_pairs(model.trees, model.shap_tables.paths, n_features) if model.trees else None
    n_walks = shap_values.count_walks(model, trees, with_pairs=True)
    # With many columns, the time goes into touching the result's memory.
    n_walks_in_all = n_walks + math.prod(result.shape[1:])
    with (
        _choose_device(device, n_jobs, table, n_walks) as chosen,
        shap_values.block_explainer(model, trees, table, initial_scores, chosen, pairs) as explain,
    ):

        def fill(rows: slice) -> None:
            shap_values.write_matrices(move(explain(rows)), pairs, result[rows])

        width = model.n_outputs * shap_values.count_slots(model, pairs)
        _fill_blocks(model, fill, table, width, n_walks_in_all, chosen)
    return result[:, 0] if model.n_outputs == 1 else result


def find_leaves(
    model: Model,
    X: Any,
    *,
    iteration_range: Any = None,
    device: str = "auto",
    n_jobs: int | None = None,
) -> Array:
    """The node at which each row ends in each tree: int32 [row, tree]."""
    table, trees = read_table(X, model.schema), tree_range(model, iteration_range)
    n_trees = trees.stop - trees.start
    with (
        _choose_device(device, n_jobs, table, n_trees) as chosen,
        _forest_on(chosen, model, trees, sparse=table.is_sparse) as packed,
    ):

        def find_in_block(rows: slice) -> Array:
            leaves = chosen.xp.empty((n_trees, rows.stop - rows.start), np.int32)
            if packed:
                chosen.find_leaves(packed, blocks.read_rows(table, rows, chosen), leaves)
            return leaves

        return _join_blocks(model, find_in_block, X, table, (n_trees,), np.int32, n_trees, chosen)


def tree_range(model: Model, iteration_range: Any) -> slice:
    """The slice of `model.trees` that a user's range of rounds stands for."""
    if iteration_range is None:
        return slice(0, model.n_used_rounds * model.n_outputs)
    try:
        start, stop = map(operator.index, iteration_range)
    except (TypeError, ValueError):
        raise TypeError(
            f"iteration_range must be two integers, (start, stop), not {iteration_range!r}."
        ) from None
    if not 0 <= start < stop <= model.n_rounds:
        raise ValueError(
            f"iteration_range needs 0 <= start < stop <= {model.n_rounds}, the number of "
            f"rounds, but is {iteration_range!r}. Pass None for all rounds up to the best."
        )
    return slice(start * model.n_outputs, stop * model.n_outputs)


def margin_warning(model: Model, has_margin: bool) -> str | None:
    """What to tell a user who passes a base margin although training had none, or the reverse."""
    inputs = model.schema.inputs
    if inputs is None or inputs.has_margin == has_margin:
        return None
    if not has_margin:
        return _NO_MARGIN
    return _UNEXPECTED_MARGIN if model.base_score.any() else None


def _predict_if_few(
    model: Model,
    link: Link,
    X: Any,
    *,
    base_margin: Any = None,
    iteration_range: Any = None,
    device: str = "auto",
    n_jobs: int | None = None,
) -> np.ndarray | None:
    """float64 [row, output], or None if X needs a table. The checks are those of a batch."""
    found = few_rows.read(model, X) if base_margin is None and device != "cuda" else None
    if found is None:
        return None
    trees = tree_range(model, iteration_range)
    if text := margin_warning(model, has_margin=False):
        warn(text)
    check_request(device, n_jobs)
    return few_rows.predict(model, *found, trees, link)


def _map_scores(
    model: Model,
    finish: Callable[[Array, Device], Array],
    shape: tuple[int, ...],
    dtype: type,
    X: Any,
    *,
    base_margin: Any = None,
    iteration_range: Any = None,
    device: str = "auto",
    n_jobs: int | None = None,
) -> Array:
    """Compute raw scores block by block, and keep only what `finish` makes of each block.

    `finish` takes float64 [output, row], and returns [*shape, row] of `dtype`.
    """
    table, trees = read_table(X, model.schema), tree_range(model, iteration_range)
    initial_scores = _initial_scores(model, base_margin, X, table)
    n_trees = trees.stop - trees.start
    with (
        _choose_device(device, n_jobs, table, n_trees) as chosen,
        _forest_on(chosen, model, trees, sparse=table.is_sparse) as packed,
    ):

        def predict_block(rows: slice) -> Array:
            scores = chosen.xp.empty((model.n_outputs, rows.stop - rows.start))
            scores[...] = chosen.asarray(initial_scores(rows))
            if packed:
                form = _for_block(model, packed, trees, table, scores.shape[1], chosen)
                chosen.add_leaf_values(form, blocks.read_rows(table, rows, chosen), scores, 0)
            return finish(scores, chosen)

        return _join_blocks(model, predict_block, X, table, shape, dtype, n_trees, chosen)


def _for_block(
    model: Model, packed: Forest, trees: slice, table: Table, n_rows: int, device: Device
) -> Forest | ScanForest:
    """The packed trees, or the same ones in the form for a scan if that is quicker."""
    if device.kind != "cpu" or n_rows < scan_tables.LEAST_ROWS:
        return packed
    tables = model.sparse_scan_forest if table.is_sparse else model.dense_scan_forest
    return scan_tables.quicker_form(packed, tables, trees, n_rows, table.dtype.itemsize)


def _most_likely_class(scores: Array, device: Device | None = None) -> Array:
    return scores.argmax(axis=0) if len(scores) > 1 else scores[0] > 0


def _initial_scores(
    model: Model, base_margin: Any, X: Any, table: Table
) -> Callable[[slice], Array]:
    """A function that gives some rows' scores before the first tree, broadcastable to a block."""
    margin = None
    if base_margin is not None:
        margin = read_margin(base_margin, X, table.n_rows, model.n_outputs)
    if text := margin_warning(model, margin is not None):
        warn(text)
    return lambda rows: model.base_score[:, None] if margin is None else margin[:, rows]


def _join_blocks(
    model: Model,
    compute: Callable[[slice], Array],
    X: Any,
    table: Table,
    shape: tuple[int, ...],
    dtype: type,
    walks_per_row: int,
    device: Device,
) -> Array:
    """Gather each block's result, [*shape, row], into one array of [row, *shape]."""
    result, move = _new_result(X, table, shape, dtype)
    rows_last = result.transpose(*range(1, result.ndim), 0)

    def fill(rows: slice) -> None:
        rows_last[..., rows] = move(compute(rows))

    _fill_blocks(model, fill, table, max(math.prod(shape), model.n_outputs), walks_per_row, device)
    return result


def _new_result(
    X: Any, table: Table, shape: tuple[int, ...], dtype: type = np.float64
) -> tuple[Array, Callable[[Array], Array]]:
    """Zeros of [row, *shape], and a function that moves an array to where they are.

    They are on the GPU if `X` is, unless `X` comes from `cudf.pandas` and so passes for pandas.
    """
    on_gpu = table.on_gpu and not is_proxy(X)
    result = new_result((table.n_rows, *shape), dtype, on_gpu)
    return result, array_module(on_gpu).asarray if on_gpu else to_host


def _fill_blocks(
    model: Model,
    fill: Callable[[slice], None],
    table: Table,
    width: int,
    walks_per_row: int,
    device: Device,
) -> None:
    """Call `fill` for each block, and then warn of what reading the rows has brought to light."""
    blocks.map_blocks(fill, table, width, walks_per_row, device)
    for text in model.mismatch_warnings(table.mismatches()):
        warn(text)


@contextmanager
def _forest_on(
    device: Device, model: Model, trees: slice, *, sparse: bool
) -> Iterator[Forest | None]:
    """Some of the model's trees, packed and on the device; None if the model has no trees."""
    if not model.trees:
        yield None
        return
    with model.gpu_copies.on(
        device, model.sparse_forest if sparse else model.dense_forest
    ) as packed:
        yield forest.select_trees(packed, trees)


def _choose_device(request: str, n_jobs: int | None, table: Table, walks_per_row: int) -> Device:
    if request == "auto" and not table.on_gpu and table.n_rows * walks_per_row < _LEAST_GPU_WALKS:
        request = "cpu"
    return select_device(request, n_jobs, own_stream=False)
