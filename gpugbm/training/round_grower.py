"""One round of boosting: gradients, then a tree for each output, for each fold in turn."""

import hashlib
from dataclasses import replace

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.meta_info import MetaInfo
from gpugbm.model.tree import Tree
from gpugbm.objectives import Objective
from gpugbm.objectives.base import ComputeGradients
from gpugbm.params import Params
from gpugbm.training.count_weights import find_repeats
from gpugbm.training.dataset import BinnedDataset
from gpugbm.training.quantile_leaves import QuantileLeaves
from gpugbm.training.tree_grower import TreeGrower
from gpugbm.training.workspace import Workspace, describe_rows
from gpugbm_kernels.device import Array, Device

# Sums of leaf values below this stay finite. That matters because infinite scores lead to NaN,
# which the two devices would treat differently.
_MOST_LEAF_VALUE = 1e300


class RoundGrower:
    """Grows rounds, and adds each to `scores`: the raw scores, float64 [fold * output, row]."""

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
        self._folds = folds = dataset.folds_or_all_rows(device)
        self._row_numbers = dataset.info.row_numbers(device.xp) if params.subsample < 1 else None
        # Each of these has an item for each fold.
        self._gradient_functions: list[ComputeGradients] = []
        self._quantile_leaves: list[QuantileLeaves] = []
        statistics = []
        for fold, info in enumerate(folds.infos):
            rows = folds.training_rows(fold, device)
            training = folds.training_info(fold, device, collective)
            self._gradient_functions.append(self._gradient_function(fold, training, rows))
            if (level := objective.leaf_quantile) is not None:
                self._quantile_leaves.append(
                    QuantileLeaves(level, params, dataset.schema, info, rows, device, collective)
                )
            repeats = find_repeats(params, dataset, training, rows, device, collective)
            statistics.append(describe_rows(training, repeats, collective))
            del rows, training  # These copies must be gone before the workspace is allocated.
        refit = bool(self._quantile_leaves)
        workspace = Workspace(
            params, dataset, scores, folds.is_training, statistics, refit, device, collective
        )
        self._rows = workspace.rows
        self._tree_grower = TreeGrower(dataset.layout, dataset.bins, workspace, device, collective)

    def _gradient_function(
        self, fold: int, training: MetaInfo, rows: Array | None
    ) -> ComputeGradients:
        """What computes a fold's gradients for all rows, with zeros outside its training `rows`."""
        objective, device, collective = self._objective, self._device, self._collective
        if rows is None:
            return objective.gradient_function(training, device, collective)
        info = self._folds.infos[fold] if objective.is_pointwise else training
        compute = objective.gradient_function(info, device, collective)
        is_training = self._folds.is_training[fold]

        # Both treat a row's pair as one integer. A product with zero then clears even a NaN.
        def compute_and_mask(scores: Array, gradients: Array) -> None:
            compute(scores, gradients)
            pairs = gradients.view(np.int64)[..., 0]
            pairs *= is_training

        def compute_selected(scores: Array, gradients: Array) -> None:
            selected = device.xp.empty((len(gradients), len(rows), 2), np.float32)
            compute(scores.take(rows, axis=1), selected)
            gradients.fill(0)
            gradients.view(np.int64)[:, rows] = selected.view(np.int64)

        return compute_and_mask if objective.is_pointwise else compute_selected

    def close(self) -> None:
        self._tree_grower.close()

    def grow(self, index: int, learning_rate: float) -> tuple[Tree, ...]:
        """The trees of the fit's round `index`. Over a margin, round 0 also fits the intercepts."""
        if index == 0 and self._dataset.info.base_margin is not None:
            return self._grow_with_intercepts(learning_rate)
        return self.grow_trees(index, learning_rate)

    def grow_trees(self, index: int, learning_rate: float) -> tuple[Tree, ...]:
        """As `grow`, but never with intercepts."""
        gradients, trees = self._rows.gradients, []
        for fold, compute_gradients in enumerate(self._gradient_functions):
            compute_gradients(self._scores_of(fold), gradients)
            if self._row_numbers is not None:
                seed, share = self._seed(fold, index, "rows"), self._params.subsample
                self._device.sample_rows(gradients, self._row_numbers, seed, share)
            for output in range(len(gradients)):
                trees.append(
                    self._grow_tree(fold, output, self._seed(fold, index, output), learning_rate)
                )
        return tuple(trees)

    def _grow_with_intercepts(self, learning_rate: float) -> tuple[Tree, ...]:
        """Add the best constants to the margins, grow a round from there, and put both in leaves.

        Trees alone would take many rounds to reach such a constant, as their steps are shrunk and
        bounded: with one event in 10,000 units of exposure, it lies nine units from zero. It cannot
        be the model's base score, because a margin replaces that.
        """
        device, collective, scores = self._device, self._collective, self._rows.scores
        infos = self._folds.training_infos(device, collective)
        intercepts = np.hstack(
            [self._objective.intercepts(one, device, collective) for one in infos]
        )
        scores += device.asarray(intercepts[:, None])
        trees = tuple(
            replace(tree, value=tree.value + intercept)
            for tree, intercept in zip(self.grow_trees(0, learning_rate), intercepts, strict=True)
        )
        # A prediction or a resumed fit adds margin + (intercept + leaf), which rounds differently
        # from the (margin + intercept) + leaf above. So the scores are computed again in its way.
        for fold in range(len(self._folds)):
            self._scores_of(fold)[...] = device.asarray(self._dataset.info.base_margin)
        self._dataset.add_scores(trees, scores, device)
        return trees

    def _scores_of(self, fold: int) -> Array:
        n_outputs = len(self._rows.gradients)
        return self._rows.scores[fold * n_outputs : (fold + 1) * n_outputs]

    def _grow_tree(self, fold: int, output: int, seed: int, learning_rate: float) -> Tree:
        tree = self._tree_grower.grow(fold, output, seed, learning_rate)
        if self._quantile_leaves:
            leaves, scores = self._tree_grower.find_leaves(), self._scores_of(fold)
            tree = self._quantile_leaves[fold].refit(tree, leaves, output, scores, learning_rate)
        if not abs(tree.value).max() < _MOST_LEAF_VALUE:
            raise ValueError(
                f"A tree adds more than {_MOST_LEAF_VALUE} to a score. "
                "Lower learning_rate, or scale the target down."
            )
        return tree

    def _seed(self, fold: int, index: int, purpose: int | str) -> int:
        """A seed that depends on no earlier draw, so that a resumed fit gets the same one.

        Fold k draws as a fit with `random_state + k` would. The more the folds' trees differ, the
        better their mean.
        """
        name = f"{self._params.random_state + fold} {index} {purpose}"
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
