"""Against XGBoost and LightGBM. Their cuts differ from ours, which moves a loss by about 1%."""

import numpy as np
import pytest
from sklearn import metrics

from gpugbm import GBMClassifier, GBMRegressor, Huber, Quantile, Tweedie
from tests import real_data

SHARED = {"n_estimators": 60, "learning_rate": 0.1, "max_depth": 5, "n_jobs": 1}


@pytest.fixture(scope="module")
def xgboost():
    return pytest.importorskip("xgboost")


def test_with_equal_bins_the_trees_are_xgboosts(xgboost):
    """With few-valued columns both cut alike; XGBoost's float32 leaves the last digits open."""
    rng = np.random.default_rng(0)
    X = rng.integers(0, 12, (4000, 5)).astype(float)
    y, weights = X[:, 0] * X[:, 1] / 30 + rng.normal(size=4000), rng.uniform(0.5, 2, 4000)
    X[rng.random(X.shape) < 0.1] = np.nan
    settings = {
        **SHARED,
        "n_estimators": 5,
        "reg_alpha": 0.5,
        "reg_lambda": 3,
        "min_child_weight": 20,
    }
    ours = GBMRegressor(**settings, min_split_loss=4).fit(X, y, weights)
    theirs = xgboost.XGBRegressor(**settings, gamma=4).fit(X, y, sample_weight=weights)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-4)
    for labels in (y > 1, np.digitize(y, [0, 2])):
        ours = GBMClassifier(**settings).fit(X, labels, weights)
        theirs = xgboost.XGBClassifier(**settings).fit(X, labels, sample_weight=weights)
        np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("name", ["loans", "jobs"])
def test_classification_on_real_data(xgboost, name):
    (X, y), (X_test, y_test) = real_data.load(name)
    X, X_test = real_data.as_codes(X), real_data.as_codes(X_test)
    ours, theirs = (
        metrics.log_loss(y_test, model(**SHARED).fit(X, y).predict_proba(X_test))
        for model in (GBMClassifier, xgboost.XGBClassifier)
    )
    assert ours < 1.02 * theirs


def test_thousands_of_categories_do_better_than_their_codes():
    (X, y), (X_test, y_test) = real_data.flights(90_000)
    assert X["tailnum"].nunique() > 3000
    native = GBMRegressor(**SHARED).fit(X, y).score(X_test, y_test)
    coded = GBMRegressor(**SHARED).fit(real_data.as_codes(X), y)
    assert native > coded.score(real_data.as_codes(X_test), y_test) > 0


def pinball(y, predicted):
    return metrics.mean_pinball_loss(y, predicted, alpha=0.9)


def huber(y, predicted):
    error = abs(y - predicted)
    return np.where(error < 2, error**2 / 2, 2 * (error - 1)).mean()


def tweedie(y, predicted):
    return metrics.mean_tweedie_deviance(y, predicted, power=1.3)


# Ours, the data, the test loss, and the same objective for XGBoost and for LightGBM.
OBJECTIVES = [
    ("squared_error", "diamonds", metrics.mean_squared_error, "reg:squarederror", "l2", {}),
    ("absolute_error", "diamonds", metrics.mean_absolute_error, "reg:absoluteerror", "l1", {}),
    (Quantile(0.9), "diamonds", pinball, "reg:quantileerror", "quantile",
        {"quantile_alpha": 0.9, "alpha": 0.9}),
    (Huber(2), "visits", huber, "reg:pseudohubererror", "huber", {"huber_slope": 2, "alpha": 2}),
    ("poisson", "visits", metrics.mean_poisson_deviance, "count:poisson", "poisson", {}),
    ("gamma", "diamonds", metrics.mean_gamma_deviance, "reg:gamma", "gamma", {}),
    (Tweedie(1.3), "visits", tweedie, "reg:tweedie", "tweedie", {"tweedie_variance_power": 1.3}),
]  # fmt: skip


