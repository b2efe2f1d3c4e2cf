"""Transposes a tile of a matrix through shared memory.

Sorting and binning want a warp to have 32 rows of one column. In a row-major matrix each of those
is in a memory sector of its own, so a thread block reads its tile along the rows instead.
"""

from numba import uint32

from gpugbm_kernels.cuda.jit import BLOCK_DIM, cuda, device_function
from gpugbm_kernels.device import Array

TILE_ROWS = BLOCK_DIM
TILE_COLUMNS = 8  # a sector of float32
# For `cuda.shared.array`, of float64. With the padding, the cells that half a warp writes at once,
# two rows of each column, are in different banks.
TILE_SHAPE = TILE_COLUMNS, TILE_ROWS + 2


@device_function
def cell_to_load(block: Array, turn: int) -> tuple[int, int]:
    """The row and column within a tile that this thread loads in each of `TILE_COLUMNS` turns.

    Neighbouring threads get cells that are neighbours in the memory of `block`, [row, column].
    The results are unsigned, which spares Numba's check for negative indices.
    """
    if abs(block.strides[0]) < abs(block.strides[1]):
        return uint32(cuda.threadIdx.x), uint32(turn)
    row = turn * (TILE_ROWS // TILE_COLUMNS) + uint32(cuda.threadIdx.x) // TILE_COLUMNS
    return uint32(row), uint32(cuda.threadIdx.x & (TILE_COLUMNS - 1))
