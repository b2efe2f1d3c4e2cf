"""Trees packed for prediction on raw values, and one step from a node to its child.

A step reads two 64-bit words of a node:

    threshold    a float64; values at or above it go right. For a categorical split its bits are
                 the set's first word in `category_sets` << 32 | how many codes the set covers
    descriptor   left child << 34 | is categorical << 33 | missing goes right << 32 | column

The right child follows the left one, so a step is `left child + goes right`. A leaf is its own left
child and has the threshold NaN. A step from it therefore goes nowhere, which lets several rows
descend in lockstep. Node numbers are unsigned, which spares Numba's check for negative indices.
"""

from typing import NamedTuple

from numba import uint64

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import float64_bits, inlined

MISSING_RIGHT_BIT, CATEGORICAL_BIT, CHILD_SHIFT = 32, 33, 34
MAX_NODES = 1 << (63 - CHILD_SHIFT)
LOW_HALF = 0xFFFFFFFF


class Nodes(NamedTuple):
    """The nodes of all trees, end to end."""

    thresholds: Array  # float64 [node]
    descriptors: Array  # int64 [node]
    values: Array  # float64 [node]: what a leaf adds to the raw score
    category_sets: Array  # int64 [word]: bit sets of the codes that go left; word 0 is empty


class Forest(NamedTuple):
    """Packed trees, round by round, and within a round output by output."""

    nodes: Nodes
    roots: Array  # uint64 [tree]
    # These two let a CPU walk each tree without branches.
    lockstep_depths: Array  # int64 [tree]: the steps after which most rows are at a leaf
    has_categories: Array  # bool [tree]
    # Sparse rows can be very wide. So in a forest that is packed for them, the columns that it uses
    # are numbered from 1 up, and descriptors hold those numbers. For dense rows these two are
    # empty.
    compact_index: Array  # int32 [column]: its number, or 0 if no tree uses it
    columns: Array  # int32 [compact index]: the inverse


class SparseRows(NamedTuple):
    """A block of rows in CSR form, with sorted indices. An absent value is zero, not missing."""

    indptr: Array
    indices: Array
    values: Array


@inlined
def column_of(nodes: Nodes, node: int) -> int:
    return uint64(nodes.descriptors[node] & LOW_HALF)


@inlined
def left_of(nodes: Nodes, node: int) -> int:
    return uint64(nodes.descriptors[node]) >> uint64(CHILD_SHIFT)


@inlined
def is_leaf(nodes: Nodes, node: int) -> bool:
    return left_of(nodes, node) == node


@inlined
def _missing_goes_right(nodes: Nodes, node: int, value: float) -> int:
    """1 if the value is NaN and the node sends missing values right, else 0."""
    return (value != value) & (nodes.descriptors[node] >> MISSING_RIGHT_BIT)


@inlined
def plain_step(nodes: Nodes, node: int, value: float) -> int:
    """`step`, if the node is not categorical and the value is not missing."""
    return left_of(nodes, node) + uint64(value >= nodes.thresholds[node])


@inlined
def numeric_step(nodes: Nodes, node: int, value: float) -> int:
    """`step`, if the node is not categorical."""
    return plain_step(nodes, node, value) + uint64(_missing_goes_right(nodes, node, value))


@inlined
def step(nodes: Nodes, node: int, value: float) -> int:
    """The child that a row goes to, given its value in the node's column.

    It works out the answer for both kinds of split and masks one away, which is cheaper than a
    mispredicted branch. A code that the node's set does not cover reads the empty word 0, and so
    goes right.
    """
    categorical = (nodes.descriptors[node] >> CATEGORICAL_BIT) & 1
    set_bits = float64_bits(nodes.thresholds[node])
    is_covered = categorical & (value >= 0) & (value < (set_bits & LOW_HALF))
    code = int(value if is_covered else 0.0)
    word = nodes.category_sets[uint64(((set_bits >> 32) + (code >> 6)) & -is_covered)]
    is_unlisted = (value == value) & ~(word >> (code & 63))
    goes_right = (is_unlisted & categorical) | ((value >= nodes.thresholds[node]) & ~categorical)
    return left_of(nodes, node) + uint64(goes_right | _missing_goes_right(nodes, node, value))


@inlined
def branching_step(nodes: Nodes, node: int, value: float) -> int:
    """`step` for a row that descends alone, where a branch costs less than the extra work."""
    if (nodes.descriptors[node] >> CATEGORICAL_BIT) & 1:
        return step(nodes, node, value)
    return numeric_step(nodes, node, value)


@inlined
def descend(nodes: Nodes, node: int, rows: Array, row: int) -> int:
    """The leaf below `node` that `rows[row]` reaches. `rows` is dense: [row, column]."""
    while not is_leaf(nodes, node):
        node = branching_step(nodes, node, rows[row, column_of(nodes, node)])
    return node
