"""Runs a tree's stages as a GPU's stream would: queued first, then all at once, without Python.

Waking threads from Python for each stage would take longer than growing a small tree. So `wait`
turns the queue into a *schedule*, with one *job* for each queued stage, and every thread enters one
kernel with all of it. A job is divided into *tasks*, which the threads claim with an atomic
counter. A thread that is late or has no core delays nobody, unless it has claimed a task.
"""

from collections.abc import Callable
from functools import partial
from math import isqrt
from typing import NamedTuple

import numpy as np

from gpugbm_kernels import growth
from gpugbm_kernels.cpu import exponents, fixed_point, histogram, partition, split
from gpugbm_kernels.cpu.histogram import ActiveFeatures, LocalHistogram
from gpugbm_kernels.cpu.intrinsics import atomic_load, fetch_add, pointer, yield_core
from gpugbm_kernels.cpu.jit import inlined_early, kernel
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.intrinsics import inlined
from gpugbm_kernels.layout import BYTE_BINS, BinnedMatrix, RowBuffers, Stage, TreeBuffers
from gpugbm_kernels.split import search

# The int64 fields of a job:
#     _STAGE, _WIDTH    what `run` was given
#     _OPENED           0 until the job before it is done, and then its number of tasks plus 1
#     _CLAIMED, _DONE   how many of its tasks threads have asked for, and have finished
#     _ARRIVED          in the first job only: how many threads have entered the kernel
_STAGE, _WIDTH, _OPENED, _CLAIMED, _DONE, _ARRIVED = range(6)
_JOB_WORDS = 8  # so that each job's counters take a cache line
_SPINS = 2000  # about a microsecond, after which a waiting thread yields its core
_SLICE_ROWS = 1 << 18  # few enough that their scores and one byte column fit a core's cache
_MIN_SLICE_ROWS = 1 << 10
# Waking a thread takes about 50 microseconds, in which a tree gets through this many cells of X.
_CELLS_PER_WAKE = 1 << 14
_ALWAYS_WORTH_THREADS = 4  # this many are used for a tree of any size, if there are as many
_CHUNK_FEATURES = 32  # what a chunk aims at
_NODES_PER_TASK = 32  # in `PICK_SPLITS`, which is quick unless there are categorical features
_PACK_GRADIENTS, _END = len(Stage), len(Stage) + 1  # stages that only the CPU has
# The stages that have a task for each row slice.
_BY_SLICE = tuple(
    map(int, (Stage.COUNT_EXPONENTS, _PACK_GRADIENTS, Stage.PARTITION, Stage.REACH_LEAVES))
)


class Scratch(NamedTuple):
    """A thread's working memory."""

    # Shared by all threads.
    packed: np.ndarray  # int64 [row]: see `cpu/fixed_point.py`
    locks: np.ndarray  # int64 [build, group + 1, 2]: one for each group, and a last one for entries
    active: ActiveFeatures
    # As `RowBuffers.segments`, for the idle rows; see `cpu/partition.py`. Empty if there are few.
    idle_segments: np.ndarray
    # The thread's own.
    local: LocalHistogram
    entry_sums: np.ndarray
    sums: np.ndarray  # int64 [BYTE_BINS, 2]: a numeric scan's running sums, or category buckets


