"""Decides how a tree grows: which nodes each step splits, and which histograms it builds.

This bookkeeping runs on the device, so that the host can queue a whole tree without waiting between
its levels. It reads and writes `TreeBuffers`, and never touches a row. A step calls:

    choose_nodes      lists the nodes to split, and reserves their children, builds and slots
    create_children   fills in the two children of one split
    plan_builds       once the rows are partitioned, says which child is summed from its rows

The first is serial. The other two may run for all of a step's splits in parallel.

A histogram that is kept in a slot saves work later: only the node's smaller child is then built,
and subtraction turns the slot into the larger child's histogram. Slots are handed out until none is
left, and both children of a node without one are built.
"""

import numpy as np

from gpugbm_kernels.device import Array
from gpugbm_kernels.fixed_point import choose_scales
from gpugbm_kernels.intrinsics import inlined
from gpugbm_kernels.layout import NONE, TreeBuffers
from gpugbm_kernels.sampling import mix
from gpugbm_kernels.split.gain import solve_leaf, stats_of, sum_bins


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
    """Choose the scales, create the root with all rows, and make it the only build.

    If a gradient is not finite there is no build, and so the tree ends here.
    """
    choose_scales(buffers)
    state, root = buffers.state[0], buffers.nodes[0]
    weight_scale = np.float64(state.gradient_scale) / np.float64(state.hessian_scale)
    bound = buffers.settings[0].max_delta_step * weight_scale
    _init_node(root, NONE, 0, 1, -bound, bound)
    buffers.counts[0] = 0
    root.slot = len(buffers.builds)
    buffers.builds[0].node, buffers.builds[0].sibling = 0, NONE
    state.n_nodes = 1
    state.n_builds = 0 if state.overflowed else 1
    state.next_node = state.n_passes = 0
    state.next_slot = root.slot + 1
    n_slices = len(segments)
    for row_slice in range(n_slices):
        segments[row_slice, 0, 0] = n_rows * row_slice // n_slices
        segments[row_slice, 0, 1] = n_rows * (row_slice + 1) // n_slices


@inlined
def total_root(buffers: TreeBuffers, columns: Array) -> None:
    """Set the root's sums from its histogram, once that has been summed over the ranks.

    Any one feature's bins add up to them. The first feature of the first byte column is used: there
    always is one, if only a dummy, and unlike a feature with entries it has every row in a bin.
    """
    first = columns[0]
    stop = first.offset + min(first.size, 1 << first.bits)
    gradient, hessian = sum_bins(buffers.histograms[0], first.offset, stop)
    _set_sums(buffers.state[0], buffers.nodes[0], gradient, hessian)


@inlined
def _schedule_split(buffers: TreeBuffers, node_id: int, width: int) -> bool:
    """Add a node to this step's splits. Return False if its builds would exceed `width`."""
    state, node, max_depth = buffers.state[0], buffers.nodes[node_id], buffers.settings[0].max_depth
    heavier = max(node.left_hessian, node.hessian - node.left_hessian)
    # The children need histograms only if one of them could be split in turn.
    if node.depth + 1 < max_depth and heavier // 2 >= state.min_hessian:
        n_builds = 2 if node.slot == NONE else 1
        if state.n_builds + n_builds > width:
            return False
        node.first_build = state.n_builds
        state.n_builds += n_builds
        # Those are worth keeping only if the grandchildren could be split too.
        if node.depth + 2 < max_depth and state.next_slot < len(buffers.histograms):
            node.spare_slot = state.next_slot
            state.next_slot += 1
    node.left = state.n_nodes
    state.n_nodes += 2
    buffers.splits[state.n_splits] = node_id
    state.n_splits += 1
    return True


@inlined
def _comes_first(nodes: Array, one: int, other: int) -> bool:
    """The order of best-first growth. Ties go by path, as node indices depend on batching."""
    if nodes[one].gain != nodes[other].gain:
        return nodes[one].gain > nodes[other].gain
    return nodes[one].path_hash < nodes[other].path_hash


@inlined
def _push(nodes: Array, heap: Array, size: int, node_id: int) -> int:
    """Put a node on the binary heap `heap[:size]` if it has a split, and return the new size."""
    if nodes[node_id].feature == NONE:
        return size
    hole = size
    while hole > 0 and _comes_first(nodes, node_id, heap[(hole - 1) >> 1]):
        heap[hole] = heap[(hole - 1) >> 1]
        hole = (hole - 1) >> 1
    heap[hole] = node_id
    return size + 1


@inlined
def _pop(nodes: Array, heap: Array, size: int) -> int:
    """Remove `heap[0]`, and return the new size."""
    size -= 1
    last, hole = heap[size], 0
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        if child + 1 < size and _comes_first(nodes, heap[child + 1], heap[child]):
            child += 1
        if not _comes_first(nodes, heap[child], last):
            break
        heap[hole] = heap[child]
        hole = child
    heap[hole] = last
    return size


@inlined
def _choose_best_first(buffers: TreeBuffers, width: int) -> None:
    """Choose several nodes for one step, and yet grow exactly the best-first tree.

    Splitting one node in each step would leave a GPU idle. So each pass replays best-first growth
    from the root over the nodes known so far, and splits the unsplit nodes that it meets. The first
    of those is certain to be in the tree. The others are speculative: the children of an earlier
    one may turn out to have higher gains, and use up `max_leaves` first.

    Each pass marks the splits that it keeps. When one meets no unsplit node, it has marked the tree
    that splitting one node at a time would have grown.
    """
    state, nodes, heap = buffers.state[0], buffers.nodes, buffers.heap
    max_leaves = buffers.settings[0].max_leaves
    state.n_passes += 1
    size = _push(nodes, heap, 0, 0)
    for _ in range(max_leaves - 1):
        if size == 0:
            break
        node_id = heap[0]
        size = _pop(nodes, heap, size)
        node = nodes[node_id]
        if node.left == NONE:
            # Speculation stops in time to leave room for a whole tree of certain splits.
            may_speculate = state.n_nodes + 2 * max_leaves < len(nodes)
            if state.n_builds > 0 and not may_speculate:
                break
            if not _schedule_split(buffers, node_id, width):
                break
        elif node.first_build != NONE:
            for child in range(node.left, node.left + 2):
                size = _push(nodes, heap, size, child)
        node.kept_in_pass = state.n_passes


@inlined
def choose_nodes(buffers: TreeBuffers, width: int) -> None:
    """Fill `buffers.splits` with this step's nodes, whose children need at most `width` builds.

    Depth-wise growth takes nodes in the order of their creation, until the batch is full.
    """
    settings, state = buffers.settings[0], buffers.state[0]
    state.n_splits = state.n_builds = 0
    if settings.best_first:
        _choose_best_first(buffers, width)
        return
    for node_id in range(state.next_node, state.n_nodes):
        node = buffers.nodes[node_id]
        if node.feature != NONE and state.n_nodes < 2 * settings.max_leaves - 1:
            if not _schedule_split(buffers, node_id, width):
                break
            node.kept_in_pass = state.n_passes
        state.next_node = node_id + 1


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
