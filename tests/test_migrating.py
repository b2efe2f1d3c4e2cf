"""Follows docs/migrating.md, and holds the errors' hints to it.

`port` knows no translation of its own: it reads the guide's tables, and evaluates their cells.
"""
# ruff: noqa: C408  (Configurations read best as keywords.)

import ast
import inspect
import re
from functools import cache, partial
from pathlib import Path

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import metrics

import gpugbm
from gpugbm import GBMClassifier, GBMRanker, GBMRegressor, Metric
from gpugbm.collective import SingleRank
from gpugbm.data.partition import Partition
from gpugbm.data.shard import read_training_shard
from gpugbm.estimators import hints
from gpugbm.metrics import EvalData, resolve_metrics
from gpugbm.metrics.ndcg import mean_ndcg
from gpugbm.objectives import resolve_objective
from gpugbm_kernels.cpu import CpuDevice
from tests import real_data

GUIDE = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text(encoding="utf-8")
XGB, LGBM = 0, 1  # each library's column in the guide's tables
ESTIMATORS = {
    GBMRegressor: (xgboost.XGBRegressor, lightgbm.LGBMRegressor),
    GBMClassifier: (xgboost.XGBClassifier, lightgbm.LGBMClassifier),
    GBMRanker: (xgboost.XGBRanker, lightgbm.LGBMRanker),
}
SETTINGS = {name: getattr(gpugbm, name) for name in ("AFT", "Huber", "Quantile", "Tweedie")}
# The parameters of theirs that the guide's cells read by name, with the defaults that it states.
READ_BY_NAME = {
    XGB: {
        "quantile_alpha": None,
        "huber_slope": 1,
        "tweedie_variance_power": 1.5,
        "aft_loss_distribution": "normal",
        "aft_loss_distribution_scale": 1,
    },
    LGBM: {"alpha": 0.9, "tweedie_variance_power": 1.5, "bagging_freq": 0},
}


def section(heading):
    return GUIDE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def spans(text):
    return re.findall("`(.*?)`", text)


