"""The tree's bookkeeping, done on the device so that the host need not look in between levels."""

import numpy as np

from gpugbm_kernels.device import Array
from gpugbm_kernels.fixed_point import choose_scales
from gpugbm_kernels.intrinsics import inlined
from gpugbm_kernels.layout import NONE, TreeBuffers
from gpugbm_kernels.sampling import mix
from gpugbm_kernels.split.gain import leaf, stats_of, sum_bins


@inlined
def _open(node: np.record, parent: int, depth: int, path: int, lower: float, upper: float) -> None:
    node.parent, node.depth, node.path_hash = parent, depth, path
    node.lower, node.upper = lower, upper
    node.feature = node.left = node.slot = node.spare_slot = node.first_build = (
        node.kept_in_pass
    ) = NONE


@inlined
def _weigh(state: np.record, node: np.record, gradient: int, hessian: int) -> None:
    node.gradient, node.hessian = gradient, hessian
    node.weight, _ = leaf(stats_of(state, node), gradient, hessian)
    step = node.weight * (np.float64(state.hessian_scale) / np.float64(state.gradient_scale))
    node.value = step * state.learning_rate


@inlined
def start_tree(buffers: TreeBuffers, segments: Array, n_rows: int) -> None:
    """Make the root, and ask for its histogram."""
    choose_scales(buffers)
    state, root = buffers.state[0], buffers.nodes[0]
    weight_scale = np.float64(state.gradient_scale) / np.float64(state.hessian_scale)
    bound = buffers.settings[0].max_delta_step * weight_scale
    _open(root, NONE, 0, 1, -bound, bound)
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
    """Every row is in one bin of the first feature of the first byte column."""
    first = columns[0]
    stop = first.offset + min(first.size, 1 << first.bits)
    gradient, hessian = sum_bins(buffers.histograms[0], first.offset, stop)
    _weigh(buffers.state[0], buffers.nodes[0], gradient, hessian)


@inlined
def _admit(buffers: TreeBuffers, index: int, width: int) -> bool:
    """Add a node to this step's splits, if the batch has room for its children's histograms."""
    state, node, max_depth = buffers.state[0], buffers.nodes[index], buffers.settings[0].max_depth
    heavier = max(node.left_hessian, node.hessian - node.left_hessian)
    if node.depth + 1 < max_depth and heavier // 2 >= state.min_hessian:
        n_builds = 2 if node.slot == NONE else 1
        if state.n_builds + n_builds > width:
            return False
        node.first_build = state.n_builds
        state.n_builds += n_builds
        if node.depth + 2 < max_depth and state.next_slot < len(buffers.histograms):
            node.spare_slot = state.next_slot
            state.next_slot += 1
    node.left = state.n_nodes
    state.n_nodes += 2
    buffers.splits[state.n_splits] = index
    state.n_splits += 1
    return True


@inlined
def _comes_first(nodes: Array, one: int, other: int) -> bool:
    if nodes[one].gain != nodes[other].gain:
        return nodes[one].gain > nodes[other].gain
    return nodes[one].path_hash < nodes[other].path_hash


@inlined
def _push(nodes: Array, heap: Array, size: int, index: int) -> int:
    if nodes[index].feature == NONE:
        return size
    at = size
    while at > 0 and _comes_first(nodes, index, heap[(at - 1) >> 1]):
        heap[at] = heap[(at - 1) >> 1]
        at = (at - 1) >> 1
    heap[at] = index
    return size + 1


@inlined
def _pop(nodes: Array, heap: Array, size: int) -> int:
    size -= 1
    last, at = heap[size], 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _comes_first(nodes, heap[child + 1], heap[child]):
            child += 1
        if not _comes_first(nodes, heap[child], last):
            break
        heap[at] = heap[child]
        at = child
    heap[at] = last
    return size


@inlined
def _choose_best_first(buffers: TreeBuffers, width: int) -> None:
    """Replay best-first growth over the nodes known so far, and split those it finds unsplit.

    The first of them is certain to be in the tree; the others are unless better ones turn up below.
    A pass that finds none has kept exactly the tree that one split at a time would have grown.
    """
    state, nodes, heap = buffers.state[0], buffers.nodes, buffers.heap
    max_leaves = buffers.settings[0].max_leaves
    state.n_passes += 1
    size = _push(nodes, heap, 0, 0)
    for _ in range(max_leaves - 1):
        if size == 0:
            break
        index = heap[0]
        size = _pop(nodes, heap, size)
        node = nodes[index]
        if node.left == NONE:
            # Speculation stops in time to leave room for a whole tree of certain splits.
            may_speculate = state.n_nodes + 2 * max_leaves < len(nodes)
            if (state.n_builds > 0 and not may_speculate) or not _admit(buffers, index, width):
                break
        elif node.first_build != NONE:
            for child in range(node.left, node.left + 2):
                size = _push(nodes, heap, size, child)
        node.kept_in_pass = state.n_passes


@inlined
def choose_nodes(buffers: TreeBuffers, width: int) -> None:
    """Decide which nodes this step splits. They need at most `width` histograms."""
    settings, state = buffers.settings[0], buffers.state[0]
    state.n_splits = state.n_builds = 0
    if settings.best_first:
        _choose_best_first(buffers, width)
        return
    for index in range(state.next_node, state.n_nodes):
        node = buffers.nodes[index]
        if node.feature != NONE and state.n_nodes < 2 * settings.max_leaves - 1:
            if not _admit(buffers, index, width):
                break
            node.kept_in_pass = state.n_passes
        state.next_node = index + 1


@inlined
def open_children(buffers: TreeBuffers, split: int) -> None:
    index = buffers.splits[split]
    state, node = buffers.state[0], buffers.nodes[index]
    for side in range(2):
        child = buffers.nodes[node.left + side]
        _open(child, index, node.depth + 1, mix(node.path_hash, side), node.lower, node.upper)
        gradient = node.gradient - node.left_gradient if side else node.left_gradient
        hessian = node.hessian - node.left_hessian if side else node.left_hessian
        _weigh(state, child, gradient, hessian)
        buffers.counts[node.left + side] = 0
    left, right = buffers.nodes[node.left], buffers.nodes[node.left + 1]
    middle = (left.weight + right.weight) / 2
    if buffers.features[node.feature].monotone > 0:
        left.upper = right.lower = middle
    elif buffers.features[node.feature].monotone < 0:
        left.lower = right.upper = middle


@inlined
def count_rows(segments: Array, node: int) -> int:
    total = 0
    for row_slice in range(len(segments)):
        total += segments[row_slice, node, 1] - segments[row_slice, node, 0]
    return total


@inlined
def plan_builds(buffers: TreeBuffers, segments: Array, split: int) -> None:
    """Ask for the smaller child's histogram, or for both if the parent's was not kept."""
    nodes = buffers.nodes
    node = nodes[buffers.splits[split]]
    if node.first_build == NONE:
        return
    left, right = node.left + 0, node.left + 1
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
