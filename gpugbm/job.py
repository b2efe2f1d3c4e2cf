"""What passes between the ranks, which train, and the client, which called `fit`.

The client gives every rank a `Job`. Rank 0 then tells the client's `Observer` of each round, and in
this way the client builds up the model. In a local fit, both sides are the same process.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from gpugbm.data.schema import Schema
from gpugbm.fold_plan import FoldPlan
from gpugbm.model import fold_models
from gpugbm.model.fit_record import History
from gpugbm.model.model import Model
from gpugbm.model.tree import Tree
from gpugbm.notices import Notice
from gpugbm.params import Params

MetricValues = dict[str, dict[str, float]]  # of one round, with the keys of a `History`


def deciding_values(history: History) -> list[float]:
    """The values of the last metric on the last eval set, which early stopping follows."""
    *_, by_metric = history.values()
    *_, values = by_metric.values()
    return values


@dataclass(frozen=True)
class Job:
    """Everything but the data that a rank needs for a fit. All ranks get the same one."""

    params: Params
    eval_names: tuple[str, ...] = ()
    # The columns and classes of a model that is being continued. If None, the data decides them.
    schema: Schema | None = None
    classes: tuple[object, ...] | None = None
    n_earlier_rounds: int = 0  # in a warm start, the rounds that the earlier model predicts with
    wants_digest: bool = False  # whether `Observer.begin` needs a digest of the data
    has_checkpoints: bool = False
    has_callbacks: bool = False  # If so, the ranks wait for the observer's answer to each round.
    folds: FoldPlan | None = None  # which rows to hold out; None trains on all

    @property
    def continues_a_model(self) -> bool:
        """Whether it starts from trees that may have been grown on other data."""
        return self.schema is not None

    @property
    def is_cross_validation(self) -> bool:
        return self.folds is not None and self.folds.is_cross_validation

    def continuing(self, model: Model) -> Self:
        """The same job, bound to the columns and classes of a model that it is to continue."""
        classes = None if model.classes is None else tuple(model.classes)
        return replace(self, schema=model.schema, classes=classes)


@dataclass(frozen=True)
class RoundResult:
    index: int
    trees: tuple[Tree, ...]  # one for each output of each fold
    metrics: MetricValues
    best_iteration: int | None  # of the rounds so far; None without early stopping


@dataclass(frozen=True)
class CallbackResult:
    """What the user's callbacks asked for after a round."""

    stop: bool = False
    learning_rate: float | None = None  # for the rounds that follow; None leaves it as it is


@dataclass
class Progress:
    """All that a fit needs to go on from some round. The ranks and the observer each have a copy.

    Checkpoints store the first four fields under these names, with the model as "booster".
    """

    model: Model  # with several folds, their stacked model; see `model/fold_models.py`
    learning_rate: float
    history: History = field(default_factory=dict)
    stopped: bool = False  # by a callback
    # Set only just after a checkpoint was read. The ranks must check that the user's functions
    # still give the saved rounds from this one on; see `training/checkpoint_check.py`.
    first_unchecked: int | None = None
    n_folds: int = 1
    # Once the folds' mean has been asked for, it is kept up to date, as callbacks ask every round.
    _mean: Model | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def averaged_model(self) -> Model:
        """The model so far as users get it: the mean of several folds, or one to train on from."""
        if self.n_folds > 1:
            self._mean = self._mean or fold_models.average(self.model, self.n_folds)
            return self._mean
        record = self.model.record
        return self.model.with_record(
            record and replace(record, history=self.history, last_rate=self.learning_rate)
        )

    def add(self, round_: RoundResult) -> None:
        if self._mean is not None:
            self._mean = fold_models.extend_average(
                self._mean, round_.trees, round_.best_iteration, self.n_folds
            )
        self.model = self.model.with_more_trees(round_.trees, round_.best_iteration)
        self.first_unchecked = None
        for name, values in round_.metrics.items():
            for metric, value in values.items():
                self.history.setdefault(name, {}).setdefault(metric, []).append(value)

    def apply(self, result: CallbackResult) -> None:
        self.stopped = result.stop
        if result.learning_rate is not None:
            self.learning_rate = result.learning_rate


class Observer(Protocol):
    """The client's side of a fit, which `callbacks/monitor.py` implements. Only rank 0 calls it."""

    def notify(self, notices: Sequence[Notice]) -> None:
        """The ranks have found something that the user should know."""

    def begin(self, initial: Progress, digest: str | None) -> Progress:
        """The data is binned. Answer with where to start: `initial`, or earlier progress."""

    def reject(self) -> Progress:
        """The user's functions do not reproduce that checkpoint. Answer with another start."""

    def observe(self, round_: RoundResult) -> CallbackResult:
        """A round is done. The ranks heed the answer only if the job has callbacks."""


class HeldOutScores(NamedTuple):
    """The raw scores that one fold gives its held-out rows on one rank, at the best round."""

    positions: np.ndarray  # int64 [row]: where the rows are among all that the user gave
    scores: np.ndarray  # float64 [output, row]


@dataclass(frozen=True)
class RankSummary:
    """What one rank did: figures for the report, and any out-of-fold predictions."""

    device: str
    rows: int
    seconds: dict[str, float]  # by phase
    collective_calls: int
    collective_bytes: int
    held_out: Sequence[HeldOutScores] = ()  # for each fold, if the job's plan wants predictions
