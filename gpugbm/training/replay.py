"""Checks that a checkpoint came from this fit's objective and metrics.

A checkpoint's name covers a function's code, but not all that the code may read, such as a class's
attributes or a file. So some rounds are computed again from the saved trees before them: the first,
the last, and between those, rounds at doubling distances.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from gpugbm.booster import Booster
from gpugbm.data.shard import Shard
from gpugbm.job import Job, Progress
from gpugbm.metrics import Metric
from gpugbm.model import forest
from gpugbm.training.evaluation import EvalSets, start_scores
from gpugbm.training.rounds import Rounds
from gpugbm_kernels.device import Array, Device


@dataclass(frozen=True)
class Replay:
    job: Job
    shard: Shard
    device: Device
    open_rounds: Callable[[Array], Rounds]  # on these scores
    open_eval_sets: Callable[[Booster], EvalSets]

    def reproduces(self, progress: Progress) -> bool:
        """Whether the user's functions, if any, still give this progress. A collective call."""
        booster, first, params = progress.booster, progress.first_unchecked, self.job.params
        if first is None or first >= booster.n_rounds:
            return True
        n_doublings = (booster.n_rounds - first).bit_length()
        indices = sorted({first + 2**k - 1 for k in range(n_doublings)} | {booster.n_rounds - 1})
        treeless = booster._with(booster._schema, (), None)
        if callable(params.objective) and not self._has_same_trees(booster, treeless, indices):
            return False
        metrics = (
            params.eval_metric
            if isinstance(params.eval_metric, list | tuple)
            else [params.eval_metric]
        )
        has_function = any(isinstance(metric, Metric) for metric in metrics)
        return not has_function or self._has_same_scores(progress, treeless, indices)

    def _has_same_trees(self, booster: Booster, treeless: Booster, indices: list[int]) -> bool:
        # Only values depend on the learning rate, which a callback may have set.
        fields = ["feature", "threshold", "gain", "cover", *([] if self.job.steered else ["value"])]
        scores = start_scores(treeless, self.shard, self.device)
        scratch, width, done = scores.copy(), booster.n_outputs, 0
        with closing(self.open_rounds(scratch)) as rounds:
            for index in indices:
                earlier, done = booster._trees[done : index * width], index * width
                forest.add_scores(earlier, self.shard.tables, scores, self.device)
                scratch[...] = scores
                trees = rounds.grow(index, self.job.params.learning_rate)
                if not all(
                    np.array_equal(getattr(grown, field), getattr(saved, field))
                    for grown, saved in zip(trees, booster._trees[done : done + width], strict=True)
                    for field in fields
                ):
                    return False
        return True

    def _has_same_scores(self, progress: Progress, treeless: Booster, indices: list[int]) -> bool:
        eval_sets, booster, done = self.open_eval_sets(treeless), progress.booster, 0
        for index in indices:
            stop = (index + 1) * booster.n_outputs
            found, done = eval_sets.score(booster._trees[done:stop]), stop
            for name, scores in found.items():
                saved = [progress.history[name][metric][index] for metric in scores]
                if not np.array_equal(list(scores.values()), saved, equal_nan=True):
                    return False
        return True
