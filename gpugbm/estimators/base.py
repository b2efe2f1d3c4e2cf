"""What all estimators share: the way from `fit` to the training loop, and the fitted state."""

from dataclasses import fields
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpugbm.backend import check_request, select_device
from gpugbm.booster import Booster, model_of
from gpugbm.callbacks.checkpoints import Checkpoints
from gpugbm.callbacks.event import check_callbacks
from gpugbm.callbacks.monitor import Monitor
from gpugbm.callbacks.progress_bar import wants_bar
from gpugbm.checks import check_flag
from gpugbm.collective import SingleRank
from gpugbm.data.partition import Partition
from gpugbm.estimators import prediction, scoring
from gpugbm.estimators.declaration import estimator
from gpugbm.estimators.eval_set import check_fit_arguments, check_required_arguments, name_eval_sets
from gpugbm.estimators.hints import (
    explain_unknown,
    explains_keywords,
    refuse_other_libraries_values,
)
from gpugbm.estimators.parameters import Parameters
from gpugbm.estimators.prediction import RowResult
from gpugbm.estimators.warm_start import Ending, WarmStart
from gpugbm.job import History, Job
from gpugbm.metrics import resolve_metrics
from gpugbm.model.model import Model
from gpugbm.model.prediction import predict, predict_contributions, tree_range
from gpugbm.objectives import resolve_objective
from gpugbm.params import Params, Task
from gpugbm.report import Report, join_summaries
from gpugbm.training.train import train

IterationRange = tuple[int, int] | None


