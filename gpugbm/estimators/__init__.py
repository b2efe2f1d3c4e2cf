"""The scikit-learn face. The Dask estimators extend these classes."""

from gpugbm.estimators.base import GBM
from gpugbm.estimators.declaration import estimator
from gpugbm.estimators.tasks import GBMClassifier, GBMRanker, GBMRegressor

__all__ = ["GBM", "GBMClassifier", "GBMRanker", "GBMRegressor", "estimator"]
