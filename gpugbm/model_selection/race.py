"""Cross-validates the candidates of a search in turn. `gpugbm/pruning.py` says for how long."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from gpugbm.callbacks.progress_bar import Log, OpenDisplay, logger, open_tqdm
from gpugbm.estimators import GBM
from gpugbm.job import RoundResult
from gpugbm.metrics import deciding_metric
from gpugbm.model_selection.candidates import Candidate, naming_candidate
from gpugbm.model_selection.cross_validation import CrossValidator
from gpugbm.notices import warn
from gpugbm.objectives import resolve_objective
from gpugbm.pruning import make_pruner


@dataclass(frozen=True, eq=False)
class Outcome:
    """How far a candidate came. It holds no trees, since a grid may be large."""

    candidate: Candidate
    # All of these are of its best round. In the first two, a loss is negated.
    score: float  # the folds' mean of the deciding metric
    fold_scores: np.ndarray
    metrics: dict[str, float]  # the folds' mean of each metric
    best_iteration: int
    n_rounds: int  # that were grown
    is_pruned: bool
    seconds: float


@dataclass(frozen=True, eq=False)
class Trial:
    """An outcome, with what is kept only while its candidate leads."""

    outcome: Outcome
    estimator: GBM  # the folds' mean
    stage_scores: list[float]  # the best score by the end of each stage
    warnings: list[str]


def race(
    validator: CrossValidator, candidates: Sequence[Candidate], *, has_bar: bool
) -> tuple[list[Outcome], Trial]:
    """Every outcome, and the trial of the first candidate that has the best score.

    Of the warnings about models, only that one's are issued, as the others are discarded.
    """
    outcomes: list[Outcome] = []
    leader: Trial | None = None
    with closing(_SearchDisplay(len(candidates), has_bar)) as display:
        for candidate in candidates:
            to_match = leader.stage_scores if leader else [-math.inf]
            with naming_candidate(candidate.changes):
                trial = _try(validator, candidate, to_match, display.open_rounds)
            outcomes.append(trial.outcome)
            display.show(trial.outcome)
            if trial.outcome.score > to_match[-1]:
                leader = trial
    if leader is None:
        *_, metric = outcomes[0].metrics
        raise ValueError(f"No candidate can be chosen, as none has a finite {metric} in all folds.")
    for text in leader.warnings:
        warn(text)
    return outcomes, leader


def _try(
    validator: CrossValidator,
    candidate: Candidate,
    to_match: Sequence[float],
    open_display: OpenDisplay,
) -> Trial:
    """Run one candidate until it ends or is pruned. `to_match` has the leader's stage scores."""
    params, started = candidate.params, perf_counter()
    deciding, spec = deciding_metric(params, resolve_objective(params))
    sign = spec.sign
    pruner = make_pruner(params, sign, to_match)
    warned: list[str] = []
    run = validator.run(
        candidate.estimator, pruner=pruner, open_display=open_display, show_warning=warned.append
    )
    so_far = np.fmax.accumulate(sign * np.array(run.mean_scores)).tolist()
    stage_scores = [so_far[end - 1] for end in pruner.stage_ends if end < len(so_far)]
    stage_scores.append(sign * run.best_score)
    best = run.best_iteration
    by_fold = run.scores[deciding]
    outcome = Outcome(
        candidate,
        score=stage_scores[-1],
        fold_scores=sign * by_fold[best],
        metrics={metric: float(values[best].mean()) for metric, values in run.scores.items()},
        best_iteration=best,
        n_rounds=len(by_fold),
        is_pruned=pruner.verdict(run.mean_scores) == "pruned",
        seconds=perf_counter() - started,
    )
    return Trial(outcome, run.estimator, stage_scores, warned)


class _SearchDisplay:
    """One bar that counts candidates and shows the current round, or else lines in the log."""

    def __init__(self, n_candidates: int, has_bar: bool) -> None:
        # With no minimum of iterations, the bar also redraws while its count stands still.
        # Smoothing would then time a candidate from the last redraw.
        options = {"unit": "candidate", "total": n_candidates, "miniters": 0, "smoothing": 0}
        self._bar = open_tqdm(**options) if has_bar else None
        self.open_rounds: OpenDisplay = (lambda *_: _RoundsOnBar(self._bar)) if has_bar else Log

    def show(self, outcome: Outcome) -> None:
        if self._bar is not None:
            self._bar.update()
        *_, (metric, value) = outcome.metrics.items()
        ending = "pruned" if outcome.is_pruned else "ended"
        changes, n_rounds = outcome.candidate.changes, outcome.n_rounds
        logger.info("%s %s after %d rounds: %s %.5g", changes, ending, n_rounds, metric, value)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _RoundsOnBar:
    """The `Display` of one candidate. It leaves the search's bar open."""

    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def show(self, result: RoundResult) -> None:
        *_, by_metric = result.metrics.values()
        *_, (metric, value) = by_metric.items()
        self._bar.set_postfix_str(f"round {result.index + 1}, {metric} {value:.5g}", refresh=False)
        self._bar.update(0)

    def close(self) -> None:
        pass
