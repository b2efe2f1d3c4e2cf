"""One workload's settings under each library's parameter names.

All get the same bins, depth, leaves, learning rate, L2 penalty and minimum hessian sum. What still
differs:

- Cuts. gpugbm's are exact quantiles, XGBoost's come from a sketch, and LightGBM's from a sample of
  200,000 rows, which is less work.
- LightGBM always grows leaf by leaf. Given 2^depth leaves it ends with the depth-wise tree.
- With over two classes, each library puts its own factor on the hessians, so equal learning rates
  take steps of different lengths and the losses after a few rounds differ.
- Each library has its own way of finding sets of categories, and of guarding them against noise.
- XGBoost reads an absent entry of a sparse matrix as missing, and the others as zero.
- XGBoost and oneDAL predict in float32, and the others in float64.
- oneDAL has no minimum hessian sum, and XGBoost no minimum row count. LightGBM estimates a leaf's
  rows from its hessians.
"""

from typing import Any

from bench.workloads import Workload
from gpugbm import Quantile

_LEARNING_RATE = 0.1
_L2 = 1.0
_MIN_CHILD_WEIGHT = 1.0


def for_gpugbm(workload: Workload, device: str, threads: int | None) -> dict[str, Any]:
    objective = {"objective": Quantile(workload.quantile)} if workload.quantile else {}
    return (
        _shared(workload, device)
        | objective
        | {
            "n_estimators": workload.n_rounds,
            "max_depth": workload.max_depth,
            "max_leaves": workload.max_leaves,
            "min_samples_leaf": workload.min_samples_leaf,
            "categorical_features": list(workload.categorical) or "auto",
            "n_jobs": threads,
            "verbose": False,
        }
    )


def for_xgboost(workload: Workload, device: str, threads: int | None) -> dict[str, Any]:
    level = workload.quantile
    return {
        **_shared(workload, device),
        **_objective(workload, "reg:squarederror", "binary:logistic", "multi:softprob"),
        **({"objective": "reg:quantileerror", "quantile_alpha": level} if level else {}),
        "tree_method": "hist",
        "max_depth": workload.max_depth or 0,
        "max_leaves": workload.max_leaves or 0,
        "nthread": threads or 0,
    }


def for_xgboost_matrix(workload: Workload) -> dict[str, Any]:
    settings = {"max_bin": workload.max_bin, "enable_categorical": True}
    if not workload.categorical:
        return settings
    types = ["c" if at in workload.categorical else "q" for at in range(workload.n_features)]
    return {**settings, "feature_types": types}


def for_lightgbm(workload: Workload, threads: int | None) -> dict[str, Any]:
    depth, level = workload.max_depth, workload.quantile
    return {
        **_objective(workload, "regression", "binary", "multiclass"),
        **({"objective": "quantile", "alpha": level} if level else {}),
        "learning_rate": _LEARNING_RATE,
        "max_bin": workload.max_bin,
        "max_depth": depth or -1,
        "num_leaves": 1 << depth if depth else workload.max_leaves,
        "reg_lambda": _L2,
        "min_child_weight": _MIN_CHILD_WEIGHT,
        "min_child_samples": workload.min_samples_leaf or 1,  # With 0, its Dask fit fails a check.
        "min_data_in_bin": 1,
        "subsample": workload.share,
        "subsample_freq": int(workload.share < 1),
        "colsample_bytree": workload.share,
        "n_jobs": threads,
        "verbosity": -1,
    }


def for_onedal(workload: Workload) -> dict[str, Any]:
    return {
        **({"nClasses": workload.n_classes} if workload.n_classes else {}),
        "fptype": "float",
        "splitMethod": "inexact",
        "maxBins": workload.max_bin,
        "minBinSize": 1,
        "maxIterations": workload.n_rounds,
        "maxTreeDepth": workload.max_depth,
        "shrinkage": _LEARNING_RATE,
        "lambda_": _L2,
        "minObservationsInLeafNode": workload.min_samples_leaf or 1,
    }


def suits_onedal(workload: Workload) -> bool:
    """Whether it is a plain fit by depth of dense numbers, as oneDAL can do no other."""
    features = workload.max_leaves, workload.evaluates, workload.share < 1, workload.categorical
    return not any((*features, workload.row_entries, workload.weight_bits, workload.quantile))


def _shared(workload: Workload, device: str) -> dict[str, Any]:
    """What gpugbm and XGBoost call by the same names."""
    return {
        "device": device,
        "grow_policy": "lossguide" if workload.max_leaves else "depthwise",
        "learning_rate": _LEARNING_RATE,
        "max_bin": workload.max_bin,
        "min_child_weight": _MIN_CHILD_WEIGHT,
        "reg_lambda": _L2,
        "subsample": workload.share,
        "colsample_bytree": workload.share,
    }


def _objective(workload: Workload, regression: str, binary: str, several: str) -> dict[str, Any]:
    """The objective's parameters, given a library's names for the three kinds of task."""
    if workload.n_classes > 2:
        return {"objective": several, "num_class": workload.n_classes}
    return {"objective": binary if workload.n_classes else regression}
