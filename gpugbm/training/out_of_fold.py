"""A rank's part of a cross-validation's out-of-fold predictions."""

from collections.abc import Iterator

import numpy as np

from gpugbm.job import HeldOutScores
from gpugbm.model.fold_models import unstack
from gpugbm.model.model import Model
from gpugbm.training.dataset import BinnedDataset, initial_scores
from gpugbm_kernels.device import Array, Device, to_host


def score_held_out_rows(
    stacked: Model, dataset: BinnedDataset, scores: Array, device: Device
) -> Iterator[HeldOutScores]:
    """Each fold's raw scores for its held-out rows, at the best round.

    `scores` are those after the last round. If the best is an earlier one, its trees are applied
    again, which takes less memory than keeping a copy of the scores whenever a round is the best.
    """
    folds, info, width = dataset.folds, dataset.info, dataset.info.n_outputs
    assert folds is not None
    positions = info.positions()
    for fold, model in enumerate(unstack(stacked, len(folds))):
        rows, selected = folds.held_out[fold]
        if model.n_used_rounds == model.n_rounds:
            held_out = scores[fold * width :][:width].take(rows, axis=1)
        else:
            held_out = initial_scores(model, selected, device)
            row_mask = np.zeros(info.n_rows, bool)
            row_mask[to_host(rows)] = True
            dataset.add_scores(model.used_trees, held_out, device, row_mask)
        yield HeldOutScores(positions[to_host(rows)], to_host(held_out))
