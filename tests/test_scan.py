"""The CPU's scan against the obvious walk. These tests force it, whatever it would cost."""

import numpy as np
import pytest
from scipy import sparse

from gpugbm.data.schema import Schema
from gpugbm.model import forest, scan_tables
from gpugbm_kernels.cpu import CpuDevice, scan
from gpugbm_kernels.predict import SparseRows
from tests.forests import (
    AWKWARD,
    chain_tree,
    coded_schema,
    random_booster,
    random_rows,
    random_tree,
    walked_scores,
)

N_ROWS = scan.TILE_ROWS + 45
MANY = np.linspace(-3, 3, 2000)  # A column's thresholds then take several bytes.


def assert_scans_as_the_twin(trees, X, n_outputs=1):
    expected = walked_scores(trees, X, np.ones(n_outputs)).T
    matrix = sparse.csr_array(X)
    backwards = np.asfortranarray(X[::-1, ::-1])[::-1, ::-1]
    for rows in (X, backwards, SparseRows(matrix.indptr, matrix.indices, matrix.data)):
        tables = scan_tables.tabulate(forest.pack(trees, sparse=isinstance(rows, SparseRows)))
        scores = np.ones((n_outputs, len(X) + 3))
        CpuDevice(1).add_leaf_values(tables, rows, scores, 2)
        np.testing.assert_array_equal(scores[:, 2:-1], expected)
        assert (scores[:, [0, 1, -1]] == 1).all()
    return tables


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("schema", [Schema(5), coded_schema()], ids=["numbers", "mixed"])
def test_awkward_values(dtype, schema):
    trees = random_booster(schema=schema, outputs=3, depth=6, values=AWKWARD)._model.trees
    with np.errstate(over="ignore"):
        X = random_rows(schema, N_ROWS, AWKWARD).astype(dtype)
        X[::3, ::2] = np.nextafter(X[::3, ::2], dtype(-np.inf))
    assert_scans_as_the_twin(trees, X, 3)


@pytest.mark.parametrize("schema", [Schema(5), coded_schema()], ids=["numbers", "mixed"])
def test_trees_of_every_size(schema):
    rng = np.random.default_rng(0)
    shapes = (0, 1.0), (1, 1.0), (8, 1.0), (9, 1.0), (14, 0.8), (3, 0.8)
    trees = [random_tree(rng, schema, depth, MANY, chance) for depth, chance in shapes]
    tables = assert_scans_as_the_twin(trees, random_rows(schema, N_ROWS, MANY))
    assert tables.trees["n_splits"][2] == scan.MAX_SPLITS and tables.trees["n_steps"][3] > 0
    assert (~tables.byte_columns["is_categorical"]).sum() > schema.n_features


@pytest.mark.parametrize("sign", [1, -1], ids=["rightwards", "leftwards"])
def test_chains(sign):
    rng = np.random.default_rng(0)
    trees = [chain_tree(rng, 5, depth) for depth in (254, 255, 256, 700)]
    for tree in trees if sign < 0 else ():
        order = np.r_[0, np.arange(1, len(tree.left)).reshape(-1, 2)[:, ::-1].ravel()]
        tree.feature[:], tree.left[:] = tree.feature[order], tree.left[order]
        tree.threshold[:], tree.count[:] = -tree.threshold[order], tree.count[order]
    assert_scans_as_the_twin(trees, sign * np.linspace(-3, 2, 60)[:, None].repeat(5, axis=1))


def test_a_forest_without_splits_and_codes_that_no_set_covers():
    rng = np.random.default_rng(0)
    assert_scans_as_the_twin([chain_tree(rng, 5, 0)] * 2, rng.normal(size=(9, 5)))
    X = random_rows(coded_schema(), 90)
    X[::2, 1::2] = rng.choice([-1, 63, 64, 191, 192, 193, 1e10, np.inf], (45, 2))
    assert_scans_as_the_twin(random_booster(schema=coded_schema())._model.trees, X)


def test_a_column_may_have_splits_of_both_kinds():
    rng, schemas = np.random.default_rng(0), (Schema(1), Schema(1, categories={0: (0, 1, 2)}))
    trees = [random_tree(rng, schema, 3) for schema in schemas]
    assert_scans_as_the_twin(trees, random_rows(schemas[1], 50))


def test_a_batch_is_scanned_unless_it_uses_little_of_the_model(monkeypatch):
    booster = random_booster(rounds=150, outputs=2, depth=5, values=MANY, best_iteration=99)
    X, scanned = random_rows(booster._model.schema, 700, MANY), []

    def spy(tables, rows, scores, first):
        scanned.append(len(rows))
        scan.scan_tiles(tables, rows, scores, first)

    monkeypatch.setattr("gpugbm_kernels.cpu.predict.scan_tiles", spy)
    for rounds, shares in ((None, [350, 350]), ((40, 150), [350, 350]), ((7, 8), [])):
        options = {"iteration_range": rounds, "device": "cpu", "n_jobs": 2}
        walked = np.concatenate([booster.predict(part, **options) for part in np.split(X, 7)])
        np.testing.assert_array_equal(booster.predict(X, **options), walked)
        assert scanned == shares
        scanned.clear()
