"""The arrays and records that a tree is grown in, defined once for both devices.

The kernels use these words:

    histogram    int64 [bin, 2]: the sums of a node's gradients and hessians in each bin, with the
                 bins of all features end to end
    row counts   a second half that histograms have for `min_samples_leaf`; see `split.row_counts`
    byte column  dense storage: one byte for each row, with the bin of one feature or of several
    group        up to `GROUP_WIDTH` byte columns, whose bytes lie side by side for each row
    fine column  dense storage for a feature with too many bins for a byte: two bytes for each row
    entry        sparse storage: a row's bin in one feature, stored unless it is the bin of zero
    step         one pass of the growing loop: split some nodes, then search their children
    build        a histogram that a step sums from rows; a step's builds are its batch
    slot         an index into `TreeBuffers.histograms`
    idle row     one without gradients, as it is held out or `subsample` did not draw it
    row slice    consecutive rows of a rank, which one CPU thread works on at a time; a GPU has two
                 in another sense, the second for its idle rows and the first for all others
    segment      the rows of one node within one row slice
    chunk        the features that one CPU task or one warp searches for a node's best split
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpugbm_kernels.device import Array

NONE = -1  # as an index: no node, feature, column or slot
# On a GPU, a row of a group is one 32-byte memory sector, and each column has a shared-memory bank.
GROUP_WIDTH = 32
BYTE_BITS = 8
BYTE_BINS = 1 << BYTE_BITS
PREFETCH_ROWS = 64  # the farthest that a CPU loop reads ahead; `RowBuffers.order` is padded by it
N_EXPONENTS = 256  # values of a float32's exponent field
PROPOSAL_WORDS = 6  # the fields of a split in `TreeBuffers.proposals`
ROWS_BELOW, ROWS_IN = range(2)  # the two words of a bin in the row counts
N_BUCKETS = 64  # a categorical search sorts a feature's categories into this many buckets


def _record(**fields: str) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


# Where a feature's bins are in a histogram, and how a row stores its bin.
FEATURE = _record(
    offset="i8",  # index of its first bin in a histogram
    n_bins="i4",  # not counting the bin of missing values
    size="i4",  # n_bins, plus a last bin for missing values if the feature has any
    byte_column="i4",  # NONE unless it is stored in one
    fine_column="i4",  # likewise; a feature with neither is stored as entries
    zero_bin="i4",  # the bin of the value 0, which a row without an entry is in
    mask="i2",  # a row's bin is (byte & mask) >> shift; outside a byte, the mask is all ones
    shift="i2",
    categorical="i2",
    monotone="i2",  # its monotone constraint: -1, 0 or 1
)
# A byte column holds one feature, or several that have few bins, in bit fields of equal width from
# the low end up. A feature in a field takes 2 ** bits bins of the histogram, used or not:
#
#     bits = 2, n_features = 3, byte = 0b00_11_00_10
#     the row's bins are 2, 0 and 3, which are at offset + 2, offset + 4 and offset + 11
#
# `Column` in cuda/histogram.cu must match this record.
COLUMN = _record(
    offset="i8",  # index of its first bin in a histogram
    size="i4",  # the bins of all its features; 0 for a column that only pads a group
    bits="i4",  # the width of a field: 1, 2, 4 or 8
    first="i4",  # where its features start in `byte_features`; see `Device.bin_block`
    n_features="i4",
)
# `FineColumn` in cuda/histogram.cu must match this record.
FINE_COLUMN = _record(offset="i8", size="i4", feature="i4")

# A node of the growing tree. Its sums are in the tree's fixed point (see `fixed_point`), and the
# weight, bounds and gain are in the units that follow from those.
NODE = _record(
    gradient="i8",  # summed over its rows on all ranks
    hessian="i8",
    weight="f8",  # its leaf weight: the Newton step, clipped to [lower, upper]
    lower="f8",  # these bounds come from `max_delta_step` and monotone constraints
    upper="f8",
    value="f8",  # what it adds to a raw score as a leaf, with the learning rate applied
    path_hash="i8",  # of the turns from the root; unlike its index, it does not depend on batching
    n_rows="i8",  # on all ranks, once it has been searched; 0 without row counts
    gain="f8",  # this field and the next five describe its best split
    left_gradient="i8",
    left_hessian="i8",
    feature="i4",  # NONE if it has no split, or has not been searched yet
    bin="i4",  # the first bin that goes right; unused for a categorical feature
    missing_left="i4",
    parent="i4",
    left="i4",  # its left child, or NONE until it is split; the right child is left + 1
    depth="i4",
    slot="i4",  # where its histogram is kept for subtraction, or NONE if it is not kept
    spare_slot="i4",  # a second slot for its children, as only one of them can inherit `slot`
    first_build="i4",  # its children's first build in the batch, or NONE if they need none
    kept_in_pass="i4",  # its split is part of the tree only if this equals `STATE.n_passes`
    place="i4",  # in best-first growth: its index in the queue
    least_gain="f8",  # in best-first growth: the lowest gain of the node and its ancestors
)
# The histogram of `node` is summed from its rows. That of `sibling`, unless it is NONE, is then the
# parent's histogram minus this one.
BUILD = _record(node="i4", sibling="i4")
# The best split of one node within one chunk of features: a `split.gain.Split` in memory.
CANDIDATE = _record(
    children_gain="f8",
    left_gradient="i8",
    left_hessian="i8",
    feature="i4",
    bin="i4",
    missing_left="i4",
)

# What stays the same from tree to tree. The first five are the estimators' parameters.
SETTINGS = _record(
    reg_lambda="f8",
    reg_alpha="f8",
    min_child_weight="f8",
    min_split_loss="f8",
    max_delta_step="f8",
    min_rows="i8",  # `min_samples_leaf`, or 0 if histograms have no row counts
    max_depth="i8",  # these two may be lower than the parameters, to fit `TreeBuffers.nodes`
    max_leaves="i8",
    best_first="i8",  # whether the leaf with the highest gain is split first, or the shallowest
    # Whether the smaller child is the one with fewer rows. Only a lone rank knows that without an
    # allreduce, so several ranks compare hessian sums instead.
    smaller_by_rows="i8",
    has_idle_rows="i8",  # whether many rows are idle
    extra_bits="i8",  # more fixed-point precision, for sample weights that vary widely
    max_row_bits="i8",  # the most bits of one row's value for which the sum of all fits an int64
    repeats_per_observation="f8",  # how many `RowBuffers.repeats` make one observation
    features_per_tree="i8",  # these three are the `colsample_*` parameters, as counts
    features_per_level="i8",
    features_per_node="i8",
    rank="i8",
    n_bins="i8",  # of a histogram, without its row counts
    n_chunks="i8",  # chunks in the search for numeric splits
)
# What belongs to the tree that is being grown.
STATE = _record(
    # Set by the host.
    fold="i8",
    output="i8",
    seed="i8",
    learning_rate="f8",
    # Set by `fixed_point.choose_scales`: the powers of two that turn gradients and hessians into
    # integers, and other values in those units.
    gradient_scale="f4",
    hessian_scale="f4",
    reg_lambda="f8",
    reg_alpha="f8",
    min_hessian="i8",  # from `min_child_weight`; at least 1
    min_gain="f8",  # from `min_split_loss`
    noise="f8",  # the variance of all gradients per unit of hessian, for categorical splits
    row_hessian="f8",  # roughly the hessian of a typical row
    sum_bound="f8",  # no sum of gradients or of hessians is larger in magnitude, rounding aside
    overflowed="i8",  # how many gradients and hessians are not finite
    n_digits="i8",  # how many digits of `USUAL_BITS` it takes to hold nearly every row's values
    first_exponent="i8",  # all finite, normal values have exponent fields in this range
    stop_exponent="i8",
    # Kept up by `growth`.
    min_rows="i8",  # as in `SETTINGS`
    n_nodes="i8",
    n_splits="i8",  # in this step
    n_builds="i8",  # in this step
    n_passes="i8",  # passes of best-first growth so far; 0 in depth-wise growth
    n_queued="i8",  # nodes in the queue of best-first growth
    next_node="i8",  # the first node that has not been considered, or queued, yet
    next_slot="i8",  # the first free slot
)


def with_entries(features: np.ndarray) -> np.ndarray:
    """Which of these `FEATURE` records on the host are stored as entries: bool [feature]."""
    return (features["byte_column"] == NONE) & (features["fine_column"] == NONE)


class BinnedMatrix(NamedTuple):
    """A rank's rows as bins. Each feature is stored in a byte column, a fine column or entries.

    The byte columns are held twice, as a histogram reads all of a row and partitioning reads one
    column. Fine columns are held once, so both take two bytes for a cell. Entries serve the
    features that are mostly zero. A histogram has the bins of the three kinds in this order.
    """

    by_row: Array  # uint8 [group, row, column in group]
    by_column: Array  # uint8 [column, row]
    columns: Array  # COLUMN [column], padded to whole groups
    fine: Array  # uint16 [row, fine column]
    fine_columns: Array  # FINE_COLUMN [fine column]
    # As in CSR, the entries of row r are entries[entry_starts[r]:entry_starts[r + 1]].
    entry_starts: Array  # int64 [row + 1], or empty if no feature has entries
    entries: Array  # uint32 [entry]: the bin's index in a histogram, ascending within a row


class RowBuffers(NamedTuple):
    """What a rank holds for each of its rows while it trains.

    The folds of a cross-validation take turns with these arrays, and a plain fit is a single fold.
    A row that a fold does not train on has zero gradients. It still goes down each tree, which is
    how it gets its raw scores.
    """

    gradients: Array  # float32 [output, row, 2]: gradient and hessian, times the sample weight
    # What row counts are summed from: (0, 1) for a row that the tree trains on, and else (0, 0).
    unit_pairs: Array  # float32 [1, row, 2], or [0, row, 2] without row counts
    scores: Array  # float64 [fold * output, row]: raw scores, with all of fold 0's outputs first
    # Three buffers of row numbers, in which each node's rows lie together; see `partition`.
    order: Array  # uint32 [3, row + PREFETCH_ROWS]
    segments: Array  # int32 [row slice, node, 2]: where a node's rows start and stop in `order`
    # Unless this is empty, a tree writes each row's leaf here and leaves `scores` unchanged, so
    # that the caller can refit the leaves' values first.
    leaves: Array  # int32 [row]
    # If sample weights are counts, how many identical rows each row stands for; otherwise empty.
    repeats: Array  # int64 [row]
    # 1 for the rows that a fold trains on, which alone are counted in `TreeBuffers.counts`.
    is_training: Array  # uint8 [fold, row], or [1, 0] if all rows train


class TreeBuffers(NamedTuple):
    """The tree that is being grown, and its working memory. All ranks hold the same tree."""

    settings: Array  # SETTINGS [1]
    state: Array  # STATE [1]
    features: Array  # FEATURE [feature]
    # Whether this rank gets all ranks' sums of a feature. With wide data, each gets only a share.
    is_held: Array  # bool [feature]
    categorical: Array  # int32: the indices of the categorical features
    noise_features: Array  # int32: the numeric features that `split.categorical` measures noise on
    # A bit for each interaction constraint that lists the feature. Without constraints, no words.
    interactions: Array  # int64 [feature, word]
    # How many gradients ([0]) and hessians ([1]) have each float32 exponent. If any rank has
    # `RowBuffers.repeats`, [2] and [3] count them again, with each row divided into its repeats.
    exponents: Array  # int64 [2 or 4, N_EXPONENTS]
    nodes: Array  # NODE [node], in the order of their creation
    counts: Array  # int64 [node]: how many training rows end in each leaf
    category_sets: Array  # uint32 [node, word]: a bit for each category that its split sends left
    splits: Array  # int32 [split]: the nodes that this step splits
    builds: Array  # BUILD [build]: this step's batch
    queues: Array  # int32 [2, place]: nodes in the order of `best_first`; passes take turns
    # Build b is summed into slot b. The slots from len(builds) on keep histograms for later steps.
    histograms: Array  # int64 [slot, bin, 2]
    candidates: Array  # CANDIDATE [child, chunk]; see `split.search`
    # Empty unless the ranks search different features; see `split.proposals`.
    proposals: Array  # int64 [child, rank, word]


class Stage(IntEnum):
    """The stages of growing a tree, in the order in which they first run.

    After the root has been searched, each step runs `CHOOSE_NODES`, `PARTITION`, `PLAN_BUILDS`,
    `BUILD_HISTOGRAMS` and the three stages of the search.
    """

    COUNT_EXPONENTS = 0  # fill `TreeBuffers.exponents`
    START_TREE = 1  # choose the fixed-point scales, and create the root
    BUILD_HISTOGRAMS = 2  # sum the rows of each build by bin
    TOTAL_ROOT = 3  # read the root's sums from its histogram
    SEARCH_NUMBERS = 4  # get the siblings' histograms by subtraction, and search numeric features
    SEARCH_CATEGORIES = 5  # search categorical features
    PICK_SPLITS = 6  # give each node the best of its candidates
    CHOOSE_NODES = 7  # choose the nodes that this step splits, and create their children
    PARTITION = 8  # divide those nodes' rows between their children
    PLAN_BUILDS = 9  # decide which children's histograms are built from rows
    REACH_LEAVES = 10  # add the leaves' values to the raw scores, and count the leaves' rows
    ACCEPT_PROPOSALS = 11  # after `PICK_SPLITS`, if ranks search different features: agree
    COMPLETE_COUNTS = 12  # before `SEARCH_NUMBERS`, if there are row counts: make them ready for it
