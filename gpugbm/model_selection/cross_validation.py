"""Cross-validation on one binned matrix. The ranks train all folds in step, as one job."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from gpugbm.backend import select_device
from gpugbm.callbacks.progress_bar import OpenDisplay
from gpugbm.callbacks.value_digest import digest_of
from gpugbm.data.partition import Partition
from gpugbm.estimators import GBM
from gpugbm.estimators.dataset import find_handle, handle_of, make_dataset
from gpugbm.estimators.eval_set import check_required_arguments
from gpugbm.estimators.handle import Handle, binning_params
from gpugbm.estimators.prediction import as_probabilities
from gpugbm.fold_plan import HELD_OUT_NAME, NEVER_HELD_OUT, FoldPlan, fold_name
from gpugbm.job import Progress, RankSummary, deciding_values
from gpugbm.model_selection.fold_rules import attach_columns, choose_rule
from gpugbm.notices import warn
from gpugbm.pruning import Pruner


@dataclass(frozen=True, eq=False)
class CVResult:
    """What `cv` found.

    Attributes
    ----------
    scores : dict
        For each metric, its values on the held-out rows, as an array of shape (n_rounds, n_folds).
    best_iteration : int
        The round, counted from 0, at which the folds' mean of the last metric is best. As in
        early stopping, a later round must be better by more than `early_stopping_min_delta`.
    best_score : float
        That mean, in the metric's own sign.
    predictions : ndarray
        Each row's prediction at the best round, by the fold that held it out. It has the shape of
        `predict`'s result, or for a classifier of `predict_proba`'s. A row that no fold held out,
        such as one of weight zero, has NaN. One that several did gets their mean raw score.
    folds : ndarray of shape (n_rows,)
        The last fold that held each row out, counted from 0, or -1 if none did.
    estimator : estimator
        A fitted copy of the one that was given. Its model is the mean of the folds' raw scores at
        the best round. It has a round for each round of each fold, so `best_iteration` does not
        count its rounds, and it needs no `iteration_range`.
    """

    scores: dict[str, np.ndarray] = field(repr=False)
    best_iteration: int
    best_score: float
    predictions: np.ndarray = field(repr=False)
    folds: np.ndarray = field(repr=False)
    estimator: Any


def cv(
    estimator: Any,
    X: Any,
    y: Any = None,
    folds: Any = 5,
    groups: Any = None,
    *,
    sample_weight: Any = None,
    base_margin: Any = None,
    qid: Any = None,
) -> CVResult:
    """Cross-validate an estimator. The data is binned once, and all folds share those bins.

    The folds grow round by round together, so `early_stopping_rounds` follows their mean.

    Parameters
    ----------
    estimator : a gpugbm estimator
        It is left as it is. The folds take the place of its `validation_fraction`.
    X, y, sample_weight, base_margin, qid
        As in `fit`: in memory, as Dask collections, or all in a `Dataset`.
    folds : int, array-like of shape (n_rows,) or splitter, default=5
        A number deals the rows out at random, by the estimator's `random_state`. Each fold gets its
        share of each class, and a ranker's queries stay whole. A column gives each row's fold, with
        -1 for a row that is never held out. A scikit-learn splitter, or a list of its (train, test)
        pairs, is followed as it is.
    groups : array-like of shape (n_rows,), optional
        Rows of one group are held out together. With a splitter, it is passed on to that.

    Returns
    -------
    CVResult
        With `scores`, `best_iteration`, `best_score`, `predictions`, `folds` and `estimator`.

    Examples
    --------
    >>> from gpugbm import GBMRegressor, cv
    >>> result = cv(GBMRegressor(), [[0], [1]] * 10, [0, 8] * 10)
    >>> result.scores["rmse"].shape
    (100, 5)
    >>> result.estimator.predict([[1]]).round()
    array([8.])
    """
    data = Partition(X, y, sample_weight, base_margin, qid)
    with CrossValidator(estimator, data, folds, groups) as validator:
        run = validator.run(estimator, wants_predictions=True)
        n_rows = validator.n_rows
    predictions, numbers = _join_predictions(run.summaries, run.progress, n_rows)
    return CVResult(
        run.scores, run.best_iteration, run.best_score, predictions, numbers, run.estimator
    )


@dataclass(frozen=True, eq=False)
class Run:
    """One estimator, cross-validated."""

    estimator: GBM  # a clone, fitted as the folds' mean at the best round
    progress: Progress  # of the folds' stacked model
    summaries: Sequence[RankSummary]

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """Each metric's values, float64 [round, fold]. The last metric decides."""
        history, folds = self.progress.history, range(self.progress.n_folds)
        return {
            metric: np.column_stack([history[fold_name(fold)][metric] for fold in folds])
            for metric in history[HELD_OUT_NAME]
        }

    @property
    def mean_scores(self) -> list[float]:
        """The folds' mean of the deciding metric, in each round."""
        return deciding_values(self.progress.history)

    @property
    def best_iteration(self) -> int:
        """The last round, if the metric has no value but NaN."""
        return self.progress.model.n_used_rounds - 1

    @property
    def best_score(self) -> float:
        return self.mean_scores[self.best_iteration]


