"""The categorical search, against its twin and on inputs that once misled it."""

import numpy as np
import pytest

from gpugbm import GBMClassifier, GBMRegressor
from gpugbm.model.tree import LEAF
from tests.reference_categories import MISSING, ReferenceSearch
from tests.test_grower import grow_one

DEPTH = 3


def awkward_categories(rng):
    """The arguments of `ReferenceSearch`. Whole derivatives survive fixed point unchanged."""
    n_rows, columns = 1500, []
    for n_categories in rng.choice([2, 8, 9, 16, 17, 33, 100, 600], 2):
        drawn = rng.zipf(1.3, n_rows) if rng.random() < 0.5 else rng.integers(0, 10**6, n_rows)
        drawn = np.where(rng.random(n_rows) < rng.choice([0, 0.1]), np.nan, drawn % n_categories)
        codes = np.unique(drawn, return_inverse=True)[1]
        columns.append(np.where(np.isnan(drawn), np.nan, codes))
    numbers = rng.normal(size=(rng.choice([0, 1, 5]), n_rows))
    numbers[rng.random(numbers.shape) < 0.05] = np.nan

    signal = np.sin(np.nan_to_num(columns, nan=1)).T @ rng.choice([0.2, 1], 2)
    signal += np.nan_to_num(numbers).sum(axis=0) / 5 + rng.choice([0, 0.5])
    hessian = rng.choice([[1, 1, 1], [1, 3, 40], [0, 2, 5], [-1, 4, 4]][rng.integers(4)], n_rows)
    noise = rng.standard_t(rng.choice([3, 30]), n_rows)
    gradient = np.rint(100 * (signal * hessian + noise * np.sqrt(abs(hessian) + 1)))
    if rng.random() < 0.3:  # one row of its own category, with an extreme effect
        columns[0][0], gradient[0], hessian[0] = np.nanmax(columns[0]) + 1, 1e5, 1
        columns[0] = np.where(np.isnan(columns[0]), np.nan, np.unique(columns[0], True, True)[2])
    return np.column_stack([*columns, *numbers]), [0, 1], gradient, hessian


@pytest.mark.parametrize("seed", range(36))
def test_each_node_splits_as_the_twin_does(device, seed):
    rng = np.random.default_rng(seed)
    X, categorical, gradient, hessian = awkward_categories(rng)
    settings = {"min_child_weight": rng.choice([1, 5, 60]), "reg_lambda": rng.choice([0, 1, 30])}
    if seed >= 24:
        settings |= {
            "min_samples_leaf": rng.choice([2, 10, 150]),
            "max_bin": rng.choice([256, 900]),
        }
    twin = ReferenceSearch(X, categorical, gradient, hessian, **settings)
    settings |= {"categorical_features": categorical, "max_depth": DEPTH}
    tree = grow_one(X, gradient, hessian, device.kind, **settings)

    reached = [(np.arange(len(X)), 0)]
    for node, (rows, depth) in enumerate(reached):
        assert tree.count[node] == len(rows)
        assert tree.cover[node] == hessian[rows].sum()
        step = -gradient[rows].sum() / (hessian[rows].sum() + settings["reg_lambda"])
        assert tree.value[node] == pytest.approx(step, rel=1e-12)
        if depth == DEPTH:
            continue
        gain, feature, left = twin.best(rows)
        # The kernels cut each category's shrunk gradient to a whole number of fixed point.
        gain = pytest.approx(gain, rel=5e-3)
        values = X[rows, tree.feature[node]]
        if node in tree.categories:
            chosen = {*tree.categories[node], *([MISSING] if tree.missing_left[node] else [])}
            assert (tree.gain[node], tree.feature[node], chosen) == (gain, feature, left)
            is_left = np.isin(np.nan_to_num(values, nan=MISSING), list(chosen))
        else:
            assert tree.gain[node] >= gain.expected
            is_left = np.where(
                np.isnan(values), tree.missing_left[node], values < tree.threshold[node]
            )
        if tree.feature[node] != LEAF:
            reached += [(rows[is_left], depth + 1), (rows[~is_left], depth + 1)]
    assert len(reached) == len(tree.feature) > 1


@pytest.mark.parametrize(("n_categories", "outlier"), [(6, 300), (6, -2e4), (40, 300)])
def test_a_category_too_small_to_split_off_does_not_hide_the_others(device, n_categories, outlier):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, n_categories, 4000)
    y = codes % 2 + rng.normal(size=4000) / 3
    codes[0], y[0] = n_categories, outlier
    model = GBMRegressor(n_estimators=1, min_child_weight=5, categorical_features=[0])
    model.set_params(reg_lambda=0, device=device.kind).fit(codes[:, None], y)
    leaves = model.apply(np.arange(n_categories)[:, None]).ravel()
    assert not set(leaves[::2]) & set(leaves[1::2])


def test_one_positive_in_a_category_of_its_own_does_not_hide_the_others():
    rng, rates = np.random.default_rng(0), np.tile([0.007, 0.003], 3)
    codes = rng.integers(0, 6, 200_000)
    y = rng.random(len(codes)) < rates[codes]
    codes[0], y[0] = 6, True
    model = GBMClassifier(n_estimators=10, learning_rate=0.5, categorical_features=[0])
    predicted = model.fit(codes[:, None], y).predict_proba(np.arange(6)[:, None])[:, 1]
    np.testing.assert_allclose(predicted, [y[codes == code].mean() for code in range(6)], rtol=0.05)


def test_hessians_that_all_but_cancel_leave_the_gain_true(device):
    """The node's mean gradient is then so large that a category's own is lost beside it."""
    codes, huge = np.array([0, 0, 0, 0, 1, 2, 2, 2]), 2.0**52
    gradient = np.array([huge / 32, 1, 1, 1, 0, huge, 1, 1])
    hessian = np.array([huge, 1, 1, 1, -huge, 1, 1, 1])
    settings = {"categorical_features": [0], "max_depth": 1, "reg_lambda": 1}
    tree = grow_one(codes[:, None] * 1.0, gradient, hessian, device.kind, **settings)
    assert tree.count.tolist() == [8, 5, 3]
    assert tree.gain[0] == pytest.approx(huge**2 * (1 / 4 + 1 / 32**2 / 4 - (33 / 32) ** 2 / 7))
