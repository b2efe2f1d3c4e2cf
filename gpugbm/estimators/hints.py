"""What to tell someone who uses XGBoost's or LightGBM's name for a parameter or a value.

No such name is accepted as an alias: the error says what to write instead. Each table below lists
the other libraries' names in one string, separated by spaces.
"""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Our parameter -> the other libraries' names for it.
RENAMED_PARAMETERS = {
    "n_estimators": "num_boost_round num_round num_iterations num_trees max_iter",
    "learning_rate": "eta shrinkage_rate",
    "objective": "loss obj fobj application",
    "max_leaves": "num_leaves max_leaf_nodes",
    "max_bin": "max_bins",
    "min_child_weight": "min_sum_hessian_in_leaf",
    "min_split_loss": "gamma min_split_gain min_gain_to_split",
    "reg_lambda": "lambda lambda_l2 l2_regularization",
    "reg_alpha": "lambda_l1",
    "subsample": "bagging_fraction",
    "colsample_bytree": "feature_fraction",
    "colsample_bynode": "feature_fraction_bynode max_features",
    "random_state": "seed random_seed bagging_seed feature_fraction_seed",
    "categorical_features": "categorical_feature feature_types",
    "monotone_constraints": "monotonic_cst",
    "interaction_constraints": "interaction_cst",
    "class_weight": "scale_pos_weight is_unbalance",
    "eval_metric": "metric metrics feval custom_metric",
    "early_stopping_rounds": "early_stopping_round early_stopping n_iter_no_change",
    "early_stopping_min_delta": "min_delta tol",
    "verbose": "verbosity silent verbose_eval",
    "device": "device_type gpu_id predictor",
    "n_jobs": "nthread num_threads",
    "warm_start": "xgb_model init_model",
    "sample_weight": "weight",
    "base_margin": "init_score",
    "eval_set": "evals valid_sets eval_X eval_y",
    "iteration_range": "ntree_limit num_iteration start_iteration",
}
# What to do instead -> the parameters of other libraries that have no direct counterpart here.
UNSUPPORTED_PARAMETERS = {
    "use min_child_weight, a sum of hessians, which under squared error is the number of rows": (
        "min_child_samples min_data_in_leaf min_data"
    ),
    "none is needed, as workers always sum histograms over their own rows": (
        "tree_learner num_machines machines local_listen_port time_out pre_partition coll_cfg"
    ),
    "none is needed, as trees are always boosted by the histogram method": (
        "tree_method booster boosting boosting_type updater force_row_wise force_col_wise"
    ),
    "none is needed, as subsample alone draws new rows uniformly in each round": (
        "bagging_freq subsample_freq sampling_method"
    ),
    "none is needed, as bins are exact quantiles of all rows": (
        "subsample_for_bin bin_construct_sample_cnt min_data_in_bin sketch_eps"
    ),
    "none is needed, as categorical and string columns are split natively": (
        "enable_categorical max_cat_to_onehot max_cat_threshold cat_smooth cat_l2"
    ),
    "none is needed, as NaN and null are missing and every other value is not": (
        "missing use_missing zero_as_missing"
    ),
    "none is needed, as the labels decide the classes": "num_class use_label_encoder",
    "none is needed, as training starts from the best constant, or from base_margin": (
        "base_score boost_from_average"
    ),
    "none is needed, as every fit is reproducible": "deterministic",
    "none is needed, as parameters and columns are always checked": (
        "validate_parameters validate_features"
    ),
    "none is needed, as names come from a frame's columns": "feature_name feature_names",
    "use reg_alpha for an L1 penalty, objective=Quantile(alpha) or objective=Huber(alpha)": "alpha",
    "use objective=Quantile(...)": "quantile_alpha quantile",
    "use objective=Huber(...)": "huber_slope",
    "use objective=Tweedie(...)": "tweedie_variance_power",
    "use booster_.feature_importances(kind)": "importance_type",
    "use GBMRanker's qid, which names each row's query": "group",
    "use eval_set=[EvalSet(X, y, sample_weight=, base_margin=, qid=, name=)]": (
        "sample_weight_eval_set base_margin_eval_set eval_qid eval_group eval_names "
        "eval_sample_weight eval_init_score"
    ),
    "use eval_metric='ndcg@k'": "eval_at ndcg_eval_at",
    "use booster_.predict(X, raw=True)": "output_margin raw_score",
    "use predict_contributions": "pred_contribs pred_contrib",
    "use apply": "pred_leaf",
}
# For each of these two parameters: our value -> the other libraries' names for it.
RENAMED_VALUES = {
    "objective": {
        "'squared_error'": "reg:squarederror reg:linear regression regression_l2 l2 mse rmse",
        "'absolute_error'": "reg:absoluteerror regression_l1 l1 mae",
        "Huber(delta)": "reg:pseudohubererror",
        "Quantile(alpha)": "reg:quantileerror",
        "'poisson'": "count:poisson",
        "'gamma'": "reg:gamma",
        "Tweedie(power)": "reg:tweedie",
        "'log_loss', in a classifier": (
            "binary:logistic binary:logitraw multi:softprob multi:softmax binary multiclass softmax"
        ),
        "'ndcg', in a ranker": "rank:ndcg lambdarank",
    },
    "eval_metric": {
        "'rmse'": "l2_root",
        "'squared_error'": "l2 regression regression_l2",
        "'absolute_error'": "l1 regression_l1",
        "'huber'": "mphe",
        "'poisson'": "poisson-nloglik",
        "'gamma'": "gamma-nloglik gamma-deviance gamma_deviance",
        "'tweedie'": "tweedie-nloglik",
        "'log_loss'": "logloss mlogloss binary_logloss multi_logloss binary multiclass",
        "'error_rate'": "merror binary_error multi_error",
        "'average_precision'": "aucpr",
        "'ndcg_exp'": "ndcg- lambdarank",
    },
}
_ADVICE = {
    name: f"use {ours}" for ours, theirs in RENAMED_PARAMETERS.items() for name in theirs.split()
} | {name: advice for advice, theirs in UNSUPPORTED_PARAMETERS.items() for name in theirs.split()}


