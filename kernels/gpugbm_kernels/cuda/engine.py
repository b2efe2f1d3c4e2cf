"""Queues a tree's stages on the current stream, records them as graphs, and fetches results."""

import gc
import threading
from collections.abc import Callable
from typing import Any

import cupy as cp
import cupyx
import numpy as np

from gpugbm_kernels.cuda.stages import StageLauncher
from gpugbm_kernels.device import Array
from gpugbm_kernels.layout import BinnedMatrix, RowBuffers, Stage, TreeBuffers

_recording_locks: dict[int, threading.Lock] = {}


def _recording_lock() -> threading.Lock:
    """The current GPU's lock. Synchronising a GPU would spoil any thread's recording on it."""
    return _recording_locks.setdefault(cp.cuda.runtime.getDevice(), threading.Lock())


class _CollectorPause:
    """While any thread is inside, Python collects no garbage. Its switch is process-wide."""

    def __init__(self) -> None:
        self._lock, self._n_inside, self._was_enabled = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_inside:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._n_inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if not self._n_inside and self._was_enabled:
                gc.enable()


_collector_pause = _CollectorPause()


def wait_for_all_streams() -> None:
    """Wait for all work on the current GPU, once no other thread is recording a graph on it."""
    with _recording_lock():
        cp.cuda.runtime.deviceSynchronize()


class CudaEngine:
    """Implements `gpugbm_kernels.device.Engine`, which documents the methods."""

    def __init__(self, bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers) -> None:
        self._stream = cp.cuda.get_current_stream()
        self._state, self._host_state = buffers.state, cupyx.empty_pinned(1, buffers.state.dtype)
        self._stages = StageLauncher(bins, rows, buffers)
        self._graphs: dict[Callable[[], None], Any] = {}
        self._pinned: dict[int, np.ndarray] = {}  # the host buffers of `fetch`, by device address

    def begin(self, state: np.ndarray) -> None:
        self._host_state[:] = state
        self._state.set(self._host_state, self._stream)

    def run(self, stage: Stage, width: int = 0) -> None:
        self._stages.run(stage, width)

    def replay(self, queue_work: Callable[[], None]) -> None:
        if queue_work not in self._graphs:
            # The garbage collector may free arrays, which RMM would do on the captured stream.
            with _collector_pause, _recording_lock():
                self._graphs[queue_work] = self._record(queue_work)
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


def make_engine(bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers) -> CudaEngine:
    return CudaEngine(bins, rows, buffers)
