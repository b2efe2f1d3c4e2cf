"""What the lanes of a warp do together. All 32 must call."""

from gpugbm_kernels import warp
from gpugbm_kernels.cuda.jit import cuda, device_function, replaces
from gpugbm_kernels.cuda.launch_shapes import ALL_LANES, WARP
from gpugbm_kernels.device import Array


@device_function
def prefix_sum(value: int) -> tuple[int, int]:
    """The sum over the lower lanes, and over all."""
    running = value
    for level in range(5):
        lower = cuda.shfl_up_sync(ALL_LANES, running, 1 << level)
        running += lower if cuda.laneid >= 1 << level else 0
    return running - value, cuda.shfl_sync(ALL_LANES, running, WARP - 1)


@device_function
def prefix_count(predicate: bool) -> tuple[int, int]:
    """In how many of the lower lanes it holds, and in how many of all."""
    votes = cuda.ballot_sync(ALL_LANES, predicate)
    return cuda.popc(votes & cuda.lanemask_lt()), cuda.popc(votes)


@replaces(warp.mine)
def _mine() -> range:
    return range(cuda.laneid, cuda.laneid + 1)


@replaces(warp.strided)
def _strided(n: int) -> range:
    return range(cuda.laneid, n, WARP)


@replaces(warp.is_first)
def _is_first() -> bool:
    return cuda.laneid == 0


@replaces(warp.total)
def _total(value: warp.Number) -> warp.Number:
    total = cuda.shfl_sync(ALL_LANES, value, 0)
    for lane in range(1, WARP):
        total += cuda.shfl_sync(ALL_LANES, value, lane)
    return total


@replaces(warp.greatest)
def _greatest(value: float) -> float:
    for level in range(5):
        value = max(value, cuda.shfl_xor_sync(ALL_LANES, value, 1 << level))
    return value


@replaces(warp.add)
def _add(table: Array, line: int, column: int, amount: int) -> None:
    cuda.atomic.add(table, (line, column), amount)


@replaces(warp.meet)
def _meet() -> None:
    cuda.syncwarp()
