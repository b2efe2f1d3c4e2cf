"""What passes between the ranks that train and the process that called `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from gpugbm.data.schema import Schema
from gpugbm.model.model import Model
from gpugbm.model.tree import Tree
from gpugbm.notices import Notice
from gpugbm.params import Params

# Eval set name -> metric name -> a value, or one for each round.
MetricValues = dict[str, dict[str, float]]
History = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class Job:
    """The same on every rank."""

    params: Params
    eval_names: tuple[str, ...] = ()
    # The columns and classes of a model that is being continued; otherwise the data decides them.
    schema: Schema | None = None
    classes: tuple[object, ...] | None = None
    n_earlier_rounds: int = 0  # those of a warm start that predictions used
    wants_digest: bool = False  # `Observer.begin` needs the data's digest
    has_checkpoints: bool = False
    has_callbacks: bool = False  # ranks wait for the observer's verdict on each round

    @property
    def continues_a_model(self) -> bool:
        """Whether it starts from trees that may have been grown on other data."""
        return self.schema is not None

    def continuing(self, model: Model) -> Self:
        """The same job, held to a model's columns and classes."""
        classes = None if model.classes is None else tuple(model.classes)
        return replace(self, schema=model.schema, classes=classes)


@dataclass(frozen=True)
class RoundResult:
    index: int
    trees: tuple[Tree, ...]  # one for each output
    metrics: MetricValues
    best_iteration: int | None  # so far; None without early stopping


@dataclass(frozen=True)
class CallbackResult:
    stop: bool = False
    learning_rate: float | None = None  # from the next round on; None leaves it


@dataclass
class Progress:
    """All that a fit needs to go on. Every rank and the observer keep equal copies."""

    model: Model
    learning_rate: float
    history: History = field(default_factory=dict)
    stopped: bool = False  # by a verdict
    # Of progress that was just read from a checkpoint: the first round that this call would grow.
    first_unchecked: int | None = None

    def add(self, round_: RoundResult) -> None:
        self.model = self.model.with_more_trees(round_.trees, round_.best_iteration)
        self.first_unchecked = None
        for name, scores in round_.metrics.items():
            for metric, score in scores.items():
                self.history.setdefault(name, {}).setdefault(metric, []).append(score)

    def apply(self, verdict: CallbackResult) -> None:
        self.stopped = verdict.stop
        if verdict.learning_rate is not None:
            self.learning_rate = verdict.learning_rate


class Observer(Protocol):
    """Hears from rank 0 alone."""

    def notify(self, notices: Sequence[Notice]) -> None:
        """The ranks have found something that the user should know."""

    def begin(self, initial: Progress, digest: str | None) -> Progress:
        """The data is binned. Answer with where to start: `initial`, or earlier progress."""

    def reject(self) -> Progress:
        """The checkpoint that was offered is of other functions. Answer with another start."""

    def observe(self, round_: RoundResult) -> CallbackResult:
        """A round is done. The verdict counts only if the job is steered."""


@dataclass(frozen=True)
class RankSummary:
    """What one rank did, for the report."""

    device: str
    rows: int
    seconds: dict[str, float]  # by phase
    collective_calls: int
    collective_bytes: int
