import json
import tracemalloc

import numpy as np
import pytest
from packaging.version import Version

import gpugbm
from gpugbm.data.schema import Schema
from gpugbm.model.tree import LEAF
from tests.forests import coded_schema, finish_tree, random_booster, random_rows

pd = pytest.importorskip("pandas")
xgboost = pytest.importorskip("xgboost")

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FLOAT32_SUMS = {"rtol": 2e-5, "atol": 2e-5}  # XGBoost holds leaves, covers and sums in float32


def matrix(X, **options):
    return xgboost.DMatrix(X, nthread=1, enable_categorical=True, **options)


@pytest.mark.parametrize(
    ("objective", "link", "outputs"),
    [
        ("squared_error", "identity", 1),
        ("squared_error", "identity", 3),
        ("absolute_error", "identity", 2),
        ("huber", "identity", 1),
        ("quantile", "identity", 2),
        ("poisson", "exp", 2),
        ("gamma", "exp", 1),
        ("tweedie", "exp", 1),
        ("log_loss", "logistic", 1),
        ("log_loss", "softmax", 4),
        ("log_loss", "logistic", 3),
        ("cross_entropy", "logistic", 1),
        ("cross_entropy", "logistic", 2),
        ("quantile", "sorted", 3),
        ("aft", "exp", 1),
        ("ndcg", "identity", 1),
        ("custom", "identity", 2),
        ("custom", "identity", 1),
        ("custom", "logistic", 1),
    ],
)
def test_xgboost_predicts_and_explains_as_we_do(objective, link, outputs):
    setting = {"distribution": "extreme", "scale": 0.7} if objective == "aft" else None
    booster = random_booster(
        schema=coded_schema(),
        objective=objective,
        objective_setting=[0.1, 0.5, 0.9] if link == "sorted" else setting,
        link=link,
        outputs=outputs,
        best_iteration=3,
    )
    if link == "sorted" and Version(xgboost.__version__) < Version("3.4"):
        with pytest.raises(ImportError, match=r"3\.4 or later for Quantile\(\[0\.1, 0\.5,"):
            booster.to_xgboost()
        return
    exported, X = booster.to_xgboost(), random_rows(booster._model.schema, 200)
    margin = np.random.default_rng(0).normal(size=(200, outputs))
    np.testing.assert_array_equal(exported.predict(matrix(X), pred_leaf=True), booster.apply(X))
    for theirs, ours in [
        (exported.inplace_predict(X), booster.predict(X)),
        (exported.predict(matrix(X), output_margin=True), booster.predict(X, raw=True)),
        (exported.predict(matrix(X, base_margin=margin)), booster.predict(X, base_margin=margin)),
        (exported.predict(matrix(X), pred_contribs=True), booster.predict_contributions(X)),
    ]:
        np.testing.assert_allclose(theirs, ours, **FLOAT32_SUMS)


def test_a_survival_model_keeps_its_likelihood():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2)).round(1)
    lower = np.exp(X[:, 0] + rng.normal(size=300))
    upper = np.where(rng.random(300) < 0.3, np.inf, lower)
    bounds = np.c_[lower, upper]
    model = gpugbm.GBMRegressor(objective=gpugbm.AFT("logistic", 0.7), n_estimators=3, device="cpu")
    exported = model.fit(X, bounds, eval_set=[(X, bounds)]).booster_.to_xgboost()
    again = xgboost.Booster(model_file=exported.save_raw())
    # XGBoost's metric takes the setting only from `set_param`, also in a model of its own.
    setting = json.loads(again.save_config())["learner"]["objective"]["aft_loss_param"]
    again.set_param(setting | {"eval_metric": "aft-nloglik"})
    theirs = again.eval(matrix(X, label_lower_bound=lower, label_upper_bound=upper))
    ((*_, ours),) = model.evals_result_["validation_0"].values()
    assert float(theirs.rpartition(":")[2]) == pytest.approx(ours, rel=1e-5)


def test_rows_on_thresholds_that_float32_rounds_go_our_way():
    values = np.array([-0.7, -0.1, 0.0, 0.1, 0.7, 1 / 3, 12345.678])
    booster = random_booster(values=[*values, -np.inf, np.inf], rounds=20)
    X = random_rows(booster._model.schema, 300, values)
    leaves = booster.to_xgboost().predict(matrix(X), pred_leaf=True)
    np.testing.assert_array_equal(leaves, booster.apply(X))


@pytest.mark.parametrize("values", [[20180131.0], [1.0, 1 + 1e-10], [1e-60], [1e300]])
def test_thresholds_too_fine_for_float32_are_reported(values):
    booster = random_booster(schema=Schema(1, ("day",)), values=values)
    with pytest.warns(UserWarning, match=r"too coarse for the columns \['day'\]"):
        booster.to_xgboost()


