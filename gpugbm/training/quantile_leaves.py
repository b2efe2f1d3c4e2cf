"""Sets each leaf of a grown tree to an exact quantile of its rows' residuals, over all ranks."""

from dataclasses import replace

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.exact_sums import integer_weights
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.quantiles import weighted_quantiles
from gpugbm.data.schema import Schema
from gpugbm.model.tree import LEAF, Tree
from gpugbm.params import Params
from gpugbm.training.constraints import monotone_directions
from gpugbm_kernels.device import Array, Device


class QuantileLeaves:
    """For losses whose gradients say which way a prediction should move, but not how far."""

    def __init__(
        self,
        level: float,
        params: Params,
        schema: Schema,
        info: MetaInfo,
        rows: Array | None,
        device: Device,
        collective: Collective,
    ) -> None:
        """`info` covers all rows. Only `rows` train, unless that is None."""
        self._level, self._target = level, info.target
        self._rows = slice(None) if rows is None else rows
        self._device, self._collective = device, collective
        weight = None if info.weight is None else info.weight[self._rows]
        self._weights = integer_weights(weight, collective)
        self._directions = monotone_directions(params.monotone_constraints, schema)
        self._max_step = params.max_delta_step or np.inf

    def refit(self, tree: Tree, leaves: Array, output: int, scores: Array, rate: float) -> Tree:
        """Return the tree with its new values, and add those to `scores[output]`.

        `leaves` is each row's node, as int32 [row]. All ranks must call this together.
        """
        residuals = (self._target[output] - scores[output])[self._rows]
        groups, n_nodes = leaves[self._rows], len(tree.value)
        values = weighted_quantiles(
            residuals, groups, n_nodes, self._weights, self._level, self._device, self._collective
        )
        splits = np.flatnonzero(tree.feature != LEAF).tolist()
        # No row ends at a split, so its value is the mean of its children's, weighted by cover.
        for node in reversed(splits):
            left, right = tree.left[node], tree.left[node] + 1
            total = values[left] * tree.cover[left] + values[right] * tree.cover[right]
            values[node] = total / tree.cover[node]
        scaled = self._constrain(tree, splits, values) * rate
        scores[output] += self._device.asarray(scaled)[leaves]
        return replace(tree, value=scaled)

    def _constrain(self, tree: Tree, splits: list[int], values: np.ndarray) -> np.ndarray:
        """Clip the values to `max_delta_step`, and to what the monotone constraints allow.

        A monotone split divides its node's range midway between its children's values, and all
        nodes below a child then stay on that child's side.
        """
        ranges = np.tile([-self._max_step, self._max_step], (len(values), 1))
        for node in splits if self._directions.any() else ():
            left, direction = tree.left[node], self._directions[tree.feature[node]]
            ranges[left : left + 2] = ranges[node]
            if direction:
                low, high = (left, left + 1)[::direction]
                ranges[low, 1] = ranges[high, 0] = np.clip(
                    values[[low, high]], *ranges[node]
                ).mean()
        return np.clip(values, *ranges.T)
