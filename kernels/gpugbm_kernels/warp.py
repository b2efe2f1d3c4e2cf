"""Work that the lanes of a GPU's warp share, and that a CPU's thread does for each lane in turn.

Floats are summed within each lane, and then over the lanes in order, so both give the same bits:

    total = 0.0
    for lane in lanes.mine():
        total += sum_of(lanes.stretch(lane, n))
    total = lanes.total(total)

These are the CPU's versions. `cuda/warp.py` replaces all but `stretch`.
"""

from typing import TypeVar

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import inlined

Number = TypeVar("Number", int, float)

N_LANES = 32


@inlined
def stretch(lane: int, n: int) -> tuple[int, int]:
    """The start and stop of a lane's share of `range(n)`."""
    length = (n + N_LANES - 1) >> 5
    start = min(lane * length, n)
    return start, min(start + length, n)


@inlined
def mine() -> range:
    return range(N_LANES)


@inlined
def strided(n: int) -> range:
    """This thread's share of `range(n)`, for work whose order does not matter."""
    return range(n)


@inlined
def is_first() -> bool:
    """Whether this thread writes what all have worked out."""
    return True


@inlined
def total(value: Number) -> Number:
    return value


@inlined
def greatest(value: float) -> float:
    return value


@inlined
def add(table: Array, line: int, column: int, amount: int) -> None:
    """Add to a cell that other lanes may be adding to."""
    table[line, column] += amount


@inlined
def meet() -> None:
    """Afterwards, every lane sees what the others have written."""
