"""A classifier's classes, which all ranks agree on, and their codes and weights.

A label is a value of y. The classes are the distinct labels in ascending order, and a class's code
is its position among them. A multilabel y has a column for each label instead, and every column has
the two classes 0 and 1.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.arrays import module_of, on_one_device
from gpugbm.data.columns.base import Factorized, as_scalars
from gpugbm.data.error_messages import listed
from gpugbm.data.exact_sums import fixed_point
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.per_row import check_class_count
from gpugbm.notices import Notice
from gpugbm_kernels.device import Array, to_host

# Pairs of (classes, rows). A y with more classes than that, and fewer rows per class on average, is
# probably a regression target.
_TOO_FEW_ROWS = (20, 2), (200, 10), (2000, 50)


def agree_classes(labels_by_location: Sequence[tuple[str, np.ndarray]]) -> np.ndarray:
    """The classes, from each partition's location and labels. Text has the dtype object."""
    location_of = {labels.dtype == object: location for location, labels in labels_by_location}
    if len(location_of) > 1:
        raise TypeError(
            f"y holds text in {location_of[True]}, but numbers in {location_of[False]}."
        )
    classes = np.unique(np.concatenate([labels for _, labels in labels_by_location]))
    check_class_count(len(classes))
    if len(classes) < 2:
        raise ValueError(
            f"y holds only one class, {classes.item()!r}, in rows of nonzero weight. A classifier "
            "needs two or more."
        )
    return classes


def check_classes(classes: np.ndarray, n_rows: int, are_stringified: bool) -> Iterator[Notice]:
    """Yield warnings about classes that are valid, but probably not what the user meant."""
    n_classes = len(classes)
    if any(n_classes > many and n_rows < rows * n_classes for many, rows in _TOO_FEW_ROWS):
        yield Notice(
            f"y has {n_classes:,} distinct labels in {n_rows:,} rows, and each round grows a tree "
            "for each of these classes. If y is an amount, such as a price, use a regressor."
        )
    if are_stringified:
        yield Notice(
            f"y holds intervals, bytes or UUIDs, which the model stores and predicts as text, such "
            f"as {classes[0]!r}, so predict(X) == y is false in every row. Train on text, such as "
            "y.astype(str), or on codes, such as pd.cut(..., labels=False)."
        )


def as_classes(classes: Sequence[object]) -> np.ndarray:
    """An earlier model's classes, as the array that `agree_classes` would return."""
    return np.array(classes, object if isinstance(classes[0], str) else None)


def codes_by_label(classes: np.ndarray) -> dict[Any, int]:
    return {label: code for code, label in enumerate(as_scalars(classes))}


def class_codes(labels: Factorized, used: np.ndarray, classes: np.ndarray) -> Array:
    """Each row's class code, as float64 [row]. Raises if a label in `used` is not a class."""
    code_of = codes_by_label(classes)
    if unknown := [label for label in as_scalars(used) if label not in code_of]:
        raise ValueError(
            f"y holds {listed(unknown)}, but the model's classes are {listed(as_scalars(classes))}."
        )
    return labels.look_up(code_of, np.nan)


def check_class_weight(class_weight: Mapping[Any, float], classes: np.ndarray) -> None:
    """Raise if a key looks misspelt: it is no class, and some class has no key.

    A spare key alone is harmless, since a fold of a cross-validation may lack a class.
    """
    labels = set(as_scalars(classes))
    spare = [label for label, weight in class_weight.items() if weight and label not in labels]
    if spare and not labels <= class_weight.keys():
        raise ValueError(
            f"class_weight names {listed(spare)}, but the classes are "
            f"{listed(as_scalars(classes))}."
        )


def refuse_multilabel_class_weight(class_weight: Any, n_columns: int) -> None:
    if class_weight is not None and n_columns > 1:
        raise ValueError(
            f"class_weight cannot be used with {n_columns} labels for each row, as a row has one "
            "weight for all of them. Pass sample_weight, or weight each label in a model of its "
            "own: sklearn.multioutput.MultiOutputClassifier(GBMClassifier(class_weight=...))."
        )


def warn_of_one_hot_labels(info: MetaInfo, collective: Collective) -> Iterator[Notice]:
    """Warn of labels that are probably one-hot classes. All ranks must exhaust this together."""
    if info.is_multilabel and all(collective.allgather(bool((info.target.sum(axis=0) == 1).all()))):
        yield Notice(
            f"y's {len(info.target)} columns are fitted as independent labels, so a prediction may "
            "have none of them, or several. But each row has exactly one. If they are classes, "
            "pass one column, such as y.argmax(axis=1)."
        )


def refuse_zero_class_weight(class_weight: Any) -> None:
    """For a fit that applies class weights only after binning, when no row can be left out."""
    if isinstance(class_weight, Mapping) and not all(class_weight.values()):
        labels = [label for label, weight in class_weight.items() if not weight]
        raise ValueError(
            f"class_weight is zero for {listed(labels)}, but a Dataset, cross-validation and "
            "validation_fraction bin the rows before they apply it. Give those rows a "
            "sample_weight of zero instead."
        )


def with_class_weight(info: MetaInfo, class_weight: Any, collective: Collective) -> MetaInfo:
    """The rows, with their weights times a `class_weight` that has no zeros, or is None.

    "balanced" goes by the rows of all ranks, so they must call this together.
    """
    if class_weight is None or info.classes is None:
        return info
    codes = info.target[0]
    if not isinstance(class_weight, Mapping):
        weight = balanced_weights(info.weight, codes, len(info.classes), collective)
        return replace(info, weight=weight)
    factors = np.array([class_weight.get(label, 1.0) for label in as_scalars(info.classes)])
    weight = module_of(codes).asarray(factors)[codes.astype(np.intp)]
    if info.weight is not None:
        weight = np.multiply(*on_one_device([info.weight, weight]))
        if ((weight == 0) | (weight == np.inf)).any():
            raise ValueError("class_weight times sample_weight overflows, or underflows to zero.")
    return replace(info, weight=weight)


def balanced_weights(
    weight: Array | None, codes: Array, n_classes: int, collective: Collective
) -> Array:
    """Row weights under which every class weighs the same, and all rows as much as before.

    The classes' totals are summed as integers, so that no partitioning changes them. They round
    otherwise than `MetaInfo.class_totals`, and stored fingerprints depend on both. All ranks must
    call this together.
    """
    if weight is None:
        row_weights = np.ones(len(codes), np.int64)
    else:
        weight, codes = on_one_device([weight, codes])
        row_weights = to_host(fixed_point(weight, collective)[0])
    xp, codes = module_of(codes), codes.astype(np.int64)
    totals = np.zeros(n_classes, np.int64)
    np.add.at(totals, to_host(codes), row_weights)
    by_class = collective.allreduce(totals).tolist()
    n_occurring = n_classes - by_class.count(0)  # a continued model may have classes with no rows
    total = sum(by_class)
    class_factors = [total / (n_occurring * max(class_total, 1)) for class_total in by_class]
    factors = xp.asarray(class_factors)[codes]
    return factors if weight is None else factors * weight