class CrossValidator:
    """Data that is binned and split once, for any number of estimators. Use it in a `with` block.

    `estimator` decides the seed of the folds, and where and how the data is binned. Its class
    weights also apply to the held-out rows, unless `weighs_classes` is false.
    """

    def __init__(
        self,
        estimator: Any,
        data: Partition,
        folds: Any,
        groups: Any,
        *,
        weighs_classes: bool = True,
    ) -> None:
        refuse_other_estimators(estimator)
        self._estimator: GBM = clone_with_callbacks(estimator)
        self._params = clone_with_callbacks(estimator)._check_params_for_folds()
        self._class_weight = self._params.class_weight if weighs_classes else None
        self._data, self._folds = attach_columns(data, folds, groups), folds
        self._given = find_handle(self._data)
        outline = self._given.outline if self._given else self._data
        if self._given:
            self._given.reconcile(self._params)
        check_required_arguments(self._params.task, "cross-validation", outline)
        self._own = ExitStack()  # closes the bins that were made here
        self._binned: tuple[str, Handle] | None = None  # those bins, and what decided them

    def __enter__(self) -> Self:
        try:
            handle = self._handle_for(self._estimator)
            self._rule = choose_rule(self._data, self._folds, self._params.random_state, handle)
        except BaseException:
            self._own.close()
            raise
        self.n_rows = handle.n_rows
        return self

    def __exit__(self, *error: object) -> None:
        self._own.close()

    def check(self, estimator: GBM) -> None:
        """Raise if `run` would refuse the estimator's parameters. This reads no rows."""
        params = clone_with_callbacks(estimator)._check_params()
        if self._given:
            self._given.reconcile(params)

    def run(
        self,
        estimator: GBM,
        *,
        pruner: Pruner | None = None,
        wants_predictions: bool = False,
        open_display: OpenDisplay | None = None,
        show_warning: Callable[[str], None] = warn,
    ) -> Run:
        """Cross-validate a clone of the estimator.

        `open_display` replaces the one that `verbose` chooses. `show_warning` gets the warnings
        about the model, but not those about the cluster.
        """
        handle, fitted = self._handle_for(estimator), clone_with_callbacks(estimator)
        plan = FoldPlan(self._rule, self._class_weight, wants_predictions, pruner)
        return Run(fitted, *fitted._fit_folds(handle, plan, open_display, show_warning))

    def _handle_for(self, estimator: GBM) -> Handle:
        """The bins that an estimator needs. Only the latest are kept, to bound the memory."""
        if self._given:
            return self._given
        params = clone_with_callbacks(estimator)._check_params()
        binning = digest_of(binning_params(params))
        if self._binned is None or self._binned[0] != binning:
            self._own.close()
            self._binned = None
            dataset = make_dataset(self._data, params, self._estimator._execution)
            self._binned = binning, handle_of(self._own.enter_context(dataset))
        return self._binned[1]


def clone_with_callbacks(estimator: GBM) -> GBM:
    """An unfitted copy that has the very same callbacks, so that a user's log gets the rounds."""
    bare = copy(estimator)
    bare.__dict__.update(vars(estimator), callbacks=None)  # A copy, like a pickle, has no client.
    return clone(bare).set_params(callbacks=estimator.callbacks)


def refuse_other_estimators(estimator: Any) -> None:
    if not isinstance(estimator, GBM):
        raise TypeError(
            f"estimator must be one of gpugbm's, such as GBMRegressor(), not {estimator!r}. "
            "Transform the data first, or use scikit-learn's tools for a pipeline."
        )


def _join_predictions(
    summaries: Sequence[RankSummary], progress: Progress, n_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """The out-of-fold predictions and the fold numbers of all rows, in the user's order."""
    model = progress.model
    scores = np.zeros((model.n_outputs // progress.n_folds, n_rows))
    counts, numbers = np.zeros(n_rows, np.int16), np.full(n_rows, NEVER_HELD_OUT, np.int16)
    for summary in summaries:
        for fold, (positions, held_out) in enumerate(summary.held_out):
            scores[:, positions] += held_out
            counts[positions] += 1
            numbers[positions] = fold
    scores /= np.maximum(counts, 1)
    with select_device("cpu", 1) as device:
        predicted = model.link.inverse(scores, device)
    predicted[:, counts == 0] = np.nan
    by_row = predicted[0] if len(predicted) == 1 else np.ascontiguousarray(predicted.T)
    return by_row if model.classes is None else as_probabilities(by_row), numbers