@inlined
def _count_tasks(
    stage: int, bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, n_threads: int
) -> int:
    """How many tasks a stage has now. Each of the serial stages of `growth` is one task."""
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
    job: np.ndarray,
    task: int,
    bins: BinnedMatrix,
    rows: RowBuffers,
    buffers: TreeBuffers,
    scratch: Scratch,
    n_threads: int,
) -> None:
    """Run one task of a job. The task's number says what it works on, as `_count_tasks` counts."""
    stage, n_tasks, state = job[_STAGE], job[_OPENED] - 1, buffers.state[0]
    packed, locks, active, idle_segments, local, entry_sums, sums = scratch
    n_rows, has_idle_rows = len(packed), len(idle_segments) > 0
    row_slice = slice(n_rows * task // n_tasks, n_rows * (task + 1) // n_tasks)
    if stage == Stage.COUNT_EXPONENTS:
        pairs = rows.gradients[state.output][row_slice]
        exponents.count_exponents(pairs, local, buffers.exponents)
        if len(rows.repeats):
            repeats = rows.repeats[row_slice]
            exponents.count_repeated_exponents(pairs, repeats, local, buffers.exponents[2:])
    elif stage == _PACK_GRADIENTS:
        scales = state.gradient_scale, state.hessian_scale
        fixed_point.pack_gradients(
            rows.gradients[state.output][row_slice], scales, packed[row_slice]
        )
        if has_idle_rows:
            start, stop = rows.segments[task, 0, 0], rows.segments[task, 0, 1]
            order = rows.order[0][start:stop]
            middle = start + partition.separate_idle_rows(packed[row_slice], start, order)
            rows.segments[task, 0, 1] = idle_segments[task, 0, 0] = middle
            idle_segments[task, 0, 1] = stop
    elif stage == Stage.START_TREE:
        growth.start_tree(buffers, rows.segments, n_rows)
    elif stage == Stage.BUILD_HISTOGRAMS:
        # A build's tasks are every group of its first part, every group of the next, and so on for
        # as many parts as there are row slices. Then come the parts of its entries.
        build, subtask = divmod(task, n_tasks // state.n_builds)
        part, group = divmod(subtask, len(bins.by_row))
        if part < len(rows.segments):
            lock = pointer(locks[build, group])
            columns = active.columns[group][: active.n_columns[group]]
            histogram.add_group(
                bins, rows, buffers, build, group, columns, part, packed, local, lock
            )
        else:
            part = subtask - len(bins.by_row) * len(rows.segments)
            lock = pointer(locks[build, len(bins.by_row)])
            histogram.add_entries(bins, rows, buffers, build, part, n_threads, entry_sums, lock)
    elif stage == Stage.TOTAL_ROOT:
        growth.total_root(buffers, bins.columns)
    elif stage == Stage.SEARCH_NUMBERS:
        build, chunk = divmod(task, n_tasks // state.n_builds)
        split.search_numbers(buffers, build, chunk, active.features, sums)
    elif stage == Stage.SEARCH_CATEGORIES:
        child, chunk = divmod(task, n_tasks // (2 * state.n_builds))
        search.search_categories(buffers, child, chunk, sums)
    elif stage == Stage.PICK_SPLITS:
        for child in range(task, 2 * state.n_builds, n_tasks):
            search.pick_split(buffers, child)
    elif stage == Stage.CHOOSE_NODES:
        growth.choose_nodes(buffers, job[_WIDTH])
        for split_id in range(state.n_splits):
            growth.create_children(buffers, split_id)
    elif stage == Stage.PARTITION:
        for are_idle in range(1 + has_idle_rows):
            segments = idle_segments[task] if are_idle else rows.segments[task]
            partition.partition(bins, rows, buffers, segments)
    elif stage == Stage.PLAN_BUILDS:
        for split_id in range(state.n_splits):
            growth.plan_builds(buffers, rows.segments, split_id)
    else:
        for are_idle in range(1 + has_idle_rows):
            segments = idle_segments[task] if are_idle else rows.segments[task]
            partition.reach_leaves(bins, rows, buffers, segments, are_idle == 1)


@kernel
def _work(
    schedule: np.ndarray,
    bins: BinnedMatrix,
    rows: RowBuffers,
    buffers: TreeBuffers,
    scratch: Scratch,
    n_threads: int,
) -> None:
    """What every thread runs: go through `schedule`, int64 [job, _JOB_WORDS], claiming tasks.

    The first thread to arrive opens the first job. Whoever finishes a job's last task opens the
    next one, as only then is its number of tasks known. The last job has no tasks, so any thread
    that returns knows that all work is done.
    """
    opens = fetch_add(pointer(schedule), _ARRIVED, 1) == 0
    for job in schedule:
        counters = pointer(job)
        if opens:
            n_tasks = _count_tasks(job[_STAGE], bins, rows, buffers, n_threads)
            fetch_add(counters, _OPENED, n_tasks + 1)
            opens = n_tasks == 0
        spins = 0
        while atomic_load(counters, _OPENED) == 0:
            spins += 1
            if spins > _SPINS:
                yield_core()
        n_tasks = job[_OPENED] - 1
        while True:
            task = fetch_add(counters, _CLAIMED, 1)
            if task >= n_tasks:
                break
            _do_task(job, task, bins, rows, buffers, scratch, n_threads)
            opens = fetch_add(counters, _DONE, 1) == n_tasks - 1


class CpuEngine:
    """Implements `gpugbm_kernels.device.Engine`, which documents the methods."""

    def __init__(
        self, threads: Threads, bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers
    ) -> None:
        self._threads = threads
        self._arrays = bins, rows, buffers
        self._buffers = buffers
        self._queue: list[tuple[int, int]] = []
        self._recordings: dict[Callable[[], None], list[tuple[int, int]]] = {}
        packed = np.empty(rows.scores.shape[1], np.int64)
        locks = np.zeros((len(buffers.builds), len(bins.by_row) + 1, 2), np.int64)
        self._active = histogram.activate_all(bins, buffers)
        idle_segments = np.zeros_like(
            rows.segments[: None if buffers.settings[0]["has_idle_rows"] else 0]
        )
        self._scratch = [
            Scratch(
                packed,
                locks,
                self._active,
                idle_segments,
                histogram.make_local_histogram(),
                histogram.make_entry_sums(buffers.features),
                np.empty((BYTE_BINS, 2), np.int64),
            )
            for _ in range(_count_threads(threads, len(packed), len(buffers.features)))
        ]

    def begin(self, state: np.ndarray) -> None:
        self._buffers.state[:] = state
        self._buffers.exponents.fill(0)
        histogram.activate_tree_sample(self._buffers, self._active)

    def run(self, stage: Stage, width: int = 0) -> None:
        self._queue.append((int(stage), width))
        if stage == Stage.START_TREE:
            self._queue.append((_PACK_GRADIENTS, 0))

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
        schedule = np.zeros((len(self._queue) + 1, _JOB_WORDS), np.int64)
        schedule[:, :_OPENED] = [*self._queue, (_END, 0)]
        self._queue.clear()

        own, *others = (
            partial(_work, schedule, *self._arrays, scratch, len(self._scratch))
            for scratch in self._scratch
        )
        # The helpers' futures are not awaited. `own` returns as soon as all work is done, which is
        # before they could get the GIL to report it.
        for work in others:
            self._threads.start(work)
        own()

    def close(self) -> None:
        self._recordings.clear()


def _count_threads(threads: Threads, n_rows: int, n_features: int) -> int:
    """How many threads are worth waking for a tree.

    They are woken one by one, so `n` threads take `work / n + n * waking`. That is least where `n`
    is the square root of `work / waking`.
    """
    return min(
        threads.n_threads, max(_ALWAYS_WORTH_THREADS, isqrt(n_rows * n_features // _CELLS_PER_WAKE))
    )


def count_slices_and_chunks(threads: Threads, n_rows: int, n_features: int) -> tuple[int, int]:
    """Row slices that fit the cache and divide evenly among threads, and a chunk or more each."""
    n_threads = _count_threads(threads, n_rows, n_features)
    n_slices = n_threads * -(-n_rows // (n_threads * _SLICE_ROWS))
    n_chunks = max(n_threads, min(n_features // _CHUNK_FEATURES, 16 * n_threads))
    return max(1, min(n_slices, n_rows // _MIN_SLICE_ROWS)), min(n_chunks, n_features)


def make_engine(
    threads: Threads, bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers
) -> CpuEngine:
    return CpuEngine(threads, bins, rows, buffers)
