"""Loops that the 32 lanes of a GPU's warp share, written so that a CPU gets the same bits.

The search for categorical splits sums floats, and a sum of floats depends on its order. A warp sums
within each lane and then over the lanes in order, so a CPU thread plays all 32 lanes in turn:

    total = 0.0
    for lane in warp.my_lanes():  # its own on a GPU, all 32 on a CPU
        start, stop = warp.lane_range(lane, len(values))
        total += sum(values[start:stop])
    total = warp.reduce_sum(total)  # on a CPU, nothing is left to add

The bodies here are the CPU's. `cuda/warp.py` replaces all of them but `lane_range`. A function that
uses this module is *warp-wide*: on a GPU, all lanes of a warp must call it together.
"""

from typing import TypeVar

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import inlined

Number = TypeVar("Number", int, float)

WARP_SIZE = 32


@inlined
def lane_range(lane: int, n: int) -> tuple[int, int]:
    """The start and stop of a lane's share of `range(n)`.

    For n = 70, lanes 0 to 22 get three items each, lane 23 gets the last one, and the rest none.
    """
    length = (n + WARP_SIZE - 1) >> 5
    start = min(lane * length, n)
    return start, min(start + length, n)


@inlined
def my_lanes() -> range:
    """The lanes whose work this thread does."""
    return range(WARP_SIZE)


@inlined
def strided(n: int) -> range:
    """This thread's share of `range(n)`, for work whose order does not matter."""
    return range(n)


@inlined
def is_leader() -> bool:
    """Whether this is the one thread that writes a result which all lanes hold."""
    return True


@inlined
def reduce_sum(value: Number) -> Number:
    """The sum over all lanes, added in the lanes' order. Every lane gets it."""
    return value


@inlined
def reduce_max(value: float) -> float:
    """The maximum over all lanes. Every lane gets it."""
    return value


@inlined
def atomic_add(table: Array, i: int, j: int, amount: int) -> None:
    """Add to a cell of an int64 matrix that other lanes may be adding to."""
    table[i, j] += amount


@inlined
def sync() -> None:
    """Wait for all lanes, after which each sees what the others have written."""
