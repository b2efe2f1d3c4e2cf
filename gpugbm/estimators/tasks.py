"""The regressor, the classifier and the ranker."""

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags

from gpugbm.data.partition import Partition
from gpugbm.estimators import prediction
from gpugbm.estimators.base import GBM, IterationRange
from gpugbm.estimators.declaration import estimator
from gpugbm.estimators.hints import explains_keywords
from gpugbm.estimators.prediction import RowResult
from gpugbm.model.prediction import predict
from gpugbm.params import Params


@estimator
class GBMRegressor(RegressorMixin, GBM):
    """Gradient-boosted trees for regression, on one or several targets.

    Parameters
    ----------
    objective : str, Quantile, Huber, Tweedie, AFT or callable, default="squared_error"
        The loss: "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma",
        "tweedie", "cross_entropy" or "aft", or a function
        ``(y_true, raw_prediction) -> (gradient, hessian)``. Its attribute `gpugbm_base_score`, if
        any, gives the raw scores to start from.

    Examples
    --------
    >>> from gpugbm import GBMRegressor
    >>> model = GBMRegressor().fit([[0], [1], [2], [3]], [0, 0, 8, 8])
    >>> model.predict([[3]]).round()
    array([8.])
    """

    _task = "regression"
    objective: Any = Params.objective

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, base_margin: Any = None
    ) -> float:
        """Measure the coefficient of determination, R², of the predictions.

        R² does not suit two objectives. With several quantiles, this is the mean of each level's
        `sklearn.metrics.d2_pinball_score`. With `AFT`, it is Harrell's concordance index.

        Parameters
        ----------
        X, y, sample_weight, base_margin
            As in `fit`.

        Returns
        -------
        float
            With several targets, the mean of their R² values.
        """
        return self._score(Partition(X, y, sample_weight, base_margin))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@estimator
class GBMClassifier(ClassifierMixin, GBM):
    """Gradient-boosted trees for two or more classes, labelled by numbers, text or times.

    If a row can have several labels, give `y` a column of 0 and 1 for each.

    Parameters
    ----------
    objective : "log_loss" or callable, default="log_loss"
        The loss, or a function ``(y_true, raw_prediction) -> (gradient, hessian)``. Its attribute
        `gpugbm_base_score`, if any, gives the raw scores to start from.
    class_weight : dict, "balanced" or None, default=None
        A factor on the weight of each class's training rows. "balanced" gives all classes the same
        total weight. It cannot be used with several labels.

    Attributes
    ----------
    classes_ : ndarray
        The labels, sorted. If `y` had several columns, their positions.

    Examples
    --------
    >>> from gpugbm import GBMClassifier
    >>> model = GBMClassifier().fit([[0], [1]] * 10, ["no", "yes"] * 10)
    >>> model.predict([[1]]).tolist()
    ['yes']
    """

    _task = "classification"
    objective: Any = "log_loss"
    class_weight: Any = Params.class_weight

    @property
    def classes_(self) -> np.ndarray:
        classes = self._booster.classes
        if classes is None:
            raise TypeError(f"booster_ is not a classifier's, but {self._booster!r}")
        return classes

    @explains_keywords
    def predict(
        self, X: Any, *, base_margin: Any = None, iteration_range: IterationRange = None
    ) -> Any:
        """Predict each row's most likely label.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_rows, n_features)
            A frame's columns are matched by name.
        base_margin : array-like of shape (n_rows,) or (n_rows, n_classes), optional
            The raw scores to start from, as in `fit`.
        iteration_range : (start, stop), optional
            Use the rounds from `start` up to but not including `stop`. The default is all rounds
            or, after early stopping, those up to and including the best.

        Returns
        -------
        array of shape (n_rows,) or (n_rows, n_labels)
            On the GPU if `X` is and the labels are numbers. With several labels, it has a 1 for
            each whose probability is above one half, and a 0 for the others.
        """
        function = partial(prediction.predict_label, self._model, iteration_range=iteration_range)
        result = RowResult((), self.classes_.dtype, labels=self.classes_)
        if self._model.is_multilabel:
            result = self._raw_result._replace(dtype=np.intp)
        return self._map_rows(function, X, base_margin, result)

    @explains_keywords
    def predict_proba(
        self, X: Any, *, base_margin: Any = None, iteration_range: IterationRange = None
    ) -> Any:
        """Predict the probability of each class.

        Parameters
        ----------
        X, base_margin, iteration_range
            As in `predict`.

        Returns
        -------
        array of shape (n_rows, n_classes)
            In the order of `classes_`. With several labels, a row's need not add up to one.
        """
        function = partial(prediction.predict_proba, self._model, iteration_range=iteration_range)
        result = RowResult(self.classes_.shape, names=prediction.output_names(self._model))
        return self._map_rows(function, X, base_margin, result)

    @explains_keywords
    def decision_function(
        self, X: Any, *, base_margin: Any = None, iteration_range: IterationRange = None
    ) -> Any:
        """Predict raw scores: the sum of the trees, before it is turned into probabilities.

        Parameters
        ----------
        X, base_margin, iteration_range
            As in `predict`.

        Returns
        -------
        array of shape (n_rows,) or (n_rows, n_classes)
            With two classes, the log odds of the second.
        """
        function = partial(predict, self._model, raw=True, iteration_range=iteration_range)
        return self._map_rows(function, X, base_margin, self._raw_result)

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, base_margin: Any = None
    ) -> float:
        """Measure the share of rows whose label is predicted correctly.

        Parameters
        ----------
        X, y, sample_weight, base_margin
            As in `fit`.

        Returns
        -------
        float
            With several labels, a row counts only if all are predicted correctly.
        """
        return self._score(Partition(X, y, sample_weight, base_margin))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@estimator
class GBMRanker(GBM):
    """Gradient-boosted trees that order the rows of each query: LambdaMART for NDCG.

    Parameters
    ----------
    objective : "ndcg" or callable, default="ndcg"
        The measure of a query's order that training maximises, or a function
        ``(y_true, raw_prediction, qid) -> (gradient, hessian)``, which is given whole queries.
    """

    _task = "ranking"
    objective: Any = "ndcg"

    @explains_keywords
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        qid: Any = None,
        base_margin: Any = None,
        eval_set: Any = None,
    ) -> Self:
        """Grow the trees. If this fails, the estimator stays as it was.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_rows, n_features), or Dataset
            On the host or on a GPU. NaN and null are missing values. A `Dataset` brings its own
            `y`, weights, queries and margins.
        y : array-like of shape (n_rows,)
            Relevance, from 0 to 31. A row's gain is ``2 ** y - 1``.
        sample_weight : array-like of shape (n_rows,), optional
            One for each row, not for each query. A row of weight zero is treated as absent.
        qid : array-like of shape (n_rows,)
            Each row's query. Required; the rows of a query need not be adjacent.
        base_margin : array-like of shape (n_rows,), optional
            Each row's raw score before the first tree.
        eval_set : list of EvalSet, optional
            The data sets on which `eval_metric` is computed after each round. Each needs a `qid`.

        Returns
        -------
        self
        """
        return self._fit(Partition(X, y, sample_weight, base_margin, qid), eval_set)

    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        qid: Any = None,
        base_margin: Any = None,
    ) -> float:
        """Measure the mean NDCG of the queries, as ``eval_metric="ndcg"`` does.

        Parameters
        ----------
        X, y, sample_weight, qid, base_margin
            As in `fit`.

        Returns
        -------
        float
        """
        return self._score(Partition(X, y, sample_weight, base_margin, qid))
