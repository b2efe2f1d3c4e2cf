"""The interface through which binning and prediction read features, a block at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from gpugbm.data.arrays import as_floats, float_dtype
from gpugbm.data.blocks import ALL, BLOCK_CELLS, fixed_slices
from gpugbm_kernels.device import Array, Device, is_on_gpu

# Sizes of blocks. On a CPU, a block should stay in the cache. On a GPU, its work should take longer
# than its launch. A block that is copied from the host gets there with fewer cells than one that is
# on the GPU already, and its copy takes memory.
_CACHED_CELLS, _STREAMED_CELLS, _RESIDENT_CELLS = 2**20, 2**21, 2**25
# The arrays of a CSR or CSC matrix: indptr (int64, from 0), indices (int32, ascending within a row
# or column) and values (of the table's dtype, and never zero).
Compressed: TypeAlias = tuple[Array, Array, Array]


class Mismatch(NamedTuple):
    """A sign that later data differs from the training data and is misread, as a warning's text."""

    column: int | None  # None if it concerns them all
    text: str


class Table(ABC):
    """One partition's features, in the schema's order. Several threads may read it at once.

    What its methods return may be a view of the user's data, and must not be written to.
    """

    n_rows: int
    n_columns: int
    on_gpu: bool
    dtype: np.dtype  # float32 if that holds every possible value exactly, else float64
    is_sparse = False
    is_stored = False  # its values are in a scratch file, and take no memory
    base: "Table | None" = None  # the table that this one was made from, if any

    @abstractmethod
    def dense(self, rows: slice, columns: slice) -> Array:
        """A block [row, column] of any strides. Categories are codes, and missing values NaN."""

    def mismatches(self) -> Iterator[Mismatch]:
        """The mismatches found so far. Some show only in the values, so ask after reading them."""
        return iter(()) if self.base is None else self.base.mismatches()

    def as_given(self) -> "Table":
        """The table in the user's own layout: a frame that is read as entries is dense again."""
        return self.base or self

    @property
    def n_entries(self) -> int:
        """How many values it stores, which for a dense table is all its cells."""
        return self.n_rows * self.n_columns

    def csr(self, rows: slice) -> Compressed:
        """The entries of some rows of a sparse table."""
        raise TypeError("A dense table has no compressed rows.")

    def csc(self, columns: slice) -> Compressed:
        """The entries of some columns of a sparse table."""
        raise TypeError("A dense table has no compressed columns.")

    def row_blocks(self, cells: int) -> Iterator[slice]:
        """Slices that cover the rows, each of about so many cells (entries, if sparse)."""
        return fixed_slices(0, self.n_rows, cells // self.n_columns)

    def block_cells(self, device: Device) -> int:
        """How many cells a block should have, for work on this device."""
        if device.kind == "cpu":
            return _CACHED_CELLS
        return _RESIDENT_CELLS if self.on_gpu else _STREAMED_CELLS

    def on(self, device: Device) -> "Table":
        """A table of the same values that is converted once and then stays on the device.

        For a CPU, a stored table stays in its file, and is only read once for its mismatches.
        """
        if self.is_stored and device.kind == "cpu":
            for rows in self.row_blocks(BLOCK_CELLS):
                self.dense(rows, ALL)
            return self
        converted = device.xp.empty((self.n_rows, self.n_columns), self.dtype)
        for rows in self.row_blocks(BLOCK_CELLS):
            converted[rows] = device.asarray(self.dense(rows, ALL))
        return ArrayTable(converted)


class ArrayTable(Table):
    """A 2-D NumPy or CuPy array of real numbers."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.n_rows, self.n_columns = array.shape
        self.on_gpu = is_on_gpu(array)
        self.dtype = float_dtype(array.dtype)

    def dense(self, rows: slice, columns: slice) -> Array:
        return as_floats(self._array[rows, columns], self.dtype)

    def on(self, device: Device) -> Table:
        array = self._array
        ready = type(array) is device.xp.ndarray and array.dtype == self.dtype
        return self if ready and array.flags.c_contiguous else super().on(device)
