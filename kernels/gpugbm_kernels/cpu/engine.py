"""Runs a tree's stages as a GPU's stream would: queued, then all at once, without the interpreter.

Waking threads from Python for each stage would take longer than a small tree does. So every thread
enters one kernel with the whole queue, and claims tasks from a shared board until none is left. A
thread that is late, or has no core, holds nobody up unless it has claimed a task.
"""

from collections.abc import Callable
from functools import partial
from math import isqrt
from typing import NamedTuple

import numpy as np

from gpugbm_kernels import growth
from gpugbm_kernels.cpu import fixed_point, histogram, partition, split
from gpugbm_kernels.cpu.histogram import Needed, Tables
from gpugbm_kernels.cpu.intrinsics import atomic_load, fetch_add, pointer, yield_core
from gpugbm_kernels.cpu.jit import inlined_early, kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.intrinsics import inlined
from gpugbm_kernels.layout import BYTE_BINS, BinnedMatrix, RowBuffers, Stage, TreeBuffers
from gpugbm_kernels.split import search

# A line of the board, which has a cache line for each stage.
_STAGE, _WIDTH, _OPENED, _CLAIMED, _DONE, _ARRIVED = range(6)  # `_OPENED`: 0, then tasks + 1
_LINE = 8
_SPINS = 2000  # about a microsecond, after which a waiting thread offers its core
_SLICE_ROWS = 1 << 18  # whose scores and one column of bins fit a core's share of the cache
_MIN_SLICE_ROWS = 1 << 10
_WAKING_CELLS = 1 << 14  # that a tree gets through in the 50 microseconds of waking a thread
_FREE_THREADS = 4
_CHUNK_FEATURES = 32
_NODES_PER_TASK = 32
_PACK_ROWS, _END = len(Stage), len(Stage) + 1  # the CPU's own stages
_BY_SLICE = tuple(
    map(int, (Stage.COUNT_EXPONENTS, _PACK_ROWS, Stage.PARTITION, Stage.REACH_LEAVES))
)


class Scratch(NamedTuple):
    packed: np.ndarray  # int64 [row]: gradient and hessian in one word
    turns: np.ndarray  # int64 [build, group + 1, 2]: the last is for entries
    needed: Needed
    # A thread's own:
    tables: Tables
    entry_sums: np.ndarray
    sums: np.ndarray  # int64 [BYTE_BINS, 2]


