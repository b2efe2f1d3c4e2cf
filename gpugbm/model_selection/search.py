"""`GBMSearchCV`, as scikit-learn sees it. `candidates.py` says what it tries, and `race.py` how."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, ClassVar, Self

import numpy as np
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from gpugbm.callbacks.progress_bar import wants_bar
from gpugbm.data.partition import Partition
from gpugbm.estimators.hints import explains_keywords
from gpugbm.model_selection.candidates import list_candidates, naming_candidate
from gpugbm.model_selection.cross_validation import (
    CrossValidator,
    clone_with_callbacks,
    refuse_other_estimators,
)
from gpugbm.model_selection.race import Outcome, race


def _estimator_has(method: str) -> Callable[["GBMSearchCV"], bool]:
    return lambda search: hasattr(search.estimator, method)


class GBMSearchCV(MetaEstimatorMixin, BaseEstimator):
    """Find good parameters by cross-validation, and predict with the best candidate's folds.

    The data is binned and split once. Each candidate is scored at its best round, by the folds'
    mean of the last `eval_metric`. It stops once that no longer improves, and is pruned once it is
    unlikely to catch up with an earlier candidate.

    Parameters
    ----------
    estimator : a gpugbm estimator
        It is left as it is. Its `verbose` decides whether the search draws a progress bar.
    param_grid : dict of lists, list of such dicts or None, default=None
        The values to try for each parameter, in every combination. None tries built-in candidates,
        which keep every parameter of `estimator` that is not at its default.
    folds : int, array-like of shape (n_rows,) or splitter, default=5
        As in `cv`. All candidates get the same folds.

    Attributes
    ----------
    best_estimator_ : estimator
        The mean of the best candidate's folds at its best round. Nothing is fitted again.
    best_params_ : dict
        That candidate, for `set_params`, with the rounds up to its best as `n_estimators`.
    best_score_ : float
        Its `mean_test_score`. As in scikit-learn, greater is better, so a loss is negated.
    best_index_ : int
        Its position in `cv_results_`.
    cv_results_ : dict of arrays
        The columns of a table with a row for each candidate. `params`, `param_<name>`,
        `split<k>_test_score`, `mean_test_score`, `std_test_score`, `rank_test_score` and
        `mean_fit_time` are as in scikit-learn. `mean_<metric>` has each metric, not negated.
        All scores are of the round `best_iteration`, among the `n_rounds` that were grown.
        `pruned` says whether the candidate was given up while it still improved.
    n_splits_ : int
        The number of folds.
    classes_, n_features_in_, feature_names_in_
        Those of `best_estimator_`.

    Examples
    --------
    >>> from gpugbm import GBMRegressor, GBMSearchCV
    >>> X, y = [[0], [1], [2], [3]] * 10, [0, 8, 0, 8] * 10
    >>> search = GBMSearchCV(GBMRegressor(), {"max_depth": [1, 3]}).fit(X, y)
    >>> search.best_params_
    {'max_depth': 3, 'n_estimators': 100}
    >>> search.predict([[3]]).round()
    array([8.])
    """

    # Under scikit-learn's metadata routing, these arrive without the user having to request them.
    __metadata_request__fit: ClassVar = {"base_margin": True, "groups": True}
    __metadata_request__score: ClassVar = {"base_margin": True}

    def __init__(self, estimator: Any, param_grid: Any = None, folds: Any = 5) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.folds = folds

    @explains_keywords
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        base_margin: Any = None,
        qid: Any = None,
        groups: Any = None,
    ) -> Self:
        """Check all candidates, and then try them. If this fails, the search stays as it was.

        Parameters
        ----------
        X, y, sample_weight, base_margin, qid
            As in the estimator's `fit`: in memory, as Dask collections, or all in a `Dataset`.
        groups : array-like of shape (n_rows,), optional
            As in `cv`: rows of one group are held out together.

        Returns
        -------
        self
        """
        refuse_other_estimators(self.estimator)
        has_bar = wants_bar(self.estimator.verbose)
        candidates = list_candidates(self.estimator, self.param_grid)
        first = candidates[0]
        validator = CrossValidator(
            # The first candidate's bins are needed first, but no candidate's seed makes the folds.
            clone_with_callbacks(first.estimator).set_params(
                random_state=self.estimator.random_state
            ),
            Partition(X, y, sample_weight, base_margin, qid),
            self.folds,
            groups,
            # Scores can be compared only if the held-out rows have the same weights in all.
            weighs_classes=all(
                one.params.class_weight == first.params.class_weight for one in candidates
            ),
        )
        for candidate in candidates:
            with naming_candidate(candidate.changes):
                validator.check(candidate.estimator)
        with validator:
            candidates = [one for one in candidates if one.min_rows <= validator.n_rows]
            outcomes, winner = race(validator, candidates, has_bar=has_bar)

        best = winner.outcome
        rounds = {"n_estimators": best.best_iteration + 1}
        self.best_estimator_: Any = winner.estimator.set_params(**rounds)
        self.best_params_ = best.candidate.changes | rounds
        self.best_score_, self.best_index_ = best.score, outcomes.index(best)
        self.cv_results_ = _tabulate(outcomes)
        self.n_splits_ = len(best.fold_scores)
        return self

    def predict(self, X: Any, **options: Any) -> Any:
        """Call `predict` of `best_estimator_`.

        Parameters
        ----------
        X, options
            As for the estimator, such as ``base_margin=``.
        """
        return self._best.predict(X, **options)

    @available_if(_estimator_has("predict_proba"))
    def predict_proba(self, X: Any, **options: Any) -> Any:
        """Call `predict_proba` of `best_estimator_`.

        Parameters
        ----------
        X, options
            As for the estimator.
        """
        return self._best.predict_proba(X, **options)

    @available_if(_estimator_has("decision_function"))
    def decision_function(self, X: Any, **options: Any) -> Any:
        """Call `decision_function` of `best_estimator_`.

        Parameters
        ----------
        X, options
            As for the estimator.
        """
        return self._best.decision_function(X, **options)

    def predict_contributions(self, X: Any, **options: Any) -> Any:
        """Call `predict_contributions` of `best_estimator_`.

        Parameters
        ----------
        X, options
            As for the estimator.
        """
        return self._best.predict_contributions(X, **options)

    def predict_interactions(self, X: Any, **options: Any) -> Any:
        """Call `predict_interactions` of `best_estimator_`.

        Parameters
        ----------
        X, options
            As for the estimator.
        """
        return self._best.predict_interactions(X, **options)

    def apply(self, X: Any, **options: Any) -> Any:
        """Call `apply` of `best_estimator_`.

        Parameters
        ----------
        X, options
            As for the estimator.
        """
        return self._best.apply(X, **options)

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, qid: Any = None, base_margin: Any = None
    ) -> float:
        """Call `score` of `best_estimator_`, which does not go by `eval_metric`.

        Parameters
        ----------
        X, y, sample_weight, qid, base_margin
            As for the estimator. Only a ranker takes `qid`.
        """
        queries = {} if qid is None else {"qid": qid}
        return self._best.score(X, y, sample_weight, base_margin=base_margin, **queries)

    @property
    def classes_(self) -> np.ndarray:
        return self._best.classes_

    @property
    def n_features_in_(self) -> int:
        return self._best.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self._best.feature_names_in_

    @property
    def _best(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def __sklearn_tags__(self) -> Tags:
        return deepcopy(get_tags(self.estimator))


def _tabulate(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    grid = [outcome.candidate.changes for outcome in outcomes]
    columns: dict[str, Any] = {"params": grid}
    for name in sorted(set().union(*grid)):
        # Filled one by one, since a value may itself be a list.
        columns[f"param_{name}"] = column = np.ma.masked_all(len(grid), object)
        for index, changes in enumerate(grid):
            if name in changes:
                column[index] = changes[name]
    for metric in outcomes[0].metrics:
        columns[f"mean_{metric}"] = np.array([one.metrics[metric] for one in outcomes])
    by_fold = np.column_stack([outcome.fold_scores for outcome in outcomes])
    columns |= {f"split{fold}_test_score": scores for fold, scores in enumerate(by_fold)}
    means = np.array([outcome.score for outcome in outcomes])
    return columns | {
        "mean_test_score": means,
        "std_test_score": by_fold.std(axis=0),
        "rank_test_score": rankdata(-np.fmax(means, -np.inf), "min").astype(np.int32),  # NaN last
        "mean_fit_time": np.array([outcome.seconds for outcome in outcomes]) / len(by_fold),
        "best_iteration": np.array([outcome.best_iteration for outcome in outcomes]),
        "n_rounds": np.array([outcome.n_rounds for outcome in outcomes]),
        "pruned": np.array([outcome.is_pruned for outcome in outcomes]),
    }
