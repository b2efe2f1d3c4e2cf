"""An objective whose gradients come from a user's function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpugbm.backend import user_code, wait_for_all_streams
from gpugbm.collective import Collective
from gpugbm.data.array_like import as_array
from gpugbm.data.meta_info import MetaInfo
from gpugbm.objectives.base import ComputeGradients, Objective
from gpugbm_kernels.device import Array, Device


class CustomObjective(Objective):
    """It borrows the link and the metric of `default`, the task's usual objective.

    Nothing is known of its best constant, so its scores start at zero.
    """

    name = "custom"
    fits_intercept = False
    has_own_metric = False
    is_pointwise = False

    def __init__(
        self, function: Callable[[Array, Array], tuple[Array, Array]], default: Objective
    ) -> None:
        self._function, self._default = function, default
        self.task, self.link = default.task, default.link

    @property
    def default_metric(self) -> str:
        return self._default.default_metric

    def gradient_factors(self, info: MetaInfo, collective: Collective) -> dict[str, float]:
        return {}

    def base_score(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return np.zeros(info.n_outputs)

    def intercepts(self, info: MetaInfo, device: Device, collective: Collective) -> np.ndarray:
        return np.zeros(info.n_outputs)

    def gradient_function(
        self, info: MetaInfo, device: Device, collective: Collective
    ) -> ComputeGradients:
        weight = info.weight_or_empty(device)

        def compute(scores: Array, gradients: Array) -> None:
            if not info.n_rows:
                return
            target, raw = _by_row(info.target, device), _by_row(scores, device)
            wait_for_all_streams(device)
            with user_code(device):
                result = self._function(target, raw)
            wait_for_all_streams(device)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError("The objective must return a pair: (gradient, hessian).")
            gradient = _by_output(result[0], "gradient", raw.shape, device)
            hessian = _by_output(result[1], "hessian", raw.shape, device)
            device.store_gradients(gradient, hessian, weight, gradients)
            # Once the result is dropped, the stream that allocated it may reuse its memory at once.
            wait_for_all_streams(device)

        return compute


def _by_row(values: Array, device: Device) -> Array:
    """[output, row] as users expect it, [row] or [row, output], in a copy that they may change."""
    return values[0].copy() if len(values) == 1 else device.xp.stack(list(values), axis=1)


def _by_output(returned: Any, what: str, shape: tuple[int, ...], device: Device) -> Array:
    """What the function returned, which must have `shape`, as float64 [output, row]."""
    values = device.asarray(as_array(returned))
    if values.shape != shape:
        raise ValueError(
            f"The objective returned a {what} of shape {values.shape} for raw predictions "
            f"of shape {shape}."
        )
    return device.xp.stack(list(values.reshape(shape[0], -1).T)).astype(np.float64, copy=False)
