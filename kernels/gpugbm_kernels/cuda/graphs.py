"""Records work as CUDA graphs, each of which then takes the host a single launch."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cupy as cp

from gpugbm_kernels.collector import collector_pause
from gpugbm_kernels.cuda.streams import stream_of_thread

_recording_locks: dict[int, threading.Lock] = {}


def _recording_lock() -> threading.Lock:
    """The current GPU's lock. Synchronising a GPU would spoil any thread's recording on it."""
    return _recording_locks.setdefault(cp.cuda.runtime.getDevice(), threading.Lock())


def wait_for_all_streams() -> None:
    """Wait for all work on the current GPU, once no other thread is recording a graph on it."""
    with _recording_lock():
        cp.cuda.runtime.deviceSynchronize()


def _allocate_unrecorded(allocate: Callable[[int], Any], n_bytes: int) -> Any:
    """An allocator such as RMM's queues work on the current stream, which no graph may capture."""
    if not cp.cuda.get_current_stream().is_capturing():
        return allocate(n_bytes)
    with stream_of_thread("allocate") as stream:
        block = allocate(n_bytes)
        stream.synchronize()  # Other streams may then use the block.
    return block


class GraphRecorder:
    """Implements `gpugbm_kernels.device.Recorder`, on the stream that is current when it is made.

    A graph keeps the addresses of the temporary arrays that its work allocated, long after they
    were freed. So they come from a pool that serves nothing else.
    """

    def __init__(self) -> None:
        self._stream = cp.cuda.get_current_stream()
        # The pool's memory is also held here, since a pool that runs short frees what seems unused.
        allocate, blocks = cp.cuda.get_allocator(), []

        def allocate_and_hold(n_bytes: int) -> Any:
            blocks.append(_allocate_unrecorded(allocate, n_bytes))
            return blocks[-1]

        self._pool, self._blocks = cp.cuda.MemoryPool(allocate_and_hold), blocks
        self._graphs: dict[Callable[[], None], Any] = {}  # None for work that has run only once

    def replay(self, queue_work: Callable[[], None]) -> None:
        if self._stream.is_capturing():  # It becomes part of another recorder's graph.
            queue_work()
        elif queue_work not in self._graphs:
            # The first time, kernels compile and connections open, which a recording forbids.
            self._run(queue_work)
            self._graphs[queue_work] = None
        else:
            if self._graphs[queue_work] is None:
                # The garbage collector may free arrays, which RMM would do on the captured stream.
                with collector_pause, _recording_lock():
                    self._graphs[queue_work] = self._record(queue_work)
            self._graphs[queue_work].launch(self._stream)

    def close(self) -> None:
        self._graphs.clear()
        self._pool.free_all_blocks()
        self._blocks.clear()

    def _run(self, queue_work: Callable[[], None]) -> None:
        with cp.cuda.using_allocator(self._pool.malloc):
            queue_work()

    def _record(self, queue_work: Callable[[], None]) -> Any:
        self._stream.begin_capture()
        try:
            self._run(queue_work)
        except BaseException:
            # The error may have spoilt the capture, whose own error must not take its place.
            with suppress(cp.cuda.runtime.CUDARuntimeError):
                self._stream.end_capture()
            raise
        return self._stream.end_capture()
