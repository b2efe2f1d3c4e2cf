"""When a search gives up on a candidate. The ranks apply this rule themselves, after each round.

A candidate grows in stages, each of which adds half as many rounds again. Its *improvement* is that
of its best score in the last third of its rounds, which is the latest stage. It has converged once
that is negligible. It is pruned once twice that would still leave it behind where the *leader*, the
best candidate so far, stood after the same stage. Only scores decide, so a search is the same
wherever it runs.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from gpugbm.params import Params

# The first stage, in rounds times the learning rate, so that a slow learner is judged no sooner.
_FIRST_STAGE = 9.0
_MIN_FIRST_ROUNDS = 20  # Fewer are too noisy to judge by, however high the rate.
_STAGE_GROWTH = 1.5
_NEGLIGIBLE = 1e-3  # as a fraction both of the score and of its range over the rounds
_TO_COME = 2.0  # Later stages add up to this if each improves by two thirds of the one before.


class Pruner(NamedTuple):
    """The rule for one candidate. A checkpoint's name hashes its values."""

    stage_ends: tuple[int, ...]  # in rounds; the last stage is left out, as it ends the run anyway
    sign: float  # times the deciding metric, it gives a score, of which greater is better
    to_match: tuple[float, ...]  # the leader's best score by the end of each of its stages
    may_converge: bool  # False if the user's early stopping decides that

    def verdict(self, values: Sequence[float]) -> Literal["converged", "pruned"] | None:
        """Why to stop after the rounds that have these values of the metric, or None to go on."""
        if len(values) not in self.stage_ends:
            return None
        scores, stage = self.sign * np.array(values), self.stage_ends.index(len(values))
        if self.may_converge and has_converged(scores):
            return "converged"
        to_match = self.to_match[min(stage, len(self.to_match) - 1)]
        return "pruned" if is_hopeless(scores, to_match) else None


def make_pruner(params: Params, sign: float, to_match: Sequence[float]) -> Pruner:
    may_converge = params.early_stopping_rounds is None
    return Pruner(tuple(_stage_ends(params)), sign, tuple(to_match), may_converge)


def _stage_ends(params: Params) -> Iterator[int]:
    n_rounds = max(_MIN_FIRST_ROUNDS, _FIRST_STAGE / params.learning_rate)
    while round(n_rounds) < params.n_estimators:
        yield round(n_rounds)
        n_rounds *= _STAGE_GROWTH


def has_converged(scores: np.ndarray) -> bool:
    """`scores` has a value for each round, and greater is better.

    The range guards a metric that lies far from zero, such as an AUC. It also keeps one going that
    has not moved yet, such as the accuracy on a rare class.
    """
    best, improvement = _best_and_improvement(scores)
    return improvement < _NEGLIGIBLE * min(abs(best), best - float(np.fmin.reduce(scores)))


def is_hopeless(scores: np.ndarray, to_match: float) -> bool:
    best, improvement = _best_and_improvement(scores)
    return best + _TO_COME * improvement < to_match


def _best_and_improvement(scores: np.ndarray) -> tuple[float, float]:
    """A round whose score is NaN is passed over. Without any other, both results are NaN."""
    so_far = np.fmax.accumulate(scores).tolist()
    return so_far[-1], so_far[-1] - so_far[round(len(scores) / _STAGE_GROWTH) - 1]
