"""What a fit will allocate on a rank's device, worked out before it does."""

from collections.abc import Sequence

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.tables.base import Table
from gpugbm.params import Params
from gpugbm.training.workspace import buffer_bytes, plan_capacity
from gpugbm_kernels.device import Device
from gpugbm_kernels.layout import NONE

_REMEDIES = {
    "bins": "add workers, or drop rows or columns",
    "rows' state": "add workers, or use fewer rows or classes",
    "eval sets": "use smaller eval sets",
    "histograms": "lower max_bin or max_depth, or drop columns",
    "nodes": "set max_depth or max_leaves",
}
_OUTPUT_BYTES = 16  # a row's score, gradient and hessian
_ORDER_BYTES = 20  # its three places in `RowBuffers.order`, and its packed gradient or its leaf
_ENTRY_BYTES = 8  # 4, and as much again while the blocks are joined


def row_state_bytes(
    params: Params, info: MetaInfo, eval_tables: Sequence[Table], device: Device
) -> dict[str, int]:
    n_outputs = info.n_outputs
    per_row = n_outputs * _OUTPUT_BYTES + _ORDER_BYTES + 8 * (params.subsample < 1)
    copied = [table for table in eval_tables if table.on_gpu != (device.kind == "cuda")]
    return {
        "rows' state": info.n_rows * per_row,
        "eval sets": sum(table.n_entries * table.dtype.itemsize for table in copied)
        + sum(table.n_rows * n_outputs * _OUTPUT_BYTES for table in eval_tables),
    }


def tree_bytes(
    params: Params,
    info: MetaInfo,
    n_nonzero: np.ndarray,
    layout: BinLayout,
    device: Device,
    collective: Collective,
) -> dict[str, int]:
    """The bins, and the first tables for a tree. Larger ones are checked when a tree needs them."""
    capacity = plan_capacity(params, info.n_global_rows, layout, device, collective)
    features = layout.features
    entries_per_row = n_nonzero[features["column"] == NONE].sum() / info.n_global_rows
    per_row = layout.byte_columns.size + layout.n_byte_columns + entries_per_row * _ENTRY_BYTES
    n_slices, _ = device.count_slices_and_chunks(info.n_rows, len(features))
    return {"bins": int(info.n_rows * per_row), **buffer_bytes(capacity, layout, n_slices)}


def check_memory(needs: dict[str, int], device: Device) -> None:
    total = sum(needs.values())
    free = device.memory_if_short(total)
    if free is None:
        return
    largest = sorted((part for part in needs if 20 * needs[part] >= total), key=needs.__getitem__)
    parts = "; ".join(
        f"{_megabytes(needs[part])} for the {part} ({_REMEDIES[part]})" for part in largest[::-1]
    )
    raise MemoryError(
        f"This fit needs at least {_megabytes(total)} on {device.name}, where {_megabytes(free)} "
        f"are free: {parts}."
    )


def _megabytes(n_bytes: int) -> str:
    return f"{n_bytes / 1e6:,.0f} MB"
