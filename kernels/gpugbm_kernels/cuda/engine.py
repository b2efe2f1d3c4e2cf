"""Launches a tree's stages on the current stream, and records them as CUDA graphs."""

import gc
import threading
from collections.abc import Callable
from typing import Any

import cupy as cp
import cupyx
import numpy as np

from gpugbm_kernels.cuda import growth, partition, split
from gpugbm_kernels.cuda.histogram import Histograms
from gpugbm_kernels.cuda.jit import BLOCK_DIM, launch, view
from gpugbm_kernels.cuda.launch_shapes import MOST_ROWS_PER_LANE, SHAPES, WARP, grid_to_fill
from gpugbm_kernels.device import Array
from gpugbm_kernels.layout import BinnedMatrix, RowBuffers, Stage, TreeBuffers

_recording_locks: dict[int, threading.Lock] = {}


def _recording_lock() -> threading.Lock:
    """To wait for a whole GPU while any thread records a graph on it would spoil the recording."""
    return _recording_locks.setdefault(cp.cuda.runtime.getDevice(), threading.Lock())


def wait_for_all_streams() -> None:
    with _recording_lock():
        cp.cuda.runtime.deviceSynchronize()


class CudaEngine:
    """Implements `gpugbm_kernels.device.Engine`."""

    def __init__(self, bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers) -> None:
        self._stream = cp.cuda.get_current_stream()
        self._state, self._host_state = buffers.state, cupyx.empty_pinned(1, buffers.state.dtype)
        self._spans = cp.zeros((len(buffers.nodes) + len(buffers.builds) + 1, 2), np.int64)
        self._views = view(bins), view(rows), view(buffers), view(self._spans)
        self._histograms = Histograms(bins, rows, buffers)
        self._n_chunks = count_slices_and_chunks(0, len(buffers.features))[1]
        self._n_categorical_chunks = buffers.candidates.shape[1] - self._n_chunks
        self._row_blocks = grid_to_fill(SHAPES.row_blocks_per_sm)
        per_lane = rows.scores.shape[1] // (self._row_blocks * BLOCK_DIM)
        self._strip = WARP * min(max(per_lane, 1), SHAPES.rows_per_lane, MOST_ROWS_PER_LANE)
        self._graphs: dict[Callable[[], None], Any] = {}
        self._pinned: dict[int, np.ndarray] = {}

    def begin(self, state: np.ndarray) -> None:
        self._host_state[:] = state
        self._state.set(self._host_state, self._stream)

    def run(self, stage: Stage, width: int = 0) -> None:
        bins, rows, buffers, spans = self._views
        match stage:
            case Stage.COUNT_EXPONENTS:
                self._histograms.count_exponents()
            case Stage.START_TREE:
                launch(growth.start_tree, 1, WARP, rows, buffers, spans)
            case Stage.BUILD_HISTOGRAMS:
                self._histograms.build(self._spans, width)
            case Stage.TOTAL_ROOT:
                launch(growth.total_root, 1, 1, buffers, bins.columns)
            case Stage.SEARCH_NUMBERS:
                self._spread(split.search_numbers, width * self._n_chunks)
            case Stage.SEARCH_CATEGORIES:
                self._spread(split.search_categories, 2 * width * self._n_categorical_chunks)
            case Stage.PICK_SPLITS:
                self._spread(split.pick_splits, 2 * width)
            case Stage.CHOOSE_NODES:
                launch(growth.choose_nodes, 1, WARP, rows, buffers, spans, width, self._strip)
            case Stage.PARTITION:
                launch(partition.partition, self._row_blocks, BLOCK_DIM, *self._views, self._strip)
            case Stage.PLAN_BUILDS:
                launch(growth.plan_builds, 1, WARP, rows, buffers, spans, width)
            case Stage.REACH_LEAVES:
                launch(growth.lay_out_leaves, 1, WARP, rows, buffers, spans, self._strip)
                launch(
                    partition.reach_leaves, self._row_blocks, BLOCK_DIM, *self._views, self._strip
                )

    def _spread(self, kernel: Any, n_warps: int) -> None:
        per_block = split.WARPS_PER_BLOCK
        launch(kernel, -(-n_warps // per_block), per_block * WARP, self._views[2])

    def replay(self, queue_work: Callable[[], None]) -> None:
        if queue_work not in self._graphs:
            # The collector may free arrays, and RMM would do that on the stream being captured.
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                with _recording_lock():
                    self._graphs[queue_work] = self._record(queue_work)
            finally:
                if was_collecting:
                    gc.enable()
        self._graphs[queue_work].launch(self._stream)

    def _record(self, queue_work: Callable[[], None]) -> Any:
        self._stream.begin_capture()
        try:
            queue_work()
        except BaseException:
            self._stream.end_capture()
            raise
        return self._stream.end_capture()

    def fetch(self, array: Array, length: int) -> np.ndarray:
        if not array.size:
            return np.empty(array.shape, array.dtype)
        host = self._pinned.get(array.data.ptr)
        if host is None or len(host) < length:
            shape = (min(2 * length, len(array)), *array.shape[1:])
            host = self._pinned[array.data.ptr] = cupyx.empty_pinned(shape, array.dtype)
        return array[:length].get(self._stream, out=host[:length], blocking=False)

    def wait(self) -> None:
        self._stream.synchronize()

    def close(self) -> None:
        self._graphs.clear()


def count_slices_and_chunks(n_rows: int, n_features: int) -> tuple[int, int]:
    return 1, min(n_features, SHAPES.search_chunks)


def make_engine(bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers) -> CudaEngine:
    return CudaEngine(bins, rows, buffers)
