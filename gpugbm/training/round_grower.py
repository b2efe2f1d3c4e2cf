"""One round of boosting: gradients, then a tree for each output."""

import hashlib
from dataclasses import replace

from gpugbm.collective import Collective
from gpugbm.model.tree import Tree
from gpugbm.objectives import Objective
from gpugbm.params import Params
from gpugbm.training.count_weights import find_repeats
from gpugbm.training.dataset import BinnedDataset
from gpugbm.training.quantile_leaves import QuantileLeaves
from gpugbm.training.tree_grower import TreeGrower
from gpugbm.training.workspace import Workspace
from gpugbm_kernels.device import Array, Device

# Sums of leaf values below this stay finite. That matters because infinite scores lead to NaN,
# which the two devices would treat differently.
_MOST_LEAF_VALUE = 1e300


class RoundGrower:
    """Grows rounds, and adds each one to `scores`: the rows' raw scores, float64 [output, row]."""

    def __init__(
        self,
        params: Params,
        objective: Objective,
        dataset: BinnedDataset,
        scores: Array,
        device: Device,
        collective: Collective,
    ) -> None:
        self._params, self._objective, self._dataset = params, objective, dataset
        self._device, self._collective = device, collective
        self._compute_gradients = objective.gradient_function(dataset.info, device, collective)
        self._row_numbers = dataset.info.row_numbers(device.xp) if params.subsample < 1 else None
        self._quantile_leaves = None
        if (level := objective.leaf_quantile) is not None:
            self._quantile_leaves = QuantileLeaves(level, params, dataset, device, collective)
        repeats = find_repeats(params, dataset, device, collective)
        refit = self._quantile_leaves is not None
        workspace = Workspace(params, dataset, scores, repeats, refit, device, collective)
        self._rows = workspace.rows
        self._tree_grower = TreeGrower(dataset.layout, dataset.bins, workspace, device, collective)

    def close(self) -> None:
        self._tree_grower.close()

    def grow(self, index: int, learning_rate: float) -> tuple[Tree, ...]:
        """The trees of the fit's round `index`. Over a margin, round 0 also fits the intercepts."""
        if index == 0 and self._dataset.info.base_margin is not None:
            return self._grow_with_intercepts(learning_rate)
        return self.grow_trees(index, learning_rate)

    def grow_trees(self, index: int, learning_rate: float) -> tuple[Tree, ...]:
        """As `grow`, but never with intercepts."""
        rows = self._rows
        self._compute_gradients(rows.scores, rows.gradients)
        if self._row_numbers is not None:
            seed, share = self._seed(index, "rows"), self._params.subsample
            self._device.sample_rows(rows.gradients, self._row_numbers, seed, share)
        return tuple(
            self._grow_tree(output, self._seed(index, output), learning_rate)
            for output in range(len(rows.scores))
        )

    def _grow_with_intercepts(self, learning_rate: float) -> tuple[Tree, ...]:
        """Add the best constants to the margins, grow a round from there, and put both in leaves.

        Trees alone would take many rounds to reach such a constant, as their steps are shrunk and
        bounded: with one event in 10,000 units of exposure, it lies nine units from zero. It cannot
        be the model's base score, because a margin replaces that.
        """
        info, device, scores = self._dataset.info, self._device, self._rows.scores
        intercepts = self._objective.intercepts(info, device, self._collective)
        scores += device.asarray(intercepts[:, None])
        trees = tuple(
            replace(tree, value=tree.value + intercept)
            for tree, intercept in zip(self.grow_trees(0, learning_rate), intercepts, strict=True)
        )
        # A prediction or a resumed fit adds margin + (intercept + leaf), which rounds differently
        # from the (margin + intercept) + leaf above. So the scores are computed again in its way.
        scores[...] = device.asarray(info.base_margin)
        self._dataset.add_scores(trees, scores, device)
        return trees

    def _grow_tree(self, output: int, seed: int, learning_rate: float) -> Tree:
        tree = self._tree_grower.grow(output, seed, learning_rate)
        if self._quantile_leaves is not None:
            leaves, scores = self._tree_grower.find_leaves(), self._rows.scores
            tree = self._quantile_leaves.refit(tree, leaves, output, scores, learning_rate)
        if not abs(tree.value).max() < _MOST_LEAF_VALUE:
            raise ValueError(
                f"A tree adds more than {_MOST_LEAF_VALUE} to a score. "
                "Lower learning_rate, or scale the target down."
            )
        return tree

    def _seed(self, index: int, purpose: int | str) -> int:
        """A seed that depends on no earlier draw, so that a resumed fit gets the same one."""
        name = f"{self._params.random_state} {index} {purpose}"
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
