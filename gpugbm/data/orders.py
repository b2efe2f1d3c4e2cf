"""Finds the one order of a column's categories, from those that its partitions' dtypes declare.

Partitions that were read from separate files may each list only some of the categories:

    partition 0   S M          partition 1   M L XL          together   S M L XL
"""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from gpugbm.data.schema import Category
from gpugbm.limits import MAX_CATEGORIES, check_limit

Order = tuple[Category, ...]  # distinct values, from the lowest to the highest

_REMEDY = "Give the column one ordered dtype that lists all of its categories."


def merge_orders(location_of: Mapping[Order, str]) -> Order:
    """The only order that agrees with all of these. Raises ValueError if there is not just one."""
    values = dict.fromkeys(value for order in location_of for value in order)
    check_limit(len(values), MAX_CATEGORIES, "ordered categories", "Pass their codes as numbers.")
    steps = {step: location for order, location in location_of.items() for step in pairwise(order)}
    sorter: TopologicalSorter[Category] = TopologicalSorter(dict.fromkeys(values, ()))
    for low, high in steps:
        sorter.add(high, low)
    try:
        sorter.prepare()
    except CycleError as error:
        claims = (
            f"{steps[low, high] or 'X'} has {low!r} < {high!r}"
            for low, high in pairwise(error.args[1])
        )
        raise ValueError(f"The orders disagree: {', and '.join(claims)}. {_REMEDY}") from None
    merged: list[Category] = []
    while lowest := sorter.get_ready():
        if len(lowest) > 1:
            one, other = sorted(lowest)[:2]
            raise ValueError(f"No dtype says whether {one!r} or {other!r} comes first. {_REMEDY}")
        merged += lowest
        sorter.done(*lowest)
    return tuple(merged)
