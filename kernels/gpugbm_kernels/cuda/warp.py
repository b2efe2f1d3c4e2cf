"""Operations across the lanes of a warp. All 32 lanes must call each of them together.

Importing this module also gives the functions of `warp` and `lockstep` their bodies for the GPU.
"""

from gpugbm_kernels import lockstep, warp
from gpugbm_kernels.cuda.jit import cuda, device_function, replaces
from gpugbm_kernels.warp import WARP_SIZE

FULL_MASK = 0xFFFFFFFF  # names all lanes in a warp-level operation


@device_function
def prefix_sum(value: int) -> tuple[int, int]:
    """The sum of an integer over the lanes below this one, and its sum over all lanes."""
    running = value
    for level in range(5):
        lower = cuda.shfl_up_sync(FULL_MASK, running, 1 << level)
        running += lower if cuda.laneid >= 1 << level else 0
    return running - value, cuda.shfl_sync(FULL_MASK, running, WARP_SIZE - 1)


@device_function
def prefix_count(predicate: bool) -> tuple[int, int]:
    """In how many lanes below this one the predicate holds, and in how many of all lanes."""
    votes = cuda.ballot_sync(FULL_MASK, predicate)
    return cuda.popc(votes & cuda.lanemask_lt()), cuda.popc(votes)


@replaces(lockstep.items)
def _items(n: int) -> range:
    return range(cuda.laneid, (n + WARP_SIZE - 1) & -WARP_SIZE, WARP_SIZE)


@replaces(lockstep.count)
def _count(predicate: bool) -> tuple[int, int]:
    return prefix_count(predicate)


@replaces(lockstep.add)
def _add(value: int) -> tuple[int, int]:
    return prefix_sum(value)


@replaces(warp.strided)
def _strided(n: int) -> range:
    return range(cuda.laneid, n, WARP_SIZE)


@replaces(warp.is_leader)
def _is_leader() -> bool:
    return cuda.laneid == 0


@replaces(warp.reduce_sum)
def _reduce_sum(value: warp.Number) -> warp.Number:
    """Lane by lane and not as a tree, which would add floats in another order than a CPU does."""
    total = cuda.shfl_sync(FULL_MASK, value, 0)
    for lane in range(1, WARP_SIZE):
        total += cuda.shfl_sync(FULL_MASK, value, lane)
    return total


@replaces(warp.reduce_max)
def _reduce_max(value: float) -> float:
    for level in range(5):
        value = max(value, cuda.shfl_xor_sync(FULL_MASK, value, 1 << level))
    return value


@replaces(warp.sync)
def _sync() -> None:
    cuda.syncwarp()