def test_xgboost_matches_a_frames_categories_by_value():
    schema = Schema(3, ('a "size"', "città", "shop"), {1: ("Bern", "Oslo", "Rome"), 2: (-4, 7, 90)})
    booster = random_booster(schema=schema, rounds=20)
    frame = pd.DataFrame(
        {
            'a "size"': [0.5, -1, 3, 0],
            "città": pd.Categorical(["Rome", "Oslo", None, "Rome"], ["Rome", "Oslo"]),
            "shop": pd.Categorical([90, 7, -4, 7], [90, -4, 7]),
        }
    )
    with pytest.warns(UserWarning, match=r"plain numbers in \['shop'\] for codes"):
        exported = booster.to_xgboost()
    reloaded = xgboost.Booster(model_file=exported.save_raw())
    for model in (exported, reloaded):
        np.testing.assert_allclose(
            model.inplace_predict(frame), booster.predict(frame), **FLOAT32_SUMS
        )


def fit_on_categories(values, as_frame, **more_columns):
    """Column 0 is a number and column 1 holds the values, each with an effect of its own."""
    rng = np.random.default_rng(0)
    codes = rng.integers(len(values), size=600)
    X = pd.DataFrame({"size": rng.random(600).round(1), "month": np.array(values)[codes]})
    X = X.assign(**more_columns)
    y = X["size"] + 5 * rng.normal(size=len(values))[codes]
    X = X if as_frame else X.to_numpy()
    model = gpugbm.GBMRegressor(n_estimators=5, device="cpu", categorical_features=[1])
    return model.fit(X, y.to_numpy()).booster_, X


@pytest.mark.parametrize("values", [range(1, 13), [0, 3, 10], range(2015, 2026)])
def test_small_integer_categories_are_their_own_codes(values):
    booster, X = fit_on_categories(values, as_frame=False)
    exported = booster.to_xgboost()
    X[:20, 1] = np.resize([0, 1, 2, np.nan], 20)  # some were never seen, and count as missing
    np.testing.assert_array_equal(exported.predict(matrix(X), pred_leaf=True), booster.apply(X))
    np.testing.assert_allclose(exported.inplace_predict(X), booster.predict(X), **FLOAT32_SUMS)
    assert json.loads(exported.attr("categories")) == {"1": list(range(max(values) + 1))}


def test_months_in_a_frame_are_read_as_months():
    booster, X = fit_on_categories(range(1, 13), as_frame=True)
    with pytest.warns(UserWarning, match=r"\['month'\] have integers.*the numbers themselves"):
        exported = booster.to_xgboost()
    categorical = X.astype({"month": "category"})
    for theirs in (
        exported.predict(matrix(X)),
        exported.predict(matrix(categorical)),
        exported.inplace_predict(categorical),
        exported.inplace_predict(X.to_numpy()),
    ):
        np.testing.assert_allclose(theirs, booster.predict(X), **FLOAT32_SUMS)


def test_months_beside_text_work_as_the_warning_says():
    booster, X = fit_on_categories(range(1, 13), True, town=pd.Categorical(["a", "b"] * 300))
    with pytest.warns(UserWarning, match=r"\['month'\] have integers.*astype"):
        exported = booster.to_xgboost()
    theirs = exported.predict(matrix(X.astype({"month": "category"})))
    np.testing.assert_allclose(theirs, booster.predict(X), **FLOAT32_SUMS)


@pytest.mark.parametrize("values", [[-1, 0, 1], [10_115, 75_001, 90_210]])
def test_integers_that_cannot_be_codes_are_reported(values):
    booster, X = fit_on_categories(values, as_frame=False)
    with pytest.warns(UserWarning, match=r"plain numbers in \[1\] for codes"):
        exported = booster.to_xgboost()
    listed = json.loads(exported.attr("categories"))["1"]
    coded = np.column_stack([X[:, 0], list(map(listed.index, X[:, 1]))])
    np.testing.assert_allclose(exported.inplace_predict(coded), booster.predict(X), **FLOAT32_SUMS)


def test_asking_for_codes_keeps_the_positions_among_the_values_seen():
    booster, X = fit_on_categories(range(1, 13), as_frame=False)
    theirs = booster.to_xgboost(category_codes=True).inplace_predict(X - [0, 1])
    np.testing.assert_allclose(theirs, booster.predict(X), **FLOAT32_SUMS)


def test_long_text_costs_a_few_times_its_size():
    texts = tuple(f"{index:04}" * 500 for index in range(1000))
    booster = random_booster(schema=Schema(1, ("review",), {0: texts}), rounds=2, depth=1)
    tracemalloc.start()
    try:
        exported = booster.to_xgboost()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * sum(map(len, texts))
    frame = pd.DataFrame({"review": pd.Categorical(texts[::37])})
    np.testing.assert_allclose(
        exported.inplace_predict(frame), booster.predict(frame), **FLOAT32_SUMS
    )


