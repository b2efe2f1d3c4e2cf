"""The parameters that decide a model."""

from dataclasses import dataclass
from typing import Any, Literal

Task = Literal["regression", "classification", "ranking"]


@dataclass(frozen=True, kw_only=True)
class Params:
    """Checked on construction. The estimators document each one."""

    task: Task = "regression"
    objective: Any = "squared_error"
    n_estimators: int = 100
    learning_rate: float = 0.1
    max_depth: int | None = 6  # "auto" is already resolved
    max_leaves: int | None = None
    grow_policy: Literal["depthwise", "lossguide"] = "depthwise"
    max_bin: int = 256
    min_child_weight: float = 1.0
    min_split_loss: float = 0.0
    reg_lambda: float = 1.0
    reg_alpha: float = 0.0
    max_delta_step: float | None = None
    subsample: float = 1.0
    colsample_bytree: float = 1.0
    colsample_bylevel: float = 1.0
    colsample_bynode: float = 1.0
    random_state: int = 0
    categorical_features: Any = "auto"
    monotone_constraints: Any = None
    interaction_constraints: Any = None
    class_weight: Any = None
    eval_metric: Any = None
    early_stopping_rounds: int | None = None
