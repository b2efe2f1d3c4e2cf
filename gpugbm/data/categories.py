"""A column's categories: its most frequent values over all ranks, by exact counts."""

import heapq
import zlib
from collections.abc import Iterable
from typing import Any

from gpugbm.collective import Collective
from gpugbm.data.columns.base import Factors
from gpugbm.data.schema import Category
from gpugbm.limits import MAX_CATEGORIES

Counts = dict[Any, int]  # of text or of numbers, never both
# About how many values, over all ranks, one exchange carries: a few megabytes.
VALUES_PER_EXCHANGE = 2**17


def canonical(value: Category) -> Category:
    """True, 1 and 1.0 are one category, whatever dtype holds them."""
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole else value


def count_values(blocks: Iterable[Factors]) -> Counts:
    counts: Counts = {}
    for factors in blocks:
        _add_block(counts, factors)
    return counts


def count_few(blocks: Iterable[Factors]) -> Counts | None:
    """None as soon as there are more values than a column keeps."""
    counts: Counts = {}
    for factors in blocks:
        _add_block(counts, factors)
        if len(counts) > MAX_CATEGORIES:
            return None
    return counts


def _add_block(counts: Counts, factors: Factors) -> None:
    by_level = factors.counts()
    used = by_level > 0
    for value, count in zip(factors.levels[used].tolist(), by_level[used].tolist(), strict=True):
        counts[value] = counts.get(value, 0) + count


def choose_categories(counts: Counts, kept: tuple[Category, ...] = ()) -> tuple[Category, ...]:
    """The `kept` ones, which earlier trees know, and as many of the commonest others as fit."""
    if kept:
        counts = _most_frequent(counts)  # several ranks know no others, so one must not use them
        counts = counts | dict.fromkeys(kept, max(counts.values()) + 1)
    return tuple(sorted(map(canonical, _most_frequent(counts))))


def add_counts(all_counts: Iterable[Counts]) -> Counts:
    total: Counts = {}
    for counts in all_counts:
        shared = {value: total[value] + counts[value] for value in total.keys() & counts.keys()}
        total |= counts
        total |= shared
    return total


def leading_counts(counts: Counts, collective: Collective) -> Counts:
    """The global counts of the most frequent values, when there are too many to gather at once.

    A value that is rare on every rank can still lead overall, so each must travel once. They go
    in groups by hash: a group's counts are complete, and only the leaders so far are kept.
    """
    if collective.size == 1:
        return counts
    n_groups = -(-sum(collective.allgather(len(counts))) // VALUES_PER_EXCHANGE)
    groups: list[list[Category]] = [[] for _ in range(n_groups)]
    for value in counts:
        groups[_stable_hash(value) % n_groups].append(value)
    leaders: Counts = {}
    for group in groups:
        gathered = collective.allgather({value: counts[value] for value in group})
        leaders = _most_frequent(add_counts([leaders, *gathered]))
    return leaders


def _most_frequent(counts: Counts) -> Counts:
    """Among equally frequent values, the lowest win."""
    if len(counts) <= MAX_CATEGORIES:
        return counts
    cutoff = sorted(counts.values())[-MAX_CATEGORIES]
    chosen = [value for value, count in counts.items() if count > cutoff]
    tied = (value for value, count in counts.items() if count == cutoff)
    chosen += heapq.nsmallest(MAX_CATEGORIES - len(chosen), tied)
    return {value: counts[value] for value in chosen}


def _stable_hash(value: Category) -> int:
    """Python's own hash of text differs between processes, and that of integers does not mix."""
    text = value if isinstance(value, str) else str(canonical(value))
    return zlib.crc32(text.encode(errors="surrogatepass"))
