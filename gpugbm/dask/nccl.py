"""The NCCL transport, for ranks that each have a GPU of their own.

The communicator is non-blocking and every wait is a poll, so that a rank can always be dismissed.
"""

import threading
from collections.abc import Callable
from time import monotonic, sleep

import cupy as cp
import nccl.core as nccl
import numpy as np

from gpugbm.collective import Collective, Reduction, Value
from gpugbm.dask.host import HostCollective
from gpugbm.dask.vigil import Dismissed, LinkBroken, Vigil
from gpugbm_kernels.device import Array, is_on_gpu

_SUCCESS, _IN_PROGRESS = 0, 7  # ncclResult_t
_OPERATIONS = {"sum": nccl.SUM, "max": nccl.MAX}
# A tree takes milliseconds, and even the shortest sleep would add a few percent to it.
_SPIN_SECONDS, _NAP_SECONDS = 0.02, 0.0005


def new_group() -> bytes:
    """The name under which ranks find each other. Rank 0 makes it."""
    return bytes(nccl.get_unique_id())


class NcclCollective(Collective):
    """Device arrays go by NCCL, on CuPy's current stream; all else goes by the host."""

    transport = "nccl"
    on_stream = True

    def __init__(self, host: HostCollective, vigil: Vigil, timeout: float) -> None:
        super().__init__(host.rank, host.size)
        self._host = host
        self._vigil = vigil
        self._timeout = timeout
        self._communicator = nccl.Communicator()
        # NCCL forbids any call on a communicator during or after its abort.
        self._calling = threading.Lock()
        self._abort: threading.Thread | None = None
        vigil.on_dismissal.append(self._start_abort)

    def join(self, group: bytes) -> None:
        """Meet the other ranks within the timeout."""
        deadline = monotonic() + self._timeout

        def look_up() -> None:
            self._vigil.check()
            if monotonic() > deadline:
                raise TimeoutError(f"the ranks did not meet within {self._timeout:g} s")

        name, config = nccl.UniqueId.from_bytes(group), nccl.NCCLConfig(blocking=False)
        self._use(lambda: self._communicator.initialize(self.size, self.rank, name, config))
        self._poll(lambda: True, look_up)
        # NCCL connects at the first collective, which must not be one that a graph captures.
        trial = cp.ones(1, np.int64)
        self._queue(trial, "sum", look_up)
        stream = cp.cuda.get_current_stream()
        self._poll(lambda: stream.done, look_up)

    def close(self) -> None:
        """Free the communicator. NCCL holds this up while a graph that captured it exists."""
        self._start_abort()
        assert self._abort is not None
        self._abort.join(self._timeout)

    def wait(self) -> None:
        stream = cp.cuda.get_current_stream()
        self._poll(lambda: stream.done, self._vigil.waiting)

    def _allreduce(self, array: Array, reduction: Reduction) -> None:
        if not is_on_gpu(array):
            self._host._allreduce(array, reduction)
        elif array.size:
            self._queue(array, reduction, self._vigil.waiting)
            if not cp.cuda.get_current_stream().is_capturing():
                self.wait()

    def _allgather(self, value: Value) -> list[Value]:
        return self._host._allgather(value)

    def _queue(self, array: Array, reduction: Reduction, look_up: Callable[[], None]) -> None:
        operation, stream = _OPERATIONS[reduction], cp.cuda.get_current_stream().ptr
        self._use(lambda: self._communicator.allreduce(array, array, operation, stream=stream))
        self._poll(lambda: True, look_up)  # a non-blocking call reaches its stream only later

    def _poll(self, is_done: Callable[[], bool], look_up: Callable[[], None]) -> None:
        start = monotonic()
        try:
            # An abort also empties the stream, so the communicator is asked last.
            while not is_done() & self._is_idle():
                look_up()
                sleep(_NAP_SECONDS if monotonic() - start > _SPIN_SECONDS else 0)
        except BaseException:
            # Unwinding frees memory, which may wait for a stream that only an abort can empty.
            self._start_abort()
            raise
        self._vigil.moving()

    def _is_idle(self) -> bool:
        status = int(self._use(self._communicator.get_async_error))
        if status not in (_SUCCESS, _IN_PROGRESS):
            detail = self._use(self._communicator.get_last_error)
            raise LinkBroken(f"NCCL reported: {nccl.get_error_string(status)} {detail}".strip())
        return status == _SUCCESS

    def _use(self, call: Callable[[], Value]) -> Value:
        with self._calling:
            if self._abort is not None:
                raise Dismissed
            return call()

    def _start_abort(self) -> None:
        """From any thread. It also frees a training thread that is stuck in a CUDA call."""
        with self._calling:
            if self._abort is None:
                self._abort = threading.Thread(
                    target=self._communicator.abort, name="gpugbm-nccl-abort", daemon=True
                )
                self._abort.start()
