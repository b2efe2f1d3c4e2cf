"""Decides how a tree grows: which nodes each step splits, and which histograms it builds.

This bookkeeping runs on the device, so that the host can queue a whole tree without waiting between
its levels. It reads and writes `TreeBuffers`, and never touches a row. A step calls:

    choose_nodes      lists the nodes to split, and reserves their children, builds and slots
    create_children   fills in the two children of one split
    plan_builds       once the rows are partitioned, says which child is summed from its rows

The first is warp-wide (see `warp`). The other two may run for all of a step's splits in parallel.

A histogram that is kept in a slot saves work later: only the node's smaller child is then built,
and subtraction turns the slot into the larger child's histogram. Slots are handed out until none is
left, and both children of a node without one are built.
"""

import numpy as np

from gpugbm_kernels import lockstep, warp
from gpugbm_kernels.best_first import enqueue_new_nodes
from gpugbm_kernels.device import Array
from gpugbm_kernels.fixed_point import choose_scales
from gpugbm_kernels.intrinsics import inlined, int64
from gpugbm_kernels.layout import NONE, TreeBuffers
from gpugbm_kernels.sampling import mix
from gpugbm_kernels.split.gain import solve_leaf, stats_of


@inlined
def _init_node(
    node: np.record, parent: int, depth: int, path_hash: int, lower: float, upper: float
) -> None:
    node.parent, node.depth, node.path_hash = parent, depth, path_hash
    node.lower, node.upper = lower, upper
    node.feature = node.left = node.slot = node.spare_slot = NONE
    node.first_build = node.kept_in_pass = NONE


@inlined
def _set_sums(state: np.record, node: np.record, gradient: int, hessian: int) -> None:
    """Store a node's sums, with the leaf weight and the value that follow from them."""
    node.gradient, node.hessian = gradient, hessian
    node.weight, _ = solve_leaf(stats_of(state, node), gradient, hessian)
    unscaled = node.weight * (np.float64(state.hessian_scale) / np.float64(state.gradient_scale))
    node.value = unscaled * state.learning_rate


@inlined
def start_tree(buffers: TreeBuffers, segments: Array, n_rows: int) -> None:
    """Choose the scales, create the root with all rows, and make it the only build. Warp-wide.

    If a gradient is not finite there is no build, and so the tree ends here.
    """
    choose_scales(buffers)
    if not warp.is_leader():
        return
    state, root = buffers.state[0], buffers.nodes[0]
    weight_scale = np.float64(state.gradient_scale) / np.float64(state.hessian_scale)
    bound = buffers.settings[0].max_delta_step * weight_scale
    _init_node(root, NONE, 0, 1, -bound, bound)
    buffers.counts[0] = 0
    root.slot = len(buffers.builds)
    buffers.builds[0].node, buffers.builds[0].sibling = 0, NONE
    state.n_nodes, state.min_rows = 1, buffers.settings[0].min_rows
    state.n_builds = 0 if state.overflowed else 1
    state.n_splits = state.next_node = state.n_passes = state.n_queued = 0
    state.next_slot = root.slot + 1
    n_slices = len(segments)
    for row_slice in range(n_slices):
        segments[row_slice, 0, 0] = n_rows * row_slice // n_slices
        segments[row_slice, 0, 1] = n_rows * (row_slice + 1) // n_slices


@inlined
def total_histogram(histogram: Array, columns: Array, word: int) -> int:
    """The sum over all rows in a histogram of one of a bin's two words. Warp-wide.

    Any one feature's bins add up to it. The first feature of the first byte column is used: there
    always is one, if only a dummy, and unlike a feature with entries it has every row in a bin.
    """
    first, total = columns[0], 0
    for bin_ in warp.strided(min(first.size, 1 << first.bits)):
        total += histogram[first.offset + bin_, word]
    return lockstep.add(total)[1]


@inlined
def total_root(buffers: TreeBuffers, columns: Array) -> None:
    """Set the root's sums, once its histogram has been summed over the ranks. Warp-wide."""
    gradient = total_histogram(buffers.histograms[0], columns, int64(0))
    hessian = total_histogram(buffers.histograms[0], columns, int64(1))
    if warp.is_leader():
        _set_sums(buffers.state[0], buffers.nodes[0], gradient, hessian)


@inlined
def _needs_of_split(buffers: TreeBuffers, node: np.record) -> tuple[int, bool]:
    """How many builds a node's children need, and whether they could use a spare slot."""
    state, max_depth = buffers.state[0], buffers.settings[0].max_depth
    heavier = max(node.left_hessian, node.hessian - node.left_hessian)
    # The children need histograms only if one of them could be split in turn.
    is_small = heavier // 2 < state.min_hessian or node.n_rows < 3 * state.min_rows
    if node.depth + 1 >= max_depth or is_small:
        return 0, False
    # Those are worth keeping only if the grandchildren could be split too.
    return 2 if node.slot == NONE else 1, node.depth + 2 < max_depth


@inlined
def _has_room(buffers: TreeBuffers, n_nodes: int, n_builds: int) -> bool:
    """Whether another split may follow those that have led to this many nodes, and builds."""
    settings = buffers.settings[0]
    if not settings.best_first:
        return n_nodes < 2 * settings.max_leaves - 1
    # Speculation stops in time to leave room for a whole tree of certain splits.
    return n_builds == 0 or n_nodes + 2 * settings.max_leaves < len(buffers.nodes)


