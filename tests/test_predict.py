import gc
import subprocess
import sys
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import scipy.sparse
import scipy.special

from gpugbm.data.schema import Schema
from gpugbm.data.tables.base import _STREAMED_CELLS, Table
from gpugbm.data.tables.read import read_table
from gpugbm.model import blocks
from gpugbm_kernels.cpu import CpuDevice
from gpugbm_kernels.device import is_on_gpu, to_host
from tests.forests import (
    AWKWARD,
    chain_tree,
    coded_schema,
    random_booster,
    random_rows,
    walked_leaves,
    walked_scores,
)


def assert_walks_as_the_twin(booster, X, dense, device):
    trees = booster._model.trees
    scores = booster.predict(X, raw=True, device=device.kind).reshape(len(dense), -1)
    np.testing.assert_array_equal(scores, walked_scores(trees, dense, booster._model.base_score))
    leaves = booster.apply(X, device=device.kind).reshape(len(dense), -1)
    np.testing.assert_array_equal(leaves, walked_leaves(trees, dense))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("schema", [Schema(5), coded_schema()], ids=["numbers", "mixed"])
def test_rows_take_the_obvious_walk(device, dtype, outputs, schema):
    booster = random_booster(schema=schema, outputs=outputs, depth=6, values=AWKWARD)
    with np.errstate(over="ignore"):
        X = random_rows(schema, 301, AWKWARD).astype(dtype)
    assert_walks_as_the_twin(booster, X, X, device)


def test_rows_without_gaps_take_the_obvious_walk(device):
    booster = random_booster(depth=7)
    X = np.nan_to_num(random_rows(booster._model.schema, 1100))
    X[1090, 2] = np.nan  # so that only the last batch has a gap
    assert_walks_as_the_twin(booster, X, X, device)


def test_a_tree_may_be_a_single_leaf_or_very_deep(device):
    rng = np.random.default_rng(0)
    booster = random_booster(trees=[chain_tree(rng, 5, depth) for depth in (0, 1500, 1)])
    X = rng.uniform(0.5, 4, (20, 5))
    assert walked_leaves(booster._model.trees, X).max() == 3000
    assert_walks_as_the_twin(booster, X, X, device)


@pytest.mark.parametrize("schema", [Schema(5), coded_schema()], ids=["numbers", "mixed"])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_an_absent_entry_is_zero(device, schema, layout):
    booster = random_booster(schema=schema, outputs=2)
    X = random_rows(schema, 700) * (np.random.default_rng(2).random((700, 5)) < 0.4)
    assert_walks_as_the_twin(booster, scipy.sparse.coo_array(X).asformat(layout), X, device)


def test_sparse_rows_are_never_made_dense(device):
    n_rows, n_columns = 20_000, 2**24
    booster = random_booster(schema=Schema(n_columns), rounds=2)
    used = np.concatenate([tree.feature[tree.feature >= 0] for tree in booster._model.trees])
    columns = np.resize([*used, n_columns - 1], n_rows)
    X = scipy.sparse.csr_array(
        (np.full(n_rows, -2.0), columns, range(n_rows + 1)), (n_rows, n_columns)
    )
    rows = [defaultdict(float, {column: -2.0}) for column in columns[: len(used) + 1]]
    expected = walked_scores(booster._model.trees, rows, booster._model.base_score)[:, 0]
    np.testing.assert_array_equal(
        booster.predict(X, device=device.kind), np.resize(expected, n_rows)
    )


def test_layout_and_dtype_do_not_matter(device):
    booster = random_booster()
    X = np.random.default_rng(0).integers(-3, 4, (40, 5))
    expected = walked_scores(booster._model.trees, X, booster._model.base_score)[:, 0]
    strided = np.repeat(X.astype(np.float32), 2, axis=1)[:, ::2]
    for rows in (X.astype(np.int8), np.asfortranarray(X, np.float64), strided, X.tolist()):
        np.testing.assert_array_equal(booster.predict(rows, device=device.kind), expected)


def test_categories_match_by_value_and_an_unseen_one_is_missing():
    pandas = pytest.importorskip("pandas")
    schema = Schema(2, ("size", "city"), {1: ("Bern", "Oslo", "Rome")})
    booster = random_booster(schema=schema)
    frame = pandas.DataFrame({"city": ["Rome", "Bern", "Lima", None], "size": 0.5})
    codes = np.array([[0.5, 2], [0.5, 0], [0.5, np.nan], [0.5, np.nan]])
    assert_walks_as_the_twin(booster, frame, codes, CpuDevice(1))