def explain_unknown(owner: str, given: Iterable[str], known: Collection[str]) -> str:
    """An error message with a sentence for each name in `given` that is not `known`, or else ""."""
    return " ".join(
        f"{owner} has no parameter {name!r}{_advise(name, known)}"
        for name in given
        if name not in known
    )


def _advise(name: str, known: Collection[str]) -> str:
    """The end of the sentence about an unknown name, from its punctuation on."""
    if name in _ADVICE:
        return f": {_ADVICE[name]}."
    if name in ("eval_metric", "early_stopping_rounds", "callbacks", "verbose"):
        return ": pass it to the constructor."
    close = difflib.get_close_matches(name, known, n=1)
    return f": did you mean {close[0]!r}?" if close else "."


def refuse_other_libraries_values(parameter: str, given: Any) -> None:
    """Raise if `objective` or `eval_metric` has another library's value, such as "logloss"."""
    for value in given if isinstance(given, list | tuple) else [given]:
        for ours, theirs in RENAMED_VALUES[parameter].items():
            if isinstance(value, str) and value.partition("@")[0] in theirs.split():
                raise ValueError(f"gpugbm has no {parameter} {value!r}: use {ours}.")


def explains_keywords(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a method, so that its TypeError for an unknown keyword comes with advice.

    The method keeps its signature, which scikit-learn and `help` read.
    """
    known = list(inspect.signature(method).parameters)

    @wraps(method)
    def wrapper(*arguments: Any, **keywords: Any) -> Result:
        if keywords:  # The check would add a fifth to the time for predicting a row.
            owner = type(arguments[0]).__name__
            if method.__name__ != "__init__":
                owner += f".{method.__name__}"
            if message := explain_unknown(owner, keywords, known):
                raise TypeError(message)
        return method(*arguments, **keywords)

    return wrapper
