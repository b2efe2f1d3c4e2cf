"""A classifier's labels: the classes that all ranks agree on, their codes and their weights."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import module_of, on_one_device
from gpugbm.data.columns.base import Factors, as_scalars
from gpugbm.data.error_messages import listed
from gpugbm.data.exact_sums import fixed_point
from gpugbm.data.per_row import check_class_count
from gpugbm.notices import Notice
from gpugbm_kernels.device import Array, to_host

# Over so many classes, with fewer than so many rows each, look like amounts.
_TOO_FEW_ROWS = (20, 2), (200, 10), (2000, 50)


def agree_classes(labels_by_place: Sequence[tuple[str, np.ndarray]]) -> np.ndarray:
    """Sorted. Text is an array of Python strings, whatever held it."""
    place_of = {labels.dtype == object: location for location, labels in labels_by_place}
    if len(place_of) > 1:
        raise TypeError(f"y holds text in {place_of[True]}, but numbers in {place_of[False]}.")
    classes = np.unique(np.concatenate([labels for _, labels in labels_by_place]))
    check_class_count(len(classes))
    if len(classes) < 2:
        raise ValueError(
            f"y holds only one class, {classes.item()!r}, in rows of nonzero weight. A classifier "
            "needs two or more."
        )
    return classes


def check_classes(classes: np.ndarray, n_rows: int, are_respelled: bool) -> Iterator[Notice]:
    n_classes = len(classes)
    if any(n_classes > many and n_rows < rows * n_classes for many, rows in _TOO_FEW_ROWS):
        yield Notice(
            f"y has {n_classes:,} distinct labels in {n_rows:,} rows, and each round grows a tree "
            "for each of these classes. If y is an amount, such as a price, use a regressor."
        )
    if are_respelled:
        yield Notice(
            f"y holds intervals, bytes or UUIDs, which the model stores and predicts as text, such "
            f"as {classes[0]!r}, so predict(X) == y is false in every row. Train on text, such as "
            "y.astype(str), or on codes, such as pd.cut(..., labels=False)."
        )


def as_classes(classes: Sequence[object]) -> np.ndarray:
    return np.array(classes, object if isinstance(classes[0], str) else None)


def codes_by_label(classes: np.ndarray) -> dict[Any, int]:
    return {label: code for code, label in enumerate(as_scalars(classes))}


def class_codes(labels: Factors, used: np.ndarray, classes: np.ndarray) -> Array:
    code_of = codes_by_label(classes)
    if unknown := [label for label in as_scalars(used) if label not in code_of]:
        raise ValueError(
            f"y holds {listed(unknown)}, but the model's classes are {listed(as_scalars(classes))}."
        )
    return labels.look_up(code_of, np.nan)


def check_class_weight(class_weight: Mapping[Any, float], classes: np.ndarray) -> None:
    """A spare key is harmless, as a fold may lack a class, unless it looks like a misspelt one."""
    labels = set(as_scalars(classes))
    spare = [label for label, weight in class_weight.items() if weight and label not in labels]
    if spare and not labels <= class_weight.keys():
        raise ValueError(
            f"class_weight names {listed(spare)}, but the classes are "
            f"{listed(as_scalars(classes))}."
        )


def balanced(weight: Array | None, codes: Array, n_classes: int, collective: Collective) -> Array:
    """Weights under which every class weighs the same, and all rows as much as before."""
    if weight is None:
        amounts = np.ones(len(codes), np.int64)
    else:
        weight, codes = on_one_device([weight, codes])
        amounts = to_host(fixed_point(weight, collective)[0])
    xp, codes = module_of(codes), codes.astype(np.int64)
    totals = np.zeros(n_classes, np.int64)
    np.add.at(totals, to_host(codes), amounts)
    by_class = collective.allreduce(totals).tolist()
    share = n_classes - by_class.count(0)  # a continued model may have classes with no rows
    total = sum(by_class)
    factors = xp.asarray([total / (share * max(amount, 1)) for amount in by_class])[codes]
    return factors if weight is None else factors * weight
