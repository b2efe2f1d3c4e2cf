"""The launch shapes that only hardware can choose. None of them changes a result."""

from dataclasses import dataclass
from functools import cache

import cupy as cp

from gpugbm_kernels.warp import N_LANES

WARP = N_LANES
ALL_LANES = 0xFFFFFFFF
MOST_ROWS_PER_LANE = 12  # each takes a register


@dataclass
class Shapes:
    histogram_threads: int = 512  # a power of two, from 64 to 1024
    histogram_blocks_per_sm: int = 2  # each has 64 KB of shared memory, and 64 registers a thread
    histogram_least_rows: int = 1024  # for a block; fewer do not pay for flushing its table
    row_blocks_per_sm: int = 8  # of the kernels that stride over rows
    rows_per_lane: int = MOST_ROWS_PER_LANE  # in a warp's strip of a partition
    search_chunks: int = 256  # warps that share one node's features


SHAPES = Shapes()


@cache
def _count_sms(device: int) -> int:
    return cp.cuda.Device(device).attributes["MultiProcessorCount"]


def grid_to_fill(blocks_per_sm: int) -> int:
    return blocks_per_sm * _count_sms(cp.cuda.runtime.getDevice())
