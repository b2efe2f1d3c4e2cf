"""The parameters that all estimators take."""

from os import PathLike
from typing import Any, Literal

from gpugbm.booster import Booster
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
    warm_start : bool or Booster, default=False
        Keep the trees of the last fit, and add more until there are `n_estimators` rounds. Given a
        Booster, each fit starts from that one, as if its own fit had never stopped.
    max_depth : int, None or "auto", default="auto"
        The maximum number of splits between the root and a leaf; None sets no limit. "auto" is 6,
        or no limit if `max_leaves` is set.
    max_leaves : int or None, default=None
        The maximum number of leaves in a tree; None sets no limit.
    grow_policy : {"depthwise", "lossguide"}, default="depthwise"
        Split level by level, or always at the leaf with the largest gain.
    max_bin : int, default=256
        The maximum number of bins for a numeric column, from 2 to 16,384.
    min_child_weight : float, default=1.0
        The minimum sum of hessians in each child of a split. Under squared error, that sum is the
        child's weighted row count.
    min_samples_leaf : int or None, default=None
        The minimum number of rows in each child of a split, whatever their weights and hessians.
        Only the rows that a tree trains on count.
    min_split_loss : float, default=0.0
        The minimum gain for which a node is split (XGBoost's `gamma`).
    reg_lambda : float, default=1.0
        The L2 penalty on leaf values.
    reg_alpha : float, default=0.0
        The L1 penalty on leaf values.
    max_delta_step : float or None, default=None
        The maximum absolute value of a leaf, before the learning rate is applied. None sets no
        limit, except for objectives with a log link, where it means 3.
    subsample : float, default=1.0
        The fraction of rows that each round draws.
    colsample_bytree : float, default=1.0
        The fraction of columns that each tree draws.
    colsample_bylevel : float, default=1.0
        The fraction of a tree's columns that each level draws.
    colsample_bynode : float, default=1.0
        The fraction of a level's columns that each node draws.
    random_state : int, default=0
        The seed for drawing rows, columns and folds. None means 0. Given a NumPy generator, each
        fit draws its seed from it, except a warm start that must hold out the same rows again.
    categorical_features : "auto", "keep_order", list or None, default="auto"
        Which columns are categorical. Columns of text always are. "auto" adds those of a
        categorical dtype, a list of names, positions or booleans adds exactly those that it marks,
        and None adds none. "keep_order" is as "auto", but splits categories in their order if their
        dtype has one.
    monotone_constraints : list, dict or None, default=None
        1 where the prediction may only rise with a column, -1 where it may only fall, and 0 for
        neither. Give an entry for each column, or a dict keyed by name or position. A column must
        hold numbers, or categories of an ordered dtype.
    interaction_constraints : list of lists or None, default=None
        Groups of columns, by name or position. The splits on the way from the root to a leaf all
        use columns of one group.
    eval_metric : str, objective, Metric, list of them or None, default=None
        What is measured on each eval set after each round: a name such as "mae", an objective with
        its setting such as ``Tweedie(1.5)``, or a `Metric`. None means the objective's loss.
    early_stopping_rounds : int or None, default=None
        Stop once the last metric on the last eval set has not improved for this many rounds.
        Predictions then use the best round.
    early_stopping_min_delta : float, default=0.0
        A round counts as an improvement only if it beats the best by more than this.
    validation_fraction : float or None, default=None
        The fraction of each class's rows, or of a ranker's queries, to hold out of training. They
        become the last eval set, named "held_out", which early stopping follows.
    callbacks : list of callables or None, default=None
        Each is called after each round, in the process that called `fit`, with an object that has
        `round`, `metrics`, `booster` and `learning_rate`. It may assign to `learning_rate`, and
        returns true to stop.
    verbose : bool, int or "auto", default="auto"
        Whether to draw a progress bar, as any positive level does; "auto" draws one on a terminal
        or in a notebook. Without a bar, progress goes to the "gpugbm" logger at level INFO.
    device : {"auto", "cpu", "cuda"}, default="auto"
        Where to train and predict. "auto" takes a GPU if there is one. The model is the same.
    n_jobs : int or None, default=None
        The number of CPU threads. None uses all usable cores or, on Dask, the worker's threads. As
        in joblib, -1 uses all cores and -2 all but one.
    checkpoint_dir : str, path or None, default=None
        A folder or fsspec URL where the fit saves its progress. A later fit with the same data and
        parameters resumes from there.
    """

    n_estimators: int = Params.n_estimators
    learning_rate: float = Params.learning_rate
    warm_start: bool | Booster = False
    max_depth: int | Literal["auto"] | None = "auto"
    max_leaves: int | None = Params.max_leaves
    grow_policy: Literal["depthwise", "lossguide"] = Params.grow_policy
    max_bin: int = Params.max_bin
    min_child_weight: float = Params.min_child_weight
    min_samples_leaf: int | None = Params.min_samples_leaf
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
    early_stopping_min_delta: float = Params.early_stopping_min_delta
    validation_fraction: float | None = Params.validation_fraction
    callbacks: Any = None
    verbose: int | Literal["auto"] = "auto"
    device: str = "auto"
    n_jobs: int | None = None
    checkpoint_dir: str | PathLike[str] | None = None
