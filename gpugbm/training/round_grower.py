"""One round of boosting: gradients, then a tree for each output, for each fold in turn."""

import hashlib
from collections.abc import Sequence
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
from gpugbm.training.eval_scores import EvalScores
from gpugbm.training.quantile_leaves import QuantileLeaves
from gpugbm.training.recording import RankRecorder, wait_for_device
from gpugbm.training.tree_grower import TreeGrower
from gpugbm.training.workspace import Workspace, describe_rows
from gpugbm_kernels.device import Array, Device


class RoundGrower:
    """Grows rounds, and adds each to `scores`: the raw scores, float64 [fold * output, row].

    It adds them to the `eval_scores` too. A round is queued first and read later, so that the
    metrics can be queued in between, and one wait for a GPU serves both.
    """

    def __init__(
        self,
        params: Params,
        objective: Objective,
        dataset: BinnedDataset,
        scores: Array,
        device: Device,
        collective: Collective,
        eval_scores: Sequence[EvalScores] = (),
    ) -> None:
        self._params, self._objective, self._dataset = params, objective, dataset
        self._device, self._collective = device, collective
        self._eval_scores = eval_scores
        self._folds = folds = dataset.folds_or_all_rows(device)
        self._row_numbers = dataset.info.row_numbers(device.xp) if params.subsample < 1 else None
        # Each of these has an item for each fold.
        self._gradient_functions: list[ComputeGradients] = []
        width = dataset.info.n_outputs
        self._scores = [scores[fold * width :][:width] for fold in range(len(folds))]
        quantile_leaves, statistics = [], []
        for fold, info in enumerate(folds.infos):
            rows = folds.training_rows(fold, device)
            training = folds.training_info(fold, device, collective)
            self._gradient_functions.append(self._gradient_function(fold, training, rows))
            if (levels := objective.leaf_quantile) is not None:
                step, own_scores = params.max_delta_step, self._scores[fold]
                quantile_leaves.append(
                    QuantileLeaves(levels, step, info, own_scores, rows, device, collective)
                )
            repeats = find_repeats(params, dataset, training, rows, device, collective)
            statistics.append(describe_rows(training, repeats, collective))
            del rows, training  # These copies must be gone before the workspace is allocated.
        refit = bool(quantile_leaves)
        self._workspace = workspace = Workspace(
            params, dataset, scores, folds.is_training, statistics, refit, device, collective
        )
        self._rows = workspace.rows
        self._tree_grower = TreeGrower(
            dataset.layout,
            dataset.bins,
            workspace,
            quantile_leaves,
            eval_scores,
            device,
            collective,
        )
        self._recorder = RankRecorder(device.make_recorder(), collective)
        self._with_intercepts: tuple[Tree, ...] = ()  # round 0, if it has them, until it is taken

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
        self._recorder.close()

    def queue_round(self, index: int, learning_rate: float) -> None:
        """Queue the fit's round `index`. Over a margin, round 0 also fits the intercepts."""
        if index == 0 and self._dataset.info.base_margin is not None:
            self._with_intercepts = self._grow_with_intercepts(learning_rate)
        else:
            self._queue_trees(index, learning_rate)

    def take_round(self) -> tuple[Tree, ...]:
        """Wait for all that the device has been given, and return the queued round's trees."""
        with_intercepts, self._with_intercepts = self._with_intercepts, ()
        return with_intercepts + self._tree_grower.take_trees()

    def grow_trees(self, index: int, learning_rate: float) -> tuple[Tree, ...]:
        """Queue a round and take it, but never with intercepts."""
        self._queue_trees(index, learning_rate)
        return self._tree_grower.take_trees()

    def _queue_trees(self, index: int, learning_rate: float) -> None:
        gradients = self._rows.gradients
        for fold in range(len(self._scores)):
            if self._objective.is_pointwise:
                self._recorder.replay(self._compute_gradients, fold)
            else:
                if fold:  # These may wait for the device too, but would not notice a silent peer.
                    wait_for_device(self._device, self._collective)
                self._compute_gradients(fold)
            if self._row_numbers is not None:
                self._workspace.sample_rows(
                    fold, self._row_numbers, self._seed(fold, index, "rows")
                )
            for output in range(len(gradients)):
                seed = self._seed(fold, index, output)
                self._tree_grower.queue_tree(fold, output, seed, learning_rate)

    def _compute_gradients(self, fold: int) -> None:
        self._gradient_functions[fold](self._scores[fold], self._rows.gradients)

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
        eval_margins = [one.scores.copy() for one in self._eval_scores]
        scores += device.asarray(intercepts[:, None])
        trees = tuple(
            replace(tree, value=tree.value + intercept)
            for tree, intercept in zip(self.grow_trees(0, learning_rate), intercepts, strict=True)
        )
        # A prediction or a resumed fit adds margin + (intercept + leaf), which rounds differently
        # from the (margin + intercept) + leaf above. So the scores are computed again in its way.
        for of_fold in self._scores:
            of_fold[...] = device.asarray(self._dataset.info.base_margin)
        self._dataset.add_scores(trees, scores, device)
        for one, margins in zip(self._eval_scores, eval_margins, strict=True):
            one.scores[...] = margins
            one.dataset.add_scores(trees, one.scores, device)
        return trees

    def _seed(self, fold: int, index: int, purpose: int | str) -> int:
        """A seed that depends on no earlier draw, so that a resumed fit gets the same one.

        Fold k draws as a fit with `random_state + k` would. The more the folds' trees differ, the
        better their mean.
        """
        name = f"{self._params.random_state + fold} {index} {purpose}"
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
