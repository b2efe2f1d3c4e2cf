"""Grows one tree, a batch of nodes at a time, on either device and any number of ranks.

The device keeps the tree's buffers and decides what each step does. The host only queues the steps,
always the same ones, so it can record them once and need not wait inside a tree.
"""

from collections.abc import Callable

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.bin_layout import BinLayout
from gpugbm.limits import MAX_LEAVES
from gpugbm.model.tree import Tree
from gpugbm.training.memory import check_memory
from gpugbm.training.tree_assembly import assemble
from gpugbm.training.workspace import Capacity, Workspace
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import STATE, BinnedMatrix, Stage

# Steps between two looks at whether a tree of unknown shape is done. An idle one costs little.
_STEPS_PER_LOOK = {"cpu": 16, "cuda": 4}


class TreeGrower:
    """Grows trees from `rows.gradients`. Each ends up in `rows.scores`, or in `rows.leaves`."""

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
        self._by_host = collective.size > 1 and not collective.on_stream
        self._steps_per_look = 1 if self._by_host else _STEPS_PER_LOOK[device.kind]
        self._numbers = np.empty(0, np.int64)  # in the buffers, of each node of the last tree
        self._allocate(workspace.plan())

    def close(self) -> None:
        if hasattr(self, "_engine"):  # it is gone if larger tables were refused
            self._engine.close()

    def grow(self, output: int, seed: int, learning_rate: float) -> Tree:
        state = np.zeros(1, STATE)
        state["output"], state["seed"], state["learning_rate"] = output, seed, learning_rate
        self._engine.begin(state)
        if self._capacity.is_fixed:
            self._replay(self._whole_tree)
            return self._read_tree(self._capacity.n_nodes)
        self._replay(self._top_levels)
        while self._look()["n_builds"]:
            self._replay(self._more_steps)
        if self._has_outgrown_tables():
            self._enlarge_tables()
            return self.grow(output, seed, learning_rate)  # no score has been touched yet
        self._replay(self._leaves)
        n_nodes = self._look()["n_nodes"]
        self._sum(self._buffers.counts[:n_nodes])
        return self._read_tree(n_nodes)

    def find_leaves(self) -> Array:
        """Each row's node in the last tree, if `rows.leaves` is in use."""
        places = np.zeros(self._numbers.max() + 1, np.int32)
        places[self._numbers] = np.arange(len(self._numbers))
        return self._device.asarray(places)[self._workspace.rows.leaves]

    def _allocate(self, capacity: Capacity) -> None:
        self._capacity = capacity
        rows, self._buffers = self._workspace.allocate(capacity)
        self._engine = self._device.make_engine(self._bins, rows, self._buffers)
        self._traffic: dict[str, tuple[int, int]] = {}  # the calls and bytes of each recording

    def _has_outgrown_tables(self) -> bool:
        capacity = self._capacity
        return capacity.is_provisional and self._look()["n_nodes"] >= 2 * capacity.max_leaves - 1

    def _enlarge_tables(self) -> None:
        """The old ones go first, so that the two never take memory together."""
        capacity = self._workspace.plan(outgrown=self._capacity)
        self._engine.close()
        del self._engine, self._buffers
        check_memory(self._workspace.count_bytes(capacity), self._device)
        self._allocate(capacity)

    def _whole_tree(self) -> None:
        self._top_levels()
        self._leaves()
        self._sum(self._buffers.counts)

    def _top_levels(self) -> None:
        """The root, then a level a step for as long as the levels are sure to fit a batch."""
        capacity = self._capacity
        self._engine.run(Stage.COUNT_EXPONENTS)
        self._sum(self._buffers.exponents)
        self._engine.run(Stage.START_TREE)
        self._build(1)
        self._engine.run(Stage.TOTAL_ROOT)
        self._search(1)
        n_steps = capacity.max_depth - 1
        for depth in range(
            n_steps if capacity.is_fixed else min(n_steps, capacity.n_builds.bit_length())
        ):
            self._step(min(1 << depth, capacity.n_builds))

    def _more_steps(self) -> None:
        for _ in range(self._steps_per_look):
            self._step(self._capacity.n_builds)

    def _step(self, width: int) -> None:
        self._engine.run(Stage.CHOOSE_NODES, width)
        self._engine.run(Stage.PARTITION, width)
        self._engine.run(Stage.PLAN_BUILDS, width)
        self._build(width)
        self._search(width)

    def _build(self, width: int) -> None:
        self._engine.run(Stage.BUILD_HISTOGRAMS, width)
        if self._by_host:
            width = self._look()["n_builds"]
        if width:
            self._sum(self._buffers.histograms[:width])

    def _search(self, width: int) -> None:
        self._engine.run(Stage.SEARCH_NUMBERS, width)
        if len(self._buffers.categorical):
            self._engine.run(Stage.SEARCH_CATEGORIES, width)
        self._engine.run(Stage.PICK_SPLITS, width)

    def _leaves(self) -> None:
        self._engine.run(Stage.CHOOSE_NODES, 0)  # the last splits need no histograms
        self._engine.run(Stage.REACH_LEAVES)

    def _sum(self, array: Array) -> None:
        if self._by_host:
            self._engine.wait()
        self._collective.allreduce(array)

    def _replay(self, queue_work: Callable[[], None]) -> None:
        """Queue work, from a recording if it has no waits. Its traffic is counted either way."""
        if self._by_host:
            queue_work()
            return
        collective, name = self._collective, queue_work.__name__
        calls, sent = collective.calls, collective.bytes
        if name in self._traffic:
            self._engine.replay(queue_work)
            more_calls, more_sent = self._traffic[name]
            collective.calls, collective.bytes = calls + more_calls, sent + more_sent
        else:
            queue_work()  # kernels compile and connections open now, which a recording forbids
            self._traffic[name] = collective.calls - calls, collective.bytes - sent

    def _wait(self) -> None:
        if self._collective.on_stream:
            self._collective.wait()
        else:
            self._engine.wait()

    def _look(self) -> np.void:
        state = self._engine.fetch(self._buffers.state, 1)
        self._wait()
        return state[0]

    def _read_tree(self, n_nodes: int) -> Tree:
        buffers, fetch = self._buffers, self._engine.fetch
        states = fetch(buffers.state, 1)
        nodes, counts, sets = (
            fetch(table, n_nodes)
            for table in (buffers.nodes, buffers.counts, buffers.category_sets)
        )
        self._wait()
        state = states[0]
        if state["overflowed"]:
            raise ValueError(
                f"{state['overflowed']:,} gradients or hessians are NaN, or too large for a "
                "float32. Check the objective, or scale the target or the weights down."
            )
        tree, self._numbers = assemble(states, nodes, counts, sets, self._layout)
        if len(tree.feature) >= 2 * MAX_LEAVES - 1:
            raise ValueError(
                f"A tree reached the limit of {MAX_LEAVES:,} leaves. "
                "Lower max_depth or max_leaves, or raise min_child_weight."
            )
        return tree
