"""Checks that a checkpoint came from this fit's custom objective and custom metrics.

A checkpoint's name covers a function's code, but not all that the code may read, such as a class's
attributes or a file. So some of the saved rounds are computed again, each from the saved trees
before it. Of 100 rounds these are 0, 1, 3, 7, 15, 31, 63 and 99.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpugbm.collective import Collective
from gpugbm.job import Job, Progress
from gpugbm.metrics import Metric
from gpugbm.model.model import Model
from gpugbm.objectives import Objective
from gpugbm.training.dataset import BinnedDataset, EvalDataset, raw_scores
from gpugbm.training.evaluation import Evaluation
from gpugbm.training.round_grower import RoundGrower
from gpugbm_kernels.device import Device


@dataclass(frozen=True)
class CheckpointCheck:
    job: Job
    objective: Objective
    dataset: BinnedDataset
    eval_datasets: Sequence[EvalDataset]
    device: Device
    collective: Collective

    def reproduces(self, progress: Progress) -> bool:
        """Whether the user's functions, if any, still give this progress. All ranks call it."""
        model, first, params = progress.model, progress.first_unchecked, self.job.params
        if first is None or first >= model.n_rounds:
            return True
        n_doublings = (model.n_rounds - first).bit_length()
        rounds = sorted({first + 2**k - 1 for k in range(n_doublings)} | {model.n_rounds - 1})
        if callable(params.objective) and not self._has_same_trees(model, rounds):
            return False
        given = params.eval_metric
        metrics = given if isinstance(given, list | tuple) else [given]
        has_function = any(isinstance(metric, Metric) for metric in metrics)
        return not has_function or self._has_same_metrics(progress, rounds)

    def _has_same_trees(self, model: Model, rounds: list[int]) -> bool:
        params, dataset, device = self.job.params, self.dataset, self.device
        fields = ["feature", "threshold", "gain", "cover"]
        if not self.job.has_callbacks:  # A callback may have changed the rate that scales values.
            fields.append("value")
        scores = raw_scores(model.with_trees((), None), dataset, device)
        scratch, width, n_added = scores.copy(), model.n_outputs, 0
        grower = RoundGrower(params, self.objective, dataset, scratch, device, self.collective)
        with closing(grower):
            for index in rounds:
                dataset.add_scores(model.trees[n_added : index * width], scores, device)
                n_added = index * width
                scratch[...] = scores
                trees = grower.grow_trees(index, params.learning_rate)
                if not all(
                    np.array_equal(getattr(grown, field), getattr(saved, field))
                    for grown, saved in zip(trees, model.trees[n_added:][:width], strict=True)
                    for field in fields
                ):
                    return False
        return True

    def _has_same_metrics(self, progress: Progress, rounds: list[int]) -> bool:
        model, n_added = progress.model, 0
        dataset, device, empty = self.dataset, self.device, model.with_trees((), None)
        scores_of = partial(raw_scores, empty, device=device)
        scores = scores_of(dataset)
        evaluation = Evaluation(
            self.job,
            self.objective,
            dataset,
            self.eval_datasets,
            scores_of,
            scores,
            device,
            self.collective,
        )
        with closing(evaluation):
            for index in rounds:
                stop = (index + 1) * model.n_outputs
                trees, n_added = model.trees[n_added:stop], stop
                if dataset.folds:
                    dataset.add_scores(trees, scores, device)
                for name, values in evaluation.add_trees(trees).items():
                    saved = [progress.history[name][metric][index] for metric in values]
                    if not np.array_equal(list(values.values()), saved, equal_nan=True):
                        return False
        return True
