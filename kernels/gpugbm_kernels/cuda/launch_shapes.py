"""The launch shapes whose best values depend on the GPU. None of them changes a result.

`python -m bench shapes` times other values.
"""

from dataclasses import dataclass
from functools import cache

import cupy as cp

MAX_ROWS_PER_LANE = 12  # in partitioning, where each takes a register


@dataclass
class LaunchShapes:
    """The sizes of grids and thread blocks. An SM is a streaming multiprocessor."""

    histogram_threads: int = 512  # in a thread block; a power of two, from 64 to 1024
    histogram_blocks_per_sm: int = 2  # each has 64 KB of shared memory, and 64 registers a thread
    histogram_min_rows: int = 1024  # fewer do not pay for flushing a thread block's table
    row_blocks_per_sm: int = 8  # thread blocks, for the kernels that stride over rows
    rows_per_lane: int = MAX_ROWS_PER_LANE  # the most that a lane takes of a tile in partitioning
    search_chunks: int = 256  # the most warps that share one node's features


SHAPES = LaunchShapes()


@cache
def _count_sms(device: int) -> int:
    return cp.cuda.Device(device).attributes["MultiProcessorCount"]


def grid_to_fill(blocks_per_sm: int) -> int:
    """How many thread blocks give each SM of the current GPU `blocks_per_sm`."""
    return blocks_per_sm * _count_sms(cp.cuda.runtime.getDevice())
