import numpy as np
import pytest

from gpugbm import GBMClassifier, GBMRegressor, Huber, Quantile, Tweedie
from gpugbm.model.tree import LEAF
from tests.training import awkward_columns, signal_of


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = awkward_columns(rng, 3000)
    return X, signal_of(X, rng), rng.integers(1, 5, len(X))


def test_quantile_leaves_are_exact(data):
    X, y, weights = data
    model = GBMRegressor(objective=Quantile(0.8), n_estimators=1, learning_rate=1, max_depth=3)
    predicted = model.fit(X, y, weights).predict(X)
    assert len(np.unique(predicted)) > 4
    for value in np.unique(predicted):
        rows = predicted == value
        exact = np.quantile(y[rows], 0.8, weights=weights[rows], method="inverted_cdf")
        assert value == pytest.approx(exact, abs=1e-12)


def test_refitted_nodes_are_those_of_a_slow_twin(data, device):
    X, y, weights = (array[:1200] for array in data)
    directions, most, rate = [1, -1, 1, 0, -1, 0, 0], 2.5, 0.3
    model = GBMRegressor(objective=Quantile(0.3), n_estimators=1, learning_rate=rate, max_bin=16)
    model.set_params(max_depth=None, max_leaves=40, grow_policy="lossguide", device=device.kind)
    model.set_params(monotone_constraints=directions, max_delta_step=most).fit(X, y, weights)
    [tree], [base] = model.booster_._model.trees, model.booster_._model.base_score
    leaves = model.set_params(device="cpu").apply(X)[:, 0]

    def unclipped(node):
        if tree.left[node] == LEAF:
            rows = leaves == node
            return np.quantile(y[rows] - base, 0.3, weights=weights[rows], method="inverted_cdf")
        left, right = (unclipped(child) * tree.cover[child] for child in tree.left[node] + [0, 1])
        return (left + right) / tree.cover[node]

    def check(node, lower, upper):
        assert tree.value[node] == np.clip(unclipped(node), lower, upper) * rate
        if (left := tree.left[node]) != LEAF:
            middle = np.clip([unclipped(left), unclipped(left + 1)], lower, upper).mean()
            direction = directions[tree.feature[node]]
            ranges = [(lower, middle), (middle, upper)] if direction else [(lower, upper)] * 2
            for child, bounds in enumerate(ranges[:: direction or 1], left):
                check(child, *bounds)

    check(0, -most, most)
    free = np.array([unclipped(node) for node in range(len(tree.value))])
    assert (free.clip(-most, most) * rate != tree.value).any()  # The constraints did bind.


def test_a_custom_objective_gives_the_built_in_model(data):
    X, y, weights = data
    built_in = GBMRegressor(n_estimators=5).fit(X, y, weights)
    start = {"base_margin": np.full(len(y), built_in.booster_._model.base_score)}
    ours = GBMRegressor(objective=lambda y, raw: (raw - y, np.ones_like(y)), n_estimators=5)
    ours.fit(X, y, weights, **start)
    assert ours.booster_.trees_to_dataframe().equals(built_in.booster_.trees_to_dataframe())
    np.testing.assert_array_equal(ours.predict(X, **start), built_in.predict(X))


def test_a_custom_objective_for_classes_sees_a_column_for_each(data):
    X, y, _ = data

    def softmax(labels, raw):
        chances = np.exp(raw) / np.exp(raw).sum(axis=1, keepdims=True)
        return chances - np.eye(3)[labels.astype(int)], 2 * chances * (1 - chances)

    labels = np.digitize(y, [0, 3])
    built_in = GBMClassifier(n_estimators=3).fit(X, labels)
    start = {"base_margin": np.tile(built_in.booster_._model.base_score, (len(y), 1))}
    custom = GBMClassifier(objective=softmax, n_estimators=3).fit(X, labels, **start)
    np.testing.assert_allclose(
        custom.predict_proba(X, **start), built_in.predict_proba(X), atol=1e-5
    )


