import dataclasses
from itertools import combinations
from math import comb

import numpy as np
import pytest
import scipy.sparse

from gpugbm import GBMClassifier
from gpugbm.data.schema import Schema
from gpugbm.model import blocks
from gpugbm.model.shap_paths import gauss_legendre
from gpugbm.model.tree import LEAF
from gpugbm_kernels.device import is_on_gpu, to_host
from tests.forests import (
    chain_tree,
    child_for,
    coded_schema,
    random_booster,
    random_rows,
    random_tree,
)


def expected_value(tree, row, known, node=0):
    """The tree's mean over the training cover, if only some of the row's columns are known."""
    if tree.feature[node] == LEAF:
        return tree.value[node]
    if tree.feature[node] in known:
        return expected_value(tree, row, known, child_for(tree, node, row))
    children = tree.left[node], tree.left[node] + 1
    return sum(
        expected_value(tree, row, known, child) * tree.cover[child] / tree.cover[node]
        for child in children
    )


def worth_of_subsets(trees, row):
    return {
        frozenset(known): sum(expected_value(tree, row, known) for tree in trees)
        for size in range(len(row) + 1)
        for known in combinations(range(len(row)), size)
    }


def shapley_by_definition(trees, row):
    n, worth = len(row), worth_of_subsets(trees, row)
    values = [
        sum(
            (worth[known | {column}] - worth[known]) / (n * comb(n - 1, len(known)))
            for known in worth
            if column not in known
        )
        for column in range(n)
    ]
    return [*values, worth[frozenset()]]


def interactions_by_definition(trees, row):
    n, worth = len(row), worth_of_subsets(trees, row)
    matrix = np.zeros((n + 1, n + 1))
    for i, j in combinations(range(n), 2):
        matrix[i, j] = matrix[j, i] = sum(
            (worth[known | {i, j}] - worth[known | {i}] - worth[known | {j}] + worth[known])
            / (2 * (n - 1) * comb(n - 2, len(known)))
            for known in worth
            if not known & {i, j}
        )
    return matrix + np.diag(shapley_by_definition(trees, row) - matrix.sum(axis=1))


@pytest.mark.parametrize(
    ("schema", "depth"),
    [(Schema(1), 3), (Schema(2), 5), (coded_schema(5), 6), (Schema(6), 1)],
)
@pytest.mark.parametrize(
    ("method", "twin"),
    [
        ("predict_contributions", shapley_by_definition),
        ("predict_interactions", interactions_by_definition),
    ],
)
def test_values_are_as_shapley_defines_them(device, schema, depth, method, twin):
    booster = random_booster(schema=schema, rounds=2, outputs=2, depth=depth, base_score=[0, 0])
    X = random_rows(schema, 8)
    expected = [[twin(booster._model.trees[k::2], row) for k in range(2)] for row in X]
    found = getattr(booster, method)(X, device=device.kind)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("n_features", [3, 120])
def test_contributions_sum_to_the_raw_score_at_any_depth(device, n_features):
    rng = np.random.default_rng(0)
    trees = [chain_tree(rng, n_features, depth) for depth in (150, 0, 2)]
    booster = random_booster(schema=Schema(n_features), trees=trees, link="exp")
    X = rng.uniform(rng.uniform(-3, 1, (12, 1)), 4, (12, n_features))
    values = booster.predict_contributions(X, device=device.kind)
    np.testing.assert_allclose(values.sum(axis=1), booster.predict(X, raw=True), rtol=0, atol=1e-12)
    np.testing.assert_array_equal(values, booster.predict_contributions(X, device="cpu"))


def test_interactions_are_exact_in_a_deep_tree_that_repeats_its_columns(device):
    rng = np.random.default_rng(0)
    trees = [chain_tree(rng, 4, depth) for depth in (60, 0, 1)]
    booster = random_booster(schema=Schema(4), trees=trees, base_score=[0])
    X = rng.uniform(rng.uniform(-3, 1, (6, 1)), 4, (6, 4))
    expected = [interactions_by_definition(trees, row) for row in X]
    found = booster.predict_interactions(X, device=device.kind)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13)


def test_interactions_have_the_same_bits_however_the_work_is_divided(device, monkeypatch):
    booster = random_booster(schema=coded_schema(30), depth=5, rounds=3, outputs=2)
    X = random_rows(booster._model.schema, 70)
    alone = [booster.predict_interactions(row[None], device="cpu")[0] for row in X]
    on_device = booster.predict_interactions(device.asarray(X), device=device.kind)
    assert is_on_gpu(on_device) == (device.kind == "cuda")
    np.testing.assert_array_equal(to_host(on_device), alone)
    monkeypatch.setattr(f"gpugbm_kernels.{device.kind}.shap._STACK_CELLS", 400)
    monkeypatch.setitem(blocks._BLOCK_WALKS, device.kind, 1)
    for rows in (X, scipy.sparse.csr_array(X)):
        found = booster.predict_interactions(rows, device=device.kind, n_jobs=3)
        np.testing.assert_array_equal(found, alone)


