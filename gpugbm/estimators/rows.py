"""What the prediction methods do to a block of rows.

These are plain functions of a booster, so that Dask can ship them without the estimator.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpugbm.booster import Booster
from gpugbm_kernels.device import Array, Device, is_on_gpu, to_host

Predict = Callable[..., Array]  # (X, *, base_margin, device, n_jobs); picklable


class Output(NamedTuple):
    """What a prediction method gives for one row."""

    shape: tuple[int, ...]
    dtype: Any = np.float64
    names: Iterable[str] = ()  # along the last axis; lazy, as only a Dask frame needs them
    labels: np.ndarray | None = None  # the values that it takes, if they are classes


def output_names(booster: Booster) -> Iterator[str]:
    if booster.classes is not None:
        return map(str, booster.classes)
    return (f"output_{output}" for output in range(booster.n_outputs))


def contribution_names(booster: Booster) -> Iterator[str]:
    names = booster.feature_names or [f"x{column}" for column in range(booster._schema.n_features)]
    yield from names
    bias = "bias"
    while bias in names:
        bias += "_"
    yield bias


def predict_proba(booster: Booster, X: Any, **options: Any) -> Array:
    probability = booster.predict(X, **options)
    if booster.n_outputs > 1:
        return probability
    return np.stack([1 - probability, probability], axis=1)


def predict_code(booster: Booster, X: Any, **options: Any) -> Array:
    """The position of each row's most likely class. Only a block's scores exist at a time."""
    return booster._map_scores(_likeliest, (), np.intp, X, **options)


def _likeliest(scores: Array, device: Device) -> Array:
    return scores.argmax(axis=0) if len(scores) > 1 else scores[0] > 0


def predict_label(booster: Booster, X: Any, *, as_codes: bool = False, **options: Any) -> Array:
    """`as_codes` leaves the labels to a caller whose container holds more types than an array."""
    codes = predict_code(booster, X, **options)
    if as_codes:
        return codes
    classes = booster.classes
    assert classes is not None
    if is_on_gpu(codes) and classes.dtype.kind in "biuf":  # a GPU holds no other labels
        import cupy

        return cupy.asarray(classes)[codes]
    return classes[to_host(codes)]


def find_leaves(booster: Booster, X: Any, *, base_margin: None, **options: Any) -> Array:
    return booster.apply(X, **options)
