"""What the lanes of a warp do together. All 32 must call."""

from gpugbm_kernels.cuda.jit import cuda, device_function
from gpugbm_kernels.cuda.shapes import ALL_LANES, WARP


@device_function
def scan(value: int) -> tuple[int, int]:
    """The sum over the lower lanes, and over all."""
    running = value
    for level in range(5):
        lower = cuda.shfl_up_sync(ALL_LANES, running, 1 << level)
        running += lower if cuda.laneid >= 1 << level else 0
    return running - value, cuda.shfl_sync(ALL_LANES, running, WARP - 1)


@device_function
def count(predicate: bool) -> tuple[int, int]:
    """In how many of the lower lanes it holds, and in how many of all."""
    lanes = cuda.ballot_sync(ALL_LANES, predicate)
    return cuda.popc(lanes & cuda.lanemask_lt()), cuda.popc(lanes)
