"""Gradient-boosted trees that come out the same, bit for bit, anywhere.

Names load on first use, so a process that only serves a `Booster` imports neither scikit-learn nor
Dask.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpugbm.booster import Booster as Booster
    from gpugbm.dask.check import check_cluster as check_cluster
    from gpugbm.dask.estimators import DaskGBMClassifier as DaskGBMClassifier
    from gpugbm.dask.estimators import DaskGBMRanker as DaskGBMRanker
    from gpugbm.dask.estimators import DaskGBMRegressor as DaskGBMRegressor
    from gpugbm.errors import WorkerLostError as WorkerLostError
    from gpugbm.estimators import GBMClassifier as GBMClassifier
    from gpugbm.estimators import GBMRanker as GBMRanker
    from gpugbm.estimators import GBMRegressor as GBMRegressor
    from gpugbm.estimators.dataset import Dataset as Dataset
    from gpugbm.estimators.eval_set import EvalSet as EvalSet
    from gpugbm.explanation import explain as explain
    from gpugbm.metrics import Metric as Metric
    from gpugbm.model_selection.cross_validation import cv as cv
    from gpugbm.model_selection.search import GBMSearchCV as GBMSearchCV
    from gpugbm.objectives import AFT as AFT
    from gpugbm.objectives import Huber as Huber
    from gpugbm.objectives import Quantile as Quantile
    from gpugbm.objectives import Tweedie as Tweedie
    from gpugbm.plots import plot_importances as plot_importances
    from gpugbm.plots import plot_learning_curves as plot_learning_curves
    from gpugbm.plots import plot_tree as plot_tree

__version__ = "0.2.0"

# Each public name -> the module that it is loaded from. The imports above are for type checkers.
_MODULE_OF = {
    "AFT": "objectives",
    "Booster": "booster",
    "DaskGBMClassifier": "dask.estimators",
    "DaskGBMRanker": "dask.estimators",
    "DaskGBMRegressor": "dask.estimators",
    "Dataset": "estimators.dataset",
    "EvalSet": "estimators.eval_set",
    "GBMClassifier": "estimators",
    "GBMRanker": "estimators",
    "GBMRegressor": "estimators",
    "GBMSearchCV": "model_selection.search",
    "Huber": "objectives",
    "Metric": "metrics",
    "Quantile": "objectives",
    "Tweedie": "objectives",
    "WorkerLostError": "errors",
    "check_cluster": "dask.check",
    "cv": "model_selection.cross_validation",
    "explain": "explanation",
    "plot_importances": "plots",
    "plot_learning_curves": "plots",
    "plot_tree": "plots",
}
# `help` and `import *` load every listed name, and must work without the dask extra too.
__all__ = [
    name for name in _MODULE_OF if find_spec("distributed") or "dask" not in _MODULE_OF[name]
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'gpugbm' has no attribute {name!r}")
    try:
        return getattr(import_module(f"gpugbm.{_MODULE_OF[name]}"), name)
    except ImportError as error:
        if _MODULE_OF[name].startswith("dask."):
            error.add_note(f"{name} needs gpugbm's dask extra: pip install '.[dask]' in its source")
        raise


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