@inlined
def choose_nodes(buffers: TreeBuffers, width: int) -> None:
    """Fill `buffers.splits` with this step's nodes, whose children need at most `width` builds.

    It takes the nodes that are waiting to be split until the batch is full: in the order of their
    creation in depth-wise growth, and in that of `best_first` otherwise.
    """
    state, nodes, best_first = buffers.state[0], buffers.nodes, buffers.settings[0].best_first
    first, old_nodes = state.next_node, state.n_nodes
    n_items = old_nodes - first
    if state.n_builds == 0:  # The last step searched no node, so the tree is finished.
        n_items = 0
    elif best_first:
        enqueue_new_nodes(buffers)
        n_items = state.n_queued
    n_splits = n_builds = n_considered = 0
    queue, next_slot = buffers.queues[state.n_passes & 1], state.next_slot
    for i in lockstep.items(n_items):
        node_id = 0 if i >= n_items else int64(queue[i]) if best_first else first + i
        node = nodes[node_id]
        is_waiting = i < n_items and node.feature != NONE and node.left == NONE
        if lockstep.count(is_waiting)[1] == 0:
            n_considered += lockstep.count(i < n_items)[1]
            continue
        n_needed, wants_slot = _needs_of_split(buffers, node) if is_waiting else (0, False)
        # Each lane supposes that the lanes below it make their splits. If one of those does not
        # fit, no later one does.
        split = n_splits + lockstep.count(is_waiting)[0]
        build = n_builds + lockstep.count(n_needed > 0)[0] + lockstep.count(n_needed > 1)[0]
        slot, left = next_slot + lockstep.count(wants_slot)[0], old_nodes + 2 * split
        fits = build + n_needed <= width and _has_room(buffers, left, build)
        is_split = is_waiting and fits
        if is_split:
            buffers.splits[split], node.left, node.kept_in_pass = node_id, left, state.n_passes
            node.first_build = build if n_needed else NONE
            node.spare_slot = slot if wants_slot and slot < len(buffers.histograms) else NONE
        n_splits += lockstep.count(is_split)[1]
        n_builds += lockstep.count(is_split and n_needed > 0)[1]
        n_builds += lockstep.count(is_split and n_needed > 1)[1]
        next_slot += lockstep.count(is_split and wants_slot)[1]
        n_considered += lockstep.count(i < n_items and fits)[1]
        if lockstep.count(not fits)[1]:
            break
    warp.sync()
    if warp.is_leader():
        state.n_splits, state.n_builds, state.next_slot = n_splits, n_builds, next_slot
        state.n_nodes = old_nodes + 2 * n_splits
        state.next_node = old_nodes if best_first else first + n_considered
    warp.sync()


@inlined
def create_children(buffers: TreeBuffers, split: int) -> None:
    """Fill in both children of the node `buffers.splits[split]`."""
    node_id = buffers.splits[split]
    state, node = buffers.state[0], buffers.nodes[node_id]
    for side in range(2):
        child = buffers.nodes[node.left + side]
        path_hash = mix(node.path_hash, side)
        _init_node(child, node_id, node.depth + 1, path_hash, node.lower, node.upper)
        gradient = node.gradient - node.left_gradient if side else node.left_gradient
        hessian = node.hessian - node.left_hessian if side else node.left_hessian
        _set_sums(state, child, gradient, hessian)
        buffers.counts[node.left + side] = 0
    left, right = buffers.nodes[node.left], buffers.nodes[node.left + 1]
    # Under a monotone constraint, no leaf below one child may pass a leaf below the other.
    middle = (left.weight + right.weight) / 2
    if buffers.features[node.feature].monotone > 0:
        left.upper = right.lower = middle
    elif buffers.features[node.feature].monotone < 0:
        left.lower = right.upper = middle


@inlined
def count_rows(segments: Array, node_id: int) -> int:
    """How many of this rank's rows a node has, over all row slices."""
    total = 0
    for row_slice in range(len(segments)):
        total += segments[row_slice, node_id, 1] - segments[row_slice, node_id, 0]
    return total


@inlined
def plan_builds(buffers: TreeBuffers, segments: Array, split: int) -> None:
    """Fill in the builds of the node `buffers.splits[split]`, and give its children their slots.

    The smaller child is built. So is the larger one, if the parent's histogram was not kept.
    """
    nodes = buffers.nodes
    node = nodes[buffers.splits[split]]
    if node.first_build == NONE:
        return
    left, right = node.left + 0, node.left + 1  # "+ 0" widens to int64, so both have one type
    if buffers.settings[0].smaller_by_rows:
        left_is_smaller = count_rows(segments, left) <= count_rows(segments, right)
    else:
        left_is_smaller = nodes[left].hessian <= nodes[right].hessian
    small, large = (left, right) if left_is_smaller else (right, left)
    build = buffers.builds[node.first_build]
    build.node = small
    if node.slot == NONE:
        other = buffers.builds[node.first_build + 1]
        other.node = large
        build.sibling = other.sibling = NONE
        nodes[large].slot = node.spare_slot
    else:
        build.sibling = large
        nodes[large].slot, nodes[small].slot = node.slot, node.spare_slot
