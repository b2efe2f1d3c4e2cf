"""Grows one tree, a batch of nodes at a time, on either device and any number of ranks.

The growing tree lives on the device, where kernels decide which nodes each step splits (see
`gpugbm_kernels/growth.py`). The host only queues the stages of a step, and an allreduce wherever
the ranks must add up their sums. It always queues the same ones, so it can record them once, as a
CUDA graph on a GPU. It then waits inside a tree only if the number of steps is not known, or if the
sums travel over sockets.
"""

from collections.abc import Callable

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import BinLayout
from gpugbm.limits import MAX_LEAVES
from gpugbm.model.tree import LEAF, Tree
from gpugbm.training.capacity import Capacity
from gpugbm.training.memory import check_memory
from gpugbm.training.workspace import Workspace
from gpugbm_kernels.cpu.tree_arrays import fill_tree_arrays, order_breadth_first
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import STATE, BinnedMatrix, Stage

# If a tree's number of steps is not known, the host queues this many and then asks whether it is
# done. Asking costs a wait, whereas a step that finds nothing to do costs little.
_STEPS_PER_POLL = {"cpu": 16, "cuda": 4}
# A `Tree`'s arrays, in the order in which `fill_tree_arrays` takes them.
_TREE_DTYPES = {"feature": "i4", "threshold": "f8", "missing_left": "?", "left": "i4"}
_TREE_DTYPES |= {"value": "f8", "gain": "f8", "count": "i8", "cover": "f8"}


