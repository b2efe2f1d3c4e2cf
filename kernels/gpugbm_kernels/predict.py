"""Trees packed for prediction, and one step down them.

A node is two 64-bit words:

    test    a float64 threshold; for a categorical split, the bits say where its set of categories
            starts (high half) and how many codes the set covers (low half)
    link    left child << 34 | categorical << 33 | missing goes right << 32 | column

The right child follows the left one. A leaf is its own left child and has the threshold NaN, so a
step from it goes nowhere, and rows can descend in lockstep. Nodes are numbered as unsigned
integers, which spares Numba's checks for negative indices.
"""

from typing import NamedTuple

from numba import uint64

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import float64_bits, inlined

MISSING_RIGHT_BIT, CATEGORICAL_BIT, CHILD_SHIFT = 32, 33, 34
MAX_NODES = 1 << (63 - CHILD_SHIFT)
_LOW_HALF = 0xFFFFFFFF


class Nodes(NamedTuple):
    thresholds: Array  # float64
    descriptors: Array  # int64
    values: Array  # float64
    category_sets: Array  # int64 bit sets of the codes that go left; word 0 is empty


class Forest(NamedTuple):
    nodes: Nodes
    roots: Array  # uint64 [n_trees], round by round
    # What lets a CPU walk each tree without branches:
    lockstep_depths: Array  # int64 [n_trees]; after this many steps nearly all rows are at a leaf
    has_categories: Array  # bool [n_trees]
    # Packed for sparse rows, nodes name not columns but slots, which number the columns in use
    # from 1 up. Packed for dense rows, these two are empty.
    compact_index: Array  # int32 by column; 0 for a column that is not in use
    columns: Array  # int32 by slot


class SparseRows(NamedTuple):
    """CSR with sorted indices. An absent entry is zero."""

    indptr: Array
    indices: Array
    values: Array


@inlined
def column_of(nodes: Nodes, node: int) -> int:
    return uint64(nodes.descriptors[node] & _LOW_HALF)


@inlined
def left_of(nodes: Nodes, node: int) -> int:
    return uint64(nodes.descriptors[node]) >> uint64(CHILD_SHIFT)


@inlined
def is_leaf(nodes: Nodes, node: int) -> bool:
    return left_of(nodes, node) == node


@inlined
def _misses_right(nodes: Nodes, node: int, value: float) -> int:
    return (value != value) & (nodes.descriptors[node] >> MISSING_RIGHT_BIT)


@inlined
def plain_step(nodes: Nodes, node: int, value: float) -> int:
    """`step`, if the node is not categorical and the value is not missing."""
    return left_of(nodes, node) + uint64(value >= nodes.thresholds[node])


@inlined
def numeric_step(nodes: Nodes, node: int, value: float) -> int:
    """`step`, if the node is not categorical."""
    return plain_step(nodes, node, value) + uint64(_misses_right(nodes, node, value))


@inlined
def step(nodes: Nodes, node: int, value: float) -> int:
    """The child that a row goes to, given its value in the node's column.

    It works out the answer for both kinds of split, which is cheaper than a mispredicted branch.
    """
    categorical = (nodes.descriptors[node] >> CATEGORICAL_BIT) & 1
    place = float64_bits(nodes.thresholds[node])
    covered = categorical & (value >= 0) & (value < (place & _LOW_HALF))
    code = int(value if covered else 0.0)
    word = nodes.category_sets[uint64(((place >> 32) + (code >> 6)) & -covered)]
    unlisted = (value == value) & ~(word >> (code & 63))
    goes_right = (unlisted & categorical) | ((value >= nodes.thresholds[node]) & ~categorical)
    return left_of(nodes, node) + uint64(goes_right | _misses_right(nodes, node, value))


@inlined
def branching_step(nodes: Nodes, node: int, value: float) -> int:
    """`step`, for where the next step has to wait for this one in any case."""
    if (nodes.descriptors[node] >> CATEGORICAL_BIT) & 1:
        return step(nodes, node, value)
    return numeric_step(nodes, node, value)


@inlined
def descend(nodes: Nodes, node: int, rows: Array, row: int) -> int:
    """The leaf below `node` that one of some dense rows reaches."""
    while not is_leaf(nodes, node):
        node = branching_step(nodes, node, rows[row, column_of(nodes, node)])
    return node
