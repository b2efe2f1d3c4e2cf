"""Users' own metrics."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpugbm.backend import user_code
from gpugbm.checks import check_flag
from gpugbm.metrics.base import EvalData, Evaluator
from gpugbm.params import Task
from gpugbm.user_functions import accepts, explaining_arguments, qid_parameter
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
        In a ranker, a parameter named `qid` that has no default is given each row's query.
    greater_is_better : bool, default=False
        Whether early stopping looks for the highest value, rather than the lowest.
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
    """The metric's key in `evals_result_`."""
    function = getattr(metric.function, "func", metric.function)  # a partial has no name
    return str(metric.name or getattr(function, "__name__", type(function).__name__))


def takes_qid(metric: Metric) -> bool:
    """Whether a ranker passes it the queries.

    A `qid` with a default is the function's own, since release 0.1.0 passed none to such a metric.
    """
    qid = qid_parameter(metric.function)
    return qid is not None and qid.default is qid.empty


def check_signature(metric: Metric, task: Task) -> None:
    keywords = ["qid"] if task == "ranking" and takes_qid(metric) else []
    if not any(accepts(metric.function, *keywords, *more) for more in ([], ["sample_weight"])):
        raise TypeError(
            f"The metric {name_of(metric)} must take (y_true, y_pred). It may also take "
            "sample_weight and, in a ranker only, qid, but may require nothing else."
        )


def make_custom_evaluator(metric: Metric, data: EvalData) -> Evaluator:
    """An evaluator that gathers the eval set, and calls the user's function on rank 0 alone.

    The other ranks take rank 0's value, so all agree even if the function is not reproducible.
    """
    target, weight = data.gather_truth()
    y_true, columns = _rows_first(target), {}
    if weight is not None:
        columns["sample_weight"] = to_host(weight)
    if data.info.qid is not None and takes_qid(metric):
        columns["qid"] = to_host(data.gather_qid())
    if data.info.classes is not None:
        y_true = data.info.classes[y_true.astype(np.intp)]

    def call(y_pred: np.ndarray) -> float:
        keywords = {name: values.copy() for name, values in columns.items()}
        with user_code(data.device), explaining_arguments():
            value = metric.function(y_true.copy(), y_pred, **keywords)
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
            raise TypeError(f"the metric {name_of(metric)} must return one number, not {value!r}")
        return float(value)

    def evaluate(predicted: Array) -> float:
        all_rows = data.gather(predicted)
        value = call(_rows_first(all_rows)) if data.collective.rank == 0 else 0.0
        return data.collective.allgather(value)[0]

    return evaluate


def _rows_first(values: Array) -> np.ndarray:
    """Turn [output, row] into a NumPy array of [row] or [row, output], as users expect it.

    It is a copy, so that a function that writes to its arguments cannot harm the fit.
    """
    host = to_host(values)
    return (host[0] if len(host) == 1 else host.T).copy()