class TreeGrower:
    """Grows trees from the gradients in `workspace.rows`. All ranks use theirs in step.

    Each tree is also applied to the rank's rows: it is added to `rows.scores` or, if the leaves are
    to be refitted first, each row's leaf is written to `rows.leaves`.
    """

    def __init__(
        self,
        layout: BinLayout,
        bins: BinnedMatrix,
        workspace: Workspace,
        device: Device,
        collective: Collective,
    ) -> None:
        self._layout, self._bins, self._workspace = layout, bins, workspace
        self._device, self._collective = device, collective
        # An allreduce over sockets must wait for the device, so then nothing can be recorded.
        self._sums_on_host = collective.size > 1 and not collective.on_stream
        self._steps_per_poll = 1 if self._sums_on_host else _STEPS_PER_POLL[device.kind]
        # For each node of the last `Tree`, its index in the buffers, which list nodes as created.
        self._buffer_indices = np.empty(0, np.int64)
        self._allocate(workspace.plan())

    def close(self) -> None:
        if hasattr(self, "_engine"):  # It is gone if there was no memory for larger buffers.
            self._engine.close()

    def grow(self, fold: int, output: int, seed: int, learning_rate: float) -> Tree:
        self._workspace.switch_to(fold)
        state = np.zeros(1, STATE)
        state["fold"] = fold
        state["output"], state["seed"], state["learning_rate"] = output, seed, learning_rate
        self._engine.begin(state)
        if self._capacity.has_fixed_steps:
            self._replay(self._whole_tree)
            return self._read_tree(self._capacity.n_nodes)

        self._replay(self._top_levels)
        while self._fetch_state()["n_builds"]:
            self._replay(self._more_steps)
        if self._has_filled_buffers():
            self._enlarge_buffers()
            return self.grow(fold, output, seed, learning_rate)  # No score has been changed yet.
        self._replay(self._leaves)
        n_nodes = self._fetch_state()["n_nodes"]
        self._allreduce(self._buffers.counts[:n_nodes])
        return self._read_tree(n_nodes)

    def find_leaves(self) -> Array:
        """Each row's node in the last `Tree`, as int32 [row], if the leaves are to be refitted."""
        node_at = np.zeros(self._buffer_indices.max() + 1, np.int32)
        node_at[self._buffer_indices] = np.arange(len(self._buffer_indices))
        return self._device.asarray(node_at)[self._workspace.rows.leaves]

    # These methods queue work. A `width` is the most histograms that the step can have to build.

    def _whole_tree(self) -> None:
        self._top_levels()
        self._leaves()
        self._allreduce(self._buffers.counts)

    def _top_levels(self) -> None:
        """The root, and then a step for each level that is sure to fit one batch."""
        capacity = self._capacity
        self._engine.run(Stage.COUNT_EXPONENTS)
        self._allreduce(self._buffers.exponents)
        self._engine.run(Stage.START_TREE)
        self._build_histograms(1)
        self._engine.run(Stage.TOTAL_ROOT)
        self._search_splits(1)
        n_steps = capacity.max_depth - 1
        if not capacity.has_fixed_steps:
            n_steps = min(n_steps, capacity.n_builds.bit_length())
        for depth in range(n_steps):
            self._step(min(1 << depth, capacity.n_builds))

    def _more_steps(self) -> None:
        for _ in range(self._steps_per_poll):
            self._step(self._capacity.n_builds)

    def _step(self, width: int) -> None:
        """Split some nodes, and find their children's best splits."""
        self._engine.run(Stage.CHOOSE_NODES, width)
        self._engine.run(Stage.PARTITION, width)
        self._engine.run(Stage.PLAN_BUILDS, width)
        self._build_histograms(width)
        self._search_splits(width)

    def _build_histograms(self, width: int) -> None:
        self._engine.run(Stage.BUILD_HISTOGRAMS, width)
        if self._sums_on_host:  # The host waits anyway, so it can learn how many to send.
            width = self._fetch_state()["n_builds"]
        if width:
            self._allreduce(self._buffers.histograms[:width])

    def _search_splits(self, width: int) -> None:
        self._engine.run(Stage.SEARCH_NUMBERS, width)
        if len(self._buffers.categorical):
            self._engine.run(Stage.SEARCH_CATEGORIES, width)
        self._engine.run(Stage.PICK_SPLITS, width)

    def _leaves(self) -> None:
        """Make the last splits, whose children need no histograms, and take each row to a leaf."""
        self._engine.run(Stage.CHOOSE_NODES, 0)
        self._engine.run(Stage.REACH_LEAVES)

    def _allreduce(self, array: Array) -> None:
        if self._sums_on_host:
            self._engine.wait()
        self._collective.allreduce(array)

    def _replay(self, queue_work: Callable[[], None]) -> None:
        """Queue what one of the methods above queues, from a recording where that is possible."""
        if self._sums_on_host:
            queue_work()
            return
        collective, name = self._collective, queue_work.__name__
        calls, sent = collective.calls, collective.bytes
        if name in self._traffic:
            self._engine.replay(queue_work)
            # A recorded allreduce bypasses the collective's counters, which the report shows.
            more_calls, more_sent = self._traffic[name]
            collective.calls, collective.bytes = calls + more_calls, sent + more_sent
        else:
            # The first time, kernels compile and connections open, which a recording forbids.
            queue_work()
            self._traffic[name] = collective.calls - calls, collective.bytes - sent

    # The buffers start small, and are replaced when a tree fills them.

    def _allocate(self, capacity: Capacity) -> None:
        self._capacity = capacity
        rows, self._buffers = self._workspace.allocate(capacity)
        self._engine = self._device.make_engine(self._bins, rows, self._buffers)
        # For each method that `_replay` has run: its allreduces, and their bytes.
        self._traffic: dict[str, tuple[int, int]] = {}

    def _has_filled_buffers(self) -> bool:
        capacity = self._capacity
        return capacity.can_grow and self._fetch_state()["n_nodes"] >= 2 * capacity.max_leaves - 1

    def _enlarge_buffers(self) -> None:
        """The old ones are freed first, so that the two never take memory together."""
        capacity = self._workspace.plan(outgrown=self._capacity)
        self._engine.close()
        del self._engine, self._buffers
        check_memory(self._workspace.count_bytes(capacity), self._device)
        self._allocate(capacity)

    # These methods wait for the device, and read from it.

    def _wait(self) -> None:
        if self._collective.on_stream:
            self._collective.wait()  # Unlike the engine's wait, this one ends if a peer is lost.
        else:
            self._engine.wait()

    def _fetch_state(self) -> np.void:
        state = self._engine.fetch(self._buffers.state, 1)
        self._wait()
        return state[0]

    def _read_tree(self, n_nodes: int) -> Tree:
        buffers, fetch = self._buffers, self._engine.fetch
        state = fetch(buffers.state, 1)
        nodes, counts, category_sets = (
            fetch(array, n_nodes)
            for array in (buffers.nodes, buffers.counts, buffers.category_sets)
        )
        self._wait()
        if n_overflowed := state[0]["overflowed"]:
            raise ValueError(
                f"{n_overflowed:,} gradients or hessians are NaN, or too large for a "
                "float32. Check the objective, or scale the target or the weights down."
            )
        # Breadth-first order hides how the nodes were batched, which varies with the device.
        indices = np.empty(len(nodes), np.int64)
        self._buffer_indices = indices = indices[: order_breadth_first(state, nodes, indices)]
        if len(indices) >= 2 * MAX_LEAVES - 1:
            raise ValueError(
                f"A tree reached the limit of {MAX_LEAVES:,} leaves. "
                "Lower max_depth or max_leaves, or raise min_child_weight."
            )
        features, edges = self._layout.features, self._layout.edges
        arrays = {name: np.empty(len(indices), dtype) for name, dtype in _TREE_DTYPES.items()}
        fill_tree_arrays(state, nodes, counts, features, edges, indices, (*arrays.values(),))
        categories = {}
        if category_sets.size:
            categories = _read_categories(arrays["feature"], indices, category_sets, features)
        return Tree(**arrays, categories=categories)


def _read_categories(
    split_features: np.ndarray, indices: np.ndarray, bit_sets: np.ndarray, features: np.ndarray
) -> dict[int, np.ndarray]:
    """The codes that go left at each categorical split: the bit set 0b1101 gives 0, 2 and 3."""
    of_node = features[split_features]
    nodes = np.flatnonzero((split_features != LEAF) & (of_node["categorical"] != 0))
    # All splits are unpacked at once, as a call for each would take as long as growing the tree.
    bits = np.unpackbits(bit_sets[indices[nodes]].view(np.uint8), axis=1, bitorder="little")
    splits, codes = np.nonzero(bits.view(bool))
    is_category = codes < of_node["n_bins"][nodes][splits]  # The next bit is for missing values.
    codes = codes[is_category].astype(np.int32)
    starts = np.searchsorted(splits[is_category], np.arange(len(nodes) + 1)).tolist()
    return {node: codes[starts[at] : starts[at + 1]] for at, node in enumerate(nodes.tolist())}
