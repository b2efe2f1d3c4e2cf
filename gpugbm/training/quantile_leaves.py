"""Leaf values that are exact quantiles of their rows' residuals, over all ranks."""

from dataclasses import replace

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.exact_sums import integer_weights
from gpugbm.data.quantiles import weighted_quantiles
from gpugbm.model.tree import LEAF, Tree
from gpugbm.params import Params
from gpugbm.training.constraints import monotone_directions
from gpugbm.training.dataset import BinnedDataset
from gpugbm_kernels.device import Array, Device


class QuantileLeaves:
    """For losses whose gradients have only a sign, and so say nothing of how far to step."""

    def __init__(
        self,
        level: float,
        params: Params,
        dataset: BinnedDataset,
        device: Device,
        collective: Collective,
    ) -> None:
        self._level, self._target = level, dataset.info.target
        self._device, self._collective = device, collective
        self._weights = integer_weights(dataset.info.weight, collective)
        self._directions = monotone_directions(params.monotone_constraints, dataset.schema)
        self._max_step = params.max_delta_step or np.inf

    def refit(self, tree: Tree, leaves: Array, output: int, scores: Array, rate: float) -> Tree:
        """The tree with its new values, which this adds to the scores. `leaves` has each row's."""
        residuals, n_nodes = self._target[output] - scores[output], len(tree.value)
        steps = weighted_quantiles(
            residuals, leaves, n_nodes, self._weights, self._level, self._device, self._collective
        )
        splits = np.flatnonzero(tree.feature != LEAF).tolist()
        for node in reversed(splits):
            left, right = tree.left[node], tree.left[node] + 1
            moment = steps[left] * tree.cover[left] + steps[right] * tree.cover[right]
            steps[node] = moment / tree.cover[node]
        values = self._constrain(tree, splits, steps) * rate
        scores[output] += self._device.asarray(values)[leaves]
        return replace(tree, value=values)

    def _constrain(self, tree: Tree, splits: list[int], steps: np.ndarray) -> np.ndarray:
        """Below a monotone split, each side keeps to its half of the parent's range."""
        ranges = np.tile([-self._max_step, self._max_step], (len(steps), 1))
        for node in splits if self._directions.any() else ():
            left, direction = tree.left[node], self._directions[tree.feature[node]]
            ranges[left : left + 2] = ranges[node]
            if direction:
                low, high = (left, left + 1)[::direction]
                ranges[low, 1] = ranges[high, 0] = np.clip(steps[[low, high]], *ranges[node]).mean()
        return np.clip(steps, *ranges.T)
