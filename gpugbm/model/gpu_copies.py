"""Keeps a model's packed arrays on each GPU that has used them, until the model is freed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gpugbm.model.forest import Arrays, to_device
from gpugbm_kernels.device import Device


class _Copy(NamedTuple):
    arrays: Any
    original: Any  # Holding it keeps its `id`, which is the copy's key, from being reused.
    stream: Any  # Likewise for the stream's address, which is part of `owner`.
    owner: tuple[int, int | None]


class GpuCopies:
    """Several threads may use it at once, each on any stream.

    CuPy's pool gives freed memory back to the stream that allocated it, and reuses it there without
    waiting for other streams. So only the stream that uploaded a copy may still have work queued
    on it when a call returns. Any other stream is waited for.
    """

    def __init__(self) -> None:
        self._copies: dict[tuple[int, int], _Copy] = {}

    @contextmanager
    def on(self, device: Device, arrays: Arrays) -> Iterator[Arrays]:
        """Give a named tuple of host arrays on the device, for the work that the block queues."""
        if device.kind == "cpu":
            yield arrays
            return
        cuda = device.xp.cuda
        stream, key = cuda.get_current_stream(), (id(arrays), cuda.runtime.getDevice())
        # The per-thread default stream has one address, but is another stream in each thread.
        owner = stream.ptr, threading.get_ident() if stream.ptr == cuda.Stream.ptds.ptr else None
        if key not in self._copies:
            uploaded = _Copy(to_device(arrays, device), arrays, stream, owner)
            stream.synchronize()  # before another stream can read it
            self._copies.setdefault(key, uploaded)
        copy = self._copies[key]
        try:
            yield copy.arrays
        finally:
            if copy.owner != owner:
                stream.synchronize()
