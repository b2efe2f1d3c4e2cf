"""Warp-wide loops that number the items which they pick, in order. See `warp`.

A GPU's lanes take 32 items at a time, and a CPU thread takes one:

    n_picked = 0
    for i in lockstep.items(n):
        is_picked = i < n and values[i] > 0
        n_before, n_now = lockstep.count(is_picked)
        if is_picked:
            picked[n_picked + n_before] = i
        n_picked += n_now

The bodies here are the CPU's, and `cuda/warp.py` replaces them.
"""

from gpugbm_kernels.intrinsics import inlined


@inlined
def items(n: int) -> range:
    """This thread's share of `range(n)`. All lanes loop equally often, so some may pass `n`."""
    return range(n)


@inlined
def count(predicate: bool) -> tuple[int, int]:
    """In how many lanes below this one the predicate holds, and in how many of all lanes."""
    return 0, 1 if predicate else 0


@inlined
def add(value: int) -> tuple[int, int]:
    """The sum of an integer over the lanes below this one, and its sum over all lanes."""
    return 0, value
