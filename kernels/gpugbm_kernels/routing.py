"""Where a node's rows are, and which way each of them goes."""

from typing import NamedTuple

import numpy as np

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import int64, shared
from gpugbm_kernels.layout import NONE, Bins, Books
from gpugbm_kernels.lookup import lower_bound


class Rule(NamedTuple):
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


@shared
def line_of(node: np.record) -> int:
    """The line of `Rows.order` that holds its rows."""
    return 0 if node.depth == 0 else 2 - (node.depth & 1)


@shared
def rule_of(books: Books, index: int) -> Rule:
    node = books.nodes[index]
    feature = books.features[node.feature]
    shift = int64(feature.shift)
    return Rule(
        int64(feature.column),
        int64(feature.mask),
        shift,
        int64(node.bin) << shift,
        int64(feature.n_bins) << shift if node.missing_left else NONE,
        feature.categorical != 0,
        books.category_sets[index],
        feature.offset,
        int64(feature.size),
        int64(feature.zero_bin),
    )


@shared
def is_plain(rule: Rule) -> bool:
    """Whether it splits a number in a byte column, so that `is_low` decides."""
    return rule.column != NONE and not rule.is_categorical


@shared
def is_low(rule: Rule, stored: int) -> bool:
    field = stored & rule.mask
    return (field < rule.first_right) | (field == rule.also_left)


@shared
def goes_left(bins: Bins, rule: Rule, row: int) -> bool:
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
    return is_low(rule, stored)


@shared
def holds_rows(nodes: Array, index: int) -> bool:
    """Whether rows stopped here. The last split on their way is not worth a partition."""
    node = nodes[index]
    return node.build == NONE and (index == 0 or nodes[node.parent].build != NONE)


@shared
def leaf_above(books: Books, index: int) -> int:
    """The leaf of the rows that a node holds, or NONE if its own split still divides them."""
    nodes, last_pass = books.nodes, books.state[0].n_passes
    if nodes[index].kept_in == last_pass:
        return NONE
    while index != 0 and nodes[nodes[index].parent].kept_in != last_pass:
        index = nodes[index].parent
    return index
