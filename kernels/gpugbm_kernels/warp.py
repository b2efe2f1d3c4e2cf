"""Loops that the 32 lanes of a GPU's warp share, and that one CPU thread does alone.

    total = 0
    for i in warp.strided(len(values)):  # every 32nd on a GPU, all on a CPU
        total += values[i]
    total = warp.reduce_sum(total)  # on a CPU, nothing is left to add

From `strided` on, the bodies here are the CPU's, and `cuda/warp.py` replaces them. A function that
uses those is *warp-wide*: on a GPU, all lanes of a warp must call it together.
"""

from typing import TypeVar

from gpugbm_kernels.intrinsics import inlined

Number = TypeVar("Number", int, float)

WARP_SIZE = 32


@inlined
def lane_length(n: int) -> int:
    """The most items that `lane_range` gives a lane."""
    return (n + WARP_SIZE - 1) >> 5


@inlined
def lane_range(lane: int, n: int) -> tuple[int, int]:
    """The start and stop of a lane's share of `range(n)`, if each is to take consecutive items.

    For n = 70, lanes 0 to 22 get three items each, lane 23 gets the last one, and the rest none.
    """
    start = min(lane * lane_length(n), n)
    return start, min(start + lane_length(n), n)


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
def sync() -> None:
    """Wait for all lanes, after which each sees what the others have written."""
