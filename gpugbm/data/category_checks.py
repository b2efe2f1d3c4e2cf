"""Finds columns that became categories although their values look like something else."""

import re
from collections.abc import Iterator, Sequence

from gpugbm.data.schema import Category
from gpugbm.limits import MAX_CATEGORIES
from gpugbm.notices import Notice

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
