"""Compiles and launches the kernels in histogram.cu.

They are in CUDA C++ because a thread block needs 64 KB of shared memory, which is more than a
kernel gets by default, and Numba has no way to ask for it.
"""

from functools import cache

import cupy as cp
import numpy as np

from gpugbm_kernels.bands import plan_bands
from gpugbm_kernels.cuda.cpp import load_module, read_source
from gpugbm_kernels.cuda.jit import BLOCK_DIM
from gpugbm_kernels.cuda.launch_shapes import SHAPES, grid_to_fill
from gpugbm_kernels.device import Array
from gpugbm_kernels.fixed_point import USUAL_BITS
from gpugbm_kernels.layout import (
    BYTE_BINS,
    BYTE_BITS,
    BinnedMatrix,
    RowBuffers,
    TreeBuffers,
)
from gpugbm_kernels.warp import WARP_SIZE

_TABLE_CELLS = BYTE_BINS * WARP_SIZE  # one for each bin in each shared-memory bank
_TABLE_BYTES = 8 * _TABLE_CELLS  # A cell is two int32.


def source(width: int, threads: int, shares_bytes: bool) -> str:
    """histogram.cu, with its constants defined for groups of `width` byte columns.

    `threads` is the size of a thread block, and `shares_bytes` whether any column has several
    features.
    """
    return read_source(
        "histogram.cu",
        WIDTH=width,
        THREADS=threads,
        SHARES_BYTES=int(shares_bytes),
        BYTE_BITS=BYTE_BITS,
        BYTE_BINS=BYTE_BINS,
        USUAL_BITS=USUAL_BITS,
    )


@cache
def _module(width: int, threads: int, shares_bytes: bool) -> cp.RawModule:
    return load_module(source(width, threads, shares_bytes))


class HistogramBuilder:
    """Queues the stage `BUILD_HISTOGRAMS` on the current stream."""

    def __init__(
        self,
        bins: BinnedMatrix,
        rows: RowBuffers,
        buffers: TreeBuffers,
        spans: Array,
        is_needed: Array,
    ) -> None:
        """`bins` and `is_needed` are those of a `ColumnSample`."""
        self._is_needed = is_needed
        bands = plan_bands(bins.fine_columns.get(), _TABLE_CELLS)
        self._bands = cp.asarray(bands[:, None].view(np.int64))
        self._bins, self._rows, self._buffers, self._spans = bins, rows, buffers, spans
        self._threads = SHAPES.histogram_threads
        # A whole byte's mask is 255, and that of a feature outside the bytes is -1.
        masks = buffers.features.get()["mask"]
        shares_bytes = bool((masks % BYTE_BINS != BYTE_BINS - 1).any())
        self._module = _module(bins.by_row.shape[2], self._threads, shares_bytes)
        self._add_bytes, self._add_fine = map(self._module.get_function, ("add_bytes", "add_fine"))
        for function in (self._add_bytes, self._add_fine):
            function.max_dynamic_shared_size_bytes = _TABLE_BYTES
        self._n_rows = np.int64(rows.scores.shape[1])
        self._n_groups = np.int32(len(bins.by_row))
        self._row_blocks = grid_to_fill(SHAPES.row_blocks_per_sm)

    def gather_columns(self, sources: Array) -> None:
        """Overwrite `bins.by_row` with these byte columns, once the spans list the root's rows."""
        source = self._bins.by_column, sources, self._rows.order, self._spans, self._buffers.state
        self._launch("gather_columns", *source, self._bins.by_row, self._n_rows, self._n_groups)

    def build(self) -> None:
        """Overwrite the histograms of this step's builds with the sums of the spans' rows."""
        histograms = self._buffers.histograms
        self._launch("clear_builds", self._buffers.state, histograms, np.int64(histograms.shape[1]))
        self._add(self._rows.gradients, histograms, counts_rows=False)
        if len(self._rows.unit_pairs):
            second_halves = histograms[:, histograms.shape[1] // 2 :]
            self._add(self._rows.unit_pairs, second_halves, counts_rows=True)

    def _add(self, pairs: Array, histograms: Array, counts_rows: bool) -> None:
        bins, n_bins = self._bins, np.int64(self._buffers.histograms.shape[1])
        arrays = self._rows.order, pairs, self._spans, self._buffers.state, histograms
        common = *arrays, self._n_rows, n_bins, np.bool_(counts_rows)
        shape = (grid_to_fill(SHAPES.histogram_blocks_per_sm),), (self._threads,)
        min_rows = np.int32(SHAPES.histogram_min_rows)
        arguments = bins.by_row, bins.columns, *common, self._n_groups, min_rows
        self._add_bytes(*shape, arguments, shared_mem=_TABLE_BYTES)
        if len(self._bands):
            fine = bins.fine, bins.fine_columns, self._bands, self._is_needed
            sizes = np.int32(len(self._bands)), min_rows, np.int32(len(bins.fine_columns))
            self._add_fine(*shape, (*fine, *common, *sizes), shared_mem=_TABLE_BYTES)
        if len(bins.entries):
            # Threads for each row: its average number of entries, rounded down to a power of two.
            lanes = min(WARP_SIZE, 1 << (len(bins.entries) // int(self._n_rows) // 2).bit_length())
            self._launch("add_entries", bins.entry_starts, bins.entries, *common, np.int32(lanes))

    def _launch(self, name: str, *arguments: Array) -> None:
        """Launch a kernel whose threads stride over its work."""
        self._module.get_function(name)((self._row_blocks,), (BLOCK_DIM,), arguments)
