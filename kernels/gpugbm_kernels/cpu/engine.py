"""Runs a tree's stages as a GPU's stream would: queued first, then all at once, without Python.

Waking threads from Python for each stage would take longer than growing a small tree. So `wait`
turns the queue into a *schedule* of the jobs of `cpu/stages.py`, and every thread enters one kernel
with all of it. The threads claim a job's tasks with an atomic counter. One that is late or has no
core delays nobody, unless it has claimed a task.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from math import isqrt
from typing import Any

import numpy as np
from numba import typeof, types

from gpugbm_kernels.cpu import column_sample, stages
from gpugbm_kernels.cpu.intrinsics import (
    atomic_load,
    call_task,
    fetch_add,
    on_stack,
    pointer,
    yield_core,
)
from gpugbm_kernels.cpu.jit import address_of, kernel
from gpugbm_kernels.cpu.stages import TreeArrays
from gpugbm_kernels.cpu.threads import Threads
from gpugbm_kernels.layout import BinnedMatrix, RowBuffers, Stage, TreeBuffers
from gpugbm_kernels.linking import typeof_whole

# The int64 fields of a job, which take a cache line:
#     _KERNEL                the address of its kernel
#     _TASKS, _PER_BUILD     as in `stages.Job`
#     _WIDTH                 what `run` was given
#     _OPENED                0 until the job before it is done, and then its number of tasks plus 1
#     _CLAIMED, _DONE        how many of its tasks threads have asked for, and have finished
#     _ARRIVED               in the first job only: how many threads have entered the kernel
_KERNEL, _TASKS, _PER_BUILD, _WIDTH, _OPENED, _CLAIMED, _DONE, _ARRIVED, _JOB_WORDS = range(9)
_LAST_JOB = np.zeros((1, _JOB_WORDS), np.int64)
_SPINS = 2000  # about a microsecond, after which a waiting thread yields its core
_SLICE_ROWS = 1 << 18  # few enough that their scores and one byte column fit a core's cache
_MIN_SLICE_ROWS = 1 << 10
# Waking a thread takes about 50 microseconds, in which a tree gets through this many cells of X.
_CELLS_PER_WAKE = 1 << 14
_ALWAYS_WORTH_THREADS = 4  # this many are used for a tree of any size, if there are as many
_CHUNK_FEATURES = 32  # what a chunk aims at


@kernel
def _work(schedule: np.ndarray, arrays: TreeArrays) -> None:
    """What every thread runs: go through `schedule`, int64 [job, _JOB_WORDS], claiming tasks.

    The first thread to arrive opens the first job. Whoever finishes a job's last task opens the
    next one, as only then is its number of tasks known. The last job has no tasks, so any thread
    that returns knows that all work is done.
    """
    state, at = arrays.buffers.state[0], on_stack(arrays)
    opens = fetch_add(pointer(schedule), _ARRIVED, 1) == 0
    for row in schedule:
        job = pointer(row)
        if opens:
            n_tasks = job[_TASKS] + job[_PER_BUILD] * state.n_builds
            fetch_add(job, _OPENED, n_tasks + 1)
            opens = n_tasks == 0
        spins = 0
        while atomic_load(job, _OPENED) == 0:
            spins += 1
            if spins > _SPINS:
                yield_core()
        n_tasks = job[_OPENED] - 1
        while n_tasks:
            task = fetch_add(job, _CLAIMED, 1)
            if task >= n_tasks:
                break
            call_task(job[_KERNEL], at, task, n_tasks, job[_WIDTH])
            opens = fetch_add(job, _DONE, 1) == n_tasks - 1


class CpuEngine:
    """Implements `gpugbm_kernels.device.Engine`, which documents the methods."""

    def __init__(
        self, threads: Threads, bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers
    ) -> None:
        self._threads, self._buffers = threads, buffers
        n_threads = _count_threads(threads, rows.scores.shape[1], len(buffers.features))
        scratch = stages.make_scratch(bins, rows, buffers, n_threads)
        self._active = scratch[0].active
        self._arrays = [TreeArrays(bins, rows, buffers, own) for own in scratch]
        self._work, find_kernel = _compile_work(typeof_whole(self._arrays[0]))
        jobs = list(stages.plan_jobs(self._arrays[0], n_threads).items())
        # Workers that share a cache start with different stages, and so divide the compiling.
        first = os.getpid() % len(jobs)
        self._jobs = {
            stage: _make_schedule(own, find_kernel) for stage, own in jobs[first:] + jobs[:first]
        }
        self._queue: list[np.ndarray] = []  # parts of a schedule
        self._recordings: dict[Callable[[], None], np.ndarray] = {}

    def begin(self, state: np.ndarray) -> None:
        self._buffers.state[:] = state
        self._buffers.exponents.fill(0)
        column_sample.activate_tree_sample(self._buffers, self._active)

    def run(self, stage: Stage, width: int = 0) -> None:
        jobs = self._jobs[stage].copy()
        jobs[:, _WIDTH] = width
        self._queue.append(jobs)

    def replay(self, queue_work: Callable[[], None]) -> None:
        if queue_work in self._recordings:
            self._queue.append(self._recordings[queue_work])
        else:
            before = len(self._queue)
            queue_work()
            self._recordings[queue_work] = np.concatenate(self._queue[before:])

    def wait(self) -> None:
        if not self._queue:
            return
        schedule = np.concatenate([*self._queue, _LAST_JOB])
        self._queue.clear()
        # The helpers' futures are not awaited. This thread returns as soon as all work is done,
        # which is before they could get the GIL to report it.
        for arrays in self._arrays[1:]:
            self._threads.start(partial(self._work, schedule, arrays))
        self._work(schedule, self._arrays[0])

    def close(self) -> None:
        self._recordings.clear()


@cache
def _compile_work(arrays: types.Type) -> tuple[Callable[..., None], Callable[[Any], int]]:
    """`_work` for this type of `TreeArrays`, and what gives the address of a job's kernel for it.

    A call through Numba's dispatcher would work out all the arrays' types each time.
    """
    signature = types.CPointer(arrays), types.int64, types.int64, types.int64
    work = _work.compile((typeof(_LAST_JOB), arrays))  # type: ignore[attr-defined]
    return work, cache(partial(address_of, signature=signature))


def _make_schedule(jobs: list[stages.Job], find_kernel: Callable[[Any], int]) -> np.ndarray:
    schedule = np.zeros((len(jobs), _JOB_WORDS), np.int64)
    for row, job in zip(schedule, jobs, strict=True):
        row[:_WIDTH] = find_kernel(job.kernel), job.n_tasks, job.tasks_per_build
    return schedule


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