@pytest.mark.parametrize(("objective", "name", "loss", "first", "second", "more"), OBJECTIVES)
def test_objectives_on_real_data(xgboost, objective, name, loss, first, second, more):
    lightgbm = pytest.importorskip("lightgbm")
    (X, y), (X_test, y_test) = real_data.load(name)
    X, X_test = real_data.as_codes(X), real_data.as_codes(X_test)
    for_xgboost = {key: value for key, value in more.items() if key != "alpha"}
    alike = {"num_leaves": 32, "min_child_samples": 1, "min_child_weight": 1, "reg_lambda": 1}
    ours, *theirs = (
        loss(y_test, model.fit(X, y).predict(X_test))
        for model in (
            GBMRegressor(objective=objective, **SHARED),
            xgboost.XGBRegressor(objective=first, **SHARED, **for_xgboost),
            lightgbm.LGBMRegressor(objective=second, verbose=-1, **SHARED, **alike, **more),
        )
    )
    assert ours < 1.02 * min(theirs)


def smooth_problem(n_rows=20_000):
    rng = np.random.default_rng(0)
    X, X_test = rng.normal(size=(2, n_rows, 5))
    truth, truth_test = (np.sin(2 * rows[:, 0]) + rows[:, 1] * rows[:, 2] for rows in (X, X_test))
    return rng, X, truth + rng.normal(size=n_rows) / 3, X_test, truth_test


def typical_error(model, X, truth):
    return np.median(abs(model.predict(X) - truth))


@pytest.mark.parametrize("min_child_weight", [1, 200])
def test_an_outlier_costs_the_other_rows_no_more_than_with_xgboost(xgboost, min_child_weight):
    _, X, y, X_test, truth = smooth_problem()
    y[0] = 1e6
    settings = {**SHARED, "n_estimators": 120, "min_child_weight": min_child_weight}
    ours, theirs = (
        typical_error(model(**settings).fit(X, y), X_test, truth)
        for model in (GBMRegressor, xgboost.XGBRegressor)
    )
    assert ours < 1.1 * theirs  # how the outlier's bins happen to fall moves both by this much


def test_targets_far_from_zero_are_fitted_as_well():
    _, X, y, X_test, truth = smooth_problem()
    near, far = (
        typical_error(GBMRegressor(**SHARED).fit(X, y + shift), X_test, truth + shift)
        for shift in (0, 1e9)
    )
    assert far == pytest.approx(near, rel=0.01)


@pytest.mark.parametrize("kind", ["twelve decades", "heavy segment", "heavy half"])
def test_extreme_weights_cost_the_other_rows_no_more_than_with_xgboost(xgboost, kind):
    rng, X, y, X_test, truth = smooth_problem()
    # Few-valued columns, so that the weights decide no cut and only the precision of sums differs.
    X, X_test = np.round(X * 8) / 8, np.round(X_test * 8) / 8
    edge = {"twelve decades": np.inf, "heavy segment": 2.3, "heavy half": 0}[kind]
    weights = np.where(X[:, 0] > edge, 1e6 if edge else 1e9, 1.0)
    if kind == "twelve decades":
        weights = 10 ** rng.uniform(-6, 6, len(y))
    light = X_test[:, 0] <= edge
    ours, theirs = (
        typical_error(model(**SHARED).fit(X, y, sample_weight=weights), X_test[light], truth[light])
        for model in (GBMRegressor, xgboost.XGBRegressor)
    )
    assert ours < 1.05 * theirs


def test_a_rare_class(xgboost):
    rng, X, _, X_test, _ = smooth_problem(60_000)
    y, y_test = (rng.logistic(size=len(X)) + 1.5 * rows[:, 0] > 7.3 for rows in (X, X_test))
    assert 0.001 < y.mean() < 0.003
    ours, theirs = (
        metrics.log_loss(y_test, model(**SHARED).fit(X, y).predict_proba(X_test))
        for model in (GBMClassifier, xgboost.XGBClassifier)
    )
    assert ours < 1.02 * theirs


