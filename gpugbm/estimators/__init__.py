"""The scikit-learn estimators. Those for Dask extend them, in `gpugbm.dask.estimators`.

base.py         `GBM`: the way from `fit` to `training.train`, and the fitted state
execution.py    the parameters that say where work runs, and the run in this process
tasks.py        the regressor, the classifier and the ranker
parameters.py   the parameters that all of them take, with their documentation
declaration.py  `@estimator`, which makes `__init__` and the docstring from those declarations
dataset.py      `Dataset`: rows that are binned once, for many fits
handle.py       what is behind a `Dataset`, and its form for rows in this process
eval_set.py     `EvalSet`, and the checks of `fit`'s arguments that need no rows
warm_start.py   continues an earlier fit
plain_params.py the parameters as JSON, for a model to record
prediction.py   the prediction methods, as functions that can be sent to a worker
scoring.py      the `score` method, likewise
concordance.py  the score of censored times
hints.py        advice for a user who passes XGBoost's or LightGBM's names
"""

from gpugbm.estimators.base import GBM
from gpugbm.estimators.declaration import estimator
from gpugbm.estimators.tasks import GBMClassifier, GBMRanker, GBMRegressor

__all__ = ["GBM", "GBMClassifier", "GBMRanker", "GBMRegressor", "estimator"]
