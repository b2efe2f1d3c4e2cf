"""Copies between the host and a GPU through pinned memory, which alone lets them run unattended."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cupy as cp
import cupyx
import numpy as np

from gpugbm_kernels.device import Array

# One thread copies about 8 GB/s into pinned memory, and the bus takes several times that. Pinning
# is slow too, so there are only two buffers for each thread, just large enough to hide a call.
_N_THREADS, _BUFFER_BYTES = 4, 1 << 22


def fetch(array: Array) -> np.ndarray:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    pinned = cupyx.empty_pinned(array.shape, array.dtype)
    return array.get(cp.cuda.get_current_stream(), out=pinned, blocking=False)


def wait() -> None:
    cp.cuda.get_current_stream().synchronize()


def upload(read: Callable[[slice], np.ndarray], target: Array) -> None:
    """Fill `target`, [row, column], with the host blocks that `read(rows)` returns, and wait.

    Threads read the blocks into a ring of pinned buffers, while earlier blocks cross the bus. Only
    this thread calls CUDA, as the others do not have its GPU as their current one.
    """
    stream, (n_rows, n_columns) = cp.cuda.get_current_stream(), target.shape
    step = max(1, min(n_rows, _BUFFER_BYTES // (n_columns * target.itemsize)))
    blocks = [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]
    ring = [cupyx.empty_pinned(step * n_columns, target.dtype) for _ in blocks[: 2 * _N_THREADS]]

    def stage(index: int) -> np.ndarray:
        """A block keeps its order, since a GPU transposes a frame's columns faster than a CPU."""
        block = read(blocks[index])
        buffer = ring[index % len(ring)][: block.size]
        is_by_column = abs(block.strides[0]) < abs(block.strides[1])
        staged = (
            buffer.reshape(block.shape[::-1]).T if is_by_column else buffer.reshape(block.shape)
        )
        np.copyto(staged, block)
        return staged

    try:
        with ThreadPoolExecutor(_N_THREADS, "gpugbm") as threads:
            staging = deque(threads.submit(stage, index) for index in range(len(ring)))
            sent = None
            for index, rows in enumerate(blocks):
                _send(staging.popleft().result(), target[rows], stream)
                sent_before, sent = sent, stream.record()
                if sent_before and (following := index - 1 + len(ring)) < len(blocks):
                    sent_before.synchronize()  # The block before this one has left its buffer.
                    staging.append(threads.submit(stage, following))
    finally:
        stream.synchronize()  # before the buffers are freed


def _send(staged: np.ndarray, target: Array, stream: cp.cuda.Stream) -> None:
    if staged.flags.c_contiguous:
        target.set(staged, stream)
    else:
        by_column = cp.empty(staged.shape[::-1], staged.dtype)
        by_column.set(staged.T, stream)
        target[...] = by_column.T
