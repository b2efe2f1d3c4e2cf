"""The parameters that all estimators take."""

from os import PathLike
from typing import Any, Literal

from gpugbm.estimators.declaration import estimator
from gpugbm.params import Params


@estimator
class Parameters:
    """The parameters that all estimators take. They are checked by `fit`.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of boosting rounds. Each adds one tree for each output.
    learning_rate : float, default=0.1
        The factor on each tree's leaf values.
    warm_start : bool, default=False
        Keep the trees of the last fit, and add more until there are `n_estimators` rounds.
    max_depth : int, None or "auto", default="auto"
        The most splits between root and leaf; None sets no limit. "auto" is 6, or no limit once
        `max_leaves` is set.
    max_leaves : int or None, default=None
        The most leaves in a tree.
    grow_policy : {"depthwise", "lossguide"}, default="depthwise"
        Split level by level, or always at the leaf with the largest gain.
    max_bin : int, default=256
        The most bins for a numeric column, from 2 to 256.
    min_child_weight : float, default=1.0
        The least sum of hessians in a child. Under squared error this is its weighted row count.
    min_split_loss : float, default=0.0
        The least gain for which a node is split (XGBoost's `gamma`).
    reg_lambda : float, default=1.0
        The L2 penalty on leaf values.
    reg_alpha : float, default=0.0
        The L1 penalty on leaf values.
    max_delta_step : float or None, default=None
        The largest size of a leaf value, before the learning rate. None is no limit, but 3 for
        objectives with a log link.
    subsample : float, default=1.0
        The share of rows that each round draws.
    colsample_bytree : float, default=1.0
        The share of columns that each tree draws.
    colsample_bylevel : float, default=1.0
        The share of a tree's columns that each level draws.
    colsample_bynode : float, default=1.0
        The share of a level's columns that each node draws.
    random_state : int, default=0
        The seed of those draws. None is 0, and a NumPy generator is asked for a seed.
    categorical_features : "auto", list or None, default="auto"
        The columns that are categorical besides those of text, which always are: for "auto", those
        of a categorical dtype; otherwise exactly these names or positions, or a boolean mask.
    monotone_constraints : list, dict or None, default=None
        1 where the prediction may only rise with a column, -1 where it may only fall, and 0 for
        neither: one for each column, or a dict keyed by name or position.
    interaction_constraints : list of lists or None, default=None
        Groups of columns, by name or position. The splits on the way to a leaf stay in one group.
    eval_metric : str, Metric, list of them or None, default=None
        What is measured on each eval set after each round. None is the objective's own loss.
    early_stopping_rounds : int or None, default=None
        Stop once the last metric on the last eval set has not improved for this many rounds.
        Predictions then use the best round.
    callbacks : list of callables or None, default=None
        Each is called after each round, in the process that called `fit`, with an object that has
        `round`, `metrics`, `booster` and `learning_rate`. It may assign to `learning_rate`, and
        returns true to stop.
    verbose : bool or "auto", default="auto"
        Whether to draw a progress bar; "auto" draws one on a terminal or in a notebook. Without a
        bar, progress goes to the "gpugbm" logger at level INFO.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Where to train and predict. "auto" takes a GPU if there is one. The model is the same.
    n_jobs : int or None, default=None
        CPU threads. None is all usable cores (on Dask, the worker's threads), and -2 all but one.
    checkpoint_dir : str, path or None, default=None
        A folder or fsspec URL where the fit saves itself, and from where the same call resumes.
    """

    n_estimators: int = Params.n_estimators
    learning_rate: float = Params.learning_rate
    warm_start: bool = False
    max_depth: int | Literal["auto"] | None = "auto"
    max_leaves: int | None = Params.max_leaves
    grow_policy: Literal["depthwise", "lossguide"] = Params.grow_policy
    max_bin: int = Params.max_bin
    min_child_weight: float = Params.min_child_weight
    min_split_loss: float = Params.min_split_loss
    reg_lambda: float = Params.reg_lambda
    reg_alpha: float = Params.reg_alpha
    max_delta_step: float | None = Params.max_delta_step
    subsample: float = Params.subsample
    colsample_bytree: float = Params.colsample_bytree
    colsample_bylevel: float = Params.colsample_bylevel
    colsample_bynode: float = Params.colsample_bynode
    random_state: Any = Params.random_state
    categorical_features: Any = Params.categorical_features
    monotone_constraints: Any = Params.monotone_constraints
    interaction_constraints: Any = Params.interaction_constraints
    eval_metric: Any = Params.eval_metric
    early_stopping_rounds: int | None = Params.early_stopping_rounds
    callbacks: Any = None
    verbose: bool | Literal["auto"] = "auto"
    device: str = "auto"
    n_jobs: int | None = None
    checkpoint_dir: str | PathLike[str] | None = None
