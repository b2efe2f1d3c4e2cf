"""Estimates what a fit will allocate on a rank's device, so that it can be refused beforehand.

An estimate is a dict of bytes by purpose, and the error has a remedy for each purpose.
"""

from collections.abc import Sequence

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.tables.base import Table
from gpugbm.metrics import resolve_metrics
from gpugbm.objectives import Objective, resolve_objective
from gpugbm.objectives.links import IDENTITY
from gpugbm.params import Params
from gpugbm.training.capacity import buffer_bytes, plan_capacity
from gpugbm.training.column_shares import SharePlan
from gpugbm.training.leaf_size import count_halves, simplify_leaf_size
from gpugbm_kernels.cpu.host_memory import free_memory
from gpugbm_kernels.device import Array, Device, is_on_gpu

EvalArrays = tuple[MetaInfo, Sequence[Table]]  # one eval set

_REMEDIES = {
    "bins": "add workers, or drop rows or columns",
    "rows' state": "add workers, or use fewer rows or classes",
    "folds": "add workers, or use fewer folds",
    "eval sets": "use smaller eval sets",
    "histograms": "lower max_bin or max_depth, or drop columns",
    "nodes": "set max_depth or max_leaves",
}
_OUTPUT_BYTES = 16  # for each output of a row: a float64 score, and a float32 gradient and hessian
# A row's three items in `RowBuffers.order`, and its fixed-point gradient on a CPU or its target
# on a GPU.
_ORDER_BYTES = 20
_ROW_NUMBER_BYTES = 8  # Only row sampling needs each row's global number.
_UNIT_PAIR_BYTES = 16  # what row counts are summed from, and on a CPU its fixed-point form
_REFIT_BYTES = 16  # a row's leaf, and its residual's key and group
_REFIT_WEIGHT_BYTES = 16  # its weight as an integer, and the copy that a selection overwrites
_LOG_BYTES = 16  # a loss's clipped value, and the log of that
_HELD_OUT_BYTES = 4  # a row's item in the list of the fold that holds it out
_ENTRY_BYTES = 8  # An entry takes 4, and has a copy while the blocks' entries are concatenated.


def row_state_bytes(
    params: Params, info: MetaInfo, eval_sets: Sequence[EvalArrays], device: Device
) -> dict[str, int]:
    """What is known before the cuts are: the arrays with an item per row, and the eval sets."""
    objective = resolve_objective(params, info.n_classes)
    per_row = info.n_outputs * _OUTPUT_BYTES + _ORDER_BYTES + objective.scratch_bytes
    per_row += _ROW_NUMBER_BYTES * (params.subsample < 1)
    per_row += _UNIT_PAIR_BYTES * (count_halves(simplify_leaf_size(params, info)) - 1)
    if objective.leaf_quantile is not None:
        per_row += _REFIT_BYTES + _REFIT_WEIGHT_BYTES * (info.weight is not None)
    return {
        "rows' state": info.n_rows * per_row + _bytes_to_move([info.weight], device),
        "eval sets": _eval_bytes(params, objective, eval_sets, device),
    }


def _eval_bytes(
    params: Params, objective: Objective, eval_sets: Sequence[EvalArrays], device: Device
) -> int:
    """All eval sets' arrays, and the scratch of the largest, as they are measured in turn."""
    lasting = scratch = 0
    for info, tables in eval_sets:
        specs = resolve_metrics(params, objective).values()
        copied = [table for table in tables if table.on_gpu != (device.kind == "cuda")]
        lasting += sum(table.n_entries * table.dtype.itemsize for table in copied)
        scores = 8 * info.n_outputs * info.n_rows
        lasting += scores + _bytes_to_move([info.target, info.weight], device)
        # A loss takes an array like the scores. A link takes another, and its losses take logs.
        of_means = scores if objective.link == IDENTITY else 2 * scores + _LOG_BYTES * info.n_rows
        of_sorts = max(
            spec.bytes_per_row * info.n_rows + spec.bytes_per_global_row * info.n_global_rows
            for spec in specs
        )
        scratch = max(scratch, of_means + of_sorts)
    return lasting + scratch


def _bytes_to_move(arrays: list[Array | None], device: Device) -> int:
    on_gpu = device.kind == "cuda"
    return sum(one.nbytes for one in arrays if one is not None and is_on_gpu(one) != on_gpu)


def fold_bytes(params: Params, info: MetaInfo, n_folds: int, device: Device) -> dict[str, int]:
    """What a fit that holds rows out has still to allocate for each row, once it has its bins."""
    # The folds after the first have raw scores too. Balanced class weights differ by fold, and the
    # held-out rows' targets are copied.
    n_floats = (n_folds - 1) * info.n_outputs + len(info.target)
    n_floats += n_folds * (params.class_weight == "balanced")
    per_row = 8 * n_floats + n_folds + _HELD_OUT_BYTES
    return row_state_bytes(params, info, [], device) | {"folds": per_row * info.n_rows}


def tree_bytes(
    params: Params,
    info: MetaInfo,
    n_nonzero: np.ndarray,
    layout: BinLayout,
    device: Device,
    collective: Collective,
) -> dict[str, int]:
    """The bins, and a tree's first buffers. Larger buffers are checked when a tree needs them.

    `n_nonzero` counts each feature's nonzero values over all ranks.
    """
    params = simplify_leaf_size(params, info)
    capacity = plan_capacity(params, info.n_global_rows, layout, device, collective)
    entries_per_row = n_nonzero[layout.has_entries].sum() / info.n_global_rows
    per_row = layout.byte_columns.size + layout.n_byte_columns + entries_per_row * _ENTRY_BYTES
    per_row += 2 * len(layout.fine_columns)
    n_slices, _ = device.count_slices_and_chunks(info.n_rows, len(layout.features))
    n_packed_bins = SharePlan(params, layout, collective.size).n_packed_bins
    buffers = buffer_bytes(capacity, layout, n_slices, n_packed_bins)
    return {"bins": int(info.n_rows * per_row), **buffers}


def check_memory(needs: dict[str, int], device: Device) -> None:
    """Raise MemoryError, naming each purpose that takes 5% or more, unless all of it fits."""
    total = sum(needs.values())
    free = device.memory_if_short(total)
    if free is None:
        return
    largest = sorted(
        (purpose for purpose in needs if 20 * needs[purpose] >= total), key=needs.__getitem__
    )
    details = "; ".join(
        f"{megabytes(needs[purpose])} for the {purpose} ({_REMEDIES[purpose]})"
        for purpose in largest[::-1]
    )
    host = free_memory()
    is_limited = device.kind == "cpu" and host.limit and host.n_bytes < total
    raise MemoryError(
        f"This fit needs at least {megabytes(total)} on {device.name}, where {megabytes(free)} "
        f"are free: {details}."
        + (f" Or raise this process's memory limit, set by {host.limit}." if is_limited else "")
    )


def megabytes(n_bytes: int) -> str:
    return f"{n_bytes / 1e6:,.0f} MB"
