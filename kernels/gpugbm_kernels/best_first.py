"""Keeps the known nodes in the order in which best-first growth would split them.

Splitting one node in each step would leave a GPU idle. So `TreeBuffers.queues` lists the first
`max_leaves - 1` nodes that best-first growth would split if no others existed, and a step splits
the first few that are still unsplit. The first of those is certain to be in the tree. The others
are speculative: the children of an earlier one may have higher gains, and push them off the end.
Once every node in the queue is split, it is the tree that one split at a time would have grown.

New nodes never change the order of the old ones. A node waits from its parent's split on, and is
split just before the first later node that it beats. So each new node finds its place on its own:

    gains in the queue    9  4  7  3        the node 7 is a child of the node 4, so comes after it
    new nodes             8 and 5, children of the node 7; and 2, a child of the node 3
    merged                9  4  7  8  5  3  2

The public function is warp-wide; see `warp`.
"""

from gpugbm_kernels import lockstep, warp
from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import inlined
from gpugbm_kernels.layout import NONE, TreeBuffers


@inlined
def _beats(nodes: Array, one: int, other: int) -> bool:
    """Which of two waiting nodes is split first. Ties go by path, as indices depend on batching."""
    if nodes[one].gain != nodes[other].gain:
        return nodes[one].gain > nodes[other].gain
    return nodes[one].path_hash < nodes[other].path_hash


@inlined
def _find_place(nodes: Array, queue: Array, node_id: int) -> int:
    """The first place in `queue`, after its parent's, that has a node which a new one beats.

    Gains rise and fall along the queue, but `least_gain` only falls. So a binary search skips the
    nodes whose whole paths have higher gains than the new node, and few are left to compare.
    """
    node = nodes[node_id]
    place, stop = 0 if node.parent == NONE else nodes[node.parent].place + 1, len(queue)
    while place < stop:
        middle = (place + stop) >> 1
        if nodes[queue[middle]].least_gain > node.gain:
            place = middle + 1
        else:
            stop = middle
    while place < len(queue) and not _beats(nodes, node_id, queue[place]):
        place += 1
    return place


@inlined
def _merged_place(nodes: Array, first: int, stop: int, node_id: int) -> int:
    """A new node's place in the old queue, plus the new nodes `first` to `stop` that precede it."""
    place, n_before = nodes[node_id].place, 0
    for other in range(first, stop):
        if nodes[other].place == place:
            n_before += _beats(nodes, other, node_id)
        else:
            n_before += nodes[other].place < place
    return place + n_before


@inlined
def enqueue_new_nodes(buffers: TreeBuffers) -> None:
    """Start a pass: merge in the nodes from `STATE.next_node` on. Pass p writes queue p % 2.

    The splits that are still in the queue are marked as kept in this pass.
    """
    state, nodes = buffers.state[0], buffers.nodes
    first, stop, this_pass = state.next_node, state.n_nodes, state.n_passes + 1
    old, merged = (
        buffers.queues[state.n_passes & 1][: state.n_queued],
        buffers.queues[this_pass & 1],
    )
    n_new = 0
    for i in lockstep.items(stop - first):
        node_id = first + i
        has_split = node_id < stop and nodes[node_id].feature != NONE
        n_new += lockstep.count(has_split)[1]
        if has_split:
            node = nodes[node_id]
            above = node.gain if node.parent == NONE else nodes[node.parent].least_gain
            node.least_gain, node.place = min(node.gain, above), _find_place(nodes, old, node_id)
        elif node_id < stop:
            nodes[node_id].place = len(merged)  # behind every node that stays in the queue
    size = min(len(old) + n_new, len(merged))
    for place in warp.strided(size):
        merged[place] = NONE
    warp.sync()
    for i in warp.strided(stop - first):
        if nodes[first + i].place < size:
            place = _merged_place(nodes, first, stop, first + i)
            if place < size:
                merged[place] = first + i
    warp.sync()
    n_moved = 0  # The old nodes fill the places that the new ones have left free.
    for place in lockstep.items(size):
        is_free = place < size and merged[place] == NONE
        n_before, n_free = lockstep.count(is_free)
        if is_free:
            merged[place] = old[n_moved + n_before]
        n_moved += n_free
        if place < size:
            node = nodes[merged[place]]
            node.place, node.kept_in_pass = place, NONE if node.left == NONE else this_pass
    if warp.is_leader():
        state.n_passes, state.n_queued = this_pass, size
    warp.sync()
