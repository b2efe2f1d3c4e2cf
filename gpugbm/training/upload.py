"""Keeps a copy of a rank's dense host rows on its GPU, from finding the cuts until they are binned.

Both steps read all of the features. So without the copy, the features cross the bus twice, the
first time as strided batches of columns. That is left for data that the GPU has no room for.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gpugbm.data.bin_layout import BinLayout
from gpugbm.data.binned_matrix import bin_rows
from gpugbm.data.blocks import ALL
from gpugbm.data.cuts import sorting_bytes
from gpugbm.data.tables.base import ArrayTable, Table
from gpugbm_kernels.device import Device
from gpugbm_kernels.layout import BinnedMatrix

_BINNED_CELL_BYTES = 2  # A cell's byte is stored by row and by column.
# CUDA takes the memory for kernels, graphs and NCCL from the driver, and not from CuPy's pool.
_DRIVER_BYTES = 1 << 29


def is_to_upload(table: Table, device: Device) -> bool:
    return device.kind == "cuda" and not table.on_gpu and not table.is_sparse


def upload(table: Table, device: Any) -> Table:
    """A dense host table's copy on a GPU."""
    array = device.xp.empty((table.n_rows, table.n_columns), table.dtype)
    device.upload(lambda rows: table.dense(rows, ALL), array)
    return ArrayTable(array)


class UploadedTables:
    """`tables` are the given ones, or their copies while there is room for those.

    Ranks may differ in that, since it changes no result and no collective call.
    """

    def __init__(self, tables: Sequence[Table], is_weighted: bool, device: Device) -> None:
        self.tables, self._given, self._device = tables, tables, device
        on_host = [table for table in tables if is_to_upload(table, device)]
        n_bytes = sum(table.n_entries * table.dtype.itemsize for table in on_host)
        if not n_bytes:
            return
        bins = _BINNED_CELL_BYTES * sum(table.n_entries for table in tables)
        spare = max(bins, sorting_bytes(tables, is_weighted))
        if device.memory_if_short(n_bytes + spare + _DRIVER_BYTES) is None:
            # Only an allocation shows whether a memory pool has a limit. The next steps reuse it.
            with suppress(MemoryError):
                _reserved = device.xp.empty(spare, np.uint8)
                self.tables = [upload(one, device) if one in on_host else one for one in tables]

    def make_room(self, n_bytes: int) -> None:
        """Free the copies, if `n_bytes` cannot be allocated beside them."""
        if self.tables is not self._given and self._device.memory_if_short(n_bytes) is not None:
            self.tables = self._given

    def bin_rows(self, layout: BinLayout) -> BinnedMatrix:
        """Bin the rows, and free the copies."""
        copies, self.tables = self.tables, self._given
        if copies is not self._given:
            with suppress(MemoryError):  # Features that are stored as entries may need their room.
                return bin_rows(copies, layout, self._device)
        del copies
        return bin_rows(self._given, layout, self._device)