@pytest.mark.parametrize(
    ("objective", "message"),
    [(lambda y, raw: raw - y, "pair"), (lambda y, raw: (raw[1:], raw), "gradient of shape")],
)
def test_a_custom_objective_that_returns_the_wrong_thing(data, objective, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GBMRegressor(objective=objective).fit(*data)


def test_several_targets_are_fitted_as_each_alone(data):
    X, y, _ = data
    both = GBMRegressor(n_estimators=3).fit(X, np.column_stack([y, y**2])).predict(X)
    for column, target in zip(both.T, (y, y**2), strict=True):
        np.testing.assert_array_equal(
            column, GBMRegressor(n_estimators=3).fit(X, target).predict(X)
        )


def test_exposure_recovers_the_rate():
    rng = np.random.default_rng(0)
    X, exposure = rng.integers(0, 2, (20_000, 1)), rng.uniform(0.1, 10, 20_000)
    counts = rng.poisson(exposure * (0.5 + X[:, 0]))
    model = GBMRegressor(objective="poisson", learning_rate=0.5, n_estimators=40)
    model.fit(X, counts, base_margin=np.log(exposure))
    predicted = model.predict([[0], [1]], base_margin=np.log([2, 2]))
    np.testing.assert_allclose(predicted, [1, 3], rtol=0.02)


def test_poisson_does_not_overshoot_on_a_rare_large_count():
    X = np.repeat([[0], [1]], [9990, 10], axis=0)
    predicted = GBMRegressor(objective="poisson", n_estimators=300).fit(X, 1 + 999 * X[:, 0])
    np.testing.assert_allclose(predicted.predict([[0], [1]]), [1, 1000], rtol=0.01)


@pytest.mark.parametrize(("objective", "bad"), [("poisson", -1), ("tweedie", -0.5), ("gamma", 0)])
def test_a_target_outside_the_domain(objective, bad):
    with pytest.raises(ValueError, match=f"{objective} objective needs targets"):
        GBMRegressor(objective=objective).fit(np.eye(3), [1, bad, 2])


@pytest.mark.parametrize("scale", [1e-45, 1e45])
def test_targets_beyond_the_gradients_range(scale):
    with pytest.raises(ValueError, match=r"[Ss]cale"):
        GBMRegressor().fit(np.eye(3), np.array([1, 2, 4]) * scale)


@pytest.mark.parametrize(
    ("objective", "scale", "weight", "culprit"),
    [
        ("squared_error", 1, 1e-50, "targets times the weights"),
        ("squared_error", 1e-22, 1e-22, "targets times the weights"),
        ("absolute_error", 1, 1e-320, "weights"),
        ("huber", 1e-45, None, "targets"),
        (Huber(1e-50), 1, None, "errors, cut off at delta,"),
    ],
)
def test_gradients_that_would_underflow_are_refused(objective, scale, weight, culprit):
    y, weights = np.array([1, 2, 4]) * scale, weight and np.full(3, weight)
    with pytest.raises(ValueError, match=f"The {culprit} are below 1e-25"):
        GBMRegressor(objective=objective).fit(np.eye(3), y, weights)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("objective", ["squared_error", "huber", "absolute_error"])
def test_leaves_that_overflow_are_refused(data, objective):
    X, y, _ = data
    with pytest.raises(ValueError, match="Lower learning_rate"):
        GBMRegressor(objective=objective, n_estimators=1, learning_rate=1e308).fit(X, 100 * y)


@pytest.mark.parametrize(
    "make", [lambda: Quantile(0), lambda: Quantile(1), lambda: Huber(0), lambda: Tweedie(2)]
)
def test_bad_parameters_of_objectives(make):
    with pytest.raises(ValueError, match="must"):
        make()


@pytest.mark.parametrize("objective", ["squared_error", "absolute_error"])
@pytest.mark.parametrize("direction", [1, -1])
def test_predictions_keep_a_monotone_constraint(data, objective, direction):
    X, y, _ = data
    model = GBMRegressor(objective=objective, monotone_constraints={0: direction}, n_estimators=20)
    grid = np.repeat(X[:100], 50, axis=0)
    grid[:, 0] = np.tile(np.linspace(-3, 3, 50), 100)
    steps = direction * np.diff(model.fit(X, y).predict(grid).reshape(100, 50))
    assert steps.min() >= 0
    assert steps.max() > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monotone_constraints": [1, 0]}, "2 directions for 7"),
        ({"monotone_constraints": {0: 2}}, "not -1, 0 or 1"),
        ({"monotone_constraints": {"age": 1}}, "age"),
        ({"monotone_constraints": {2: 1}, "categorical_features": [2]}, "no order"),
        ({"interaction_constraints": [0, 1]}, "list of lists"),
        ({"interaction_constraints": [[0, 7]]}, "7"),
    ],
)
def test_bad_constraints(data, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GBMRegressor(**settings).fit(*data)


def test_row_sampling_draws_its_share_anew_for_each_round_and_seed(data):
    X, y, _ = data
    covers = [
        tree.cover[0]
        for seed in (0, 1)
        for tree in GBMRegressor(subsample=0.3, n_estimators=4, random_state=seed)
        .fit(X, y)
        .booster_._model.trees
    ]
    assert len(set(covers)) > 4
    np.testing.assert_allclose(covers, 0.3 * len(y), rtol=0.1)


def test_column_samples_are_nested():
    X = np.random.default_rng(0).normal(size=(4000, 20))
    model = GBMRegressor(colsample_bytree=0.5, colsample_bylevel=0.3, n_estimators=20, max_depth=5)
    trees = model.fit(X, X.sum(axis=1)).booster_._model.trees
    assert all(LEAF not in tree.feature[:15] for tree in trees)
    by_tree = [set(tree.feature) - {LEAF} for tree in trees]
    assert 6 < max(map(len, by_tree)) <= 10
    assert len(set.union(*by_tree)) == 20
    assert max(len(set(tree.feature[7:15])) for tree in trees) == 3


def test_huber_fits_targets_that_are_far_larger_than_delta(data):
    X, y, _ = data
    assert GBMRegressor(objective="huber").fit(X, 1e5 * y).score(X, 1e5 * y) > 0.7


def test_no_interaction_groups_are_no_constraint(data):
    free, empty = (
        GBMRegressor(n_estimators=2, interaction_constraints=groups).fit(*data)
        for groups in (None, [])
    )
    assert empty.booster_.fingerprint == free.booster_.fingerprint
