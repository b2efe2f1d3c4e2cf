"""Goes on from an earlier fit, as if it had never stopped."""

import math
import warnings
from dataclasses import dataclass

from gpugbm.booster import Booster
from gpugbm.job import History, Job, Progress
from gpugbm.metrics import resolve_metrics
from gpugbm.objectives import Objective
from gpugbm.training.evaluation import best_round


@dataclass(frozen=True)
class Ending:
    """What a fit leaves for a warm start, besides its booster and its scores."""

    given_rate: float
    last_rate: float  # differs if a callback set it
    digest: str | None


@dataclass(frozen=True)
class WarmStart:
    booster: Booster
    history: History
    ending: Ending | None

    def adapt(self, job: Job) -> Job:
        """The job, held to the earlier model's columns and classes."""
        if job.params.n_estimators < self.booster.n_rounds:
            raise ValueError(
                f"With warm_start, n_estimators is the total, so it cannot be "
                f"{job.params.n_estimators} when the model has {self.booster.n_rounds} rounds."
            )
        if job.params.n_estimators == self.booster.n_rounds:
            warnings.warn(
                f"This warm start adds no trees: n_estimators is the total, and the model already "
                f"has {self.booster.n_rounds} rounds. Raise n_estimators.",
                stacklevel=6,
            )
        return job.continuing(self.booster)

    def progress(
        self, job: Job, objective: Objective, blank: Progress, digest: str | None
    ) -> Progress:
        earlier, wanted = _kind_of(self.booster), _kind_of(blank.booster)
        if earlier != wanted:
            raise ValueError(f"warm_start cannot continue a model of {earlier} as one of {wanted}.")
        rate, ending = job.params.learning_rate, self.ending
        if ending and ending.given_rate == rate and job.steered:
            rate = ending.last_rate
        # Early stopping must not compare scores on different data.
        same_data = ending is not None and digest is not None and ending.digest == digest
        kept = self.history if same_data or job.params.early_stopping_rounds is None else {}
        unscored = [math.nan] * self.booster.n_rounds
        history = {
            name: {
                metric: kept.get(name, {}).get(metric, unscored)
                for metric in resolve_metrics(job.params, objective)
            }
            for name in job.eval_names
        }
        best = best_round(history, job.params, objective)
        return Progress(self.booster._extended((), best), rate, history)


def _kind_of(booster: Booster) -> str:
    return f"the objective {booster._objective_text} with {booster.n_outputs} output(s)"
