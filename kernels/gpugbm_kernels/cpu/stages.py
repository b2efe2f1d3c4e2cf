"""Divides each `layout.Stage` into *jobs*, and those into *tasks* that threads can do at once.

A job's kernel is called as `kernel(arrays, task, n_tasks, width)`, where `arrays` points to the
calling thread's `TreeArrays`. Each kernel is compiled on its own, and only for a fit that has work
for it. So numeric data never waits for the categorical search to compile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpugbm_kernels import growth
from gpugbm_kernels.bands import plan_bands
from gpugbm_kernels.cpu import (
    categorical,
    column_sample,
    entries,
    exponents,
    fine_columns,
    fixed_point,
    histogram,
    partition,
    split,
)
from gpugbm_kernels.cpu.categorical import CategoryScratch
from gpugbm_kernels.cpu.column_sample import ActiveFeatures
from gpugbm_kernels.cpu.histogram import LocalHistogram
from gpugbm_kernels.cpu.intrinsics import pointer
from gpugbm_kernels.cpu.jit import kernel
from gpugbm_kernels.intrinsics import inlined
from gpugbm_kernels.layout import BinnedMatrix, RowBuffers, Stage, TreeBuffers
from gpugbm_kernels.split import row_counts, search


class Scratch(NamedTuple):
    """A thread's working memory."""

    # Shared by all threads.
    packed: np.ndarray  # int64 [half of a histogram, row]: see `cpu/fixed_point.py`
    bands: np.ndarray  # BAND [band]
    # For each half of each build: one for each group, one for each band, and one for the entries.
    locks: np.ndarray  # int64 [build * half, group + band + 1, 2]
    active: ActiveFeatures
    # As `RowBuffers.segments`, for the idle rows; see `cpu/partition.py`. Empty if there are few.
    idle_segments: np.ndarray
    orders: np.ndarray  # float64 [child, chunk, 4]: each categorical candidate's `CategoryOrder`
    # The thread's own.
    local: LocalHistogram
    band_sums: np.ndarray
    entry_sums: np.ndarray
    sums: np.ndarray  # a numeric scan's running sums
    categories: CategoryScratch


class TreeArrays(NamedTuple):
    bins: BinnedMatrix
    rows: RowBuffers
    buffers: TreeBuffers
    scratch: Scratch


class Job(NamedTuple):
    """It has `n_tasks + tasks_per_build * STATE.n_builds` tasks, counted as it opens."""

    kernel: Callable[[Any, int, int, int], None]
    n_tasks: int = 0
    tasks_per_build: int = 0


def make_scratch(
    bins: BinnedMatrix, rows: RowBuffers, buffers: TreeBuffers, n_threads: int
) -> list[Scratch]:
    """One for each thread."""
    n_children, n_chunks = buffers.candidates.shape
    n_categorical_chunks = min(n_chunks - buffers.settings[0]["n_chunks"], n_threads)
    n_halves = 1 + len(rows.unit_pairs)
    bands = plan_bands(bins.fine_columns, fine_columns.BAND_BINS)
    shared = (
        np.empty((n_halves, rows.scores.shape[1]), np.int64),
        bands,
        np.zeros((len(buffers.builds) * n_halves, len(bins.by_row) + len(bands) + 1, 2), np.int64),
        column_sample.activate_all(bins, buffers),
        np.zeros_like(rows.segments[: None if buffers.settings[0]["has_idle_rows"] else 0]),
        np.empty((n_children, n_categorical_chunks, 4)),
    )
    return [
        Scratch(
            *shared,
            histogram.make_local_histogram(),
            np.zeros((bands["size"].max(initial=0), 2), np.int64),
            entries.make_entry_sums(buffers.features),
            split.make_scratch(buffers.features),
            categorical.make_scratch(buffers.features),
        )
        for _ in range(n_threads)
    ]