def test_blocks_and_threads_do_not_matter(device, monkeypatch):
    booster = random_booster(outputs=3, link="softmax")
    X, margin = (
        random_rows(booster._model.schema, 103),
        np.random.default_rng(0).normal(size=(103, 3)),
    )
    methods = (
        partial(booster.predict, base_margin=margin),
        partial(booster.predict_contributions, base_margin=margin),
        booster.apply,
    )
    whole = [method(X, device="cpu", n_jobs=1) for method in methods]
    monkeypatch.setattr(Table, "block_cells", lambda table, device: 200)
    monkeypatch.setattr("gpugbm_kernels.cpu.predict._MIN_WALKS_PER_THREAD", 1)
    for method, expected in zip(methods, whole, strict=True):
        for rows in (X, scipy.sparse.csr_array(X)):
            np.testing.assert_array_equal(method(rows, device=device.kind, n_jobs=3), expected)


@pytest.mark.parametrize(
    ("link", "outputs", "oracle"),
    [
        ("logistic", 1, scipy.special.expit),
        ("softmax", 9, partial(scipy.special.softmax, axis=1)),
        ("exp", 2, np.exp),
    ],
)
def test_links_are_right_and_equal_on_both_devices(device, link, outputs, oracle):
    booster = random_booster(link=link, outputs=outputs)
    X = random_rows(booster._model.schema, 200)
    predicted = booster.predict(X, device=device.kind)
    np.testing.assert_allclose(predicted, oracle(booster.predict(X, raw=True)), rtol=1e-14)
    np.testing.assert_array_equal(predicted, booster.predict(X, device="cpu"))
    np.testing.assert_array_equal(predicted[:1], booster.predict(X[:1], device=device.kind))


def test_a_margin_replaces_the_base_score(device):
    booster = random_booster(outputs=2)
    X, margin = (
        random_rows(booster._model.schema, 30),
        np.random.default_rng(0).normal(size=(30, 2)),
    )
    predicted = booster.predict(X, base_margin=device.asarray(margin), device=device.kind)
    np.testing.assert_array_equal(predicted, walked_scores(booster._model.trees, X, margin))


def test_rounds_default_to_those_up_to_the_best(device):
    booster = random_booster(outputs=2, best_iteration=2)
    X = random_rows(booster._model.schema, 30)
    for rounds, trees in ((None, booster._model.trees[:6]), ((1, 5), booster._model.trees[2:])):
        options = {"iteration_range": rounds, "device": device.kind}
        expected = walked_scores(trees, X, booster._model.base_score)
        np.testing.assert_array_equal(booster.predict(X, **options), expected)
        np.testing.assert_array_equal(booster.apply(X, **options), walked_leaves(trees, X))


def test_no_rows_and_no_trees(device):
    blank, none = random_booster(rounds=0, base_score=[1.5]), np.empty((0, 5))
    assert blank.predict(np.ones((2, 5)), device=device.kind).tolist() == [1.5, 1.5]
    assert blank.apply(np.ones((2, 5)), device=device.kind).shape == (2, 0)
    assert blank.predict_contributions([[1] * 5], device=device.kind).tolist() == [[0] * 5 + [1.5]]
    booster = random_booster(outputs=3)
    assert booster.predict(none, device=device.kind).shape == (0, 3)
    assert booster.apply(none, device=device.kind).shape == (0, 15)
    assert booster.predict_contributions(none, device=device.kind).shape == (0, 3, 6)


