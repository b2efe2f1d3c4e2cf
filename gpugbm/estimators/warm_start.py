"""Continues an earlier fit, as if it had never stopped.

On the same data, 60 rounds and then a warm start with `n_estimators=100` give the model of one fit
of 100 rounds. That takes more than the trees: the learning rate that a callback left, and the
metric values that early stopping has seen, must carry over too.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpugbm.booster import Booster, model_of
from gpugbm.estimators.plain_params import from_plain
from gpugbm.fold_plan import HELD_OUT_NAME
from gpugbm.job import Job, Progress
from gpugbm.metrics import resolve_metrics
from gpugbm.model.fit_record import History, first_values, has_rounds
from gpugbm.model.model import Model
from gpugbm.notices import warn
from gpugbm.objectives import Objective
from gpugbm.params import Params
from gpugbm.training.data_digest import differ_only_in_folds
from gpugbm.training.evaluation import EarlyStopping, is_out_of_patience

_LEAK = "its trees were trained on rows that are held out now, whose metrics will look too good"
_TAKE_PARAMS = "Give the estimator the model's parameters, as in GBMRegressor(**booster.params)"
# A warm start may leave these out unremarked: they do not shape the new trees, or they are checked.
_FREE_TO_CHANGE = frozenset(
    {
        "n_estimators",
        "objective",
        "categorical_features",
        "eval_metric",
        "early_stopping_rounds",
        "early_stopping_min_delta",
    }
)


@dataclass(frozen=True)
class Ending:
    """What a fit leaves for a warm start, besides its booster and its metric values.

    Estimators' pickles hold it, and checkpoints' names hash it, so its name, module and fields must
    stay as they are.
    """

    given_rate: float  # the `learning_rate` parameter
    last_rate: float  # the rate when the fit ended, which differs if a callback set it
    digest: str | None  # of the data; None unless the fit had early stopping or checkpoints


@dataclass(frozen=True)
class WarmStart:
    """An earlier fit. `adapt` prepares the new job, and `progress` says where its rounds start."""

    model: Model
    history: History
    ending: Ending | None

    @classmethod
    def from_record(cls, model: Model) -> Self:
        """The earlier fit as far as the model itself remembers it."""
        if (record := model.record) is None:
            return cls(model, {}, None)
        given_rate = record.params["learning_rate"]
        ending = Ending(given_rate, record.last_rate or given_rate, record.digest)
        return cls(model, first_values(record.history, model.n_rounds), ending)

    @property
    def identity(self) -> tuple[str, History, Ending | None]:
        """All of the earlier fit that decides the new one. A checkpoint's name hashes this."""
        all_rounds = self.model.with_more_trees((), best_iteration=None)
        return all_rounds.fingerprint, self.history, self.ending

    def with_same_held_out_rows(self, params: Params) -> Params:
        """Replace a seed that was just drawn by the earlier one, if both fits hold rows out.

        Under a new seed, early stopping would follow rows that the earlier trees were trained on.
        """
        earlier = self.model.record.params if self.model.record else {}
        if not (params.validation_fraction and earlier.get("validation_fraction")):
            return params
        return replace(params, random_state=from_plain("random_state", earlier["random_state"]))

    def adapt(self, job: Job, has_margin: bool) -> Job:
        """Return the job, held to the earlier model's columns and classes. This reads no rows.

        It raises or warns if `n_estimators` leaves no room for new rounds, and warns if only one of
        the two fits has a base margin.
        """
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
        if job.folds and HELD_OUT_NAME not in self.history:
            warn(
                "This warm start continues a model that is not known to have held rows out. If it "
                f"has seen this data, {_LEAK}. Set validation_fraction from the first fit on, or "
                "pass new rows as eval_set."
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
        """Where the new fit starts: the earlier trees, learning rate and metric values.

        The monitor calls this once the data is binned. `initial` holds a model of the new data
        without trees, whose schema may have more categories, and `digest` is that data's digest.
        """
        earlier, wanted = _kind_of(self.model), _kind_of(initial.model)
        if earlier != wanted:
            raise ValueError(
                f"warm_start cannot continue a model of {earlier} as one of {wanted}."
                + _advise_on_objective(self.model, initial.model)
            )
        if self.model.link != initial.model.link:  # All custom objectives have one name.
            raise ValueError(
                f"warm_start cannot continue a model with the link {self.model.link.name!r} as one "
                f"with {initial.model.link.name!r}. Use the kind of estimator that trained it."
            )
        params, ending = job.params, self.ending

        # A callback's schedule goes on from where it was, unless the user has set another rate.
        rate = params.learning_rate
        if ending and ending.given_rate == rate and job.has_callbacks:
            rate = ending.last_rate

        # Early stopping must not compare values that were measured on different data.
        same_data = ending is not None and digest is not None and ending.digest == digest
        held_out_twice = job.folds is not None and HELD_OUT_NAME in self.history
        earlier_digest = ending and ending.digest
        if (
            held_out_twice
            and earlier_digest
            and digest
            and differ_only_in_folds(earlier_digest, digest)
        ):
            warn(
                f"This warm start holds out other rows of the same data than before, so {_LEAK}. "
                "Keep validation_fraction, class_weight and random_state as they were."
            )
        kept = self.history if same_data or params.early_stopping_rounds is None else {}

        def history_of(n_rounds: int) -> History:
            """The first rounds' values of the new fit's metrics, with NaN where none is kept."""
            unknown = [math.nan] * n_rounds
            return {
                name: {
                    metric: kept.get(name, {}).get(metric, unknown)[:n_rounds]
                    for metric in resolve_metrics(params, objective)
                }
                for name in (*job.eval_names, *([HELD_OUT_NAME] if job.folds else []))
            }

        # The earlier fit may have grown rounds after its best one. They are kept only if the new
        # fit would not have stopped there either: its patience has not run out, and it asks for
        # more rounds. Otherwise it goes on from the rounds that predictions used.
        stopping, n_rounds = EarlyStopping(job, objective), self.model.n_rounds
        whole = self.model.with_more_trees((), stopping.best_round(history_of(n_rounds)))
        has_patience_left = whole.best_iteration is not None and not is_out_of_patience(
            whole, params
        )
        if not has_patience_left or params.n_estimators <= n_rounds:
            n_rounds = self.model.n_used_rounds
        history = history_of(n_rounds)
        best = stopping.best_round(history)
        return Progress(self.model.recoded(initial.model.schema, n_rounds, best), rate, history)


def find_warm_start(estimator: Any, params: Params) -> WarmStart | None:
    """The earlier fit that an estimator's `warm_start` asks it to continue, if any."""
    state, given = vars(estimator), estimator.warm_start
    if isinstance(given, Booster):
        model = model_of(given)
        _warn_of_forgotten_params(model, params, estimator)
        if estimator.callbacks:
            _warn_of_unknown_rate(model, params)
        return WarmStart.from_record(model)
    if not isinstance(given, bool | np.bool_):
        raise TypeError(f"warm_start must be True, False or a Booster, not {given!r}")
    if not given or "booster_" not in state:
        return None
    model, history = model_of(state["booster_"]), state.get("evals_result_", {})
    if "_ending" in state and has_rounds(history, model.n_rounds):
        return WarmStart(model, history, state["_ending"])
    # The user has assigned this booster. Its record does not take the place of the history, as
    # early stopping would then end elsewhere than it did in release 0.1.0.
    _warn_of_forgotten_params(model, params, estimator)
    return WarmStart(model, {}, None)


def _warn_of_forgotten_params(model: Model, params: Params, estimator: Any) -> None:
    """Warn if another estimator trained the model, with values where this one has defaults."""

    def is_default(name: str) -> bool:
        value, default = getattr(estimator, name), getattr(type(estimator), name)
        return type(value) is type(default) and value == default

    forgotten = [
        f"{name}={value!r}"
        for name, value in (model.record.params if model.record else {}).items()
        if name not in _FREE_TO_CHANGE and hasattr(type(estimator), name) and is_default(name)
        if value != getattr(params, name)
    ]
    if forgotten:
        warn(
            f"This warm start goes on with default values, but the model was trained with "
            f"{', '.join(forgotten)}. {_TAKE_PARAMS}, unless you mean to change them."
        )


def _warn_of_unknown_rate(model: Model, params: Params) -> None:
    """For a fit with callbacks, which may go on with a schedule, unless it sets another rate."""
    record = model.record
    if record and not record.last_rate and record.params["learning_rate"] == params.learning_rate:
        warn(
            f"This warm start begins at learning_rate={params.learning_rate}, as the model does "
            "not know the rate of its last round: it was cut from a longer one, or averaged over "
            "folds. To go on with a schedule, set the rate that it had reached."
        )


def _advise_on_objective(earlier: Model, wanted: Model) -> str:
    if earlier.record is None or earlier.objective_text == wanted.objective_text:
        return ""
    match earlier.record.params.get("objective"):
        case {"type": "function", "name": name}:
            return f" Pass the function that it was trained with: objective={name}."
    return f" {_TAKE_PARAMS}."


def _kind_of(model: Model) -> str:
    outputs = "label(s)" if model.is_multilabel else "output(s)"
    return f"the objective {model.objective_text} with {model.n_outputs} {outputs}"