def table(heading, number=0):
    """The cells of a section's table, without its head."""
    lines = re.findall(r"(?:^\|.*\n)+", section(heading), re.MULTILINE)[number].splitlines()[2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def evaluate(cell, **names):
    """The keyword arguments that a cell spells out."""
    return eval(f"dict({', '.join(spans(cell))})", {"np": np, **SETTINGS, **names})


SAME_NAMES = spans(section("Parameters").partition("Give constraints")[0])


def translation(library, name, value):
    for row in table("Parameters"):
        for pattern in spans(row[library]):
            theirs, _, wanted = pattern.partition("=")
            if theirs == name and (wanted == "x" or ast.literal_eval(wanted) == value):
                return row[2]
    assert name in SAME_NAMES, f"The guide says nothing of {name}={value!r}."
    return f"`{name}=x`"


def port(library, estimator, given, X, y):
    """Our estimator, and the arguments of its `fit`, by the guide's three steps."""
    given = {re.sub("subsample_freq", "bagging_freq", name): given[name] for name in given}
    known = {name: given.pop(name, default) for name, default in READ_BY_NAME[library].items()}
    known |= {"X": X, "y": y, "rare": int(np.mean(y) < 0.5)}
    their_objective = given.pop("objective")

    ours = estimator(n_jobs=1).get_params() | evaluate(table("Defaults")[library][1])
    for name, value in given.items():
        ours |= evaluate(translation(library, name, value), x=value, **ours | known)
    [row] = [row for row in table("Objectives") if their_objective in spans(row[library])]
    [formula] = re.findall("`c = (.*?)`", section("Objectives"))
    known["c"] = eval(formula, {"k": len(np.unique(y))})
    ours |= evaluate(f"`objective={spans(row[2])[0]}` {row[3]}", **ours | known)

    of_fit = inspect.signature(estimator.fit).parameters
    arguments = {"X": X, "y": y} | {name: ours.pop(name) for name in of_fit if name in ours}
    return estimator(**ours), arguments


def fit_theirs(library, estimator, given, X, y, **arguments):
    given = {"n_jobs": 1} | ({"verbose": -1} if library == LGBM else {}) | given
    arguments |= {name: given.pop(name) for name in ("group", "init_score") if name in given}
    return ESTIMATORS[estimator][library](**given).fit(X, y, **arguments)


def predictions(model, X):
    return model.predict_proba(X) if hasattr(model, "predict_proba") else model.predict(X)


# Tuned configurations on real tables.


@cache
def load(name):
    """Categories come as codes, since each library splits them in its own way."""
    (X, y), (X_test, y_test) = real_data.load(name, 40_000)
    return real_data.as_codes(X), y, real_data.as_codes(X_test), y_test


def pinball(alpha):
    return partial(metrics.mean_pinball_loss, alpha=alpha)


def tweedie(power):
    return partial(metrics.mean_tweedie_deviance, power=power)


MSE, LOG_LOSS, POISSON = metrics.mean_squared_error, metrics.log_loss, tweedie(1)
TUNED = {
    "XGBoost, regularised": (XGB, "movies", MSE, dict(
        objective="reg:squarederror", n_estimators=120, learning_rate=0.08, max_depth=7,
        min_child_weight=8, gamma=1.5, alpha=0.7, reg_lambda=4, subsample=0.8, colsample_bytree=0.7,
    )),
    "XGBoost, best first": (XGB, "cuts", LOG_LOSS, dict(
        objective="multi:softprob", n_estimators=25, max_leaves=24, grow_policy="lossguide",
    )),
    "XGBoost, imbalanced": (XGB, "cartoons", LOG_LOSS, dict(
        objective="binary:logistic", n_estimators=100, eta=0.05, max_depth=3, scale_pos_weight=4,
        min_child_weight=10,
    )),
    "XGBoost, counts": (XGB, "visits", POISSON, dict(
        objective="count:poisson", n_estimators=80, learning_rate=0.1, max_depth=3,
    )),
    "XGBoost, Tweedie": (XGB, "wages", tweedie(1.7), dict(
        objective="reg:tweedie", tweedie_variance_power=1.7, n_estimators=40, max_depth=4,
    )),
    "XGBoost, quantile": (XGB, "wages", pinball(0.8), dict(
        objective="reg:quantileerror", quantile_alpha=0.8, n_estimators=40, max_depth=4,
    )),
    "LightGBM, defaults": (LGBM, "movies", MSE, dict(objective="regression")),
    "LightGBM, sampled": (LGBM, "movies", MSE, dict(
        objective="l2", n_estimators=120, learning_rate=0.06, num_leaves=63, min_data_in_leaf=60,
        bagging_fraction=0.8, subsample_freq=1, feature_fraction=0.7, lambda_l1=0.5, lambda_l2=3,
    )),
    "LightGBM, imbalanced": (LGBM, "loans", LOG_LOSS, dict(
        objective="binary", n_estimators=100, learning_rate=0.03, num_leaves=8,
        min_child_samples=200, subsample=0.5,
    )),
    "LightGBM, classes": (LGBM, "cuts", LOG_LOSS, dict(
        objective="multiclass", n_estimators=25, num_leaves=20, reg_lambda=2, min_split_gain=0.5,
    )),
    "LightGBM, Tweedie": (LGBM, "visits", tweedie(1.3), dict(
        objective="tweedie", tweedie_variance_power=1.3, n_estimators=60, learning_rate=0.05,
        num_leaves=12, min_child_samples=50,
    )),
    "LightGBM, quantile": (LGBM, "wages", pinball(0.9), dict(
        objective="quantile", n_estimators=60, num_leaves=15,
    )),
    "LightGBM, percentage": (LGBM, "wages", metrics.mean_absolute_percentage_error, dict(
        objective="mape", n_estimators=60, num_leaves=15,
    )),
}  # fmt: skip


@pytest.mark.parametrize("name", TUNED)
def test_a_port_lands_within_a_percent(name):
    library, data, loss, given = TUNED[name]
    X, y, X_test, y_test = load(data)
    estimator = GBMClassifier if loss is LOG_LOSS else GBMRegressor
    if factor := given.get("scale_pos_weight"):  # This is the loss that both then minimise.
        loss = partial(loss, sample_weight=np.where(y_test, factor, 1))
    theirs = fit_theirs(library, estimator, given, X, y)
    ours, arguments = port(library, estimator, given, X, y)
    expected = loss(y_test, predictions(theirs, X_test))
    assert loss(y_test, predictions(ours.fit(**arguments), X_test)) == pytest.approx(expected, 0.01)


# Each conversion alone, on columns of few values. All three libraries cut those alike.

N = 1500
rng = np.random.default_rng(0)
X = rng.integers(0, 8, (N, 4)).astype(float)
SIGNAL = (X[:, 0] * X[:, 1] / 12 + np.sin(X[:, 2]) - (X[:, 3] == 0) + rng.normal(size=N)) / 2
TARGETS = {
    "number": SIGNAL,
    "amount": np.exp(SIGNAL),
    "count": rng.poisson(np.exp(2 * SIGNAL - 2)),
    "share": 1 / (1 + np.exp(-SIGNAL)),
    "binary": (SIGNAL > 1).astype(int),
    "classes": np.digitize(SIGNAL, [0, 0.5, 1]),
}
L2 = {XGB: "reg:squarederror", LGBM: "regression"}
# Under unequal hessians, LightGBM only estimates a leaf's rows, so that limit is turned off.
FEW_LEAVES = {"num_leaves": 5, "min_child_samples": 0}
# It also gives up on a column below a node where that had no gain, which stumps do not show.
STUMPS = FEW_LEAVES | {"num_leaves": 2}
# The margins make LightGBM start where we do, as the classes then weigh the same.
UNBALANCED = {"is_unbalance": True, "init_score": np.zeros(N), "reg_lambda": 20}
EXACT = [
    (XGB, "number", {}),
    (XGB, "number", {"max_leaves": 40, "grow_policy": "lossguide"}),
    (XGB, "number", {"max_depth": 0, "max_leaves": 0, "min_child_weight": 40}),
    (XGB, "number", {"gamma": 2, "alpha": 3, "reg_lambda": 9, "max_delta_step": 0}),
    (XGB, "number", {"missing": 3.0, "max_depth": 3}),
    (XGB, "count", {"objective": "count:poisson", "max_depth": 3}),
    (XGB, "count", {"objective": "count:poisson", "max_depth": 3, "max_delta_step": 0.7}),
    (XGB, "count", {"objective": "reg:tweedie", "tweedie_variance_power": 1.2, "max_depth": 3}),
    (XGB, "amount", {"objective": "reg:gamma", "max_depth": 3}),
    (XGB, "share", {"objective": "reg:logistic", "max_depth": 3}),
    (XGB, "binary", {"objective": "binary:logistic", "scale_pos_weight": 3, "max_depth": 3}),
    (XGB, "classes", {"objective": "multi:softprob", "max_depth": 3}),
    (LGBM, "number", {}),
    (LGBM, "number", {"num_leaves": 9, "min_child_samples": 90, "max_depth": -1}),
    (LGBM, "number", {"subsample": 0.3, "min_split_gain": 2, "lambda_l1": 3, "lambda_l2": 9}),
    (LGBM, "number", {"zero_as_missing": True, "max_depth": 3, "max_delta_step": 0.5}),
    (LGBM, "count", {"objective": "poisson", "max_delta_step": 1e6, **FEW_LEAVES}),
    (LGBM, "count", {"objective": "tweedie", **FEW_LEAVES}),
    (LGBM, "amount", {"objective": "gamma", **FEW_LEAVES}),
    (LGBM, "share", {"objective": "cross_entropy", **FEW_LEAVES}),
    (LGBM, "binary", {"objective": "binary", **UNBALANCED, **STUMPS}),
    (LGBM, "classes", {"objective": "multiclass", "reg_lambda": 20, **STUMPS}),
    (LGBM, "classes", {"objective": "multiclass", "min_child_weight": 90, **FEW_LEAVES}),
    (LGBM, "classes", {"objective": "multiclass", "min_split_gain": 12, **STUMPS}),
]


@pytest.mark.filterwarnings("ignore:This model was trained with a base_margin")
@pytest.mark.parametrize(("library", "target", "given"), EXACT)
def test_with_equal_bins_a_port_predicts_as_they_do(library, target, given):
    y, given = TARGETS[target], {"objective": L2[library], "n_estimators": 5} | given
    estimator = GBMClassifier if target in ("binary", "classes") else GBMRegressor
    theirs = fit_theirs(library, estimator, given, X, y)
    ours, arguments = port(library, estimator, given, X, y)
    found = predictions(ours.fit(**arguments), arguments["X"])
    # Both multiply Poisson's hessian by exp(0.7), which is 2.014, and we by 2.
    tolerance = 0.02 if "poisson" in given["objective"] else 1e-4
    np.testing.assert_allclose(found, predictions(theirs, X), rtol=tolerance, atol=1e-4)


@pytest.mark.parametrize(("library", "objective"), [(XGB, "rank:ndcg"), (LGBM, "lambdarank")])
def test_groups_become_queries(library, objective):
    group = np.tile([10, 25, 40], 20)
    y, given = TARGETS["classes"], {"objective": objective, "group": group, "max_depth": 2}
    theirs = fit_theirs(library, GBMRanker, given, X, y)
    ours, arguments = port(library, GBMRanker, given, X, y)
    found, expected = (
        mean_ndcg(2.0**y - 1, model.predict(X), np.ones(N), arguments["qid"])
        for model in (ours.fit(**arguments), theirs)
    )
    assert found == pytest.approx(expected, rel=0.01)


def test_feature_types_mark_the_same_columns():
    given = {"objective": L2[XGB], "feature_types": ["q", "float", "c", "c"], "max_depth": 1}
    theirs = fit_theirs(XGB, GBMRegressor, given | {"enable_categorical": True}, X, SIGNAL)
    ours, arguments = port(XGB, GBMRegressor, given, X, SIGNAL)
    np.testing.assert_allclose(ours.fit(**arguments).predict(X), theirs.predict(X), atol=1e-4)


@pytest.mark.parametrize(("library", "name"), [(XGB, "xgb_model"), (LGBM, "init_model")])
def test_training_on_adds_as_many_rounds(library, name):
    first, more = ({"objective": L2[library], "n_estimators": n, "max_depth": 3} for n in (4, 3))
    theirs = fit_theirs(library, GBMRegressor, first, X, SIGNAL)
    theirs = fit_theirs(library, GBMRegressor, more, X, SIGNAL, **{name: theirs})
    booster = port(library, GBMRegressor, first, X, SIGNAL)[0].fit(X, SIGNAL).booster_
    ours, _ = port(library, GBMRegressor, more | {name: booster}, X, SIGNAL)
    np.testing.assert_allclose(ours.fit(X, SIGNAL).predict(X), theirs.predict(X), atol=1e-4)


@pytest.mark.parametrize("library", [XGB, LGBM])
def test_importances(library):
    given = {"objective": L2[library], "n_estimators": 5, "max_depth": 3}
    theirs = fit_theirs(library, GBMRegressor, given, X, SIGNAL)
    ours = port(library, GBMRegressor, given, X, SIGNAL)[0].fit(X, SIGNAL).booster_

    def assert_in_proportion(found, expected):
        np.testing.assert_allclose(found / found.sum(), expected / expected.sum(), rtol=1e-4)

    gain, splits = map(ours.feature_importances, ("gain", "splits"))
    assert_in_proportion([gain / splits, splits][library], theirs.feature_importances_)
    for row in table("Importances"):
        for kind in spans(row[library]):
            theirs.importance_type = kind
            found = ours.feature_importances(ast.literal_eval(*spans(row[2])))
            assert_in_proportion(found, theirs.feature_importances_)


# The metrics.

# By a part of a metric's name: our estimator, our objective, theirs, and the target.
REGRESSION = GBMRegressor, "gamma", ("reg:gamma", "gamma"), 1 + TARGETS["amount"]
BINARY = GBMClassifier, "log_loss", ("binary:logistic", "binary"), TARGETS["binary"]
CLASSES = GBMClassifier, "log_loss", ("multi:softprob", "multiclass"), TARGETS["classes"]
RANKING = GBMRanker, "ndcg", ("rank:ndcg", "lambdarank"), TARGETS["binary"]
KINDS = {
    "mlogloss|merror|multi_": CLASSES,
    "logloss|error|auc|precision": BINARY,
    r"ndcg": (*RANKING[:3], TARGETS["classes"]),
    r"map\b": RANKING,
    "": REGRESSION,
}
METRICS = [
    (library, name, row[2], row[3])
    for row in table("Metrics")
    for library in (XGB, LGBM)
    for name in spans(row[library])
]


@pytest.mark.parametrize(("library", "name", "ours", "relation"), METRICS, ids=str)
def test_a_metric_relates_to_theirs_as_the_guide_says(library, name, ours, relation):
    """Both measure their model after two different rounds. Random margins break all ties."""
    estimator, objective, objectives, y = next(KINDS[key] for key in KINDS if re.search(key, name))
    n_outputs = 4 if y is CLASSES[3] and estimator is GBMClassifier else 1
    margin = np.random.default_rng(1).normal(size=(N, n_outputs)).squeeze() / 3
    qid = np.arange(N) // 50 if estimator is GBMRanker else None
    params = {"objective": objectives[library], "nthread": 1, "learning_rate": 0.5}
    params |= {"num_class": n_outputs} if n_outputs > 1 else {}
    history = {}
    if library == XGB:
        data = xgboost.DMatrix(X, y, base_margin=margin, qid=qid)
        options = {"evals": [(data, "all")], "evals_result": history, "verbose_eval": False}
        model = xgboost.train(params | {"eval_metric": name}, data, 2, **options)
        predicted = [model.predict(data, iteration_range=(0, n)) for n in (1, 2)]
    else:
        group = None if qid is None else np.bincount(qid)
        data, predicted = lightgbm.Dataset(X, y, init_score=margin, group=group), []
        lightgbm.train(
            params | {"metric": name, "eval_at": 10, "verbose": -1},
            data,
            2,
            [data],
            feval=lambda values, _: predicted.append(values.copy()) or [],
            callbacks=[lightgbm.record_evaluation(history)],
        )
    [[expected]] = (of_set.values() for of_set in history.values())

    settings = evaluate(f"`eval_metric={spans(ours)[0]}`", alpha=0.9, power=1.5)
    params = estimator(objective=objective, **settings)._check_params()
    info = read_training_shard([Partition(X, y, qid=qid)], params, SingleRank(), []).info
    [spec] = resolve_metrics(params, resolve_objective(params, info.n_classes)).values()
    evaluator = spec.make_evaluator(EvalData("all", info, CpuDevice(1), SingleRank()))
    found = [evaluator(one.reshape(N, -1).T.astype(float, order="C")) for one in predicted]
    if relation.startswith("Twice theirs"):
        assert np.diff(found) == pytest.approx(2 * np.diff(expected), rel=1e-4)
    else:
        tolerance = {"The same": 1e-6, "Close": 0.01}[relation.partition(",")[0]]
        assert found == pytest.approx(expected, rel=tolerance)


# The errors' hints.

OUR_NAMES = {
    name
    for method in (GBMClassifier, GBMRanker.fit, GBMRegressor.predict)
    for name in inspect.signature(method).parameters
}


def hint(**given):
    with pytest.raises((TypeError, ValueError)) as caught:
        GBMRegressor(**given).fit(None, None)
    return str(caught.value).replace("'", '"')


def test_the_hint_for_a_parameter_is_the_guides_row():
    assert set(SAME_NAMES) <= OUR_NAMES
    for *theirs, ours in table("Parameters"):
        for name in {pattern.partition("=")[0] for pattern in spans("".join(theirs))} - OUR_NAMES:
            [spelled] = spans(ours)
            advice = re.sub(r"^(\w+)=x$", r"\1", spelled)
            assert re.search(rf"use {re.escape(advice)}[.,;]", hint(**{name: 1})), name
    for theirs, _ in table("Parameters", 1):
        for name in spans(theirs):
            assert "none is needed" in hint(**{name: 1})


def test_the_hint_for_an_objective_or_a_metric_is_the_guides_row():
    ours_too = {"mae", "error", "auc", "quantile", "huber", "tweedie", "ndcg", "ndcg@10", "map"}
    for parameter, heading in (("objective", "Objectives"), ("eval_metric", "Metrics")):
        for *theirs, ours, more in table(heading):
            for name in spans("".join(theirs)):
                if name in ours_too or f'"{name}"' in ours:
                    continue
                message = hint(**{parameter: name})
                for advice in spans(ours + more):
                    assert advice.replace("@10", "@k") in message, name


def test_a_callback_of_theirs_that_does_nothing_is_accepted():
    model = GBMRegressor(n_estimators=2, callbacks=[lightgbm.log_evaluation(0)])
    assert model.fit([[0], [1]], [0, 1]).booster_.n_rounds == 2


def test_their_callbacks_are_refused_with_the_guides_advice():
    for *theirs, ours in table("Callbacks and custom functions"):
        for module, cell in zip((xgboost.callback, lightgbm), theirs, strict=True):
            for code in spans(cell):
                message = hint(callbacks=[eval(code, dict(vars(module)))])
                assert spans(ours)[0].partition("=")[0] in message


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"boosting_type": "dart"}, "DART.*the model will differ"),
        ({"booster": "gblinear"}, "linear models have no counterpart"),
        ({"bagging_freq": 0}, "if this was 0.*leave subsample at 1"),
        ({"alpha": 0.9}, r"LightGBM.s, objective=Quantile\(alpha\)"),
        ({"eval_at": 10}, "ndcg_exp@k"),
        ({"max_delta_step": np.inf}, "log link.*1e6"),
        ({"max_dept": 3}, 'did you mean "max_depth"'),
    ],
    ids=str,
)
def test_other_hints(given, advice):
    assert re.search(advice, hint(**given))


