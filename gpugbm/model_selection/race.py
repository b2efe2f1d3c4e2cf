"""Cross-validates the candidates of a search in turn, each for only as many rounds as it earns.

A candidate grows in stages, each of which adds half as many rounds again. Its *gain* is how much
its best score improved in the last third of its rounds, which is the latest stage. It has converged
once that is negligible. It is dropped once twice its gain would still leave it behind where the
*leader*, the best candidate so far, stood after the same stage. Only scores decide, so a search is
the same wherever it runs.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from gpugbm.callbacks.progress_bar import Log, OpenDisplay, logger, open_tqdm
from gpugbm.estimators import GBM
from gpugbm.job import RoundResult
from gpugbm.model_selection.candidates import Candidate, naming_candidate
from gpugbm.model_selection.cross_validation import CrossValidator, Run, clone_with_callbacks
from gpugbm.notices import redirecting_warnings, warn
from gpugbm.params import Params

# The first stage, in rounds times the learning rate, so that a slow learner is judged no sooner.
_FIRST_STAGE = 9.0
_MIN_FIRST_ROUNDS = 20  # Fewer are too noisy to judge by, however high the rate.
_STAGE_GROWTH = 1.5
_NEGLIGIBLE_GAIN = 1e-3  # as a fraction both of the score and of its range over the rounds
_GAINS_TO_COME = 2.0  # The later stages add up to this if each gains two thirds of the one before.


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
    is_dropped: bool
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

    Only that one's warnings are issued, as the others' models are discarded.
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
    """Run one candidate until it ends or is dropped. `to_match` has the leader's stage scores."""
    params, started = candidate.params, perf_counter()
    *_, spec = candidate.metrics.values()
    sign = 1.0 if spec.greater_is_better else -1.0
    run: Run | None = None
    stage_scores, is_dropped = [], False
    for stage, n_rounds in enumerate(_stage_ends(params)):
        estimator = clone_with_callbacks(candidate.estimator).set_params(n_estimators=n_rounds)
        warned: list[str] = []
        with redirecting_warnings(warned.append):
            run = validator.run(estimator, run, open_display=open_display)
        scores = sign * np.array(run.mean_scores)
        stage_scores.append(sign * run.best_score)
        # Fewer rounds than were asked for mean that the user's early stopping or callback ended it.
        if len(scores) < n_rounds or n_rounds == params.n_estimators:
            break
        if params.early_stopping_rounds is None and has_converged(scores):
            break
        if is_dropped := is_hopeless(scores, to_match[min(stage, len(to_match) - 1)]):
            break
    assert run is not None
    best = run.best_iteration
    *_, by_fold = run.scores.values()
    outcome = Outcome(
        candidate,
        score=stage_scores[-1],
        fold_scores=sign * by_fold[best],
        metrics={metric: float(values[best].mean()) for metric, values in run.scores.items()},
        best_iteration=best,
        n_rounds=len(by_fold),
        is_dropped=is_dropped,
        seconds=perf_counter() - started,
    )
    return Trial(outcome, run.estimator, stage_scores, warned)


def _stage_ends(params: Params) -> Iterator[int]:
    n_rounds = max(_MIN_FIRST_ROUNDS, _FIRST_STAGE / params.learning_rate)
    while n_rounds < params.n_estimators:
        yield round(n_rounds)
        n_rounds *= _STAGE_GROWTH
    yield params.n_estimators


def has_converged(scores: np.ndarray) -> bool:
    """`scores` has a value for each round, and greater is better.

    The range guards a metric that lies far from zero, such as an AUC. It also keeps one going that
    has not moved yet, such as the accuracy on a rare class.
    """
    best, gain = _best_and_gain(scores)
    return gain < _NEGLIGIBLE_GAIN * min(abs(best), best - float(np.fmin.reduce(scores)))


def is_hopeless(scores: np.ndarray, to_match: float) -> bool:
    best, gain = _best_and_gain(scores)
    return best + _GAINS_TO_COME * gain < to_match


def _best_and_gain(scores: np.ndarray) -> tuple[float, float]:
    """A round whose score is NaN is passed over. Without any other, both results are NaN."""
    so_far = np.fmax.accumulate(scores).tolist()
    return so_far[-1], so_far[-1] - so_far[round(len(scores) / _STAGE_GROWTH) - 1]


class _SearchDisplay:
    """One bar that counts candidates and shows the current round, or else lines in the log."""

    def __init__(self, n_candidates: int, has_bar: bool) -> None:
        # With no minimum of iterations, the bar also redraws while its count stands still.
        self._bar = open_tqdm(unit="candidate", total=n_candidates, miniters=0) if has_bar else None
        self.open_rounds: OpenDisplay = (lambda *_: _RoundsOnBar(self._bar)) if has_bar else Log

    def show(self, outcome: Outcome) -> None:
        if self._bar is not None:
            self._bar.update()
        *_, (metric, value) = outcome.metrics.items()
        ending = "dropped" if outcome.is_dropped else "ended"
        changes, n_rounds = outcome.candidate.changes, outcome.n_rounds
        logger.info("%s %s after %d rounds: %s %.5g", changes, ending, n_rounds, metric, value)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _RoundsOnBar:
    """The `Display` of one stage. It leaves the search's bar open."""

    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def show(self, result: RoundResult) -> None:
        *_, by_metric = result.metrics.values()
        *_, (metric, value) = by_metric.items()
        self._bar.set_postfix_str(f"round {result.index + 1}, {metric} {value:.5g}", refresh=False)
        self._bar.update(0)

    def close(self) -> None:
        pass
