"""Takes an eval set's rows down the tree that was just grown, while that is still on the device.

`predict` needs trees that the host has read and packed, which would cost a wait and an upload in
every round. This reads the `layout.NODE` table instead, and gives each row the same leaf.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import inlined, int64, select

# All that a step needs of a node, in one 32-byte memory sector. It has the node's index. A leaf is
# its own left child and has the threshold NaN, so that a step from it goes nowhere.
BRANCH = np.dtype(
    [
        ("threshold", "f8"),  # values at or above it go right
        ("value", "f8"),
        ("feature", "u4"),
        ("left", "i4"),
        ("missing_right", "i4"),
        ("n_categories", "i4"),  # 0 for a numeric split
    ],
    align=True,
)


class EvalRows(NamedTuple):
    """Consecutive rows, either dense in row-major order, or in CSR form with sorted indices."""

    values: Array  # float32 or float64 [cell or entry]
    indptr: Array  # int64 [row + 1]; empty if the rows are dense
    indices: Array  # int32 [entry]
    n_rows: int
    n_columns: int
    first: int  # the first row's place among the raw scores


@inlined
def write_branch(
    state: np.record, nodes: Array, node_id: int, features: Array, edges: Array, branches: Array
) -> None:
    node, branch = nodes[node_id], branches[node_id]
    branch.value, branch.left, branch.threshold = node.value, node_id, np.nan
    branch.feature = branch.missing_right = branch.n_categories = 0
    if node.kept_in_pass == state.n_passes:
        feature = features[node.feature]
        branch.feature, branch.left = node.feature, node.left
        branch.missing_right = node.missing_left == 0
        if feature.categorical:
            branch.n_categories = feature.n_bins
        else:
            branch.threshold = edges[feature.offset + node.bin]


@inlined
def is_split(branches: Array, node_id: int) -> bool:
    return branches[node_id].left != node_id


@inlined
def value_of(rows: EvalRows, row: int, column: int) -> float:
    """A sparse row is searched as in `binary_search.bin_of`, with no branch to mispredict."""
    if not len(rows.indptr):
        return rows.values[uint64(row * rows.n_columns + column)]
    entry = rows.indptr[uint64(row)]
    n_candidates = rows.indptr[uint64(row + 1)] - entry
    while n_candidates > 1:
        middle = entry + (n_candidates >> 1)
        entry = select(rows.indices[uint64(middle)] <= column, middle, entry)
        n_candidates -= n_candidates >> 1
    is_stored = n_candidates > 0 and rows.indices[uint64(entry)] == column
    return rows.values[uint64(entry)] if is_stored else 0.0


@inlined
def numeric_child_of(branch: np.record, value: float) -> int:
    """`child_of` for a numeric split or a missing value, without a branch to mispredict."""
    return branch.left + select(
        value != value, branch.missing_right, int64(value >= branch.threshold)
    )


@inlined
def child_of(branches: Array, category_sets: Array, node_id: int, value: float) -> int:
    """The child of a split that a value goes to. A code that is no category goes right."""
    branch = branches[uint64(node_id)]
    if branch.n_categories and value == value:
        if not 0 <= value < branch.n_categories:
            return branch.left + 1
        code = int64(value)
        return branch.left + (~int64(category_sets[node_id, code >> 5]) >> (code & 31) & 1)
    return numeric_child_of(branch, value)