@inlined
def _count_tasks(
    stage: int, bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, n_threads: int
) -> int:
    n_builds, n_chunks = buffers.state[0].n_builds, buffers.settings[0].n_chunks
    n_slices = len(rows.segments)
    if stage in _BY_SLICE:
        return n_slices
    if stage == Stage.BUILD_HISTOGRAMS:
        return n_builds * (len(bins.by_row) * n_slices + n_threads * (len(bins.entry_starts) > 0))
    if stage == Stage.SEARCH_NUMBERS:
        return n_builds * n_chunks
    if stage == Stage.SEARCH_CATEGORIES:
        return 2 * n_builds * (buffers.candidates.shape[1] - n_chunks)
    if stage == Stage.PICK_SPLITS:
        return 2 * n_builds if len(buffers.categorical) else -(-2 * n_builds // _NODES_PER_TASK)
    return 0 if stage == _END else 1


@inlined_early
def _do_task(
    line: np.ndarray,
    task: int,
    bins: BinnedMatrix,
    rows: RowBuffers,
    buffers: TreeBuffers,
    scratch: Scratch,
    n_threads: int,
) -> None:
    stage, n_tasks, state = line[_STAGE], line[_OPENED] - 1, buffers.state[0]
    n_rows, (packed, turns, needed, tables, entry_sums, sums) = rows.scores.shape[1], scratch
    row_slice = slice(n_rows * task // n_tasks, n_rows * (task + 1) // n_tasks)
    if stage == Stage.COUNT_EXPONENTS:
        pairs = rows.gradients[state.output][row_slice]
        histogram.count_exponents(pairs, tables, buffers.exponents)
        if len(rows.repeats):
            repeats = rows.repeats[row_slice]
            histogram.count_repeated_exponents(pairs, repeats, tables, buffers.exponents[2:])
    elif stage == _PACK_ROWS:
        scales = state.gradient_scale, state.hessian_scale
        fixed_point.pack_rows(rows.gradients[state.output][row_slice], scales, packed[row_slice])
    elif stage == Stage.START_TREE:
        growth.start_tree(buffers, rows.segments, n_rows)
    elif stage == Stage.BUILD_HISTOGRAMS:
        build, share = divmod(task, n_tasks // state.n_builds)
        part, group = divmod(share, len(bins.by_row))
        if part < len(rows.segments):
            turn = pointer(turns[build, group])
            chosen = needed.columns[group][: needed.n_columns[group]]
            histogram.add_group(
                bins, rows, buffers, build, group, chosen, part, packed, tables, turn
            )
        else:
            part = share - len(bins.by_row) * len(rows.segments)
            turn = pointer(turns[build, len(bins.by_row)])
            histogram.add_entries(bins, rows, buffers, build, part, n_threads, entry_sums, turn)
    elif stage == Stage.TOTAL_ROOT:
        growth.total_root(buffers, bins.columns)
    elif stage == Stage.SEARCH_NUMBERS:
        build, chunk = divmod(task, n_tasks // state.n_builds)
        split.search_numbers(buffers, build, chunk, needed.features, sums)
    elif stage == Stage.SEARCH_CATEGORIES:
        child, chunk = divmod(task, n_tasks // (2 * state.n_builds))
        search.search_categories(buffers, child, chunk, sums)
    elif stage == Stage.PICK_SPLITS:
        for child in range(task, 2 * state.n_builds, n_tasks):
            search.pick_split(buffers, child)
    elif stage == Stage.CHOOSE_NODES:
        growth.choose_nodes(buffers, line[_WIDTH])
        for index in range(state.n_splits):
            growth.open_children(buffers, index)
    elif stage == Stage.PARTITION:
        partition.partition(bins, rows, buffers, task)
    elif stage == Stage.PLAN_BUILDS:
        for index in range(state.n_splits):
            growth.plan_builds(buffers, rows.segments, index)
    else:
        partition.reach_leaves(bins, rows, buffers, task)


@kernel
def _work(
    board: np.ndarray,
    bins: BinnedMatrix,
    rows: RowBuffers,
    buffers: TreeBuffers,
    scratch: Scratch,
    n_threads: int,
) -> None:
    """Whoever finishes a stage's last task opens the next stage, as only then is its size known.

    The board's last line has no tasks: it opens when all are done.
    """
    opens = fetch_add(pointer(board), _ARRIVED, 1) == 0
    for line in board:
        counters = pointer(line)
        if opens:
            n_tasks = _count_tasks(line[_STAGE], bins, rows, buffers, n_threads)
            fetch_add(counters, _OPENED, n_tasks + 1)
            opens = n_tasks == 0
        spins = 0
        while atomic_load(counters, _OPENED) == 0:
            spins += 1
            if spins > _SPINS:
                yield_core()
        n_tasks = line[_OPENED] - 1
        while True:
            task = fetch_add(counters, _CLAIMED, 1)
            if task >= n_tasks:
                break
            _do_task(line, task, bins, rows, buffers, scratch, n_threads)
            opens = fetch_add(counters, _DONE, 1) == n_tasks - 1


class CpuEngine:
    """Implements `gpugbm_kernels.device.Engine`."""

    def __init__(
        self, threads: Threads, bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers
    ) -> None:
        self._threads = threads
        self._arrays = bins, rows, buffers
        self._buffers = buffers
        self._queue: list[tuple[int, int]] = []
        self._recordings: dict[Callable[[], None], list[tuple[int, int]]] = {}
        packed = np.empty(rows.scores.shape[1], np.int64)
        turns = np.zeros((len(buffers.builds), len(bins.by_row) + 1, 2), np.int64)
        self._needed = histogram.need_all(bins, buffers)
        self._scratch = [
            Scratch(
                packed,
                turns,
                self._needed,
                histogram.make_tables(),
                histogram.make_entry_table(buffers.features),
                np.empty((BYTE_BINS, 2), np.int64),
            )
            for _ in range(_count_threads(threads, len(packed), len(buffers.features)))
        ]

    def begin(self, state: np.ndarray) -> None:
        self._buffers.state[:] = state
        self._buffers.exponents.fill(0)
        histogram.follow_sample(self._buffers, self._needed)

    def run(self, stage: Stage, width: int = 0) -> None:
        self._queue.append((int(stage), width))
        if stage == Stage.START_TREE:
            self._queue.append((_PACK_ROWS, 0))

    def replay(self, queue_work: Callable[[], None]) -> None:
        if queue_work in self._recordings:
            self._queue += self._recordings[queue_work]
        else:
            before = len(self._queue)
            queue_work()
            self._recordings[queue_work] = self._queue[before:]

    def fetch(self, array: np.ndarray, length: int) -> np.ndarray:
        return array[:length]

    def wait(self) -> None:
        if not self._queue:
            return
        board = np.zeros((len(self._queue) + 1, _LINE), np.int64)
        board[:, :_OPENED] = [*self._queue, (_END, 0)]
        self._queue.clear()

        own, *others = (
            partial(_work, board, *self._arrays, scratch, len(self._scratch))
            for scratch in self._scratch
        )
        # The board says when all is done, sooner than the helpers could get the GIL to say so.
        for work in others:
            self._threads.start(work)
        own()

    def close(self) -> None:
        self._recordings.clear()


def _count_threads(threads: Threads, n_rows: int, n_features: int) -> int:
    """Threads are woken one by one, so `work / n + n * waking` is least at a square root."""
    return min(threads.n_threads, max(_FREE_THREADS, isqrt(n_rows * n_features // _WAKING_CELLS)))


def count_slices_and_chunks(threads: Threads, n_rows: int, n_features: int) -> tuple[int, int]:
    n_threads = _count_threads(threads, n_rows, n_features)
    n_slices = n_threads * -(-n_rows // (n_threads * _SLICE_ROWS))
    n_chunks = max(n_threads, min(n_features // _CHUNK_FEATURES, 16 * n_threads))
    return max(1, min(n_slices, n_rows // _MIN_SLICE_ROWS)), min(n_chunks, n_features)


def make_engine(
    threads: Threads, bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers
) -> CpuEngine:
    return CpuEngine(threads, bins, rows, buffers)
