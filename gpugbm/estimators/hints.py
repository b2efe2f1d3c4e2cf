"""What to tell someone who uses another boosting library's name for a parameter or a value.

No such name is accepted as an alias: the error says what to write instead. Each table below lists
the names of XGBoost, LightGBM and scikit-learn's HistGradientBoosting in one string, separated by
spaces. `tests/test_migrating*.py` hold this advice to that of docs/migrating.md, and try it against
all three.
"""

import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Our parameter -> the other libraries' names for it, whose values carry over as they are.
RENAMED_PARAMETERS = {
    "n_estimators": "num_boost_round num_round num_iterations num_trees max_iter",
    "learning_rate": "eta shrinkage_rate",
    "objective": "loss obj fobj application",
    "max_bin": "max_bins",
    "min_child_weight": "min_sum_hessian_in_leaf",
    "min_split_loss": "gamma min_split_gain min_gain_to_split",
    "reg_lambda": "lambda lambda_l2 l2_regularization",
    "reg_alpha": "lambda_l1",
    "colsample_bytree": "feature_fraction",
    "colsample_bynode": "feature_fraction_bynode max_features",
    "random_state": "seed random_seed bagging_seed feature_fraction_seed",
    "categorical_features": "categorical_feature",
    "monotone_constraints": "monotonic_cst",
    "eval_metric": "metric metrics feval custom_metric scoring",
    "early_stopping_rounds": "early_stopping_round n_iter_no_change",
    "early_stopping_min_delta": "min_delta tol",
    "verbose": "verbosity silent verbose_eval",
    "device": "device_type gpu_id predictor",
    "n_jobs": "nthread num_threads",
    "sample_weight": "weight",
    "base_margin": "init_score",
    "eval_set": "evals valid_sets eval_X eval_y",
}
# What to write for the value x -> the parameters whose values need that conversion.
CONVERTED_PARAMETERS = {
    "max_leaves=x, grow_policy='lossguide'": "num_leaves max_leaf_nodes",
    "min_samples_leaf=x or None": "min_child_samples min_data_in_leaf min_data",
    "subsample=x if bagging_freq else 1.0": "bagging_fraction",
    "class_weight={1: x}": "scale_pos_weight",
    "categorical_features=[kind == 'c' for kind in x]": "feature_types",
    "interaction_constraints=[*x, set(range(X.shape[1])).difference(*x)]": "interaction_cst",
    "X=np.where(X == x, np.nan, X)": "missing",
    "qid=np.repeat(np.arange(len(x)), x)": "group",
    "warm_start=x, n_estimators=x.n_rounds + n_estimators": "xgb_model init_model",
    "iteration_range=(0, x)": "ntree_limit num_iteration",
    "iteration_range=(x, x + num_iteration)": "start_iteration",
    "objective=Quantile(x)": "quantile_alpha quantile",
    "objective=Huber(x)": "huber_slope",
    "objective=Tweedie(x)": "tweedie_variance_power",
}
# What to do instead -> the parameters of other libraries that have no direct counterpart here.
UNSUPPORTED_PARAMETERS = {
    "for XGBoost's, use reg_alpha; for LightGBM's, objective=Quantile(alpha) or Huber(alpha)": (
        "alpha"
    ),
    "for LightGBM's, use early_stopping_rounds; for scikit-learn's, use "
    "early_stopping_rounds=n_iter_no_change, validation_fraction=0.1": "early_stopping",
    "use class_weight={rare: (y != rare).sum() / (y == rare).sum()}, with rare the rarer label": (
        "is_unbalance"
    ),
    "use X=np.where(X == 0, np.nan, X), as only NaN and null are missing": "zero_as_missing",
    "NaN and null are always missing; to do without that, use X=np.nan_to_num(X)": "use_missing",
    "subsample alone draws new rows in each round; but if this was 0, LightGBM drew none, so leave "
    "subsample at 1": "bagging_freq subsample_freq",
    "drop it if it is 'gbtree' or 'gbdt'; DART, GOSS, random forests and linear models have no "
    "counterpart, so the model will differ and needs tuning anew": (
        "booster boosting boosting_type data_sample_strategy sampling_method num_parallel_tree "
        "linear_tree rate_drop drop_rate skip_drop top_rate other_rate"
    ),
    "it has no counterpart, so the model will differ and needs tuning anew": (
        "extra_trees path_smooth feature_weights feature_contri pos_bagging_fraction "
        "neg_bagging_fraction label_gain"
    ),
    "none is needed, as workers always sum histograms over their own rows": (
        "tree_learner num_machines machines local_listen_port time_out pre_partition coll_cfg"
    ),
    "none is needed, as trees are always grown by the histogram method": (
        "tree_method updater force_row_wise force_col_wise"
    ),
    "none is needed, as bins are exact quantiles of all rows": (
        "subsample_for_bin bin_construct_sample_cnt min_data_in_bin sketch_eps"
    ),
    "none is needed, as categorical and string columns are split natively": (
        "enable_categorical max_cat_to_onehot max_cat_threshold cat_smooth cat_l2 "
        "min_data_per_group"
    ),
    "none is needed, as the labels decide the classes": "num_class use_label_encoder",
    "training starts from the best constant; to start a custom objective elsewhere than at zero, "
    "give the function an attribute gpugbm_base_score": "base_score boost_from_average",
    "none is needed, as every fit is reproducible": "deterministic",
    "none is needed, as parameters and columns are always checked": (
        "validate_parameters validate_features"
    ),
    "none is needed, as names come from a frame's columns": "feature_name feature_names",
    "use objective=AFT(distribution, scale), with the lower and upper bounds as y's two columns": (
        "aft_loss_distribution aft_loss_distribution_scale label_lower_bound label_upper_bound"
    ),
    "use booster_.feature_importances(kind), with 'splits' for their 'split' and 'weight', or "
    "'gain' for LightGBM's 'gain' and XGBoost's 'total_gain'": "importance_type",
    "use eval_set=[EvalSet(X, y, sample_weight=, base_margin=, qid=, name=)]": (
        "sample_weight_eval_set base_margin_eval_set eval_qid eval_group eval_names "
        "eval_sample_weight eval_init_score"
    ),
    "use eval_set=[EvalSet(X_val, y_val, sample_weight=sample_weight_val)]": (
        "X_val y_val sample_weight_val"
    ),
    "use eval_metric='ndcg_exp@k' or 'map@k'; 'ndcg@k' has the gain y, and theirs 2 ** y - 1": (
        "eval_at ndcg_eval_at"
    ),
    "use booster_.predict(X, raw=True)": "output_margin raw_score",
    "use predict_contributions": "pred_contribs pred_contrib",
    "use predict_interactions": "pred_interactions",
    "use apply": "pred_leaf",
}
# For each of these parameters: what to use -> the other libraries' values, without any "@k".
RENAMED_VALUES = {
    "objective": {
        "'squared_error'": "reg:squarederror reg:linear regression regression_l2 l2 mse rmse",
        "'absolute_error'": "reg:absoluteerror regression_l1 l1 mae",
        "'absolute_error', with sample_weight=1 / np.maximum(1, abs(y))": "mape",
        "Huber(huber_slope), which is not smoothed as theirs is": "reg:pseudohubererror",
        "Quantile(quantile_alpha)": "reg:quantileerror",
        "'poisson', with max_delta_step=max_delta_step or 0.7": "count:poisson",
        "'gamma'": "reg:gamma",
        "Tweedie(tweedie_variance_power)": "reg:tweedie",
        "'cross_entropy'": "reg:logistic xentropy",
        "AFT(aft_loss_distribution, aft_loss_distribution_scale)": "survival:aft",
        "'log_loss', in a classifier": (
            "binary:logistic binary:logitraw multi:softprob multi:softmax binary"
        ),
        "'log_loss', in a classifier. For k classes, LightGBM's hessians are smaller than ours by "
        "the factor c = 2 - 2 / k, so set learning_rate=learning_rate * c, "
        "reg_lambda=reg_lambda * c, min_child_weight=min_child_weight * c, "
        "min_split_loss=min_split_loss / c": "multiclass softmax",
        "'ndcg', in a ranker": "rank:ndcg lambdarank",
        "'ndcg' in a ranker, which gives another model, or a function of your own": (
            "rank:pairwise rank:map rank_xendcg"
        ),
        "a function of your own, (y_true, raw_prediction) -> (gradient, hessian)": (
            "reg:squaredlogerror binary:hinge survival:cox fair multiclassova"
        ),
    },
    "eval_metric": {
        "None, which is the objective's loss": "loss",
        "'rmse'": "l2_root neg_root_mean_squared_error",
        "'rmsle'": "neg_root_mean_squared_log_error",
        "'squared_error'": "l2 regression regression_l2 neg_mean_squared_error",
        "'squared_error', which is best in the same round": "r2",
        "'absolute_error'": "l1 regression_l1 neg_mean_absolute_error",
        "'mape'": "neg_mean_absolute_percentage_error",
        "'poisson'": "neg_mean_poisson_deviance",
        "Huber(huber_slope), which is not smoothed as theirs is": "mphe",
        "'poisson', the deviance, which is twice theirs plus a constant": "poisson-nloglik",
        "'gamma', the mean deviance": (
            "gamma-nloglik gamma-deviance gamma_deviance neg_mean_gamma_deviance"
        ),
        "Tweedie(power), the deviance, which is twice theirs plus a constant": "tweedie-nloglik",
        "'cross_entropy'": "xentropy",
        "'aft'": "aft-nloglik",
        "'log_loss'": (
            "logloss mlogloss binary_logloss multi_logloss binary multiclass neg_log_loss"
        ),
        "'error_rate'": "merror binary_error multi_error",
        "'average_precision'": "aucpr",
        "'ndcg_exp' or 'ndcg_exp@k'": "ndcg- lambdarank",
        "'map' or 'map@k'": "map- mean_average_precision",
    },
    "categorical_features": {"'auto'": "from_dtype"},
    "interaction_constraints": {
        "list(itertools.combinations(range(X.shape[1]), 2))": "pairwise",
        "[[column] for column in range(X.shape[1])]": "no_interactions",
    },
    # These are the names of classes.
    "callbacks": {
        "the parameters early_stopping_rounds and early_stopping_min_delta": (
            "EarlyStopping _EarlyStoppingCallback"
        ),
        "the parameter verbose": "EvaluationMonitor _LogEvaluationCallback",
        "the attribute evals_result_": "_RecordEvaluationCallback",
        "the parameter checkpoint_dir": "TrainingCheckPoint",
        "a function that sets event.learning_rate": "LearningRateScheduler _ResetParameterCallback",
    },
}


