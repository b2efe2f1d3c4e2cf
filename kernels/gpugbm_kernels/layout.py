"""The arrays and records that a tree is grown in, decided once for both devices."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpugbm_kernels.device import Array

NONE = -1
GROUP_WIDTH = 32  # columns: a row of a group is one memory sector, with a shared-memory bank each
BYTE_BITS = 8
BYTE_BINS = 1 << BYTE_BITS
PREFETCH_ROWS = 64  # the most rows between asking the cache for one and using it
N_EXPONENTS = 256  # of a float32
N_BUCKETS = 64  # that a categorical split sorts its categories into


def _record(**fields: str) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


# A histogram holds each feature's bins end to end, and a (gradient, hessian) pair of int64 in each.
FEATURE = _record(
    offset="i8",  # of its first bin
    n_bins="i4",  # for values
    size="i4",  # n_bins, and one more at the end if any value is missing
    column="i4",  # among the byte columns; NONE if its bins are stored as entries
    zero_bin="i4",  # of rows without an entry
    mask="i2",  # its bits in that byte; all ones for entries
    shift="i2",  # the lowest of them
    categorical="i2",
    monotone="i2",  # -1, 0 or 1
)
# A byte holds one feature's bin, or those of several with few bins in fields of equal width, from
# its low end up. Each of these takes as many bins of the histogram as its field has values.
COLUMN = _record(
    offset="i8",  # of its first bin
    size="i4",  # the bins of all its features; padding has none
    bits="i4",  # of a field
    first="i4",  # of its features, in the list of those that are stored in bytes
    n_features="i4",
)

# Sums are in the tree's fixed point, and so are the weights and gains that come from them.
NODE = _record(
    gradient="i8",
    hessian="i8",
    weight="f8",  # the Newton step, within the bounds
    lower="f8",
    upper="f8",
    value="f8",  # the step in the scores' own unit, times the learning rate
    path="i8",  # a hash of the way from the root: a name that does not depend on batching
    gain="f8",
    left_gradient="i8",
    left_hessian="i8",
    feature="i4",  # of its best split; NONE if it has none
    bin="i4",  # the first that goes right
    missing_left="i4",
    parent="i4",
    left="i4",  # NONE until it is split; the right child follows
    depth="i4",
    slot="i4",  # where its histogram is kept for its children; NONE if it is not
    spare_slot="i4",  # reserved for its smaller child
    build="i4",  # its children's first place in the batch; NONE if neither can be split
    kept_in_pass="i4",  # the last pass of best-first growth that kept its split
)
# The histogram of `node` is summed over rows; that of `sibling`, if any, is the parent's less it.
BUILD = _record(node="i4", sibling="i4")
CANDIDATE = _record(
    score="f8", left_gradient="i8", left_hessian="i8", feature="i4", bin="i4", missing_left="i4"
)

SETTINGS = _record(
    reg_lambda="f8",
    reg_alpha="f8",
    min_child_weight="f8",
    min_split_loss="f8",
    max_delta_step="f8",
    max_depth="i8",
    max_leaves="i8",
    best_first="i8",
    smaller_by_rows="i8",  # a lone rank knows which child has fewer rows; several go by the hessian
    extra_bits="i8",  # of precision, for widely spread weights
    max_row_bits="i8",  # that one row may take, so that the sum of all fits an int64
    repeats_per_observation="f8",  # see `RowBuffers.repeats`
    features_per_tree="i8",  # features sampled
    features_per_level="i8",
    features_per_node="i8",
    n_chunks="i8",  # shares of the features that are searched side by side
)
STATE = _record(
    # Given for each tree.
    output="i8",
    seed="i8",
    learning_rate="f8",
    # Powers of two that turn gradients and hessians into integers, and the settings in those units.
    gradient_scale="f4",
    hessian_scale="f4",
    reg_lambda="f8",
    reg_alpha="f8",
    min_hessian="i8",
    min_gain="f8",
    noise="f8",  # the gradients' variance per unit of hessian
    row_hessian="f8",  # roughly that of a typical row
    total_size="f8",  # no sum of either is larger, rounding aside
    overflowed="i8",
    # Counters.
    n_nodes="i8",
    n_splits="i8",  # in this step
    n_builds="i8",  # in this step
    n_passes="i8",
    next_node="i8",
    next_slot="i8",
)


class BinnedMatrix(NamedTuple):
    """A rank's binned rows. Each feature has its place in a byte column, or else has entries."""

    by_row: Array  # uint8 [group, row, column in group], for histograms
    by_column: Array  # uint8 [column, row], for partitioning
    columns: Array  # COLUMN [group * column in group]
    # Mostly-zero features, and those with too many bins for a byte, in compressed rows.
    entry_starts: Array  # int64 [row + 1], or empty if no feature has entries
    entries: Array  # uint32: places in the histogram, ascending within a row


class RowBuffers(NamedTuple):
    """What a rank holds for each row while it trains."""

    gradients: Array  # float32 [output, row, 2]: gradient and hessian, weighted
    scores: Array  # float64 [output, row]
    # A node's rows are a segment of one line of `order`, and its children's divide the same segment
    # of another. Line 0 counts up, for the root; the levels below take turns on lines 1 and 2.
    order: Array  # uint32 [3, row + PREFETCH_ROWS]
    segments: Array  # int32 [shard, node, 2]: start and stop; each CPU thread has a shard of rows
    leaves: Array  # int32 [row]; if it is not empty, a tree writes here and leaves the scores alone
    repeats: Array  # int64 [row]: how many like rows each stands for; empty unless weights count


class TreeBuffers(NamedTuple):
    """The tree being grown. Equal on all ranks."""

    settings: Array  # SETTINGS [1]
    state: Array  # STATE [1]
    features: Array  # FEATURE [feature]
    categorical: Array  # int32: those features
    noise_features: Array  # int32: finely cut numbers, whose bins show how noisy a node is
    interactions: Array  # int64 [feature, word]: a bit for each group; no words if unconstrained
    # How many rows' gradients and hessians have each exponent. If any rank has
    # `RowBuffers.repeats`, two more lines count those of the repeated rows.
    exponents: Array  # int64 [2 or 4, N_EXPONENTS]
    nodes: Array  # NODE [node]
    counts: Array  # int64 [node]: rows in each leaf
    category_sets: Array  # uint32 [node, word]: a bit for each bin that goes left
    splits: Array  # int32: the nodes that this step splits
    builds: Array  # BUILD [batch]
    heap: Array  # int32, for best-first growth
    histograms: Array  # int64 [batch + slot, bin, 2]: this step's builds, then those that are kept
    candidates: Array  # CANDIDATE [2 * batch, chunk]: numeric chunks, then categorical ones


class Stage(IntEnum):
    """The kernels that grow a tree, in the order in which they first run."""

    COUNT_EXPONENTS = 0
    START_TREE = 1
    BUILD_HISTOGRAMS = 2
    TOTAL_ROOT = 3
    SEARCH_NUMBERS = 4
    SEARCH_CATEGORIES = 5
    PICK_SPLITS = 6
    CHOOSE_NODES = 7
    PARTITION = 8
    PLAN_BUILDS = 9
    REACH_LEAVES = 10
