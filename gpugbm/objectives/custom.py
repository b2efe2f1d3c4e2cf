"""An objective whose gradients come from a user's function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpugbm.backend import user_code, wait_for_all_streams
from gpugbm.collective import Collective
from gpugbm.data.array_like import as_array
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.queries import Queries
from gpugbm.objectives.base import ComputeGradients, Objective
from gpugbm.user_functions import accepts, explaining_arguments, qid_parameter
from gpugbm_kernels.device import Array, Device

GradientFunction = Callable[..., tuple[Array, Array]]
# The prefix keeps it apart from a `base_score` that a callable object holds for its own use.
_ATTRIBUTE = "gpugbm_base_score"


@dataclass(frozen=True)
class WithBaseScore:
    """A function, with the value that its attribute `gpugbm_base_score` had when `fit` began.

    The attribute alone would not do. A function that can be imported is pickled by its name, so a
    worker would not see an attribute that was set later, and nor would a checkpoint's name. That
    name hashes this class's name and fields, so they must stay as they are.
    """

    function: GradientFunction
    base_score: float | tuple[float, ...]  # for all outputs, or for each

    def __call__(self, *arguments: Any, **keywords: Any) -> tuple[Array, Array]:
        return self.function(*arguments, **keywords)


def pin_base_score(objective: Any) -> Any:
    """Check and copy a function's base score. Any other objective is returned as it is."""
    holder = objective
    while isinstance(holder, partial) and not hasattr(holder, _ATTRIBUTE):
        holder = holder.func
    of_its_object = getattr(getattr(holder, "__self__", None), _ATTRIBUTE, None)  # for a method
    given = getattr(holder, _ATTRIBUTE, of_its_object)
    if given is None or not callable(objective) or isinstance(objective, type | WithBaseScore):
        return objective
    values = as_array(given)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not values.size:
        raise TypeError(
            f"The objective's {_ATTRIBUTE} must be a number, or a sequence with a number for "
            f"each output, not {given!r}."
        )
    numbers = tuple(map(float, values.ravel().tolist()))
    if not np.isfinite(numbers).all():
        raise ValueError(f"The objective's {_ATTRIBUTE} must be finite, not {given!r}.")
    return WithBaseScore(objective, numbers if values.ndim else numbers[0])


class CustomObjective(Objective):
    """It borrows the link and the metric of `default`, the task's usual objective.

    Nothing is known of its best constant, so its scores start at the function's base score, or
    else at zero. A margin replaces that, and no intercept is fitted on top.
    """

    name = "custom"
    fits_intercept = False
    has_own_metric = False
    is_pointwise = False

    def __init__(self, function: GradientFunction, default: Objective) -> None:
        self.task, self.link, self._default = default.task, default.link, default
        pinned = pin_base_score(function)
        if not isinstance(pinned, WithBaseScore):
            pinned = WithBaseScore(function, 0.0)
        self._function, self._base_score = pinned.function, pinned.base_score

        qid = qid_parameter(self._function) if self.task == "ranking" else None
        self._takes_qid = qid is not None and (qid.default is qid.empty or qid.default is None)
        if not accepts(self._function, *(["qid"] if self._takes_qid else [])):
            raise TypeError(
                "A function as objective must take (y_true, raw_prediction) and, in a ranker only, "
                f"may also take qid; {self._function!r} does not. It is given no weights, as "
                "gpugbm applies them to its results."
            )

    @property
    def default_metric(self) -> str:
        return self._default.default_metric

    def count_outputs(self, info: MetaInfo) -> int:
        """Only a regressor can have any number, since its outputs need no link and no order."""
        usual = self._default.count_outputs(info)
        wanted = len(self._base_score) if isinstance(self._base_score, tuple) else usual
        if wanted != usual and self.task != "regression":
            raise ValueError(
                f"The objective's {_ATTRIBUTE} has {wanted} value(s), but this {self.task} has "
                f"{usual} output(s). Only in a regressor can an objective choose their number."
            )
        return wanted

    def gradient_factors(self, info: MetaInfo, collective: Collective) -> dict[str, float]:
        return {}

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return np.full(self.count_outputs(info), self._base_score)

    def intercepts(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return np.zeros(self.count_outputs(info))

    def gradient_function(
        self, info: MetaInfo, device: Device, collective: Collective
    ) -> ComputeGradients:
        if self._takes_qid:
            return self._gradient_function_of_queries(info, device, collective)
        weight = info.weight_or_empty(device)

        def compute(scores: Array, gradients: Array) -> None:
            if info.n_rows:
                device.store_gradients(*self._call(info.target, scores, device), weight, gradients)

        return compute

    def _gradient_function_of_queries(
        self, info: MetaInfo, device: Device, collective: Collective
    ) -> ComputeGradients:
        """Each rank calls the function on whole queries, and keeps the results of its own rows."""
        weight = info.weight_or_empty(device)
        queries = Queries(info.qid, info.row_numbers(), device, collective)
        target = queries.gather(info.target[0])[None]
        own = queries.own_positions(device.xp.arange(target.size))

        def compute(scores: Array, gradients: Array) -> None:
            gathered = queries.gather(scores[0])[None]  # A rank without rows must take part too.
            if info.n_rows:
                pair = self._call(target, gathered, device, qid=queries.ids[queries.query])
                gradient, hessian = (values.take(own, axis=1) for values in pair)
                device.store_gradients(gradient, hessian, weight, gradients)

        return compute

    def _call(
        self, target: Array, scores: Array, device: Device, **keywords: Array
    ) -> tuple[Array, Array]:
        """The function's gradients and hessians. They, like the arguments, are [output, row]."""
        y_true, raw = _by_row(target, device), _by_row(scores, device)
        wait_for_all_streams(device)
        with user_code(device), explaining_arguments():
            result = self._function(y_true, raw, **keywords)
        wait_for_all_streams(device)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("The objective must return a pair: (gradient, hessian).")
        gradient = _by_output(result[0], "gradient", raw.shape, device)
        hessian = _by_output(result[1], "hessian", raw.shape, device)
        # Once the result is dropped, the stream that allocated it may reuse its memory at once.
        wait_for_all_streams(device)
        return gradient, hessian


def _by_row(values: Array, device: Device) -> Array:
    """[output, row] as users expect it, [row] or [row, output], in a copy that they may change."""
    return values[0].copy() if len(values) == 1 else device.xp.stack(list(values), axis=1)


def _by_output(returned: Any, what: str, shape: tuple[int, ...], device: Device) -> Array:
    """A copy of what the function returned, which must have `shape`, as float64 [output, row]."""
    values = device.asarray(as_array(returned))
    if values.shape != shape:
        raise ValueError(
            f"The objective returned a {what} of shape {values.shape} for raw predictions "
            f"of shape {shape}."
            + (
                f" For several outputs, give the function a {_ATTRIBUTE} with a value for each."
                if len(shape) == 1 and values.ndim == 2 and values.shape[1] > 1
                else ""
            )
        )
    return device.xp.stack(list(values.reshape(shape[0], -1).T)).astype(np.float64, copy=False)
