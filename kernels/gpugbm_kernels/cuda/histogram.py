"""Compiles and launches histogram.cu. Numba cannot ask for its 64 KB of shared memory."""

from functools import cache
from pathlib import Path

import cupy as cp
import numpy as np

from gpugbm_kernels.cuda.jit import BLOCK, launch
from gpugbm_kernels.cuda.repeats import count_repeated_exponents
from gpugbm_kernels.cuda.shapes import SHAPES, WARP, blocks_to_fill
from gpugbm_kernels.device import Array
from gpugbm_kernels.fixed_point import USUAL_BITS
from gpugbm_kernels.layout import BYTE_BINS, BYTE_BITS, N_EXPONENTS, Bins, Books, Rows

_TABLE_BYTES = BYTE_BINS * WARP * 8


def source(width: int, threads: int, shares_bytes: bool) -> str:
    constants = {
        "WIDTH": width,
        "THREADS": threads,
        "SHARES_BYTES": int(shares_bytes),
        "BYTE_BITS": BYTE_BITS,
        "BYTE_BINS": BYTE_BINS,
        "N_EXPONENTS": N_EXPONENTS,
        "USUAL_BITS": USUAL_BITS,
    }
    header = "".join(f"constexpr int {name} = {value};\n" for name, value in constants.items())
    return header + Path(__file__).with_suffix(".cu").read_text("utf-8")


@cache
def _module(width: int, threads: int, shares_bytes: bool) -> cp.RawModule:
    return cp.RawModule(code=source(width, threads, shares_bytes))


def _clear(array: Array) -> None:
    array.data.memset_async(0, array.nbytes, cp.cuda.get_current_stream())


class Histograms:
    def __init__(self, bins: Bins, rows: Rows, books: Books) -> None:
        self._bins, self._rows, self._books = bins, rows, books
        self._threads = SHAPES.histogram_threads
        shares_bytes = bool((bins.columns.get()["bits"] < BYTE_BITS).any())
        module = _module(bins.by_row.shape[2], self._threads, shares_bytes)
        self._add_bytes, self._add_entries, self._count_exponents = map(
            module.get_function, ("add_bytes", "add_entries", "count_exponents")
        )
        self._add_bytes.max_dynamic_shared_size_bytes = _TABLE_BYTES
        self._n_rows = np.int64(rows.scores.shape[1])
        self._output = books.state["output"]
        self._row_grid = (blocks_to_fill(SHAPES.row_blocks_per_sm),)

    def count_exponents(self) -> None:
        exponents = self._books.exponents
        _clear(exponents)
        arguments = self._rows.gradients, self._output, exponents, self._n_rows
        self._count_exponents(self._row_grid, (BLOCK,), arguments)
        if len(self._rows.repeats):
            launch(count_repeated_exponents, self._row_grid, BLOCK, self._rows, self._books)

    def build(self, spans: Array, width: int) -> None:
        bins, rows, histograms = self._bins, self._rows, self._books.histograms
        _clear(histograms[:width])
        scales = self._books.state["gradient_scale"]  # the hessian's follows it
        common = rows.order, rows.gradients, spans, self._output, scales, histograms
        sizes = self._n_rows, np.int64(histograms.shape[1])
        counts = map(np.int32, (len(bins.by_row), width, SHAPES.histogram_least_rows))
        self._add_bytes(
            (blocks_to_fill(SHAPES.histogram_blocks_per_sm),),
            (self._threads,),
            (bins.by_row, bins.columns, *common, *sizes, *counts),
            shared_mem=_TABLE_BYTES,
        )
        if len(bins.entries):
            lanes = min(WARP, 1 << (len(bins.entries) // int(self._n_rows) // 2).bit_length())
            counts = map(np.int32, (width, lanes))
            arguments = bins.entry_starts, bins.entries, *common, *sizes, *counts
            self._add_entries(self._row_grid, (BLOCK,), arguments)
