"""What passes between the ranks that train and the process that called `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from gpugbm.booster import Booster
from gpugbm.data.schema import Schema
from gpugbm.model.tree import Tree
from gpugbm.notices import Notice
from gpugbm.params import Params

# Eval set name -> metric name -> a value, or one for each round.
Scores = dict[str, dict[str, float]]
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
    steered: bool = False  # ranks wait for the observer's verdict on each round

    def continuing(self, booster: Booster) -> Self:
        """The same job, held to a model's columns and classes."""
        classes = None if booster.classes is None else tuple(booster.classes)
        return replace(self, schema=booster._schema, classes=classes)


@dataclass(frozen=True)
class Round:
    index: int
    trees: tuple[Tree, ...]  # one for each output
    scores: Scores
    best_iteration: int | None  # so far; None without early stopping


@dataclass(frozen=True)
class Verdict:
    stop: bool = False
    learning_rate: float | None = None  # from the next round on; None leaves it


@dataclass
class Progress:
    """All that a fit needs to go on. Every rank and the observer keep equal copies."""

    booster: Booster
    learning_rate: float
    history: History = field(default_factory=dict)
    stopped: bool = False  # by a verdict
    # Of progress that was just read from a checkpoint: the first round that this call would grow.
    first_unchecked: int | None = None

    def add(self, round_: Round) -> None:
        self.booster = self.booster._extended(round_.trees, round_.best_iteration)
        self.first_unchecked = None
        for name, scores in round_.scores.items():
            for metric, score in scores.items():
                self.history.setdefault(name, {}).setdefault(metric, []).append(score)

    def obey(self, verdict: Verdict) -> None:
        self.stopped = verdict.stop
        if verdict.learning_rate is not None:
            self.learning_rate = verdict.learning_rate


class Observer(Protocol):
    """Hears from rank 0 alone."""

    def notify(self, notices: Sequence[Notice]) -> None:
        """The ranks have found something that the user should know."""

    def begin(self, blank: Progress, digest: str | None) -> Progress:
        """The data is binned. Answer with where to start: `blank`, or earlier progress."""

    def reject(self) -> Progress:
        """The checkpoint that was offered is of other functions. Answer with another start."""

    def observe(self, round_: Round) -> Verdict:
        """A round is done. The verdict counts only if the job is steered."""


@dataclass(frozen=True)
class RankSummary:
    """What one rank did, for the report."""

    device: str
    rows: int
    seconds: dict[str, float]  # by phase
    collective_calls: int
    collective_bytes: int
