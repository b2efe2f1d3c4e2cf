"""The user's callbacks, which see each round and may stop the fit or change its learning rate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpugbm.booster import Booster
from gpugbm.checks import check_number
from gpugbm.job import CallbackResult, MetricValues, Progress, RoundResult


@dataclass(slots=True)
class CallbackEvent:
    """What a callback is given after each round.

    Attributes
    ----------
    round : int
        The round that has just ended, counted from 0.
    metrics : dict
        That round's metric values, as ``metrics[eval_set_name][metric_name]``.
    booster : Booster
        The model so far, this round included. Under `cv`, it is the mean of the folds' models.
    learning_rate : float
        The current rate. Assign to it to set the rate of the rounds that follow.
    """

    round: int
    metrics: MetricValues
    booster: Booster
    learning_rate: float


Callback = Callable[[CallbackEvent], Any]


def check_callbacks(callbacks: Any) -> tuple[Callback, ...]:
    if callbacks is None:
        return ()
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions of one argument, not {callbacks!r}")
    return tuple(callbacks)


def run_callbacks(
    callbacks: Sequence[Callback], result: RoundResult, progress: Progress
) -> CallbackResult:
    """Call every callback, even after one has asked to stop, and return what they ask for.

    `progress` must already include the round.
    """
    if not callbacks:
        return CallbackResult()
    model, rate, stop_requests = progress.averaged_model, progress.learning_rate, []
    event = CallbackEvent(result.index, result.metrics, Booster(model), rate)
    for callback in callbacks:
        stop_requests.append(callback(event))
        rate = check_number("a callback's learning_rate", event.learning_rate, positive=True)
        if model.record and model.record.last_rate != rate:  # A later callback may save the model.
            model = model.with_record(replace(model.record, last_rate=rate))
            event.booster = Booster(model)
    return CallbackResult(any(stop_requests), None if rate == progress.learning_rate else rate)
