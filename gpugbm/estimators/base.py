"""What all estimators share: the way from `fit` to the training loop, and the fitted state.

`fit` checks its arguments and makes two things: a `Job`, which tells the ranks what to do, and a
`Monitor`, which stays in this process and receives the trees. `_train` hands both to
`training.train`. A `Dataset`'s handle does so in its place, where the bins lie.

The Dask estimators override only where the work runs: `_execution`, `_train`, `_map_rows` and
`_score_rows`.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpugbm.backend import check_request
from gpugbm.booster import Booster, model_of
from gpugbm.callbacks.checkpoints import Checkpoints
from gpugbm.callbacks.event import check_callbacks
from gpugbm.callbacks.monitor import Monitor, Start
from gpugbm.callbacks.progress_bar import Bar, Log, OpenDisplay, wants_bar
from gpugbm.data.partition import Partition, target_names
from gpugbm.data.schema import Schema
from gpugbm.estimators import prediction, scoring
from gpugbm.estimators.dataset import find_handle, refuse_dataset
from gpugbm.estimators.declaration import estimator
from gpugbm.estimators.eval_set import (
    check_fit_arguments,
    check_required_arguments,
    check_target_order,
    name_eval_sets,
)
from gpugbm.estimators.execution import Execution, train_locally
from gpugbm.estimators.handle import Handle
from gpugbm.estimators.hints import (
    explain_unknown,
    explains_keywords,
    refuse_other_libraries_values,
)
from gpugbm.estimators.parameters import Parameters
from gpugbm.estimators.plain_params import from_plain, to_plain
from gpugbm.estimators.prediction import RowResult
from gpugbm.estimators.warm_start import Ending, find_warm_start
from gpugbm.fold_plan import FoldPlan, plan_validation
from gpugbm.job import Job, Progress, RankSummary, deciding_values
from gpugbm.metrics import resolve_metrics
from gpugbm.model.fit_record import FitRecord, History, first_values, has_rounds
from gpugbm.model.model import Model
from gpugbm.model.prediction import predict, predict_contributions, predict_interactions, tree_range
from gpugbm.notices import warn
from gpugbm.objectives import resolve_objective
from gpugbm.objectives.custom import pin_base_score
from gpugbm.params import Params, Task
from gpugbm.report import Report

IterationRange = tuple[int, int] | None
_Generator = np.random.RandomState | np.random.Generator


@estimator
class GBM(Parameters, BaseEstimator):
    """The base class of all gpugbm estimators.

    Attributes
    ----------
    booster_ : Booster
        The trained model, which saves, loads and predicts on its own. Assign a loaded one to a new
        estimator to predict with it, or pass it as `warm_start` to train on.
    report_ : Report
        Where the fit ran, and what it cost.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of str
        The columns' names. It is set only if the training data had names.
    feature_importances_ : ndarray
        Each column's share of the gain of all splits.
    evals_result_ : dict
        ``evals_result_[eval_set_name][metric_name]`` lists the metric's value in each round.
    best_iteration_ : int or None
        The round that early stopping chose, counted from 0; None without early stopping.
    best_score_ : float or None
        The value that the metric which early stopping follows had in that round.
    """

    _task: ClassVar[Task]
    # Under scikit-learn's metadata routing, a search passes `base_margin` to both methods without
    # the user having to request it.
    __metadata_request__fit: ClassVar = {"base_margin": True}
    __metadata_request__score: ClassVar = {"base_margin": True}

    @explains_keywords
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        base_margin: Any = None,
        eval_set: Any = None,
    ) -> Self:
        """Grow the trees. If this fails, the estimator stays as it was.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_rows, n_features), or Dataset
            On the host or on a GPU. NaN and null are missing values. A `Dataset` brings its own
            `y`, weights and margins.
        y : array-like of shape (n_rows,) or (n_rows, n_columns)
            Targets or labels. Several targets, several labels of 0 and 1, and the two bounds of
            `AFT` are columns.
        sample_weight : array-like of shape (n_rows,), optional
            A row of weight zero is treated as if it were absent.
        base_margin : array-like of shape (n_rows,) or (n_rows, n_outputs), optional
            Each row's raw score before the first tree, such as the log of an exposure. The first
            round fits an intercept on top of it.
        eval_set : list of (X, y) or of EvalSet, optional
            The data sets on which `eval_metric` is computed after each round.

        Returns
        -------
        self
        """
        return self._fit(Partition(X, y, sample_weight, base_margin), eval_set)

    def _fit(self, data: Partition, eval_set: Any) -> Self:
        # Check all that needs no rows, before any are read or sent to a cluster.
        params = self._check_params()
        eval_data = name_eval_sets(eval_set)
        handle, names_in_y = find_handle(data), target_names(data.y)
        if handle:
            params, data, names_in_y = handle.reconcile(params), handle.outline, handle.target_names
        job = self._make_job(params, tuple(eval_data), plan_validation(params))
        notices = check_fit_arguments(
            params, data, names_in_y, eval_data, has_callbacks=job.has_callbacks
        )

        if warm_start := find_warm_start(self, params):
            if isinstance(self.random_state, _Generator):
                params = warm_start.with_same_held_out_rows(params)
                job = replace(job, params=params, folds=plan_validation(params))
            job = warm_start.adapt(job, has_margin=data.base_margin is not None)
            if handle:
                handle.check_can_continue(warm_start.model)
        start = partial(warm_start.progress, job, resolve_objective(params)) if warm_start else None
        with self._make_monitor(job, start, warm_start and warm_start.identity) as monitor:
            monitor.notify(notices)
            if handle:
                report, _ = handle.train(job, list(eval_data.values()), monitor, self._execution)
            else:
                report = self._train(job, data, list(eval_data.values()), monitor)

        progress = monitor.progress
        assert progress is not None
        history = first_values(progress.history, progress.model.n_rounds)
        self._store_fit(progress.averaged_model, monitor.annotate(report), history, names_in_y)
        self._ending = Ending(params.learning_rate, progress.learning_rate, monitor.digest)
        return self

    def _fit_folds(
        self,
        handle: Handle,
        plan: FoldPlan,
        open_display: OpenDisplay | None,
        show_warning: Callable[[str], None],
    ) -> tuple[Progress, list[RankSummary]]:
        """Cross-validate, and become the folds' mean at their best round."""
        params = replace(handle.reconcile(self._check_params_for_folds()), validation_fraction=None)
        job = self._make_job(params, (), plan)
        identity = plan.pruner and tuple(plan.pruner)
        with self._make_monitor(job, None, identity, open_display, show_warning) as monitor:
            report, summaries = handle.train(job, [], monitor, self._execution)
        progress = monitor.progress
        assert progress is not None
        mean = progress.averaged_model
        assert mean.record is not None
        rounds = {"n_estimators": progress.model.n_used_rounds}
        record = replace(mean.record, params=mean.record.params | rounds)
        model = mean.with_trees(mean.used_trees, None).with_record(record)
        # It gets no history, as the folds' rounds are not its own.
        self._store_fit(model, monitor.annotate(report), {}, handle.target_names)
        return progress, summaries

    def _store_fit(
        self, model: Model, report: Report, history: History, names_in_y: list[str]
    ) -> None:
        self.report_ = report
        self.booster_: Booster = Booster(model)
        self.evals_result_: History = history
        self._target_names = names_in_y

    def _train(
        self, job: Job, data: Partition, eval_data: list[Partition], monitor: Monitor
    ) -> Report:
        return train_locally(job, [data], eval_data, monitor, self._execution)[0]

    @property
    def _execution(self) -> Execution:
        return Execution(self.device, self.n_jobs)

    def _check_params(self) -> Params:
        """Check every parameter that needs no rows, and return those that decide the model."""
        params = self._make_params()
        check_request(self.device, self.n_jobs)
        refuse_other_libraries_values("objective", params.objective)
        refuse_other_libraries_values("eval_metric", params.eval_metric)
        refuse_other_libraries_values("callbacks", self.callbacks)
        for name in ("categorical_features", "interaction_constraints"):
            if isinstance(value := getattr(params, name), str):  # Text in a list names a column.
                refuse_other_libraries_values(name, value)
        resolve_metrics(params, resolve_objective(params))
        return params

    def _check_params_for_folds(self) -> Params:
        if isinstance(self.warm_start, Booster):
            raise ValueError(
                "Cross-validation cannot start from the Booster in warm_start. To validate rounds "
                "on top of it, pass its raw scores as base_margin."
            )
        return self._check_params()

    def _make_params(self) -> Params:
        """The parameters that decide the model, checked, with "auto" and the seed resolved."""
        # `get_params` would miss those that a subclass's `__init__` fixes or takes as `**options`.
        declared = {field.name for field in fields(self)}
        names = (field.name for field in fields(Params) if field.name in declared)
        values = {name: from_plain(name, getattr(self, name)) for name in names}
        if isinstance(self.max_depth, str) and self.max_depth == "auto":
            values["max_depth"] = Params.max_depth if self.max_leaves is None else None
        values["objective"] = pin_base_score(values["objective"])
        values["random_state"] = _seed_of(from_plain("random_state", self.random_state))
        return Params(task=self._task, **values)

    def _make_job(self, params: Params, eval_names: tuple[str, ...], folds: FoldPlan | None) -> Job:
        has_checkpoints = self.checkpoint_dir is not None
        is_continuable = folds is None or not folds.is_cross_validation
        return Job(
            params,
            eval_names,
            # The data's digest names a checkpoint. It also tells a later warm start whether this
            # fit's metric values can be compared with its own.
            wants_digest=has_checkpoints or (is_continuable and bool(params.early_stopping_rounds)),
            has_checkpoints=has_checkpoints,
            has_callbacks=bool(check_callbacks(self.callbacks)),
            folds=folds,
        )

    def _make_monitor(
        self,
        job: Job,
        start: Start | None,
        identity: object,
        open_display: OpenDisplay | None = None,
        show_warning: Callable[[str], None] = warn,
    ) -> Monitor:
        """`start` gives the trees to go on from, and a checkpoint's name hashes `identity`."""
        callbacks, bar = check_callbacks(self.callbacks), wants_bar(self.verbose)
        checkpoints = None
        if self.checkpoint_dir is not None:
            context = (job.eval_names, identity)
            checkpoints = Checkpoints(self.checkpoint_dir, job.params, callbacks, context)
        return Monitor(
            job.params.n_estimators,
            callbacks=callbacks,
            open_display=open_display or (Bar if bar else Log),
            show_warning=show_warning,
            checkpoints=checkpoints,
            warm_start=start,
            fits_intercept=resolve_objective(job.params).fits_intercept,
            make_record=partial(_make_record, job),
        )

    @explains_keywords
    def predict(
        self, X: Any, *, base_margin: Any = None, iteration_range: IterationRange = None
    ) -> Any:
        """Predict on the target's scale.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_rows, n_features), dict or list of dicts
            A frame's columns, and a dict's keys, are matched by name. A dict is one row.
        base_margin : array-like of shape (n_rows,) or (n_rows, n_outputs), optional
            The raw scores to start from, as in `fit`.
        iteration_range : (start, stop), optional
            Use the rounds from `start` up to but not including `stop`. The default is all rounds
            or, after early stopping, those up to and including the best.

        Returns
        -------
        array of shape (n_rows,) or (n_rows, n_outputs)
            On the GPU if `X` is.
        """
        function = partial(predict, self._model, iteration_range=iteration_range)
        return self._map_rows(function, X, base_margin, self._raw_result)

    @explains_keywords
    def predict_contributions(
        self, X: Any, *, base_margin: Any = None, iteration_range: IterationRange = None
    ) -> Any:
        """Split each raw score into the columns' exact SHAP values, and a bias.

        Parameters
        ----------
        X, base_margin, iteration_range
            As in `predict`.

        Returns
        -------
        array of shape (n_rows, n_features + 1) or (n_rows, n_outputs, n_features + 1)
            The bias is the last entry. The entries of a row add up to its raw score.
        """
        function = partial(predict_contributions, self._model, iteration_range=iteration_range)
        shape = (*self._raw_result.shape, self.n_features_in_ + 1)
        result = RowResult(shape, names=prediction.contribution_names(self._model))
        return self._map_rows(function, X, base_margin, result)

    @explains_keywords
    def predict_interactions(
        self, X: Any, *, base_margin: Any = None, iteration_range: IterationRange = None
    ) -> Any:
        """Split each SHAP value into a main effect and exact interactions with the other columns.

        Parameters
        ----------
        X, base_margin, iteration_range
            As in `predict`.

        Returns
        -------
        array of shape (n_rows, [n_outputs,] n_features + 1, n_features + 1)
            Symmetric matrices, with the main effects and then the bias on the diagonal. Summing
            over the last axis gives `predict_contributions`.
        """
        function = partial(predict_interactions, self._model, iteration_range=iteration_range)
        side = self.n_features_in_ + 1
        result = RowResult((*self._raw_result.shape, side, side))
        return self._map_rows(function, X, base_margin, result)

    @explains_keywords
    def apply(self, X: Any, *, iteration_range: IterationRange = None) -> Any:
        """Find the leaf that each row reaches in each tree.

        Parameters
        ----------
        X, iteration_range
            As in `predict`.

        Returns
        -------
        array of shape (n_rows, n_trees)
            Node numbers, as in `Booster.trees_to_dataframe`.
        """
        function = partial(prediction.find_leaves, self._model, iteration_range=iteration_range)
        trees = tree_range(self._model, iteration_range)
        names = (f"tree_{tree}" for tree in range(trees.start, trees.stop))
        result = RowResult((trees.stop - trees.start,), np.int32, names, takes_margin=False)
        return self._map_rows(function, X, None, result)

    def _map_rows(
        self, function: prediction.Predict, X: Any, base_margin: Any, result: RowResult
    ) -> Any:
        """Apply a prediction function to all rows. Only Dask needs `result`, to stay lazy."""
        return function(X, base_margin=base_margin, device=self.device, n_jobs=self.n_jobs)

    def _score(self, data: Partition) -> float:
        refuse_dataset(data.X, "score")
        check_required_arguments(self._task, "score", data)
        check_target_order(vars(self).get("_target_names", []), data.y, "score")
        return self._score_rows(data)

    def _score_rows(self, data: Partition) -> float:
        return scoring.score_rows(
            self._task, self._model, data, device=self.device, n_jobs=self.n_jobs
        )

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name, and return the estimator."""
        names = (name.partition("__")[0] for name in params)
        if message := explain_unknown(type(self).__name__, names, self.get_params(deep=False)):
            raise ValueError(message)
        return super().set_params(**params)

    @property
    def n_features_in_(self) -> int:
        return self._model.schema.n_features

    @property
    def feature_names_in_(self) -> np.ndarray:
        names = self._booster.feature_names
        if names is None:
            raise AttributeError("feature_names_in_ is not set: the training data had no names")
        return np.array(names, dtype=object)

    @property
    def feature_importances_(self) -> np.ndarray:
        return self._booster.feature_importances()

    @property
    def best_iteration_(self) -> int | None:
        return self._booster.best_iteration

    @property
    def best_score_(self) -> float | None:
        # `evals_result_` may be an earlier fit's, if the user has assigned the booster.
        model, best = self._model, self.best_iteration_
        history = model.record.history if model.record else vars(self).get("evals_result_", {})
        if best is None or not history or not (model.record or has_rounds(history, model.n_rounds)):
            return None
        return deciding_values(history)[best]

    @property
    def _booster(self) -> Booster:
        if "booster_" not in vars(self):  # scikit-learn's check is slower than predicting a row
            check_is_fitted(self, "booster_")
        return self.booster_

    @property
    def _model(self) -> Model:
        return model_of(self._booster)

    @property
    def _raw_result(self) -> RowResult:
        """The shape and the names of one row's raw scores."""
        n_outputs = self._booster.n_outputs
        if n_outputs == 1:
            return RowResult(())
        return RowResult((n_outputs,), names=prediction.output_names(self._model))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.target_tags.required = True
        return tags


def _make_record(job: Job, schema: Schema, digest: str | None) -> FitRecord:
    # Checkpoints and clusters take the digest too, but they must not show in the model's file.
    if job.params.early_stopping_rounds is None or job.is_cross_validation:
        digest = None
    return FitRecord(job.params.task, to_plain(job.params, schema), digest)


def _seed_of(random_state: Any) -> Any:
    if isinstance(random_state, _Generator):
        return int.from_bytes(random_state.bytes(4))
    return Params.random_state if random_state is None else random_state