def plan_jobs(arrays: TreeArrays, n_threads: int) -> dict[Stage, list[Job]]:
    """The jobs of each stage, in order. They are the same for every tree of a fit."""
    bins, rows, buffers, scratch = arrays
    n_slices, n_categorical_chunks = len(rows.segments), scratch.orders.shape[1]
    has_repeats, has_entries = len(rows.repeats) > 0, len(bins.entry_starts) > 0
    n_halves, n_chunks = len(scratch.packed), buffers.settings[0]["n_chunks"]
    jobs = {
        Stage.COUNT_EXPONENTS: [
            Job(_count_exponents, n_slices),
            Job(_count_repeated_exponents, n_slices * has_repeats),
        ],
        Stage.START_TREE: [Job(_start_tree, 1), Job(_pack_gradients, n_slices)],
        Stage.BUILD_HISTOGRAMS: [
            Job(_add_groups, tasks_per_build=n_halves * len(bins.by_row) * n_slices),
            Job(_add_bands, tasks_per_build=n_halves * len(scratch.bands) * n_threads),
            Job(_add_entries, tasks_per_build=n_halves * n_threads * has_entries),
        ],
        Stage.TOTAL_ROOT: [Job(_total_root, 1)],
        Stage.COMPLETE_COUNTS: [Job(_complete_counts, tasks_per_build=(n_halves - 1) * n_chunks)],
        Stage.SEARCH_NUMBERS: [Job(_search_numbers, tasks_per_build=n_chunks)],
        Stage.SEARCH_CATEGORIES: [
            Job(_search_categories, tasks_per_build=2 * n_categorical_chunks)
        ],
        Stage.PICK_SPLITS: [
            Job(_pick_any_splits, tasks_per_build=2)
            if n_categorical_chunks
            else Job(_pick_numeric_splits, n_threads)
        ],
        Stage.ACCEPT_PROPOSALS: [Job(_accept_proposals, int(len(buffers.proposals) > 0))],
        Stage.CHOOSE_NODES: [Job(_choose_nodes, 1)],
        Stage.PARTITION: [Job(_partition, n_slices + len(scratch.idle_segments))],
        Stage.PLAN_BUILDS: [Job(_plan_builds, 1)],
        Stage.REACH_LEAVES: [Job(_reach_leaves, n_slices + len(scratch.idle_segments))],
    }
    return {
        stage: [job for job in listed if job.n_tasks or job.tasks_per_build]
        for stage, listed in jobs.items()
    }