def test_interactions_of_no_rows_and_of_no_trees():
    assert random_booster(outputs=3).predict_interactions(np.empty((0, 5))).shape == (0, 3, 6, 6)
    blank = random_booster(rounds=0, base_score=[1.5]).predict_interactions(np.ones((1, 5)))
    np.testing.assert_array_equal(blank, [np.diag([0, 0, 0, 0, 0, 1.5])])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_interactions_are_xgboosts(n_classes):
    xgboost = pytest.importorskip("xgboost")
    X = random_rows(coded_schema(6), 500)
    X[:, 3] %= 7
    y = np.nansum([X[:, 0] * X[:, 2], X[:, 1], X[:, 3]], axis=0).astype(int) % n_classes
    model = GBMClassifier(n_estimators=4, categorical_features=[1, 3], device="cpu").fit(X, y)
    rows = xgboost.DMatrix(X[:50], feature_types=list("qcqcqq"), enable_categorical=True)
    expected = model.booster_.to_xgboost().predict(rows, pred_interactions=True)
    assert np.abs(expected[..., 0, 2]).max() > 0.01
    np.testing.assert_allclose(model.predict_interactions(X[:50]), expected, atol=2e-6)  # float32


@pytest.mark.parametrize("method", ["predict_interactions", "predict_contributions", "apply"])
def test_a_result_too_large_for_memory_is_refused_before_any_work(device, method, monkeypatch):
    booster = random_booster(schema=Schema(500), rounds=500, depth=1)
    X = device.xp.broadcast_to(device.xp.zeros(500), (10**10, 500))
    monkeypatch.setattr(blocks, "map_blocks", None)
    message = r"10,000,000,000 rows needs [\d,]+ MB on .* room for [\d,]+ rows. Pass a sample"
    with pytest.raises(MemoryError, match=message):
        getattr(booster, method)(X)


def test_nodes_without_cover_do_no_harm(device):
    rng = np.random.default_rng(0)
    trees = [
        dataclasses.replace(tree, cover=tree.cover * (rng.random(len(tree.cover)) < 0.5))
        for tree in random_booster()._model.trees
    ]
    booster = random_booster(trees=trees)
    X = random_rows(booster._model.schema, 40)
    total = booster.predict_contributions(X, device=device.kind).sum(axis=1)
    np.testing.assert_allclose(total, booster.predict(X), rtol=0, atol=1e-13)


def test_margin_and_rounds_reach_the_contributions_and_interactions():
    booster = random_booster(outputs=3, best_iteration=1)
    X, margin = (
        random_rows(booster._model.schema, 20),
        np.random.default_rng(0).normal(size=(20, 3)),
    )
    for options in ({}, {"iteration_range": (2, 4)}, {"base_margin": margin}):
        total = booster.predict_contributions(X, **options).sum(axis=2)
        np.testing.assert_allclose(total, booster.predict(X, **options), rtol=0, atol=1e-13)
        sums = booster.predict_interactions(X, **options).sum(axis=3)
        np.testing.assert_allclose(sums, booster.predict_contributions(X, **options), atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_contributions_have_the_same_bits_in_any_company(device, dtype, monkeypatch):
    booster = random_booster(schema=coded_schema(9), depth=7, rounds=3)
    X = random_rows(booster._model.schema, 300).astype(dtype)
    alone = [booster.predict_contributions(row[None], device="cpu")[0] for row in X]
    np.testing.assert_array_equal(booster.predict_contributions(X, device=device.kind), alone)
    monkeypatch.setattr(f"gpugbm_kernels.{device.kind}.shap._STACK_CELLS", 2000)
    np.testing.assert_array_equal(booster.predict_contributions(X, device=device.kind), alone)


@pytest.mark.gpu
def test_a_node_costs_a_gpu_few_instructions_and_sectors():
    schema = Schema(28)
    tree = random_tree(np.random.default_rng(0), schema, 8, split_chance=1)
    booster, X = random_booster(schema=schema, trees=[tree]), random_rows(schema, 64)
    with pytest.importorskip("softgpu").profile() as counted:
        booster.predict_contributions(X, device="cuda")
    [counts] = (counts for name, counts in counted.kernels if "explain" in name)
    # Sectors triple if the compiler lets the threads of a warp diverge around the shuffles.
    n_visits = len(X) * len(tree.left)
    assert 0 < counts["instructions"] < 475 * n_visits and counts["sectors"] < 9 * n_visits


@pytest.mark.parametrize("n_points", [1, 2, 7, 100])
def test_quadrature_is_exact_for_polynomials(n_points):
    points, weights = gauss_legendre(n_points)
    powers = np.arange(2 * n_points)
    np.testing.assert_allclose(weights @ points[:, None] ** powers, 1 / (powers + 1), rtol=1e-13)


@pytest.mark.parametrize("kind", ["gain", "cover", "splits"])
def test_importances_share_out_the_used_splits(kind):
    booster = random_booster(schema=Schema(30), best_iteration=2)
    totals = np.zeros(30)
    for tree in booster._model.trees[:3]:
        for node, column in enumerate(tree.feature):
            if column != LEAF:
                totals[column] += {"gain": tree.gain[node], "cover": tree.cover[node]}.get(kind, 1)
    np.testing.assert_allclose(booster.feature_importances(kind), totals / totals.sum())
    assert random_booster(depth=0).feature_importances(kind).tolist() == [0] * 5
    with pytest.raises(ValueError, match="kind must be one of"):
        booster.feature_importances("weight")
