"""A column's categories: its most frequent values over all ranks, by exact counts."""

import heapq
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gpugbm.collective import Collective
from gpugbm.data.columns.base import Factors
from gpugbm.data.schema import Category
from gpugbm.limits import MAX_CATEGORIES
from gpugbm.notices import Notice

Counts = dict[Any, int]  # of text or of numbers, never both
# About how many values, over all ranks, one exchange carries: a few megabytes.
VALUES_PER_EXCHANGE = 2**17

# As exports spell them: 12.50, 1e-3, $1,200, 3,5 €, 7%.
# Leading zeros, and dots that group no thousands, mark codes such as 01234 and 3.1.1.
_NUMBER = re.compile(
    r"\s*[-+]?[$€£¥]?\s?(?=[.,]?\d)(0|[1-9]\d*|[1-9]\d{0,2}([.,]\d{3})+)?([.,]\d+)?"
    r"([eE][-+]?\d+)?\s?[%€]?\s*"
)
_FRACTION = re.compile(r"[.,]0*[1-9]")
_DATE = re.compile(r"(\d{4}[-/]\d\d[-/]\d\d|\d\d?[-/.]\d\d?[-/.]\d{4})([ T]\d.*)?")
_LONGEST = 64  # characters of any number or date
_MOST_LOOKED_AT = 1000
# With fewer categories than these, a tree learns them about as well as it would numbers.
_SEVERAL, _MANY = 20, 50
_NEARLY_ALL = 0.9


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


def check_categories(
    label: str, categories: Sequence[Category], n_values: int, was_chosen: bool
) -> Iterator[Notice]:
    """`n_values` rows hold one of the categories. A column that the user chose is as they meant."""
    is_full = len(categories) == MAX_CATEGORIES
    if is_full:
        text = f"{label} keeps its {MAX_CATEGORIES:,} commonest values; any others count as missing"
        yield Notice(text, is_warning=False)
    if was_chosen:
        return
    sample = [
        str(value)[:_LONGEST] for value in categories[:: len(categories) // _MOST_LOOKED_AT + 1]
    ]
    is_text = isinstance(categories[0], str)
    are_numbers = not is_text or _share(sample, _NUMBER) >= _NEARLY_ALL
    are_distinct = is_full or len(categories) >= max(_SEVERAL, n_values / 2)
    are_many = len(categories) >= _MANY
    are_amounts = are_many and 2 * sum(bool(_FRACTION.search(one)) for one in sample) > len(sample)
    if is_text and are_many and _share(sample, _DATE) >= _NEARLY_ALL:
        yield _misread(label, "dates", "to_datetime", categories)
    elif is_text and are_numbers and (are_distinct or are_amounts):
        yield _misread(label, "numbers", "astype(float)", categories)
    elif are_numbers and len(categories) > 1:
        text = (
            f"{label} holds numbers as categories, because of its dtype, so they have no order and "
            "a new one counts as missing. If they are amounts or years, such as the folders of a "
            "partitioned Parquet data set, convert the column with astype(int) or astype(float)"
        )
        yield Notice(text, is_warning=False)
    elif are_distinct and len(categories) >= _NEARLY_ALL * n_values:
        text = f"{label} has another value in nearly every row, so it teaches nothing. Leave it out"
        yield Notice(text, is_warning=False)


def explain_look_alikes(label: str) -> str:
    return (
        f"Some values of the {label} differ from the training data's categories only in case, "
        "padding or dtype (float32 holds other fractions than float64), and so are other "
        "categories. Give the column the spelling and dtype that it had in training."
    )


def _share(texts: Sequence[str], pattern: re.Pattern[str]) -> float:
    return sum(bool(pattern.fullmatch(text)) for text in texts) / len(texts)


def _misread(label: str, what: str, remedy: str, categories: Sequence[Category]) -> Notice:
    example = str(categories[len(categories) // 2])[:_LONGEST]
    return Notice(
        f"The {label} holds {what} as text, such as {example!r}, so each of its "
        f"{len(categories):,} distinct values is a category with no order. Convert it with "
        f"{remedy}; Dask's from_pandas turns Decimal and date objects into text. If they are "
        "categories, name the column in categorical_features."
    )
