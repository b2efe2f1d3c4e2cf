"""Users' own metrics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpugbm.backend import user_code
from gpugbm.checks import check_flag
from gpugbm.metrics.base import EvalData, Evaluator
from gpugbm_kernels.device import Array, to_host


@dataclass(frozen=True)
class Metric:
    """A function to measure on the eval sets, as an estimator's `eval_metric`.

    It is called once per round and eval set, on one worker, with the whole set as NumPy arrays.

    Parameters
    ----------
    function : callable
        ``function(y_true, y_pred, sample_weight=None) -> float``, as in scikit-learn. `y_pred` is
        on the target's scale: for a classifier, the probability of the second class, or a column
        for each class if there are over two. `sample_weight` is passed only if the set has weights.
    greater_is_better : bool, default=False
        Which way early stopping wants the value to go.
    name : str, optional
        Its key in `evals_result_`. The default is the function's name.

    Examples
    --------
    >>> from sklearn.metrics import r2_score
    >>> from gpugbm import GBMRegressor, Metric
    >>> model = GBMRegressor(eval_metric=Metric(r2_score, greater_is_better=True))
    """

    function: Callable[..., float]
    greater_is_better: bool = False
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"a Metric wraps a function, not {self.function!r}")
        check_flag("greater_is_better", self.greater_is_better)


def name_of(metric: Metric) -> str:
    function = getattr(metric.function, "func", metric.function)  # a partial has no name
    return str(metric.name or getattr(function, "__name__", type(function).__name__))


def call_on_one_rank(metric: Metric, data: EvalData) -> Evaluator:
    """The others take rank 0's word, so they agree even if the function is not reproducible."""
    target, weight = data.gather_truth()
    y_true = _as_users_hold(target)
    if data.info.classes is not None:
        y_true = data.info.classes[y_true.astype(np.intp)]

    def call(y_pred: np.ndarray) -> float:
        options: dict[str, Any] = {}
        if weight is not None:
            options["sample_weight"] = to_host(weight).copy()
        with user_code(data.device):
            value = metric.function(y_true.copy(), y_pred, **options)
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
            raise TypeError(f"the metric {name_of(metric)} must return one number, not {value!r}")
        return float(value)

    def evaluate(predicted: Array) -> float:
        whole = data.gather(predicted)
        value = call(_as_users_hold(whole)) if data.collective.rank == 0 else 0.0
        return data.collective.allgather(value)[0]

    return evaluate


def _as_users_hold(columns: Array) -> np.ndarray:
    """A copy, so that a function that writes to its arguments cannot harm the fit."""
    host = to_host(columns)
    return (host[0] if len(host) == 1 else host.T).copy()