@estimator
class GBM(Parameters, BaseEstimator):
    """The base of the estimators. `_train`, `_map_rows` and `_score_rows` say where the work runs.

    Attributes
    ----------
    booster_ : Booster
        The trained model, which saves, loads and predicts on its own. Assign a loaded one to a new
        estimator to predict with it, or to continue it by a warm start.
    report_ : Report
        Where the fit ran, and what it cost.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of str
        Their names, if the training data had any.
    feature_importances_ : ndarray
        Each column's share of the gain of all splits.
    evals_result_ : dict
        ``evals_result_[eval_set_name][metric_name]`` lists a score for each round.
    best_iteration_ : int or None
        The best round, counted from 0, under early stopping.
    """

    _task: ClassVar[Task]
    # Under scikit-learn's metadata routing, rows are scored with the margin that they have.
    __metadata_request__fit: ClassVar = {"base_margin": True}
    __metadata_request__score: ClassVar = {"base_margin": True}

    def _train(
        self, job: Job, data: Partition, eval_data: list[Partition], monitor: Monitor
    ) -> Report:
        """Run the job. The model reaches the caller through the monitor."""
        alone = SingleRank()
        eval_partitions = [[partition] for partition in eval_data]
        with select_device(self.device, self.n_jobs) as device:
            summary = train(job, [data], eval_partitions, device, alone, monitor)
        return join_summaries({"local": summary}, alone.transport)

    def _map_rows(
        self, function: prediction.Predict, X: Any, base_margin: Any, result: RowResult
    ) -> Any:
        """Apply the function to all rows."""
        return function(X, base_margin=base_margin, device=self.device, n_jobs=self.n_jobs)

    def _score_rows(self, data: Partition) -> float:
        columns = scoring.score_inputs(
            self._task, self._model, data, device=self.device, n_jobs=self.n_jobs
        )
        if not columns:
            raise ValueError(scoring.NO_ROWS)
        return scoring.SCORE_FUNCTIONS[self._task](*columns)

    @explains_keywords
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        base_margin: Any = None,
        eval_set: Any = None,
    ) -> Self:
        """Grow the trees. If this fails, the estimator stays as it was.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_rows, n_features)
            On the host or on a GPU. NaN and null are missing values.
        y : array-like of shape (n_rows,)
            Targets or labels. A regressor also takes (n_rows, n_targets).
        sample_weight : array-like of shape (n_rows,), optional
            A row of weight zero is as good as absent.
        base_margin : array-like of shape (n_rows,) or (n_rows, n_outputs), optional
            The raw scores to start from. The first round adds the best constant to them.
        eval_set : list of (X, y) or of EvalSet, optional
            Rows to score after each round.

        Returns
        -------
        self
        """
        return self._fit(Partition(X, y, sample_weight, base_margin), eval_set)

    def _fit(self, data: Partition, eval_set: Any) -> Self:
        params = self._make_params()
        check_request(self.device, self.n_jobs)
        eval_data = name_eval_sets(eval_set)
        notices = check_fit_arguments(params, data, eval_data)
        job, monitor = self._plan(params, tuple(eval_data), data.base_margin is not None)
        with monitor:
            monitor.notify(notices)
            report = self._train(job, data, list(eval_data.values()), monitor)
        progress = monitor.progress
        assert progress is not None
        self.report_ = monitor.annotate(report)
        self.booster_: Booster = Booster(progress.model)
        self.evals_result_: History = progress.history
        self._ending = Ending(params.learning_rate, progress.learning_rate, monitor.digest)
        return self

    def _score(self, data: Partition) -> float:
        check_required_arguments(self._task, "score", data)
        return self._score_rows(data)

    def _plan(
        self, params: Params, eval_names: tuple[str, ...], has_margin: bool
    ) -> tuple[Job, Monitor]:
        """What the ranks are to do, and what follows them here. Checks all that needs no data."""
        refuse_other_libraries_values("objective", params.objective)
        refuse_other_libraries_values("eval_metric", params.eval_metric)
        objective = resolve_objective(params, 2 if params.task == "classification" else None)
        resolve_metrics(params, objective)
        callbacks, bar = check_callbacks(self.callbacks), wants_bar(self.verbose)
        has_checkpoints = self.checkpoint_dir is not None
        job = Job(
            params,
            eval_names,
            wants_digest=has_checkpoints or params.early_stopping_rounds is not None,
            has_checkpoints=has_checkpoints,
            has_callbacks=bool(callbacks),
        )
        start = checkpoints = origin = None
        if check_flag("warm_start", self.warm_start) and "booster_" in vars(self):
            # A booster that was loaded and assigned comes with neither.
            history, ending = vars(self).get("evals_result_", {}), vars(self).get("_ending")
            warm = WarmStart(self._model, history, ending)
            job, start = warm.adapt(job, has_margin), partial(warm.progress, job, objective)
            origin = (warm.model.with_more_trees((), None).fingerprint, warm.history, warm.ending)
        if self.checkpoint_dir is not None:
            checkpoints = Checkpoints(self.checkpoint_dir, params, callbacks, (eval_names, origin))
        return job, Monitor(
            params.n_estimators,
            callbacks=callbacks,
            bar=bar,
            checkpoints=checkpoints,
            start=start,
            fits_intercept=objective.fits_intercept,
        )

    def _make_params(self) -> Params:
        given = self.get_params(deep=False)
        values = {field.name: given[field.name] for field in fields(Params) if field.name in given}
        if isinstance(self.max_depth, str) and self.max_depth == "auto":
            values["max_depth"] = Params.max_depth if self.max_leaves is None else None
        values["random_state"] = _seed_of(self.random_state)
        return Params(task=self._task, **values)

    @explains_keywords
    def predict(
        self, X: Any, *, base_margin: Any = None, iteration_range: IterationRange = None
    ) -> Any:
        """Predict on the target's scale.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_rows, n_features)
            A frame's columns are matched by name.
        base_margin : array-like of shape (n_rows,) or (n_rows, n_outputs), optional
            The raw scores to start from, as in `fit`.
        iteration_range : (int, int), optional
            Use the rounds from the first up to, but without, the second. The default is all of
            them or, after early stopping, those up to the best.

        Returns
        -------
        array of shape (n_rows,) or (n_rows, n_targets)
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
            The bias comes last.
        """
        function = partial(predict_contributions, self._model, iteration_range=iteration_range)
        shape = (*self._raw_result.shape, self.n_features_in_ + 1)
        result = RowResult(shape, names=prediction.contribution_names(self._model))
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
        return self._map_rows(
            function, X, None, RowResult((trees.stop - trees.start,), np.int32, names)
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
    def _booster(self) -> Booster:
        if "booster_" not in vars(self):  # scikit-learn's check is slower than predicting a row
            check_is_fitted(self, "booster_")
        return self.booster_

    @property
    def _model(self) -> Model:
        return model_of(self._booster)

    @property
    def _raw_result(self) -> RowResult:
        """One row's raw scores."""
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


def _seed_of(random_state: Any) -> Any:
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(4))
    return Params.random_state if random_state is None else random_state
