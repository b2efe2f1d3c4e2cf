"""Threads that have each summed a part of a node's rows take turns at its histogram.

`turns` points at two counts: the parts that have come, and those that have gone.
"""

from typing import Any

from gpugbm_kernels.cpu.machine import fetch_add, load, yield_core
from gpugbm_kernels.intrinsics import shared


@shared
def await_turn(turns: Any) -> int:
    """Returns a mask for what the histogram holds, as the first part overwrites it."""
    turn = fetch_add(turns, 0, 1)
    while load(turns, 1) != turn:
        yield_core()
    return -1 if turn else 0


@shared
def end_turn(turns: Any, n_parts: int) -> None:
    if fetch_add(turns, 1, 1) == n_parts - 1:
        turns[0] = turns[1] = 0
