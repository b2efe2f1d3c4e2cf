"""The operations by which ranks combine what they know: allreduce, reduce-scatter and allgather.

Training calls them without knowing what carries them. A local fit has a `SingleRank`, and the
implementations for a cluster are in `gpugbm.cluster`. Every rank must make the same calls in the
same order.
"""

from abc import ABC, abstractmethod
from typing import Literal, TypeVar

from gpugbm_kernels.device import Array

Value = TypeVar("Value")
Reduction = Literal["sum", "max"]


class Collective(ABC):
    """One rank's access to the others. A call that can no longer finish raises; it never hangs."""

    transport: str  # "none", "host" or "nccl", for the report
    # Whether `allreduce` of a device array is work on the current CUDA stream, which a graph can
    # capture. Otherwise the array travels by the host.
    on_stream = False

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size  # the number of ranks
        # For the report: the calls so far, and the size of the arrays that were reduced.
        self.calls = 0
        self.bytes = 0

    @property
    def sums_on_host(self) -> bool:
        """Whether an allreduce must wait for the device, so that it cannot be recorded."""
        return self.size > 1 and not self.on_stream

    def allreduce(self, array: Array, reduction: Reduction = "sum") -> Array:
        """Combine a contiguous int64 array of either device over all ranks, in place; return it.

        The result is there when the call returns, unless the stream is being captured.
        """
        if self.size > 1:
            self.calls += 1
            self.bytes += array.nbytes
            self._allreduce(array, reduction)
        return array

    def reduce_scatter(self, array: Array) -> None:
        """As `allreduce`, but only `array[rank]` gets its sums. The rest is left undefined."""
        self.calls += 1
        self.bytes += array.nbytes
        self._reduce_scatter(array)

    def allgather(self, value: Value) -> list[Value]:
        """Every rank's small, picklable value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        self.calls += 1
        return self._allgather(value)

    def wait(self) -> None:  # noqa: B027
        """Wait for the reductions of a graph that was launched on the current stream."""

    @abstractmethod
    def _allreduce(self, array: Array, reduction: Reduction) -> None: ...

    @abstractmethod
    def _reduce_scatter(self, array: Array) -> None: ...

    @abstractmethod
    def _allgather(self, value: Value) -> list[Value]: ...


class SingleRank(Collective):
    """A cluster of one."""

    transport = "none"

    def __init__(self) -> None:
        super().__init__(rank=0, size=1)

    def _allreduce(self, array: Array, reduction: Reduction) -> None:
        pass

    def _reduce_scatter(self, array: Array) -> None:
        pass

    def _allgather(self, value: Value) -> list[Value]:
        return [value]