def test_thousands_of_categories_beat_their_codes():
    """Ratings by 2,972 students of 1,128 lecturers."""
    (X, y), (X_test, y_test) = real_data.load("lectures", 80_000)
    as_numbers, as_sets = (
        GBMRegressor(categorical_features=named, **SHARED).fit(X, y).predict(X_test)
        for named in (["service"], ["service", "s", "d", "dept"])
    )
    error = metrics.mean_squared_error
    assert error(y_test, as_sets) < 0.95 * error(y_test, as_numbers)


def test_more_rounds_do_not_go_on_fitting_the_noise_in_categories():
    (X, y), (X_test, y_test) = real_data.load("lectures", 80_000)
    named = ["service", "s", "d", "dept"]
    model = GBMRegressor(n_estimators=300, categorical_features=named, n_jobs=1).fit(X, y)
    early, late = (
        metrics.mean_squared_error(y_test, model.predict(X_test, iteration_range=(0, n_rounds)))
        for n_rounds in (60, 300)
    )
    assert late < 1.02 * early


def test_an_effect_that_only_pairs_of_categories_have_is_found():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 16, (20_000, 2))
    truth = X.sum(axis=1) % 2
    model = GBMRegressor(categorical_features=[0, 1], **SHARED)
    model.fit(X, truth + rng.normal(size=len(X)))
    assert metrics.mean_squared_error(truth, model.predict(X)) < 0.1 * truth.var()


def test_categories_of_pure_noise_cost_next_to_nothing():
    rng, X, y, X_test, truth = smooth_problem()
    noisy, noisy_test = (
        np.column_stack([rows, rng.integers(0, 3000, len(y))]) for rows in (X, X_test)
    )
    without = typical_error(GBMRegressor(**SHARED).fit(X, y), X_test, truth)
    model = GBMRegressor(categorical_features=[5], **SHARED).fit(noisy, y)
    assert typical_error(model, noisy_test, truth) < 1.03 * without


@pytest.mark.parametrize("seed", range(3))
def test_a_skewed_columns_gain_is_what_its_split_saves(device, seed):
    """Shrinking must not move gradient from the big categories to a few rows on one side."""
    rng = np.random.default_rng(seed)
    codes = rng.zipf(1.3, 6000) % 300
    y = np.sin(codes) + rng.normal(size=6000)
    X = codes[:, None].astype(float)
    settings = {"n_estimators": 8, "max_depth": 1, "learning_rate": 1, "reg_lambda": 0}
    model = GBMRegressor(categorical_features=[0], device=device.kind, **settings).fit(X, y)
    predictions = [y.mean(), *(model.predict(X, iteration_range=(0, n + 1)) for n in range(8))]
    saved = -np.diff([np.square(y - predicted).sum() for predicted in predictions])
    gains = np.array([tree.gain[0] for tree in model.booster_._model.trees])
    assert gains[0] > 0.7 * saved[0]
    assert (gains <= 1.05 * saved + 1e-6).all()


def test_rows_without_a_hessian_count_on_the_side_that_they_go_to(device):
    gradients = np.tile([-1.0, -3.0, 1.0, 2.0], 100)
    X = (np.arange(400.0) % 4)[:, None]
    settings = {"n_estimators": 1, "max_depth": 1, "reg_lambda": 0, "device": device.kind}
    model = GBMRegressor(
        objective=lambda y, raw: (y, 1.0 * (y != -3)), categorical_features=[0], **settings
    ).fit(X, gradients)
    leaves = model.apply(X).ravel()
    assert leaves[0] == leaves[1] != leaves[2] == leaves[3]
    left, right, whole = 400**2 / 100, 300**2 / 200, 100**2 / 300
    assert model.booster_._model.trees[0].gain[0] == pytest.approx(left + right - whole, rel=1e-4)


def test_one_split_takes_a_whole_set_of_categories(device):
    codes = np.random.default_rng(0).integers(0, 300, 6000).astype(float)
    y = codes % 3 == 0
    X = np.where(codes == 0, np.nan, codes)[:, None]
    settings = {"n_estimators": 1, "max_depth": 1, "learning_rate": 1, "reg_lambda": 0}
    model = GBMRegressor(categorical_features=[0], device=device.kind, **settings).fit(X, y)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-5)