def test_set_params_fit_and_predict_give_hints_too():
    with pytest.raises(ValueError, match=r"eta.*use learning_rate"):
        GBMRanker().set_params(eta=1)
    with pytest.raises(TypeError, match=r"early_stopping_rounds.*constructor"):
        GBMRegressor().fit(X, SIGNAL, early_stopping_rounds=5)
    with pytest.raises(TypeError, match=r"group.*qid"):
        GBMRanker().fit(X, SIGNAL, group=[5, 5])
    with pytest.raises(TypeError, match=r"pred_contribs.*predict_contributions"):
        GBMRegressor().predict(X, pred_contribs=True)


def test_a_function_for_their_train_gets_a_hint():
    def theirs(predicted, data):
        return predicted - data.get_label()

    for model in (GBMRegressor(objective=theirs), GBMRegressor(eval_metric=Metric(theirs))):
        with pytest.raises(AttributeError, match="the targets first and the predictions second"):
            model.fit(X, SIGNAL, eval_set=[(X, SIGNAL)])


def test_advice_points_from_names_that_we_lack_to_names_that_we_have():
    tables = hints.RENAMED_PARAMETERS, hints.CONVERTED_PARAMETERS, hints.UNSUPPORTED_PARAMETERS
    theirs = [name for one in tables for names in one.values() for name in names.split()]
    assert OUR_NAMES.isdisjoint(theirs) and len(set(theirs)) == len(theirs)
    converted = re.findall(r"(\w+)=(?!=)", " ".join(hints.CONVERTED_PARAMETERS))
    assert {*hints.RENAMED_PARAMETERS, *converted} <= OUR_NAMES
