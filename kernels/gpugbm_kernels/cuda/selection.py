"""The passes of radix selection on a GPU. See `selection`, and `Device` for the arguments."""

import numpy as np

from gpugbm_kernels import lockstep
from gpugbm_kernels.cuda.jit import (
    BLOCK_DIM,
    cuda,
    device_function,
    grid_for,
    kernel,
    launch,
    stride_grid,
)
from gpugbm_kernels.cuda.warp import prefix_sum
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import int64
from gpugbm_kernels.layout import NONE
from gpugbm_kernels.selection import LOWEST, WANTED, digit_of, mark_empty, narrow, wanted_weight
from gpugbm_kernels.warp import WARP_SIZE, lane_range

_SLOT_BITS = 11
_N_SLOTS = 1 << _SLOT_BITS  # at 12 bytes each, eight thread blocks fit a multiprocessor
_GOLDEN = 0x9E3779B1  # 2 ** 32 over the golden ratio, which spreads nearby cells over the slots
_LOW_HALF = 0xFFFFFFFF


@device_function
def _add_in_halves(halves: Array, slot: int, weight: int) -> None:
    """Add to a 64-bit sum in uint32 [2, slot], as shared memory has only 32-bit atomic adds."""
    low = weight & _LOW_HALF
    high = (weight >> 32) + ((int64(cuda.atomic.add(halves, (0, slot), low)) + low) >> 32)
    if high:
        cuda.atomic.add(halves, (1, slot), high)


@kernel
def _sum_by_digit(
    keys: Array, groups: Array, weights: Array, intervals: Array, shift: int, counts: Array
) -> None:
    """Most keys can fall in a few cells of `counts`, where global atomics would take turns.

    That is so in the first pass, which sees only signs and exponents, and wherever keys tie. So a
    thread block sums cells in a hash table in shared memory. A slot belongs to the first cell that
    claims it, which is likely a busy one, and other cells go straight to `counts`.
    """
    owners = cuda.shared.array(_N_SLOTS, np.int32)
    halves = cuda.shared.array((2, _N_SLOTS), np.uint32)
    for slot in range(cuda.threadIdx.x, _N_SLOTS, BLOCK_DIM):
        owners[slot], halves[0, slot], halves[1, slot] = NONE, 0, 0
    cuda.syncthreads()
    n_digits = counts.shape[1]
    for i in range(cuda.grid(1), len(keys), cuda.gridsize(1)):
        group = groups[i]
        digit = digit_of(keys[i], intervals[LOWEST, group], shift)
        if digit < np.uint64(n_digits):
            cell, weight = group * n_digits + int64(digit), weights[i] if len(weights) else 1
            slot = (cell * _GOLDEN & _LOW_HALF) >> (32 - _SLOT_BITS)
            owner = cuda.atomic.cas(owners, slot, NONE, cell)
            if owner in (NONE, cell):
                _add_in_halves(halves, slot, weight)
            else:
                cuda.atomic.add(counts, (group, int64(digit)), weight)
    cuda.syncthreads()
    for slot in range(cuda.threadIdx.x, _N_SLOTS, BLOCK_DIM):
        if owners[slot] != NONE:
            total = int64(halves[1, slot]) << 32 | int64(halves[0, slot])
            cuda.atomic.add(counts, divmod(int64(owners[slot]), n_digits), total)


def sum_by_digit(
    keys: Array, groups: Array, weights: Array, intervals: Array, shift: int, counts: Array
) -> int:
    counts.fill(0)
    grid = stride_grid(len(keys))
    launch(_sum_by_digit, grid, BLOCK_DIM, keys, groups, weights, intervals, shift, counts)
    return len(keys)


@kernel
def _choose_digits(counts: Array, level: int, shift: int, intervals: Array) -> None:
    """A warp takes a group. The lane in whose digits the wanted weight is reached narrows it."""
    group = cuda.grid(1) >> 5
    if group >= len(counts):
        return
    start, stop = lane_range(cuda.laneid, counts.shape[1])
    wanted, mine = intervals[WANTED, group], 0
    for digit in range(start, stop):
        mine += counts[group, digit]
    below, total = prefix_sum(mine)
    wanted = wanted or wanted_weight(total, level)
    cuda.syncwarp()
    is_reached = below < wanted <= below + mine
    n_before, n_reached = lockstep.count(is_reached)  # Only aborted sums give several.
    if is_reached and not n_before:
        narrow(counts[group], start, wanted - below, shift, intervals, group)
    elif not (total or n_reached) and cuda.laneid == 0:
        mark_empty(intervals, group)


def choose_digits(counts: Array, level: int, shift: int, intervals: Array) -> None:
    grid = grid_for(len(counts) * WARP_SIZE)
    launch(_choose_digits, grid, BLOCK_DIM, counts, level, shift, intervals)
