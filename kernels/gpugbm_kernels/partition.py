"""Where a node's rows are, and which way each of them goes."""

from typing import NamedTuple

import numpy as np

from gpugbm_kernels.binary_search import lower_bound
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import NONE, BinnedMatrix, TreeBuffers


class SplitRule(NamedTuple):
    """A node's split and its feature's storage, held in registers."""

    column: int
    mask: int
    shift: int
    # These two are shifted as the byte holds them, which saves shifting each row's.
    first_right: int
    also_left: int  # the bin of missing values if they go left, else NONE
    is_categorical: bool
    categories: Array
    offset: int
    size: int
    zero_bin: int


@inlined
def order_buffer_of(node: np.record) -> int:
    """The line of `RowBuffers.order` that holds its rows."""
    return 0 if node.depth == 0 else 2 - (node.depth & 1)


@inlined
def rule_of(buffers: TreeBuffers, index: int) -> SplitRule:
    node = buffers.nodes[index]
    feature = buffers.features[node.feature]
    shift = int64(feature.shift)
    return SplitRule(
        int64(feature.column),
        int64(feature.mask),
        shift,
        int64(node.bin) << shift,
        int64(feature.n_bins) << shift if node.missing_left else NONE,
        feature.categorical != 0,
        buffers.category_sets[index],
        feature.offset,
        int64(feature.size),
        int64(feature.zero_bin),
    )


@inlined
def is_numeric_byte(rule: SplitRule) -> bool:
    """Whether it splits a number in a byte column, so that `byte_goes_left` decides."""
    return rule.column != NONE and not rule.is_categorical


@inlined
def byte_goes_left(rule: SplitRule, stored: int) -> bool:
    field = stored & rule.mask
    return (field < rule.first_right) | (field == rule.also_left)


@inlined
def goes_left(bins: BinnedMatrix, rule: SplitRule, row: int) -> bool:
    if rule.column != NONE:
        stored = int64(bins.by_column[rule.column, row])
    else:
        stop = bins.entry_starts[row + 1]
        at = lower_bound(bins.entries, bins.entry_starts[row], stop, rule.offset)
        stored = int64(bins.entries[at]) - rule.offset if at < stop else rule.size
        if stored >= rule.size:
            stored = rule.zero_bin
    if rule.is_categorical:
        bin_ = (stored & rule.mask) >> rule.shift
        return (int64(rule.categories[bin_ >> 5]) >> (bin_ & 31)) & 1 == 1
    return byte_goes_left(rule, stored)


@inlined
def holds_rows(nodes: Array, index: int) -> bool:
    """Whether rows stopped here. The last split on their way is not worth a partition."""
    node = nodes[index]
    return node.first_build == NONE and (index == 0 or nodes[node.parent].first_build != NONE)


@inlined
def final_leaf_of(buffers: TreeBuffers, index: int) -> int:
    """The leaf of the rows that a node holds, or NONE if its own split still divides them."""
    nodes, last_pass = buffers.nodes, buffers.state[0].n_passes
    if nodes[index].kept_in_pass == last_pass:
        return NONE
    while index != 0 and nodes[nodes[index].parent].kept_in_pass != last_pass:
        index = nodes[index].parent
    return index