def _by_name(table: dict[str, str], template: str) -> dict[str, str]:
    """Turn a table round, and put each entry into the template."""
    return {
        name: template.format(ours=ours, theirs=name)
        for ours, names in table.items()
        for name in names.split()
    }


_ADVICE = (
    _by_name(RENAMED_PARAMETERS, "use {ours}")
    | _by_name(CONVERTED_PARAMETERS, "for {theirs}=x, use {ours}")
    | _by_name(UNSUPPORTED_PARAMETERS, "{ours}")
)
_VALUE_ADVICE = {name: _by_name(table, "use {ours}") for name, table in RENAMED_VALUES.items()}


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
    """Raise if a parameter has another library's value, such as "logloss" or a callback."""
    for value in given if isinstance(given, list | tuple) else [given]:
        if isinstance(value, str):
            name, shown = re.sub(r"@[0-9.]*", "", value), repr(value)
        elif getattr(value, "period", None) == 0:  # LightGBM's log_evaluation(0) does nothing.
            continue
        elif (library := type(value).__module__.partition(".")[0]) in ("xgboost", "lightgbm"):
            name, shown = type(value).__name__, f"like {library}'s {type(value).__name__}"
        else:
            continue
        if advice := _VALUE_ADVICE[parameter].get(name):
            raise ValueError(f"gpugbm has no {parameter} {shown}: {advice}.")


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
