"""`min_samples_leaf` is exact. `test_grower.py` and `test_categorical_splits.py` have its twins."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.ensemble import HistGradientBoostingClassifier

from gpugbm import GBMClassifier, GBMRanker, GBMRegressor, cv
from gpugbm.model.tree import LEAF
from gpugbm.objectives.quantile import QuantileLoss
from gpugbm.objectives.squared_error import SquaredErrorLoss
from gpugbm.training import round_grower
from tests.reference import ReferenceGrower
from tests.test_grower import assert_equals_reference, grow_one, whole_derivatives
from tests.training import deal, few_valued_columns, fit, fit_on_ranks, signal_of

N_ROWS, LEAST = 1500, 23
CATEGORICAL = [7, 8]


def stored_every_way(rng):
    """Bytes, shared bytes, a fine column of categories, and entries."""
    X, _, _ = whole_derivatives(rng, N_ROWS)
    codes = np.column_stack([rng.zipf(1.5, N_ROWS) % 40, rng.permutation(N_ROWS) % 300])
    rare = rng.normal(size=(N_ROWS, 34)) * (rng.random((N_ROWS, 34)) < 0.025)
    y = signal_of(X, rng) + 3 * np.sin(codes).sum(axis=1) + 9 * abs(rare[:, :3]).sum(axis=1)
    return np.column_stack([X, codes, rare, few_valued_columns(rng, N_ROWS, 24)]), y


def leaf_sizes(booster):
    return np.concatenate([tree.count[tree.feature == LEAF] for tree in booster._model.trees])


@pytest.mark.parametrize("objective", ["squared_error", "absolute_error"])
def test_counted_rows_give_the_trees_that_hessians_of_one_give(device, monkeypatch, objective):
    X, y = stored_every_way(np.random.default_rng(0))
    data = {"X": X, "y": y}
    params = {"objective": objective, "n_estimators": 2, "categorical_features": CATEGORICAL}
    if objective == "absolute_error":
        params |= {"subsample": 0.7, "colsample_bytree": 0.5, "validation_fraction": 0.2}
    expected = fit(data, min_child_weight=LEAST, **params).fingerprint
    assert fit(data, **params).fingerprint != expected
    assert fit(data, min_samples_leaf=LEAST, **params).fingerprint == expected
    for loss in (SquaredErrorLoss, QuantileLoss):
        monkeypatch.setattr(loss, "has_unit_hessian", False)
    assert fit(data, device.kind, 2, min_samples_leaf=LEAST, **params).fingerprint == expected


@pytest.mark.parametrize("shares_columns", [False, True])
def test_ranks_count_all_rows_whatever_their_weights(device, monkeypatch, shares_columns):
    rng = np.random.default_rng(1)
    X, y = stored_every_way(rng)
    data = {"X": X, "y": np.digitize(y, [1, 5]), "sample_weight": rng.lognormal(0, 3, N_ROWS)}
    params = {"task": "classification", "objective": "log_loss", "n_estimators": 1}
    params |= {"min_samples_leaf": LEAST, "categorical_features": CATEGORICAL, "max_depth": 5}
    alone = fit(data, **params)
    assert leaf_sizes(alone).min() == LEAST
    if shares_columns:
        for name in ("_LEAST_BINS", "_LEAST_SHARE_BINS", "_BINS_PER_PROPOSAL_WORD"):
            monkeypatch.setattr(f"gpugbm.training.column_shares.{name}", 1)
    for name in ("_KEPT_BYTES", "_BATCH_BYTES"):
        monkeypatch.setattr(f"gpugbm.training.capacity.{name}", 200_000)
    on_ranks = fit_on_ranks(deal(data, [400, 0, 1100], 3), [device.kind, "cpu", "cpu"], **params)
    assert on_ranks.fingerprint == alone.fingerprint


def test_rows_without_derivatives_count_too(device):
    """Among them are all rows that miss a value, which no sum then tells of."""
    rng = np.random.default_rng(2)
    X, gradient, hessian = whole_derivatives(rng, 400)
    is_silent = np.isnan(X).any(axis=1) | (rng.random(400) < 0.3)
    gradient[is_silent] = hessian[is_silent] = 0
    settings = {"max_bin": 12, "max_depth": 4, "min_samples_leaf": 30}
    tree = grow_one(X, gradient, hessian, device.kind, **settings)
    assert_equals_reference(tree, ReferenceGrower(X, gradient, hessian, **settings))


def test_held_out_rows_do_not_count():
    X, y = stored_every_way(np.random.default_rng(3))
    model = GBMClassifier(n_estimators=4, min_samples_leaf=LEAST, min_child_weight=0)
    assert leaf_sizes(cv(model, X, y > 2, folds=3).estimator.booster_).min() == LEAST


def test_queries_of_one_relevance_count_beside_held_out_ones(device):
    rng = np.random.default_rng(4)
    X, qid = rng.normal(size=(600, 3)), np.arange(600) // 10
    y = (X[:, 0] > 1) * (qid % 4 == 0)
    model = GBMRanker(n_estimators=2, min_samples_leaf=200, min_child_weight=0, device=device.kind)
    model.set_params(validation_fraction=0.1, early_stopping_rounds=5)
    sizes = leaf_sizes(model.fit(X, y, qid=qid).booster_)
    assert len(sizes) == 4
    assert sizes.min() >= 200


def test_it_grows_scikit_learns_trees():
    rng = np.random.default_rng(5)
    X = rng.integers(0, 100, (3000, 5)).astype(float)
    y = rng.random(3000) < 0.3 * np.sin(X[:, 0] / 9) ** 2 + 0.4 * (X[:, 1] > 97)
    shared = {"min_samples_leaf": 45, "max_depth": 5, "learning_rate": 0.3}
    theirs = HistGradientBoostingClassifier(max_iter=5, max_leaf_nodes=None, l2_regularization=1)
    expected = theirs.set_params(**shared).fit(X, y).decision_function(X)
    ours = GBMClassifier(n_estimators=5, min_child_weight=1e-3, **shared)
    # Our gradients are rounded to 18 bits or so.
    for rows in (X, scipy.sparse.csr_array(X)):
        np.testing.assert_allclose(ours.fit(rows, y).decision_function(X), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("least", "weight", "n_halves"), [(None, 2.0, 1), (1, 2.0, 1), (5, None, 1), (5, 2.0, 2)]
)
def test_rows_are_counted_only_if_need_be(monkeypatch, least, weight, n_halves):
    made, workspace = [], round_grower.Workspace
    monkeypatch.setattr(
        round_grower, "Workspace", lambda *given: made.append(workspace(*given)) or made[-1]
    )
    X = np.arange(50.0)[:, None]
    weights = weight and np.full(50, weight)
    GBMRegressor(n_estimators=1, min_samples_leaf=least).fit(X, X[:, 0], weights)
    assert made[0].plan().n_bins == 50 * n_halves


@pytest.mark.parametrize("least", [26, 10**30])
@pytest.mark.parametrize("weight", [None, np.arange(1, 51)])
def test_a_size_that_forbids_every_split_is_named(least, weight):
    X = np.arange(50.0)[:, None]
    with pytest.warns(UserWarning, match="ruled out by min_samples_leaf"):
        GBMRegressor(n_estimators=1, min_samples_leaf=least).fit(X, X[:, 0], weight)


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (0.05, TypeError)])
def test_it_is_a_whole_number_of_rows(value, error):
    with pytest.raises(error, match="min_samples_leaf"):
        GBMRegressor(min_samples_leaf=value).fit([[0], [1]], [0, 1])
