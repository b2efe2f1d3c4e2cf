"""Grows one tree, a batch of nodes at a time, on either device and any number of ranks.

The growing tree lives on the device, where kernels decide which nodes each step splits (see
`gpugbm_kernels/growth.py`). The host only queues the stages of a step, and an allreduce wherever
the ranks must add up their sums. It always queues the same ones, so it can record them once, as a
CUDA graph on a GPU. It then waits inside a tree only if the number of steps is not known, or if the
sums travel over sockets. Nor does it wait for a GPU between the trees of a round.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import BinLayout
from gpugbm.limits import MAX_LEAVES
from gpugbm.model.tree import NODE_DTYPES, Tree
from gpugbm.training.capacity import Capacity
from gpugbm.training.column_shares import HistogramExchange
from gpugbm.training.eval_scores import EvalScores
from gpugbm.training.memory import check_memory
from gpugbm.training.quantile_leaves import QuantileLeaves
from gpugbm.training.recording import RankRecorder, wait_for_device
from gpugbm.training.workspace import Workspace
from gpugbm_kernels.cpu.tree_arrays import fill_tree_arrays, list_categories, order_breadth_first
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import STATE, BinnedMatrix, Stage

# If a tree's number of steps is not known, the host queues this many and then asks whether it is
# done. Asking costs a wait, whereas a step that finds nothing to do costs little.
_STEPS_PER_POLL = {"cpu": 16, "cuda": 4}
# The most pinned memory that unread trees take, which only a round of many large trees reaches.
_MOST_FETCHED_BYTES = 1 << 26
# A launch blocks once CUDA's queue is full, and the rank would then not notice a silent peer.
_MOST_QUEUED_TREES = 32
# Sums of leaf values below this stay finite. That matters because infinite scores lead to NaN,
# which the two devices would treat differently.
_MOST_LEAF_VALUE = 1e300


class _Fetched(NamedTuple):
    """A grown tree's part of `TreeBuffers`, on the host or on its way there."""

    state: np.ndarray
    nodes: np.ndarray
    counts: np.ndarray
    category_sets: np.ndarray


