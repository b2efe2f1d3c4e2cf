"""Where a node's rows are, and which child each of them goes to.

`cpu/partition.py` and `cuda/partition.py` move the rows with these functions.

A node's row numbers are one segment of one of the three buffers in `RowBuffers.order`. Partitioning
copies them to the same range of another buffer, with the left child's first. Buffer 0 lists all
rows for the root, and the levels below alternate between buffers 1 and 2:

    depth 0, buffer 0    [0 1 2 3 4 5 6 7]
    depth 1, buffer 1    [1 4 5][7 6 3 2 0]
    depth 2, buffer 2           [6 2][0 3 7]    the node with rows 1, 4 and 5 is a leaf

The order within a segment does not matter, as only integers are summed over rows. A split whose
children need no histograms is not partitioned: `REACH_LEAVES` applies it as it updates the scores.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from gpugbm_kernels.binary_search import lower_bound
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import NONE, BinnedMatrix, RowBuffers, TreeBuffers


class SplitRule(NamedTuple):
    """A node's split and its feature's storage, copied out so that they stay in registers.

    The fields without a comment are those of `layout.FEATURE`.
    """

    byte_column: int
    fine_column: int
    mask: int
    shift: int
    # These two are shifted to their field of the byte, which saves shifting each row's byte.
    first_right: int  # the first bin that goes right
    n_right: int  # how many go right: that of missing values is the last, unless it goes left
    is_categorical: bool
    categories: Array  # uint32 [word]: a bit for each bin that goes left
    offset: int
    size: int
    zero_bin: int


@inlined
def order_buffer_of(node: np.record) -> int:
    """Which buffer of `RowBuffers.order` holds a node's rows."""
    return 0 if node.depth == 0 else 2 - (node.depth & 1)


@inlined
def score_index(rows: RowBuffers, state: np.record) -> int:
    """Which of `RowBuffers.scores` the growing tree adds to."""
    return state.fold * len(rows.gradients) + state.output


@inlined
def rule_of(buffers: TreeBuffers, node_id: int) -> SplitRule:
    node = buffers.nodes[node_id]
    feature = buffers.features[node.feature]
    shift = int64(feature.shift)
    return SplitRule(
        int64(feature.byte_column),
        int64(feature.fine_column),
        int64(feature.mask),
        shift,
        int64(node.bin) << shift,
        (int64(feature.n_bins) - node.bin + 1 - node.missing_left) << shift,
        feature.categorical != 0,
        buffers.category_sets[node_id],
        feature.offset,
        int64(feature.size),
        int64(feature.zero_bin),
    )


@inlined
def is_numeric_byte(rule: SplitRule) -> bool:
    """Whether the feature is numeric and in a byte column, so that `byte_goes_left` is enough."""
    return rule.byte_column != NONE and not rule.is_categorical


@inlined
def byte_goes_left(rule: SplitRule, stored: int) -> bool:
    """Apply a numeric split to a row's byte, or to its plain bin, without a branch."""
    # Unsigned, the difference is huge for a bin below `first_right`.
    return uint64((stored & rule.mask) - rule.first_right) >= uint64(rule.n_right)


@inlined
def goes_left(bins: BinnedMatrix, rule: SplitRule, row: int) -> bool:
    """Apply any split to a row, whichever way its feature is stored."""
    if rule.byte_column != NONE:
        stored = int64(bins.by_column[rule.byte_column, row])
    elif rule.fine_column != NONE:
        stored = int64(bins.fine[row, rule.fine_column])
    else:
        # If the row has no entry for this feature, the search finds a later feature's or none.
        stop = bins.entry_starts[row + 1]
        entry = lower_bound(bins.entries, bins.entry_starts[row], stop, rule.offset)
        stored = int64(bins.entries[entry]) - rule.offset if entry < stop else rule.size
        if stored >= rule.size:
            stored = rule.zero_bin
    if rule.is_categorical:
        bin_ = (stored & rule.mask) >> rule.shift
        return (int64(rule.categories[bin_ >> 5]) >> (bin_ & 31)) & 1 == 1
    return byte_goes_left(rule, stored)


@inlined
def _was_partitioned(node: np.record) -> bool:
    """A node's rows are divided only if its children's histograms have to be built from them."""
    return node.first_build != NONE


@inlined
def holds_rows(nodes: Array, node_id: int) -> bool:
    """Whether partitioning stopped at this node: it was given its rows, and did not divide them.

    Every row is held by exactly one such node.
    """
    node = nodes[node_id]
    return not _was_partitioned(node) and (node_id == 0 or _was_partitioned(nodes[node.parent]))


@inlined
def final_leaf_of(buffers: TreeBuffers, node_id: int) -> int:
    """The leaf in which the rows that a node holds end, or NONE if its own split divides them.

    That is the node itself, or an ancestor if best-first growth dropped a speculative split.
    """
    # A node's split is in the finished tree only if the last pass kept it.
    nodes, last_pass = buffers.nodes, buffers.state[0].n_passes
    if nodes[node_id].kept_in_pass == last_pass:
        return NONE
    while node_id != 0 and nodes[nodes[node_id].parent].kept_in_pass != last_pass:
        node_id = nodes[node_id].parent
    return node_id
