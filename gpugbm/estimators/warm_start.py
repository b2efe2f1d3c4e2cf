"""Goes on from an earlier fit, as if it had never stopped."""

import math
from dataclasses import dataclass, replace

from gpugbm.job import History, Job, Progress
from gpugbm.metrics import resolve_metrics
from gpugbm.model.model import Model
from gpugbm.notices import warn
from gpugbm.objectives import Objective
from gpugbm.training.evaluation import EarlyStopping, has_stalled


@dataclass(frozen=True)
class Ending:
    """What a fit leaves for a warm start, besides its booster and its scores."""

    given_rate: float
    last_rate: float  # differs if a callback set it
    digest: str | None


@dataclass(frozen=True)
class WarmStart:
    model: Model
    history: History
    ending: Ending | None

    def adapt(self, job: Job, has_margin: bool) -> Job:
        """The job, held to the earlier model's columns and classes."""
        if job.params.n_estimators < self.model.n_used_rounds:
            raise ValueError(
                f"With warm_start, n_estimators is the total, so it cannot be "
                f"{job.params.n_estimators} when the model has {self.model.n_used_rounds} rounds."
            )
        if job.params.n_estimators == self.model.n_used_rounds:
            warn(
                f"This warm start adds no trees: n_estimators is the total, and the model already "
                f"has {self.model.n_used_rounds} rounds. Raise n_estimators."
            )
        schema = self.model.schema
        if schema.inputs and schema.inputs.has_margin != has_margin:
            now, before = ("a", "without") if has_margin else ("no", "with")
            warn(
                f"This warm start has {now} base_margin, but the model was trained {before} one, "
                "so its trees are added to other scores than they were fitted on. A base_margin "
                "replaces the base score: pass one to both fits, or to neither."
            )
            schema = replace(schema, inputs=replace(schema.inputs, has_margin=has_margin))
        return replace(
            job.continuing(self.model), schema=schema, n_earlier_rounds=self.model.n_used_rounds
        )

    def progress(
        self, job: Job, objective: Objective, initial: Progress, digest: str | None
    ) -> Progress:
        earlier, wanted = _kind_of(self.model), _kind_of(initial.model)
        if earlier != wanted:
            raise ValueError(f"warm_start cannot continue a model of {earlier} as one of {wanted}.")
        params, ending = job.params, self.ending
        rate = params.learning_rate
        if ending and ending.given_rate == rate and job.has_callbacks:
            rate = ending.last_rate
        # Early stopping must not compare scores on different data.
        same_data = ending is not None and digest is not None and ending.digest == digest
        kept = self.history if same_data or params.early_stopping_rounds is None else {}

        def scores_of(n_rounds: int) -> History:
            unscored = [math.nan] * n_rounds
            return {
                name: {
                    metric: kept.get(name, {}).get(metric, unscored)[:n_rounds]
                    for metric in resolve_metrics(params, objective)
                }
                for name in job.eval_names
            }

        # The rounds after the best are dropped, unless early stopping is still judging them.
        stopping, n_rounds = EarlyStopping(params, objective), self.model.n_rounds
        judged = self.model.with_more_trees((), stopping.best_round(scores_of(n_rounds)))
        is_judging = judged.best_iteration is not None and not has_stalled(judged, params)
        if not is_judging or params.n_estimators <= n_rounds:
            n_rounds = self.model.n_used_rounds
        history = scores_of(n_rounds)
        best = stopping.best_round(history)
        return Progress(self.model.recoded(initial.model.schema, n_rounds, best), rate, history)


def _kind_of(model: Model) -> str:
    return f"the objective {model.objective_text} with {model.n_outputs} output(s)"