@inlined
def _share(n_rows: int, task: int, n_tasks: int) -> slice:
    return slice(n_rows * task // n_tasks, n_rows * (task + 1) // n_tasks)


@kernel
def _count_exponents(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    _, rows, buffers, scratch = arrays[0]
    pairs = rows.gradients[buffers.state[0].output][_share(rows.scores.shape[1], task, n_tasks)]
    exponents.count_exponents(pairs, scratch.local, buffers.exponents)


@kernel
def _count_repeated_exponents(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    _, rows, buffers, scratch = arrays[0]
    row_slice = _share(rows.scores.shape[1], task, n_tasks)
    pairs, repeats = rows.gradients[buffers.state[0].output][row_slice], rows.repeats[row_slice]
    exponents.count_repeated_exponents(pairs, repeats, scratch.local, buffers.exponents[2:])


@kernel
def _start_tree(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    _, rows, buffers, _ = arrays[0]
    growth.start_tree(buffers, rows.segments, rows.scores.shape[1])


@kernel
def _pack_gradients(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    _, rows, buffers, scratch = arrays[0]
    state, start, stop = buffers.state[0], rows.segments[task, 0, 0], rows.segments[task, 0, 1]
    for half in range(len(scratch.packed)):
        pairs, scales = histogram.addends_of(rows, state, half)
        fixed_point.pack_gradients(pairs[start:stop], scales, scratch.packed[half][start:stop])
    if len(scratch.idle_segments):
        packed = scratch.packed[-1][start:stop]  # With row counts, a row that counts is not idle.
        middle = start + partition.separate_idle_rows(packed, start, rows.order[0][start:stop])
        rows.segments[task, 0, 1] = scratch.idle_segments[task, 0, 0] = middle
        scratch.idle_segments[task, 0, 1] = stop


@kernel
def _add_groups(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    """A build's tasks are every group of its first part, every group of the next, and so on."""
    bins, rows, buffers, scratch = arrays[0]
    half_and_part, group = divmod(task, len(bins.by_row))
    half, part = divmod(half_and_part, len(rows.segments))
    build = histogram.describe_build(rows, buffers, scratch.packed, half)
    columns = scratch.active.columns[group][: scratch.active.n_columns[group]]
    lock = pointer(scratch.locks[half, group])
    histogram.add_group(bins, build, group, columns, part, scratch.local, lock)


@kernel
def _add_bands(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    bins, rows, buffers, scratch = arrays[0]
    n_parts = n_tasks // (buffers.state[0].n_builds * len(scratch.packed) * len(scratch.bands))
    half_and_part, band = divmod(task, len(scratch.bands))
    half, part = divmod(half_and_part, n_parts)
    build = histogram.describe_build(rows, buffers, scratch.packed, half)
    columns = scratch.active.fine_columns
    lock = pointer(scratch.locks[half, len(bins.by_row) + band])
    fine_columns.add_band(
        bins, build, scratch.bands[band], columns, part, n_parts, scratch.band_sums, lock
    )


@kernel
def _add_entries(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    bins, rows, buffers, scratch = arrays[0]
    n_parts = n_tasks // (buffers.state[0].n_builds * len(scratch.packed))
    half, part = divmod(task, n_parts)
    build = histogram.describe_build(rows, buffers, scratch.packed, half)
    entries.add_entries(
        bins, build, part, n_parts, scratch.entry_sums, pointer(scratch.locks[half, -1])
    )


@kernel
def _total_root(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    bins, _, buffers, _ = arrays[0]
    growth.total_root(buffers, bins.columns)


@kernel
def _complete_counts(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    bins, _, buffers, scratch = arrays[0]
    build, chunk = divmod(task, buffers.settings[0].n_chunks)
    row_counts.complete_counts(buffers, bins.columns, scratch.active.features, build, chunk)


@kernel
def _search_numbers(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    _, _, buffers, scratch = arrays[0]
    build, chunk = divmod(task, buffers.settings[0].n_chunks)
    split.search_numbers(buffers, build, chunk, scratch.active.features, scratch.sums)


@kernel
def _search_categories(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    _, _, buffers, scratch = arrays[0]
    child, chunk = divmod(task, scratch.orders.shape[1])
    categorical.search_categories(buffers, child, chunk, scratch.orders[child], scratch.categories)


@kernel
def _pick_numeric_splits(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    buffers = arrays[0].buffers
    for child in range(task, 2 * buffers.state[0].n_builds, n_tasks):
        best, _ = search.best_candidate(buffers, child, buffers.settings[0].n_chunks)
        search.store_split(buffers, child, best)


@kernel
def _pick_any_splits(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    _, _, buffers, scratch = arrays[0]
    categorical.pick_split(buffers, task, scratch.orders[task])


@kernel
def _accept_proposals(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    buffers = arrays[0].buffers
    for child in range(2 * buffers.state[0].n_builds):
        search.accept_proposal(buffers, child)


@kernel
def _choose_nodes(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    buffers = arrays[0].buffers
    growth.choose_nodes(buffers, width)
    for split_id in range(buffers.state[0].n_splits):
        growth.create_children(buffers, split_id)


@kernel
def _partition(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    """The first tasks have a row slice each. Any others have a row slice's idle rows."""
    bins, rows, buffers, scratch = arrays[0]
    are_idle, row_slice = divmod(task, len(rows.segments))
    segments = scratch.idle_segments if are_idle else rows.segments
    partition.partition(bins, rows, buffers, segments[row_slice])


@kernel
def _plan_builds(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    _, rows, buffers, _ = arrays[0]
    for split_id in range(buffers.state[0].n_splits):
        growth.plan_builds(buffers, rows.segments, split_id)


@kernel
def _reach_leaves(arrays: Any, task: int, n_tasks: int, width: int) -> None:
    bins, rows, buffers, scratch = arrays[0]
    are_idle, row_slice = divmod(task, len(rows.segments))
    segments = scratch.idle_segments if are_idle else rows.segments
    partition.reach_leaves(bins, rows, buffers, segments[row_slice], are_idle == 1)
