"""What the estimators' prediction methods do to rows in memory, and what they return for each.

These are plain functions of a model, so that Dask can send them to workers without the estimator.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpugbm.data.arrays import module_of
from gpugbm.model import prediction
from gpugbm.model.model import Model
from gpugbm_kernels.device import Array, to_host

# A picklable function of (X, *, base_margin, device, n_jobs), with the model already bound.
Predict = Callable[..., Array]


class RowResult(NamedTuple):
    """What a prediction method returns for one row. Dask must know this before it computes any."""

    shape: tuple[int, ...]
    dtype: Any = np.float64
    # The names along the last axis. They are generated lazily, as only a Dask frame needs them.
    names: Iterable[str] = ()
    labels: np.ndarray | None = None  # the classes, if the result is a class label
    takes_margin: bool = True  # False if a base margin has no bearing on it


def output_names(model: Model) -> Iterator[str]:
    """A name for each output: a classifier's labels, or else "output_0", "output_1", ..."""
    if model.classes is not None:
        return map(str, model.classes)
    return (f"output_{output}" for output in range(model.n_outputs))


def contribution_names(model: Model) -> Iterator[str]:
    """The features' names, then one for the bias: "bias", with "_" added until it is unique."""
    names = model.schema.names or [f"x{column}" for column in range(model.schema.n_features)]
    yield from names
    bias = "bias"
    while bias in names:
        bias += "_"
    yield bias


def predict_proba(model: Model, X: Any, **options: Any) -> Array:
    return as_probabilities(prediction.predict(model, X, **options))


def as_probabilities(predicted: Array) -> Array:
    """Predictions as [row, class] or [row, label]. Two classes have one output, but two columns."""
    if predicted.ndim > 1:
        return predicted
    if len(predicted) == 1 and type(predicted) is np.ndarray:
        second = predicted.item()  # Stacking would take as long as predicting the row did.
        return np.array([[1 - second, second]])
    return np.stack([1 - predicted, predicted], axis=1)


def predict_label(model: Model, X: Any, *, as_codes: bool = False, **options: Any) -> Array:
    """Each row's most likely label or, with `as_codes`, that label's position in the classes.

    Codes serve a caller that builds a series, which can hold text on a GPU where an array cannot.
    """
    codes = prediction.predict_class_codes(model, X, **options)
    if as_codes or model.is_multilabel:
        return codes
    assert model.classes is not None
    if type(codes) is np.ndarray:
        return model.classes[codes]
    if model.classes.dtype.kind in "biuf":  # A GPU can hold these.
        return module_of(codes).asarray(model.classes)[codes]
    return model.classes[to_host(codes)]


def find_leaves(model: Model, X: Any, *, base_margin: None, **options: Any) -> Array:
    """Find the leaves as a `Predict` function, which must take a margin even if it needs none."""
    return prediction.find_leaves(model, X, **options)