class TreeGrower:
    """Grows trees from the gradients in `workspace.rows`. All ranks use theirs in step.

    Each tree is also added to `rows.scores`, and to the `eval_scores`. If there are
    `quantile_leaves`, one for each fold, they refit its leaves first.
    """

    def __init__(
        self,
        layout: BinLayout,
        bins: BinnedMatrix,
        workspace: Workspace,
        quantile_leaves: Sequence[QuantileLeaves],
        eval_scores: Sequence[EvalScores],
        device: Device,
        collective: Collective,
    ) -> None:
        self._layout, self._bins, self._workspace = layout, bins, workspace
        self._quantile_leaves, self._eval_scores = quantile_leaves, eval_scores
        self._device, self._collective = device, collective
        self._edges = device.asarray(layout.edges) if eval_scores else None
        self._sums_on_host = collective.sums_on_host
        self._steps_per_poll = 1 if self._sums_on_host else _STEPS_PER_POLL[device.kind]
        self._state = np.zeros(1, STATE)
        # The trees that were queued since `take_trees`: first those that have been read.
        self._trees: list[Tree] = []
        self._fetched: list[_Fetched] = []
        self._allocate(workspace.plan())

    def close(self) -> None:
        if hasattr(self, "_tree_recorder"):  # It is gone if there was no memory for larger buffers.
            self._stage_recorder.close()
            self._tree_recorder.close()

    def queue_tree(self, fold: int, output: int, seed: int, learning_rate: float) -> None:
        """Call it once for each fold and output, and then call `take_trees`."""
        self._workspace.switch_to(fold)
        state, capacity = self._state[0], self._capacity
        state["fold"], state["output"] = fold, output
        state["seed"], state["learning_rate"] = seed, learning_rate
        self._engine.begin(self._state)
        self._exchange.begin_tree(seed)
        n_nodes = capacity.n_nodes
        if not capacity.has_fixed_steps:
            n_nodes = self._run_steps()
            if capacity.can_grow and n_nodes >= 2 * capacity.max_leaves - 1:
                self._enlarge_buffers()
                self.queue_tree(fold, output, seed, learning_rate)  # No score has been changed yet.
                return
            # Rounded up, so that a few recordings serve trees of all sizes.
            n_nodes = min(1 << n_nodes.bit_length(), capacity.n_nodes)
        refitter = self._quantile_leaves[fold] if self._quantile_leaves else None
        level = refitter.levels[output] if refitter else 0.0  # Each level has its own recording.
        self._tree_recorder.replay(self._finish_tree, n_nodes, refitter, level)
        self._fetch_tree(n_nodes)

    def take_trees(self) -> tuple[Tree, ...]:
        """Wait for all that the device has been given, and return the trees that were queued."""
        self._read_fetched()
        trees, self._trees = tuple(self._trees), []
        return trees

    # These methods queue work. A `width` is the most histograms that the step can have to build.

    def _finish_tree(self, n_nodes: int, refitter: QuantileLeaves | None, level: float) -> None:
        """All of a tree that needs no decision by the host: with fixed steps, the whole of it."""
        buffers, device = self._buffers, self._device
        self._replay(self._whole_tree if self._capacity.has_fixed_steps else self._leaves)
        self._flush()
        self._collective.allreduce(buffers.counts[:n_nodes])
        if refitter:
            refitter.refit(level, buffers, n_nodes, self._workspace.rows.leaves)
        if self._eval_scores:
            nodes = buffers.nodes[:n_nodes]
            branches = device.list_branches(buffers.state, nodes, buffers.features, self._edges)
            for scores in self._eval_scores:
                scores.add_grown_tree(buffers, branches)

    def _whole_tree(self) -> None:
        self._top_levels()
        self._leaves()

    def _top_levels(self) -> None:
        """The root, and then a step for each level that is sure to fit one batch."""
        capacity = self._capacity
        self._engine.run(Stage.COUNT_EXPONENTS)
        self._allreduce(self._buffers.exponents)
        self._engine.run(Stage.START_TREE)
        n_builds = self._build_histograms(1)
        self._engine.run(Stage.TOTAL_ROOT)
        self._search_splits(n_builds)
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
        self._search_splits(self._build_histograms(width))

    def _build_histograms(self, width: int) -> int:
        """Returns the most builds that there can be, as far as the host knows by now."""
        self._engine.run(Stage.BUILD_HISTOGRAMS, width)
        if self._sums_on_host:  # The host waits anyway, so it can learn how many to send.
            width = int(self._fetch_state()["n_builds"])
        if width:
            self._exchange.sum(self._buffers.histograms[:width])
        return width

    def _search_splits(self, width: int) -> None:
        if not width:
            return
        proposals = self._buffers.proposals[: 2 * width]
        if len(proposals):
            proposals.fill(0)
        if len(self._workspace.rows.unit_pairs):
            self._engine.run(Stage.COMPLETE_COUNTS, width)
        self._engine.run(Stage.SEARCH_NUMBERS, width)
        if len(self._buffers.categorical):
            self._engine.run(Stage.SEARCH_CATEGORIES, width)
        self._engine.run(Stage.PICK_SPLITS, width)
        if len(proposals):
            self._allreduce(proposals)
            self._engine.run(Stage.ACCEPT_PROPOSALS, width)

    def _leaves(self) -> None:
        """Make the last splits, whose children need no histograms, and take each row to a leaf."""
        self._engine.run(Stage.CHOOSE_NODES, 0)
        self._engine.run(Stage.REACH_LEAVES)

    def _allreduce(self, array: Array) -> None:
        if self._sums_on_host:
            self._flush()
        self._collective.allreduce(array)

    def _flush(self) -> None:
        """Put the stages so far before the device's other work, as a GPU's stream does anyway."""
        if self._device.kind == "cpu":
            self._engine.wait()

    def _replay(self, queue_stages: Callable[[], None]) -> None:
        self._stage_recorder.replay(queue_stages)

    def _fetch_tree(self, n_nodes: int) -> None:
        buffers, fetch = self._buffers, self._device.fetch
        fetched = _Fetched(
            fetch(buffers.state),
            fetch(buffers.nodes[:n_nodes]),
            fetch(buffers.counts[:n_nodes]),
            fetch(buffers.category_sets[:n_nodes]),
        )
        if self._device.kind == "cpu":  # These are no copies, so the next tree would change them.
            self._trees.append(self._read_tree(*fetched))
            return
        self._fetched.append(fetched)
        n_bytes = len(self._fetched) * sum(array.nbytes for array in fetched)
        if n_bytes > _MOST_FETCHED_BYTES or len(self._fetched) == _MOST_QUEUED_TREES:
            self._read_fetched()

    # The buffers start small, and are replaced when a tree fills them.

    def _allocate(self, capacity: Capacity) -> None:
        self._capacity = capacity
        rows, self._buffers = self._workspace.allocate(capacity)
        self._engine = self._device.make_engine(self._bins, rows, self._buffers)
        self._exchange = HistogramExchange(
            self._workspace.shares,
            capacity.n_builds,
            self._buffers.is_held,
            self._device,
            self._collective,
        )
        self._stage_recorder = RankRecorder(self._engine, self._collective)
        self._tree_recorder = RankRecorder(self._device.make_recorder(), self._collective)

    def _enlarge_buffers(self) -> None:
        """The old ones are freed first, so that the two never take memory together."""
        capacity = self._workspace.plan(outgrown=self._capacity)
        self.close()
        del self._engine, self._buffers, self._exchange, self._stage_recorder, self._tree_recorder
        check_memory(self._workspace.count_bytes(capacity), self._device)
        self._allocate(capacity)

    # These methods wait for the device, and read from it.

    def _run_steps(self) -> int:
        """Run steps until no node is left to split, and return the number of nodes."""
        self._replay(self._top_levels)
        while (state := self._fetch_state())["n_builds"]:
            self._replay(self._more_steps)
        return int(state["n_nodes"])

    def _fetch_state(self) -> np.void:
        self._flush()
        state = self._device.fetch(self._buffers.state)
        wait_for_device(self._device, self._collective)
        return state[0]

    def _read_fetched(self) -> None:
        wait_for_device(self._device, self._collective)
        self._trees += [self._read_tree(*fetched) for fetched in self._fetched]
        self._fetched.clear()

    def _read_tree(
        self, state: np.ndarray, nodes: np.ndarray, counts: np.ndarray, category_sets: np.ndarray
    ) -> Tree:
        assert state[0]["n_nodes"] <= len(nodes), "a node was split after the last step"
        if n_overflowed := state[0]["overflowed"]:
            raise ValueError(
                f"{n_overflowed:,} gradients or hessians are NaN, or too large for a "
                "float32. Check the objective, or scale the target or the weights down."
            )
        # Breadth-first order hides how the nodes were batched, which varies with the device.
        indices = np.empty(len(nodes), np.int64)
        indices = indices[: order_breadth_first(state, nodes, indices)]
        if len(indices) >= 2 * MAX_LEAVES - 1:
            raise ValueError(
                f"A tree reached the limit of {MAX_LEAVES:,} leaves. "
                "Lower max_depth or max_leaves, or raise min_child_weight."
            )
        features, edges = self._layout.features, self._layout.edges
        arrays = {name: np.empty(len(indices), dtype) for name, dtype in NODE_DTYPES.items()}
        fill_tree_arrays(state, nodes, counts, features, edges, indices, (*arrays.values(),))
        if not abs(arrays["value"]).max() < _MOST_LEAF_VALUE:
            raise ValueError(
                f"A tree adds more than {_MOST_LEAF_VALUE} to a score. "
                "Lower learning_rate, or scale the target down."
            )
        categories = {}
        if category_sets.size:
            categories = _read_categories(arrays["feature"], indices, category_sets, features)
        return Tree(**arrays, categories=categories)


def _read_categories(
    split_features: np.ndarray, indices: np.ndarray, bit_sets: np.ndarray, features: np.ndarray
) -> dict[int, np.ndarray]:
    """The codes that go left at each categorical split."""
    most_splits = len(indices) // 2
    splits = np.empty((most_splits, 3), np.int64)
    codes = np.empty(most_splits * 32 * bit_sets.shape[1] + 1, np.int32)
    n_splits = list_categories(split_features, indices, bit_sets, features, splits, codes)
    listed = splits[:n_splits].tolist()
    codes = codes[: listed[-1][2] if listed else 0].copy()
    return {node: codes[start:stop] for node, start, stop in listed}
