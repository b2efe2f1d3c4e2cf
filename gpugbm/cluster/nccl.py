"""The NCCL transport, for ranks that each have a GPU of their own.

The communicator is non-blocking and every wait is a poll, so that a rank can always be cancelled.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic, sleep

import cupy as cp
import nccl.core as nccl
import numpy as np

from gpugbm.cluster.allreduce import HostCollective
from gpugbm.cluster.cancellation import AttemptCancelled, CancellationToken
from gpugbm.cluster.sockets import PeerUnreachable
from gpugbm.collective import Collective, Reduction, Value
from gpugbm_kernels.device import Array, is_on_gpu

NcclCall = Callable[..., None]  # one of a communicator's collectives

_SUCCESS, _IN_PROGRESS = 0, 7  # ncclResult_t
_OPERATIONS = {"sum": nccl.SUM, "max": nccl.MAX}
# A wait spins at first, and only then sleeps between polls. A tree takes milliseconds, and even the
# shortest sleep would add a few percent to it.
_SPIN_SECONDS, _SLEEP_SECONDS = 0.02, 0.0005
_TRIAL_WORDS = 1, 1 << 13, 1 << 19  # about a node count, a histogram and a level of them


def new_unique_id() -> bytes:
    """The id under which the ranks find each other. Rank 0 makes it, and sends it to the others."""
    return bytes(nccl.get_unique_id())


class NcclCollective(Collective):
    """Device arrays go by NCCL, on CuPy's current stream; all else goes by the host."""

    transport = "nccl"
    on_stream = True

    def __init__(self, host: HostCollective, token: CancellationToken, timeout: float) -> None:
        if os.environ.get("NCCL_COMM_BLOCKING") == "1":  # It overrides the communicator's config.
            raise RuntimeError("with NCCL_COMM_BLOCKING=1, a lost worker would hang the others")
        super().__init__(host.rank, host.size)
        self._host = host
        self._token = token
        self._timeout = timeout
        self._communicator = nccl.Communicator()
        # NCCL forbids any call on a communicator during or after its abort.
        self._lock = threading.Lock()
        self._abort_thread: threading.Thread | None = None
        token.on_cancel.append(self._start_abort)

    def initialize(self, unique_id: bytes) -> None:
        """Connect to the other ranks, which must all call this within the timeout."""
        deadline = monotonic() + self._timeout

        def check_deadline() -> None:
            self._token.raise_if_cancelled()
            if monotonic() > deadline:
                raise TimeoutError(f"the ranks did not meet within {self._timeout:g} s")

        nccl_id, config = nccl.UniqueId.from_bytes(unique_id), nccl.NCCLConfig(blocking=False)
        self._call(lambda: self._communicator.initialize(self.size, self.rank, nccl_id, config))
        self._poll(lambda: True, check_deadline)
        # NCCL connects anew for each algorithm, which it picks by the call and the size. A failure
        # to do so should come now, while the ranks can still fall back on the host.
        communicator, stream = self._communicator, cp.cuda.get_current_stream()
        for n_words in _TRIAL_WORDS:
            trial = cp.zeros((self.size, -(-n_words // self.size)), np.int64)
            for call in (
                partial(communicator.allreduce, trial, trial),
                partial(communicator.reduce_scatter, trial, trial[self.rank]),
            ):
                self._enqueue(call, "sum", check_deadline)
            self._poll(lambda: stream.done, check_deadline)

    def close(self) -> None:
        """Free the communicator. NCCL holds this up while a graph that captured it exists."""
        self._start_abort()
        assert self._abort_thread is not None
        self._abort_thread.join(self._timeout)

    def wait(self) -> None:
        stream = cp.cuda.get_current_stream()
        self._poll(lambda: stream.done, self._token.note_waiting)

    def _allreduce(self, array: Array, reduction: Reduction) -> None:
        if not is_on_gpu(array):
            self._host._allreduce(array, reduction)
        elif array.size:
            self._run(self._communicator.allreduce, array, array, reduction)

    def _reduce_scatter(self, array: Array) -> None:
        self._run(self._communicator.reduce_scatter, array, array[self.rank], "sum")

    def _allgather(self, value: Value) -> list[Value]:
        return self._host._allgather(value)

    def _run(self, call: NcclCall, sent: Array, received: Array, reduction: Reduction) -> None:
        self._enqueue(partial(call, sent, received), reduction, self._token.note_waiting)
        if not cp.cuda.get_current_stream().is_capturing():
            self.wait()

    def _enqueue(self, call: NcclCall, reduction: Reduction, on_wait: Callable[[], None]) -> None:
        operation, stream = _OPERATIONS[reduction], cp.cuda.get_current_stream().ptr
        self._call(lambda: call(operation, stream=stream))
        self._poll(lambda: True, on_wait)  # a non-blocking call reaches its stream only later

    def _poll(self, is_done: Callable[[], bool], on_wait: Callable[[], None]) -> None:
        """Wait for `is_done()` and for an idle communicator. `on_wait` may raise to give up."""
        start = monotonic()
        try:
            # An abort also empties the stream, which would look like success. So the communicator
            # is asked on every turn, and after the stream.
            while not is_done() & self._is_idle():
                on_wait()
                sleep(_SLEEP_SECONDS if monotonic() - start > _SPIN_SECONDS else 0)
        except BaseException:
            # Unwinding frees memory, which may wait for a stream that only an abort can empty.
            self._start_abort()
            raise
        self._token.note_progress()

    def _is_idle(self) -> bool:
        status = int(self._call(self._communicator.get_async_error))
        if status not in (_SUCCESS, _IN_PROGRESS):
            detail = self._call(self._communicator.get_last_error)
            text = f"{nccl.get_error_string(status)} {detail}".strip()
            raise PeerUnreachable(f"NCCL reported: {text} (NCCL_DEBUG=INFO logs the cause)")
        return status == _SUCCESS

    def _call(self, call: Callable[[], Value]) -> Value:
        """Make a call on the communicator, unless its abort has begun."""
        with self._lock:
            if self._abort_thread is not None:
                raise AttemptCancelled
            return call()

    def _start_abort(self) -> None:
        """Any thread may call this. It also frees a training thread that is stuck in CUDA."""
        with self._lock:
            if self._abort_thread is None:
                self._abort_thread = threading.Thread(
                    target=self._communicator.abort, name="gpugbm-nccl-abort", daemon=True
                )
                self._abort_thread.start()
