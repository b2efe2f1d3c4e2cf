"""Decides how large the buffers for growing a tree are: its nodes, and its histograms.

The sizes affect memory and speed, but never the tree that is grown.
"""

from dataclasses import dataclass

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import BinLayout
from gpugbm.limits import MAX_LEAVES
from gpugbm.params import Params
from gpugbm.training.leaf_size import count_halves
from gpugbm_kernels.device import Device
from gpugbm_kernels.layout import NODE

_BIN_BYTES = 16  # an int64 each for the sums of gradients and hessians
_SEGMENT_BYTES = 8  # a node's start and stop in `RowBuffers.segments`, for one row slice
_NODE_EXTRA_BYTES = 32  # a node's count of rows, and its items in the lists of splits and of work

# A fit's first buffers hold a full tree of depth 8, and more leaves while they stay this small.
_FIRST_LEAVES, _FIRST_BYTES = 1 << 8, 1 << 26
# The most memory for the histograms that one step builds, and for those that are kept for
# subtraction. Only histograms so large that two and one of them exceed these take more.
_BATCH_BYTES, _KEPT_BYTES = 1 << 28, 1 << 29
_MOST_BUILDS = 1024
# A step has no allreduce and no launch to pay for on a lone CPU, so there a batch is small enough
# to stay in the cache.
_CACHED_BATCH_BYTES = 1 << 22
# Best-first growth fills a batch by speculation, so a larger one wastes more work.
_BEST_FIRST_BUILDS, _LONE_CPU_BEST_FIRST_BUILDS = 32, 4
# A lone CPU gains next to nothing for that waste. With 31 leaves, it would drop a tenth of its
# splits in batches of four, and drops one in seventy in batches of two.
_LONE_CPU_LEAVES_PER_BUILD = 16
# But each step also goes over the queue of all splits. So a large tree gets batches that are
# large enough to finish in about this many steps.
_BEST_FIRST_STEPS = 64


@dataclass(frozen=True)
class Capacity:
    """The sizes of `TreeBuffers`. They are the same on all ranks."""

    max_depth: int
    max_leaves: int
    # Whether the parameters allow more leaves than this. If so, a tree that reaches `max_leaves` is
    # grown again in larger buffers.
    can_grow: bool
    best_first: bool
    n_nodes: int
    n_bins: int  # of a histogram, with its row counts if it has them
    n_builds: int  # the most histograms that one step builds
    n_kept: int  # the most histograms that are kept for subtraction
    # Whether every level takes exactly one step, so that the host need never ask if a tree is done.
    has_fixed_steps: bool


def plan_capacity(
    params: Params,
    n_global_rows: int,
    layout: BinLayout,
    device: Device,
    collective: Collective,
    outgrown: Capacity | None = None,
) -> Capacity:
    """The capacity that a fit starts with, or the next one after a tree has filled `outgrown`.

    Most trees end far below what their parameters allow. So the buffers start small, and each time
    double either their leaves or their bytes, whichever gives more leaves.
    """
    lone_cpu = collective.size == 1 and device.kind == "cpu"
    n_leaves, budget = _FIRST_LEAVES, _FIRST_BYTES
    if outgrown is not None:
        n_leaves, budget = 2 * outgrown.max_leaves, 2 * sum(buffer_bytes(outgrown, layout).values())
    capacity = _capacity_for(n_leaves, params, n_global_rows, layout, lone_cpu)
    while capacity.can_grow:
        larger = _capacity_for(2 * capacity.max_leaves, params, n_global_rows, layout, lone_cpu)
        if sum(buffer_bytes(larger, layout).values()) > budget:
            break
        capacity = larger
    return capacity


def _capacity_for(
    leaf_limit: int, params: Params, n_global_rows: int, layout: BinLayout, lone_cpu: bool
) -> Capacity:
    """For trees of at most `leaf_limit` leaves, or fewer if the parameters or the rows say so."""
    max_leaves = min(params.max_leaves or MAX_LEAVES, MAX_LEAVES)
    max_depth = min(params.max_depth or max_leaves, max_leaves)
    full_leaves = min(1 << min(max_depth, 62), n_global_rows)  # if only the depth limited them
    # The order of the splits matters only if `max_leaves` stops the tree early.
    best_first = params.grow_policy == "lossguide" and max_leaves < min(full_leaves, MAX_LEAVES)
    can_grow = leaf_limit < min(full_leaves, max_leaves)
    max_leaves = leaf_limit if can_grow else max_leaves
    # On speculation, best-first growth may split up to twice as many nodes again as it keeps.
    n_leaves = 3 * max_leaves if best_first else min(full_leaves, max_leaves)
    # The most builds that a level needs. With max_depth=6, the deepest nodes that are searched are
    # the 32 at depth 5, and half of those come from subtraction, which leaves 2 ** (6 - 2).
    widest = max(1, min(1 << min(max(max_depth - 2, 0), 62), n_leaves))

    n_bins = layout.n_bins * count_halves(params)
    histogram_bytes = n_bins * _BIN_BYTES
    most = min(_MOST_BUILDS, _BATCH_BYTES // histogram_bytes)
    wanted = _CACHED_BATCH_BYTES // histogram_bytes if lone_cpu else most
    if best_first:
        few = min(_LONE_CPU_BEST_FIRST_BUILDS, max_leaves // _LONE_CPU_LEAVES_PER_BUILD)
        wanted = min(wanted, few if lone_cpu else _BEST_FIRST_BUILDS)
        wanted = max(wanted, max_leaves // _BEST_FIRST_STEPS)
    # A node whose histogram was not kept needs two builds, one for each child.
    n_builds = max(2, min(widest, wanted, most))
    n_kept = max(1, min(widest, _KEPT_BYTES // histogram_bytes))
    level_fits_a_step = max_depth <= 16 and widest <= min(n_builds, n_kept)
    has_fixed_steps = level_fits_a_step and not best_first and not can_grow
    return Capacity(
        max_depth,
        max_leaves,
        can_grow,
        best_first,
        2 * n_leaves,
        n_bins,
        n_builds,
        n_kept,
        has_fixed_steps,
    )


def buffer_bytes(
    capacity: Capacity, layout: BinLayout, n_slices: int = 1, n_packed_bins: int = 0
) -> dict[str, int]:
    """The memory that a capacity takes, by what it is for."""
    set_bytes = 4 * layout.category_set_words
    per_node = NODE.itemsize + _NODE_EXTRA_BYTES + n_slices * _SEGMENT_BYTES + set_bytes
    n_bins = (capacity.n_builds + capacity.n_kept) * capacity.n_bins
    return {
        "histograms": (n_bins + capacity.n_builds * n_packed_bins) * _BIN_BYTES,
        "nodes": capacity.n_nodes * per_node,
    }
