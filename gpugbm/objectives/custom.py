"""An objective from a user's function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpugbm.backend import user_code, wait_for_all_streams
from gpugbm.collective import Collective
from gpugbm.data.columns.arrays import as_array
from gpugbm.data.shard import Shard
from gpugbm.objectives.base import Differentiate, Objective, count_outputs, weight_or_empty
from gpugbm_kernels.device import Array, Device


@dataclass(frozen=True, kw_only=True)
class CustomObjective(Objective):
    """A user's function. Nothing is known of its best constant, so the scores start at zero."""

    function: Callable[[Array, Array], tuple[Array, Array]]

    @property
    def default_metric(self) -> str:
        return "rmse" if self.link == "identity" else "log_loss"

    def base_score(self, shard: Shard, device: Device, collective: Collective) -> np.ndarray:
        return np.zeros(count_outputs(shard))

    def bind(self, shard: Shard, device: Device, collective: Collective) -> Differentiate:
        weight = weight_or_empty(shard, device)

        def as_given(lines: Array) -> Array:
            """A copy, which the function may overwrite, with a row for each row."""
            return lines[0].copy() if len(lines) == 1 else device.xp.stack(list(lines), axis=1)

        def as_lines(values: Any, what: str, shape: tuple[int, ...]) -> Array:
            values = device.asarray(as_array(values))
            if values.shape != shape:
                raise ValueError(
                    f"The objective returned a {what} of shape {values.shape} for raw predictions "
                    f"of shape {shape}."
                )
            return device.xp.stack(list(values.reshape(shape[0], -1).T)).astype(
                np.float64, copy=False
            )

        def differentiate(scores: Array, gradients: Array) -> None:
            if not shard.n_rows:
                return
            target, raw = as_given(shard.target), as_given(scores)
            wait_for_all_streams(device)
            with user_code(device):
                result = self.function(target, raw)
            wait_for_all_streams(device)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError("The objective must return a pair: (gradient, hessian).")
            gradient = as_lines(result[0], "gradient", raw.shape)
            hessian = as_lines(result[1], "hessian", raw.shape)
            device.store_gradients(gradient, hessian, weight, gradients)
            # Once the result is dropped, the stream that allocated it may reuse its memory at once.
            wait_for_all_streams(device)

        return differentiate
