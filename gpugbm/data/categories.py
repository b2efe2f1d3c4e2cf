"""Chooses a column's categories, and warns if the column does not look categorical.

The categories are the most frequent values over all ranks, up to `MAX_CATEGORIES` of them. The
counts are exact and ties go to the lowest value, so the choice does not depend on the partitioning.
"""

import heapq
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gpugbm.collective import Collective
from gpugbm.data.columns.base import Factorized
from gpugbm.data.schema import Category
from gpugbm.limits import MAX_CATEGORIES
from gpugbm.notices import Notice

Counts = dict[Any, int]  # how many rows hold each value; the keys are all text or all numbers
# About how many values, over all ranks, one allgather carries: a few megabytes.
VALUES_PER_EXCHANGE = 2**17


# Numbers as exported files spell them: 12.50, 1e-3, $1,200, 3,5 €, 7%.
# It does not match identifiers such as 01234 and 3.1.1, which have leading zeros, or dots that
# group no thousands.
_NUMBER = re.compile(
    r"\s*[-+]?[$€£¥]?\s?(?=[.,]?\d)(0|[1-9]\d*|[1-9]\d{0,2}([.,]\d{3})+)?([.,]\d+)?"
    r"([eE][-+]?\d+)?\s?[%€]?\s*"
)
_FRACTION = re.compile(r"[.,]0*[1-9]")
_DATE = re.compile(r"(\d{4}[-/]\d\d[-/]\d\d|\d\d?[-/.]\d\d?[-/.]\d{4})([ T]\d.*)?")
_LONGEST = 64  # no number or date has more characters
_SAMPLE_SIZE = 1000  # at most this many categories are matched against the patterns
# With fewer categories than these, a tree learns them about as well as it would numbers.
_SEVERAL, _MANY = 20, 50
_NEARLY_ALL = 0.9


def canonical(value: Category) -> Category:
    """True, 1 and 1.0 are one category, whatever dtype holds them."""
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole else value


def count_values(blocks: Iterable[Factorized]) -> Counts:
    counts: Counts = {}
    for factorized in blocks:
        _add_block(counts, factorized)
    return counts


def count_few(blocks: Iterable[Factorized]) -> Counts | None:
    """As `count_values`, but returns None as soon as there are over `MAX_CATEGORIES` values."""
    counts: Counts = {}
    for factorized in blocks:
        _add_block(counts, factorized)
        if len(counts) > MAX_CATEGORIES:
            return None
    return counts


def _add_block(counts: Counts, factorized: Factorized) -> None:
    by_level = factorized.counts()
    used = by_level > 0
    for value, count in zip(factorized.levels[used].tolist(), by_level[used].tolist(), strict=True):
        counts[value] = counts.get(value, 0) + count


def choose_categories(counts: Counts, kept: tuple[Category, ...] = ()) -> tuple[Category, ...]:
    """The categories, ascending: those `kept` from a model, and the commonest others that fit."""
    if kept:
        # `leading_counts` leaves several ranks with only these, so a lone rank must use no more.
        counts = _most_frequent(counts)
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

    A value that is rare on every rank can still lead overall, so every value must be sent once.
    They are sent in buckets, by hash. A value is in the same bucket on all ranks, so one allgather
    completes its count, and only the leaders so far need be kept. All ranks must call this
    together.
    """
    if collective.size == 1:
        return counts
    n_buckets = -(-sum(collective.allgather(len(counts))) // VALUES_PER_EXCHANGE)
    buckets: list[list[Category]] = [[] for _ in range(n_buckets)]
    for value in counts:
        buckets[_stable_hash(value) % n_buckets].append(value)
    leaders: Counts = {}
    for bucket in buckets:
        gathered = collective.allgather({value: counts[value] for value in bucket})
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
    """Python's own hash differs between processes for text, and spreads integers unevenly."""
    text = value if isinstance(value, str) else str(canonical(value))
    return zlib.crc32(text.encode(errors="surrogatepass"))


def check_categories(
    label: str, categories: Sequence[Category], n_values: int, was_chosen: bool
) -> Iterator[Notice]:
    """Yield notices about categories that look like numbers, dates or row ids, or are too many.

    `label` names the column, and `n_values` is the number of rows in which it has a value. If the
    user chose it in `categorical_features`, it is taken to be what they meant.
    """
    is_full = len(categories) == MAX_CATEGORIES
    if is_full:
        text = f"{label} keeps its {MAX_CATEGORIES:,} commonest values; any others count as missing"
        yield Notice(text, is_warning=False)
    if was_chosen:
        return
    sample = [str(value)[:_LONGEST] for value in categories[:: len(categories) // _SAMPLE_SIZE + 1]]
    is_text = isinstance(categories[0], str)
    are_numbers = not is_text or _matching_share(sample, _NUMBER) >= _NEARLY_ALL
    are_distinct = is_full or len(categories) >= max(_SEVERAL, n_values / 2)
    are_many = len(categories) >= _MANY
    are_amounts = are_many and 2 * sum(bool(_FRACTION.search(one)) for one in sample) > len(sample)
    if is_text and are_many and _matching_share(sample, _DATE) >= _NEARLY_ALL:
        yield _wrong_dtype_warning(label, "dates", "to_datetime", categories)
    elif is_text and are_numbers and (are_distinct or are_amounts):
        yield _wrong_dtype_warning(label, "numbers", "astype(float)", categories)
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


def _matching_share(texts: Sequence[str], pattern: re.Pattern[str]) -> float:
    return sum(bool(pattern.fullmatch(text)) for text in texts) / len(texts)


def _wrong_dtype_warning(
    label: str, what: str, remedy: str, categories: Sequence[Category]
) -> Notice:
    example = str(categories[len(categories) // 2])[:_LONGEST]
    return Notice(
        f"The {label} holds {what} as text, such as {example!r}, so each of its "
        f"{len(categories):,} distinct values is a category with no order. Convert it with "
        f"{remedy}; Dask's from_pandas turns Decimal and date objects into text. If they are "
        "categories, name the column in categorical_features."
    )
