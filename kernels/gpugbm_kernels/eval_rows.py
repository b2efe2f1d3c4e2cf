"""Takes an eval set's rows down the tree that was just grown, while that is still on the device.

`predict` needs trees that the host has read and packed, which would cost a wait and an upload in
every round. This reads the `layout.NODE` table instead, and gives each row the same leaf.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from gpugbm_kernels.binary_search import lower_bound
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import NONE

# All that a step needs of a node, in one 32-byte memory sector. It has the node's index.
BRANCH = np.dtype(
    [
        ("threshold", "f8"),  # values at or above it go right
        ("value", "f8"),
        ("feature", "u4"),
        ("left", "i4"),  # NONE at a leaf, where only `value` has a meaning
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
    state: np.record, node: np.record, features: Array, edges: Array, branch: np.record
) -> None:
    branch.value, branch.left = node.value, NONE
    if node.kept_in_pass == state.n_passes:
        feature = features[node.feature]
        branch.feature, branch.left = node.feature, node.left
        branch.missing_right = node.missing_left == 0
        branch.n_categories = feature.n_bins if feature.categorical else 0
        branch.threshold = 0.0 if feature.categorical else edges[feature.offset + node.bin]


@inlined
def value_of(rows: EvalRows, row: int, column: int) -> float:
    if not len(rows.indptr):
        return rows.values[uint64(row * rows.n_columns + column)]
    end = rows.indptr[row + 1]
    entry = lower_bound(rows.indices, rows.indptr[row], end, column)
    return rows.values[entry] if entry < end and rows.indices[entry] == column else 0.0


@inlined
def child_of(branches: Array, category_sets: Array, node_id: int, value: float) -> int:
    """The child of a split that a value goes to. A code that is no category goes right."""
    branch = branches[uint64(node_id)]
    goes_right = value >= branch.threshold
    if branch.n_categories and 0 <= value < branch.n_categories:
        code = int64(value)
        goes_right = (int64(category_sets[node_id, code >> 5]) >> (code & 31)) & 1 == 0
    elif branch.n_categories:
        goes_right = value == value
    return branch.left + int64(goes_right | ((value != value) & (branch.missing_right != 0)))
