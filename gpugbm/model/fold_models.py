"""The models of a cross-validation's folds: stacked while they grow, and averaged for the user.

The folds grow in step, so the training loop treats them as one *stacked* model whose outputs are
those of fold 0, then those of fold 1, and so on. Two folds A and B of two outputs each:

    the stacked model's rounds    A0 A1 B0 B1 | A0 A1 B0 B1
    the mean's rounds             A0 A1 | B0 B1 | A0 A1 | B0 B1     with every value halved

The mean is an ordinary model. Its values are rounded, so a fit resumes from the stacked one.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpugbm.model.model import Model
from gpugbm.model.tree import Tree


def stack(models: Sequence[Model]) -> Model:
    """Join the folds' models, which have the same number of rounds."""
    first, width = models[0], models[0].n_outputs
    trees = (
        tree
        for start in range(0, len(first.trees), width)
        for model in models
        for tree in model.trees[start : start + width]
    )
    base_score = [score for model in models for score in model.base_score]
    return first.with_base_score(base_score).with_trees(trees, first.best_iteration)


def unstack(stacked: Model, n_folds: int) -> list[Model]:
    """Undo `stack`."""
    width = stacked.n_outputs // n_folds
    rounds = [stacked.trees[start : start + width] for start in range(0, len(stacked.trees), width)]
    return [
        stacked.with_base_score(base_score).with_trees(
            (tree for trees in rounds[fold::n_folds] for tree in trees), stacked.best_iteration
        )
        for fold, base_score in enumerate(stacked.base_score.reshape(n_folds, width))
    ]


def average(stacked: Model, n_folds: int) -> Model:
    """The model whose raw scores are the mean of the folds'."""
    by_output = stacked.base_score.reshape(n_folds, -1).T
    mean = stacked.with_base_score([math.fsum(scores) / n_folds for scores in by_output])
    return extend_average(mean, stacked.trees, stacked.best_iteration, n_folds)


def extend_average(
    mean: Model, trees: Iterable[Tree], best_iteration: int | None, n_folds: int
) -> Model:
    """Add whole rounds of the stacked model, whose best round is now `best_iteration`."""
    shares = (replace(tree, value=tree.value / n_folds) for tree in trees)
    best = None if best_iteration is None else (best_iteration + 1) * n_folds - 1
    return mean.with_more_trees(shares, best)
