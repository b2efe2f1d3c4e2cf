"""One round of boosting: gradients, then a tree for each output."""

import hashlib

from gpugbm.collective import Collective
from gpugbm.data.binning import Binning
from gpugbm.data.shard import Shard
from gpugbm.model.tree import Tree
from gpugbm.objectives import Objective
from gpugbm.params import Params
from gpugbm.training.count_weights import find_repeats
from gpugbm.training.grower import Grower
from gpugbm.training.refit import QuantileLeaves
from gpugbm.training.workspace import Workspace
from gpugbm_kernels.device import Array, Device
from gpugbm_kernels.layout import BinnedMatrix

# Sums of such steps stay finite. The devices would treat a score of NaN differently.
_MOST_STEP = 1e300


class Rounds:
    """Grows a round's trees, one for each output, and keeps the scores up to date."""

    def __init__(
        self,
        params: Params,
        objective: Objective,
        shard: Shard,
        binning: Binning,
        bins: BinnedMatrix,
        scores: Array,
        device: Device,
        collective: Collective,
    ) -> None:
        self._params, self._device = params, device
        self._differentiate = objective.bind(shard, device, collective)
        self._row_numbers = shard.row_numbers(device.xp) if params.subsample < 1 else None
        level, self._leaves = objective.leaf_quantile, None
        if level is not None:
            self._leaves = QuantileLeaves(level, params, shard, device, collective)
        repeats = find_repeats(params, shard, binning, bins, device, collective)
        refit = level is not None
        workspace = Workspace(params, shard, binning, scores, repeats, refit, device, collective)
        self._rows = workspace.rows
        self._grower = Grower(binning, bins, workspace, device, collective)

    def close(self) -> None:
        self._grower.close()

    def grow(self, index: int, learning_rate: float) -> tuple[Tree, ...]:
        rows, params = self._rows, self._params
        self._differentiate(rows.scores, rows.gradients)
        if self._row_numbers is not None:
            seed = self._seed(index, "rows")
            self._device.sample_rows(rows.gradients, self._row_numbers, seed, params.subsample)
        return tuple(
            self._grow_tree(output, self._seed(index, output), learning_rate)
            for output in range(len(rows.scores))
        )

    def _seed(self, index: int, purpose: int | str) -> int:
        name = f"{self._params.random_state} {index} {purpose}"
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])

    def _grow_tree(self, output: int, seed: int, learning_rate: float) -> Tree:
        tree = self._grower.grow(output, seed, learning_rate)
        if self._leaves is not None:
            leaves = self._grower.find_leaves()
            tree = self._leaves.refit(tree, leaves, output, self._rows.scores, learning_rate)
        if not abs(tree.value).max() < _MOST_STEP:
            raise ValueError(
                f"A tree adds more than {_MOST_STEP} to a score. "
                "Lower learning_rate, or scale the target down."
            )
        return tree
