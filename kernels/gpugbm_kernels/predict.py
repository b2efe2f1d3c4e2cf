"""Trees packed for prediction, and one step down them.

A node is two 64-bit words, so a step reads a single aligned piece of a cache line:

    test    a float64 threshold; for a categorical split, the first word of its set of categories
            (high half) and the set's size in bits (low half)
    link    left child << 34 | categorical << 33 | missing goes right << 32 | column

The right child follows the left one. A leaf is its own left child and has the threshold NaN, so a
step from it goes nowhere, and rows can descend in lockstep.
"""

from typing import NamedTuple

from numba import uint64

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import float_from, shared

TEST, LINK = 0, 1
MISSING_RIGHT_BIT, CATEGORICAL_BIT, CHILD_SHIFT = 32, 33, 34
MAX_NODES = 1 << (63 - CHILD_SHIFT)
LOW_HALF = 0xFFFFFFFF


class Forest(NamedTuple):
    nodes: Array  # int64 [n_nodes, 2]
    values: Array  # float64 [n_nodes]
    category_sets: Array  # int64 bit sets of the codes that go left; word 0 is empty
    roots: Array  # int64 [n_trees], round by round
    # What lets a CPU walk each tree without branches:
    sweeps: Array  # int64 [n_trees]; after this many steps nearly all rows are at a leaf
    has_categories: Array  # bool [n_trees]
    # For sparse rows, nodes name slots, which number the columns that some node reads from 1 up.
    slots: Array  # int32 by column; 0 for one that no node reads; empty for dense rows
    columns: Array  # int32 by slot


class SparseRows(NamedTuple):
    """CSR with sorted indices. An absent entry is zero."""

    indptr: Array
    indices: Array
    values: Array


@shared
def column_of(nodes: Array, node: int) -> int:
    return uint64(nodes[node, LINK] & LOW_HALF)


@shared
def is_leaf(nodes: Array, node: int) -> bool:
    return uint64(nodes[node, LINK] >> CHILD_SHIFT) == uint64(node)


@shared
def _child(link: int, value: float, goes_right: bool) -> int:
    missing_right = (value != value) & (link >> MISSING_RIGHT_BIT)
    return uint64((link >> CHILD_SHIFT) + (goes_right | missing_right))


@shared
def numeric_step(nodes: Array, node: int, value: float) -> int:
    """`step`, for a node that is known not to be categorical."""
    return _child(nodes[node, LINK], value, value >= float_from(nodes[node, TEST]))


@shared
def step(nodes: Array, category_sets: Array, node: int, value: float) -> int:
    """The child that a row goes to, given its value in the node's column.

    It works out the answer for both kinds of split, which is cheaper than a mispredicted branch.
    """
    test, link = nodes[node, TEST], nodes[node, LINK]
    categorical = (link >> CATEGORICAL_BIT) & 1
    in_set = categorical & (value >= 0) & (value < (test & LOW_HALF))
    code = int(value if in_set else 0.0)
    word = category_sets[uint64(((test >> 32) + (code >> 6)) * in_set)]
    unlisted = (value == value) & ~(word >> (code & 63))
    return _child(link, value, unlisted if categorical else value >= float_from(test))


@shared
def descend(nodes: Array, category_sets: Array, node: int, rows: Array, row: int) -> int:
    """The leaf below `node` that one of some dense rows reaches."""
    while not is_leaf(nodes, node):
        node = step(nodes, category_sets, node, rows[row, column_of(nodes, node)])
    return node
