"""Walks rows down packed trees (see `predict`) on the CPU.

One row's walk is a chain of loads, each of which waits for the last. So several rows go down a tree
in lockstep, without branches, and the core overlaps their loads. A whole *tile* of rows goes down
one tree before the next, so that both stay in the cache.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.intrinsics import inlined
from gpugbm_kernels.predict import (
    Forest,
    Nodes,
    column_of,
    descend,
    numeric_step,
    plain_step,
    step,
)

LANES = 8  # walks in lockstep; x86 has the registers for no more


def stack_array(length: int) -> Any:
    """Make a function for kernels, which takes a value and returns room for `length` of its type.

    The room is a pointer to the stack. The compiler knows that nothing else points there, so it can
    keep the items in registers, or vectorise a loop over them without checking for overlap.
    """

    @intrinsic
    def allocate(typing: Any, like: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            room = context.get_value_type(types.UniTuple(like, length))
            memory = cgutils.alloca_once(builder, room)
            memory.align = 64  # so that no vector straddles two cache lines
            return cgutils.gep_inbounds(builder, memory, 0, 0)

        return types.CPointer(like)(like), emit

    return allocate


new_lanes = stack_array(LANES)


@inlined
def _walk_in_lockstep(
    take_step: Callable[[Nodes, int, float], int],
    nodes: Nodes,
    root: int,
    n_steps: int,
    tile: np.ndarray,
    node_ids: np.ndarray,
) -> None:
    """Take each row of a tile `n_steps` down from `root`, and write its node to `node_ids`.

    Rows after the last full set of `LANES` stay at the root. `descend` finishes every walk.
    """
    lanes = new_lanes(uint64(0))
    n_even = len(tile) - len(tile) % LANES
    for first in range(0, n_even, LANES):
        for lane in range(LANES):
            lanes[lane] = root
        for _ in range(n_steps):
            for lane in range(LANES):
                node = lanes[lane]
                value = tile[uint64(first + lane), column_of(nodes, node)]
                lanes[lane] = take_step(nodes, node, value)
        for lane in range(LANES):
            node_ids[uint64(first + lane)] = lanes[lane]
    for row in range(n_even, len(tile)):
        node_ids[row] = root


@inlined
def _has_missing(tile: np.ndarray) -> bool:
    """Whether a tile has a NaN. Reading it in order also fills the cache faster than a walk."""
    found = False
    for cell in range(tile.size):
        found |= tile.flat[cell] != tile.flat[cell]
    return found


@kernel
def walk_tiles(
    forest: Forest,
    rows: np.ndarray,
    node_ids: np.ndarray,
    scores: np.ndarray,
    leaves: np.ndarray,
    first: int,
) -> None:
    """Add to `scores` or write to `leaves`, whichever is not empty, from row `first` on.

    `rows` is dense. `node_ids`, uint64 [row], is scratch whose length sets the size of a tile.
    """
    nodes = forest.nodes
    for start in range(0, len(rows), len(node_ids)):
        tile = rows[start : start + len(node_ids)]
        size, offset = uint64(len(tile)), uint64(first + start)
        # Looking for NaN pays only if the trees would read about every cache line of a row anyway.
        may_have_missing = tile.shape[1] > 64 * len(forest.roots) or _has_missing(tile)
        for tree, root in enumerate(forest.roots):
            n_steps = forest.lockstep_depths[tree]
            if forest.has_categories[tree]:
                _walk_in_lockstep(step, nodes, root, n_steps, tile, node_ids)
            elif may_have_missing:
                _walk_in_lockstep(numeric_step, nodes, root, n_steps, tile, node_ids)
            else:
                _walk_in_lockstep(plain_step, nodes, root, n_steps, tile, node_ids)
            if len(scores):
                output = uint64(tree % len(scores))
                for row in range(size):
                    scores[output, offset + row] += nodes.values[
                        descend(nodes, node_ids[row], tile, row)
                    ]
            else:
                for row in range(size):
                    leaves[tree, offset + row] = descend(nodes, node_ids[row], tile, row) - root