def test_categories_can_be_left_as_codes():
    booster = random_booster(schema=Schema(2, None, {0: (0.5, 2), 1: ("a", "b")}))
    with pytest.warns(UserWarning, match=r"cannot store the categories of the columns \[0\]"):
        booster.to_xgboost()
    exported = booster.to_xgboost(category_codes=True)
    assert exported.get_categories().empty()
    assert json.loads(exported.attr("categories")) == {"0": [0.5, 2], "1": ["a", "b"]}
    expected = booster.predict(pd.DataFrame([[0.5, "b"], [2, "a"]]))
    np.testing.assert_allclose(exported.inplace_predict([[0, 1], [1, 0]]), expected, **FLOAT32_SUMS)


def test_categories_beyond_ascii_match_in_polars_and_are_reported():
    pl = pytest.importorskip("polars")
    cities = ("Bern", "Zug", "Zürich", "Åre")
    booster = random_booster(schema=Schema(1, ("city",), {0: cities}), rounds=10)
    with pytest.warns(UserWarning, match="beyond ASCII"):
        exported = booster.to_xgboost()
    frame = pl.DataFrame({"city": pl.Series(cities, dtype=pl.Enum(cities[::-1]))})
    np.testing.assert_allclose(
        exported.inplace_predict(frame), booster.predict(frame), **FLOAT32_SUMS
    )


def test_a_trained_model_routes_its_own_rows_alike():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(1000, 2)).round(1), columns=["a", "b"])
    X["city"] = pd.Categorical(rng.choice(list("pqrst"), 1000))
    X.loc[::7, "b"] = np.nan
    y = X["a"] + X["b"].isna() + X["city"].isin(["p", "s"]) + rng.normal(size=1000)
    booster = gpugbm.GBMRegressor(n_estimators=10, device="cpu").fit(X, y).booster_
    exported = booster.to_xgboost()
    np.testing.assert_array_equal(exported.predict(matrix(X), pred_leaf=True), booster.apply(X))
    theirs = exported.predict(matrix(X), pred_contribs=True)
    np.testing.assert_allclose(theirs, booster.predict_contributions(X), **FLOAT32_SUMS)


def test_a_base_score_that_xgboost_would_clip_is_reported():
    with pytest.warns(UserWarning, match="base_margin=-15"):
        random_booster(link="logistic", base_score=[-15]).to_xgboost()
    with pytest.warns(UserWarning, match=r"base_margin=\[0\.0, 15\.0\]"):
        random_booster(link="logistic", outputs=2, base_score=[0, 15]).to_xgboost()


def test_names_that_xgboost_refuses_are_reported():
    with pytest.warns(UserWarning, match=r"refuses the column names \['age<30'\]"):
        assert random_booster(schema=Schema(2, ("age<30", "b"))).to_xgboost().feature_names is None


@pytest.mark.parametrize("size", [{"rounds": 0}, {"depth": 0}])
def test_a_model_without_splits_exports(size):
    booster, X = random_booster(**size), np.zeros((2, 5))
    np.testing.assert_allclose(
        booster.to_xgboost().inplace_predict(X), booster.predict(X), **FLOAT32_SUMS
    )
    assert len(booster.trees_to_dataframe()) == booster.n_rounds


def test_the_table_of_nodes():
    schema = Schema(2, ("size", "city"), {1: ("Bern", "Oslo", "Rome")})
    tree = finish_tree(
        np.random.default_rng(0),
        feature=[0, LEAF, 1, LEAF, LEAF],
        threshold=[0.1, 0, 0, 0, 0],
        left=[1, LEAF, 3, LEAF, LEAF],
        categories={2: np.array([0, 2], np.int32)},
    )
    nodes = random_booster(schema=schema, outputs=2, trees=[tree] * 4).trees_to_dataframe()
    assert nodes["tree"].tolist() == np.repeat(range(4), 5).tolist()
    last = nodes.tail(5).astype(object)
    assert last.where(last.notna(), None).to_dict("list") == {
        "tree": [3] * 5,
        "round": [1] * 5,
        "output": [1] * 5,
        "node": [0, 1, 2, 3, 4],
        "depth": [0, 1, 1, 2, 2],
        "feature": ["size", None, "city", None, None],
        "threshold": [0.1, None, None, None, None],
        "categories": [None, None, ("Bern", "Rome"), None, None],
        "missing_left": [tree.missing_left[0], None, tree.missing_left[2], None, None],
        "left": [1, None, 3, None, None],
        "right": [2, None, 4, None, None],
        "gain": [tree.gain[0], None, tree.gain[2], None, None],
        "count": tree.count.tolist(),
        "cover": tree.cover.tolist(),
        "value": tree.value.tolist(),
    }
    nameless = random_booster(schema=Schema(2, None, schema.categories), trees=[tree])
    assert nameless.trees_to_dataframe()["feature"].dropna().tolist() == [0, 1]
