"""Sums of gradients and hessians by bin, for features that are stored as entries.

Their bins come after those of the byte columns. If they are few, as those of some categorical
columns are, threads share out a node's rows and each sums into a table of its own. Otherwise each
thread reads all rows, and sums one stretch of the bins straight into the histogram.
"""

from typing import Any

import numpy as np

from gpugbm_kernels.cpu.histogram import LEAST_ROWS
from gpugbm_kernels.cpu.jit import subroutine
from gpugbm_kernels.cpu.machine import advance, pointer, prefetch
from gpugbm_kernels.cpu.packing import Scales, integers
from gpugbm_kernels.cpu.turns import await_turn, end_turn
from gpugbm_kernels.intrinsics import int64, shared
from gpugbm_kernels.layout import LOOKAHEAD, NONE, Bins, Books, Rows
from gpugbm_kernels.lookup import lower_bound
from gpugbm_kernels.nodes import count_rows
from gpugbm_kernels.routing import line_of

_MOST_OWN_BINS = 1 << 16  # a megabyte, which stays near the core


def make_table(features: np.ndarray) -> np.ndarray:
    """A thread's own sums, all zero between tasks; empty if the bins are too many."""
    n_bins = features["size"][features["column"] == NONE].sum()
    return np.zeros((n_bins if n_bins <= _MOST_OWN_BINS else 0, 2), np.int64)


@subroutine
def _add_rows(
    bins: Bins, order: np.ndarray, pairs: np.ndarray, scales: Scales, sums: np.ndarray, first: int
) -> None:
    """`sums` holds a stretch of bins that starts at `first`."""
    places, starts, rows = pointer(bins.entries), pointer(bins.entry_starts), pointer(order)
    floats, words, stop = pointer(pairs), advance(pointer(sums), -2 * first), first + len(sums)
    for at in range(len(order)):
        prefetch(starts, int64(rows[at + LOOKAHEAD]))
        prefetch(floats, 2 * int64(rows[at + LOOKAHEAD]))
        prefetch(places, starts[rows[at + LOOKAHEAD // 2]])
        row = int64(rows[at])
        gradient, hessian = integers(floats, row, scales)
        if gradient == 0 and hessian == 0:
            continue
        entry, end = starts[row], starts[row + 1]
        if entry < end and places[entry] < first:
            entry = lower_bound(places, entry, end, first)
        while entry < end and places[entry] < stop:
            words[2 * int64(places[entry])] += gradient
            words[2 * int64(places[entry]) + 1] += hessian
            entry += 1


@shared
def add_entries(
    bins: Bins,
    rows: Rows,
    books: Books,
    build: int,
    part: int,
    n_parts: int,
    table: np.ndarray,
    turns: Any,
) -> None:
    """Do one part of a build."""
    state, index, n_shards = books.state[0], books.builds[build].node, len(rows.segments)
    histogram, last = books.histograms[build], bins.columns[len(bins.by_column) - 1]
    first = last.offset + last.size
    if len(table):
        n_rows = count_rows(rows.segments, index)
        n_parts = max(1, min(n_parts, n_shards, n_rows // LEAST_ROWS))
        if part >= n_parts:
            return
        sums, shards = table, range(part, n_shards, n_parts)
    else:
        n_bins = len(histogram) - first
        first, stop = first + n_bins * part // n_parts, first + n_bins * (part + 1) // n_parts
        sums, shards = histogram[first:stop], range(0, n_shards, 1)
        for at in range(sums.size):
            pointer(sums)[at] = 0
    line, pairs = rows.order[line_of(books.nodes[index])], rows.gradients[state.output]
    scales = state.gradient_scale, state.hessian_scale
    for shard in shards:
        order = line[rows.segments[shard, index, 0] : rows.segments[shard, index, 1]]
        _add_rows(bins, order, pairs, scales, sums, first)
    if len(table):
        keep, own, total = await_turn(turns), pointer(table), pointer(histogram[first:])
        for at in range(table.size):
            total[at], own[at] = (total[at] & keep) + own[at], 0
        end_turn(turns, n_parts)