def test_add_scores_goes_through_the_tables_in_order(device):
    booster = random_booster(outputs=2)
    X = random_rows(booster._model.schema, 90)
    parts = (X[:17], X[:0], scipy.sparse.csr_array(X[17:60]), device.asarray(X[60:]))
    scores = device.xp.ones((2, 90))
    for trees in (booster._model.trees[:4], (), booster._model.trees[4:]):
        blocks.add_scores(
            trees, [read_table(part, booster._model.schema) for part in parts], scores, device
        )
    np.testing.assert_array_equal(
        to_host(scores).T, walked_scores(booster._model.trees, X, [1.0, 1.0])
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"X": np.ones((3, 4))}, ValueError, "4 features"),
        ({"iteration_range": (0, 6)}, ValueError, "stop <= 5"),
        ({"iteration_range": (0, 0)}, ValueError, "Pass None"),
        ({"iteration_range": (-1, 2)}, ValueError, "0 <= start"),
        ({"iteration_range": 3}, TypeError, "two integers"),
        ({"iteration_range": (0, 2.0)}, TypeError, "two integers"),
        ({"base_margin": np.ones((2, 2))}, ValueError, "3 rows, but base_margin has 2"),
        ({"base_margin": np.ones(3)}, ValueError, "2 outputs, but has 1"),
        ({"base_margin": np.full((3, 2), np.inf)}, ValueError, "infinite"),
        ({"raw": "no"}, TypeError, "True or False"),
        ({"device": "gpu"}, ValueError, "device must be"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        random_booster(outputs=2).predict(**{"X": np.ones((3, 5))} | options)


@pytest.mark.gpu
@pytest.mark.parametrize("requested", ["auto", "cpu", "cuda"])
def test_results_lie_where_the_rows_do(requested):
    import cupy

    booster = random_booster(outputs=2, values=AWKWARD)
    with np.errstate(over="ignore"):
        X = random_rows(booster._model.schema, 50, AWKWARD).astype(np.float32)
    for method in (booster.predict, booster.apply, booster.predict_contributions):
        expected = method(X, device=requested)
        assert type(expected) is np.ndarray
        for order in "CF":
            result = method(cupy.asarray(np.asarray(X, order=order)), device=requested)
            assert is_on_gpu(result)
            np.testing.assert_array_equal(result.get(), expected)


@pytest.mark.gpu
def test_host_rows_stream_through_a_small_gpu(monkeypatch):
    import cupy

    booster = random_booster(schema=Schema(50), rounds=1)
    X = random_rows(booster._model.schema, 10_000)
    monkeypatch.setattr("gpugbm.data.tables.base._STREAMED_CELLS", X.size // 20)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        predicted = booster.predict(X, device="cuda")
    assert 0 < pool.total_bytes() < X.nbytes / 5
    np.testing.assert_array_equal(predicted, booster.predict(X, device="cpu"))


@pytest.mark.gpu
def test_the_trees_stay_uploaded_until_the_model_is_freed():
    import cupy

    softgpu, pool = pytest.importorskip("softgpu"), cupy.cuda.MemoryPool()
    booster = random_booster(schema=coded_schema(), rounds=12)
    X, calls = random_rows(coded_schema(), 3), ("predict", "apply", "predict_contributions")
    with cupy.cuda.using_allocator(pool.malloc):
        booster.predict_contributions(X, device="cuda")
        for name, rounds in zip(calls, (None, (2, 9), (1, 3)), strict=True):
            with cupy.cuda.Stream(non_blocking=True), softgpu.profile() as counted:
                result = getattr(booster, name)(X, iteration_range=rounds, device="cuda")
            assert counted.host["bytes_to_device"] <= X.nbytes + 16  # and the base and the mean
            expected = getattr(booster, name)(X, iteration_range=rounds, device="cpu")
            np.testing.assert_array_equal(result, expected)
    assert pool.used_bytes() > 0
    del booster
    gc.collect()  # Numba's launches leave cycles.
    assert pool.used_bytes() == 0


@pytest.mark.gpu
def test_a_dropped_models_memory_is_not_reused_while_another_stream_reads_it():
    import cupy

    booster, pool = random_booster(), cupy.cuda.MemoryPool()
    X = random_rows(booster._model.schema, 40)
    expected, rows = booster.predict(X), cupy.asarray(X)
    with cupy.cuda.using_allocator(pool.malloc):
        booster.predict(X, device="cuda")
        with cupy.cuda.Stream(non_blocking=True) as other:
            predicted = booster.predict(rows)
        del booster
        gc.collect()
        overwritten = [cupy.zeros(64) for _ in range(pool.free_bytes() // 512)]
        assert overwritten and not overwritten[-1].get().any()
    np.testing.assert_array_equal(predicted.get(other), expected)


@pytest.mark.gpu
def test_a_block_of_wide_host_rows_fills_a_large_gpu():
    booster = random_booster(schema=Schema(1000), rounds=33, depth=2)
    X = random_rows(booster._model.schema, _STREAMED_CELLS // 1000).astype(np.float32)
    with pytest.importorskip("softgpu").profile() as counted:
        predicted = booster.predict(X, device="cuda")
    [walks] = (counts for name, counts in counted.kernels if "add_dense" in name)
    assert walks["launches"] == 1 and walks["threads"] >= 132 * 256  # a block per multiprocessor
    np.testing.assert_array_equal(predicted, booster.predict(X, device="cpu"))


@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_serving_loads_nothing_heavy(tmp_path, has_gpu):
    random_booster().save(tmp_path / "model.json")
    script = f"""
import sys
sys.path[:] = {sys.path!r}
from gpugbm import Booster
Booster.load(sys.argv[1]).predict([[0.0] * 5])
heavy = {{"cupy", "numba.cuda", "dask", "sklearn", "pandas", "matplotlib", "xgboost"}}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.json"], check=True, timeout=120)
