"""Containers and dtypes that could lose values, or cost far more than their data."""

import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import scipy.sparse

from gpugbm import EvalSet, GBMClassifier, GBMRanker, GBMRegressor
from gpugbm.data.tables.read import read_table
from tests.data.loading import assert_reads_as, load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

row = np.arange(200)
IDS = [10**18 + int(number) for number in row % 4]
y = 10.0 * (row % 4)


def fit(X, target=y, **params):
    return GBMRegressor(n_estimators=5, device="cpu", **params).fit(X, target)


def peak_bytes(call):
    call()  # compiles
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


TOWNS = [("Oslo", "Lima", None, "Zürich")[number] for number in row % 4]


@pytest.mark.parametrize(
    "hold",
    [
        lambda: pa.table(pl.DataFrame({"a": pl.Series(TOWNS, dtype=pl.Categorical)})),
        lambda: pa.table(
            pl.DataFrame({"a": pl.Series(TOWNS, dtype=pl.Enum(["Oslo", "Zürich", "Lima"]))})
        ),
        lambda: pa.table({"a": pa.array(TOWNS, pa.string_view())}),
        lambda: pa.table({"a": pc.run_end_encode(pa.array(TOWNS))}),
    ],
    ids=["categorical", "enum", "view", "runs"],
)
def test_arrow_text_in_any_encoding_gives_one_model(hold):
    expected = fit(pd.DataFrame({"a": TOWNS}))
    assert fit(hold()).booster_.fingerprint == expected.booster_.fingerprint
    np.testing.assert_array_equal(expected.predict(hold()), expected.predict([[t] for t in TOWNS]))


LONG_IDS = {
    "Arrow decimals": lambda ids: pa.array(map(Decimal, ids), pa.decimal128(38, 0)),
    "Arrow decimals with a scale": lambda ids: pa.array(map(Decimal, ids), pa.decimal128(38, 2)),
    "Polars decimals": lambda ids: pl.Series(list(map(Decimal, ids)), dtype=pl.Decimal(38, 0)),
    "Polars Int128": lambda ids: pl.Series(ids, dtype=pl.Int128),
    "Decimal objects": lambda ids: pd.Series(list(map(Decimal, ids))),
    "integer objects": lambda ids: pd.Series(ids, dtype=object),
}


def frame_of(column):
    make = pd.DataFrame if isinstance(column, pd.Series) else pl.DataFrame
    return (pa.table if isinstance(column, pa.Array) else make)({"id": column})


@pytest.mark.parametrize("offset", [0, 10**25])
@pytest.mark.parametrize("name", LONG_IDS)
def test_long_ids_stay_apart(name, offset):
    ids = [offset + one for one in IDS]
    column = LONG_IDS[name](ids)
    model = fit(frame_of(column), categorical_features=["id"], learning_rate=1, reg_lambda=0)
    assert model.booster_._model.schema.categories[0] == tuple(ids[:4])
    np.testing.assert_allclose(model.predict(frame_of(column)), y, atol=1e-6)
    assert len(set(load(row[:, None], y % 3, qid=column, task="ranking").info.qid.tolist())) == 4


def test_long_ids_stay_apart_beside_floats_in_a_list_and_as_labels():
    rows = [[one, 0.5] for one in IDS]
    assert fit(rows, categorical_features=[0]).booster_._model.schema.categories[0] == tuple(
        IDS[:4]
    )
    labels = LONG_IDS["Arrow decimals"](IDS)
    assert GBMClassifier(n_estimators=1).fit(y[:, None], labels).classes_.tolist() == IDS[:4]


@pytest.mark.parametrize("argument", ["X", "y", "qid"])
def test_one_long_string_in_a_list_pads_no_other(argument):
    texts = ["x" * 100_000 if number == 0 else "ab"[number % 2] for number in range(1000)]
    numbers = np.arange(1000.0)[:, None]
    calls = {
        "X": lambda: fit([[text, 1.5] for text in texts], numbers[:, 0] % 2),
        "y": lambda: GBMClassifier(n_estimators=1).fit(numbers % 2, texts).predict(numbers),
        "qid": lambda: GBMRanker(n_estimators=1, min_child_weight=0, reg_lambda=0).fit(
            numbers % 3, numbers[:, 0] % 3, qid=texts
        ),
    }
    assert peak_bytes(calls[argument]) < 20e6  # padded, they take 400 MB or more


@pytest.fixture(scope="module")
def dummies():
    rng = np.random.default_rng(0)
    n = 1500
    frame = pd.DataFrame({"shop": rng.integers(40, size=n), "item": rng.integers(60, size=n)})
    frame["price"] = np.where(rng.random(n) < 0.1, np.nan, rng.normal(size=n))
    frame["town"] = rng.choice(["a", "b", None], n)
    frame["gaps"] = pd.arrays.SparseArray(np.where(rng.random(n) < 0.9, np.nan, rng.normal(size=n)))
    frame["ones"] = pd.arrays.SparseArray(rng.integers(3, size=n), fill_value=1, kind="block")
    target = frame.shop % 3 + frame.price.fillna(2) + (frame.town == "a") + np.asarray(frame.ones)
    sparse = pd.get_dummies(frame, columns=["shop", "item"], sparse=True)
    return sparse, pd.DataFrame({name: np.asarray(sparse[name]) for name in sparse}), target


def test_a_sparse_frame_is_read_as_entries_and_gives_the_dense_frames_model(dummies):
    sparse, dense, target = dummies
    weights = np.arange(len(target)) % 3
    model, expected = (
        GBMRegressor(n_estimators=5).fit(X, target, weights, eval_set=[(X[:99], target[:99])])
        for X in (sparse, dense)
    )
    assert model.booster_.fingerprint == expected.booster_.fingerprint
    assert model.evals_result_ == expected.evals_result_
    schema = model.booster_._model.schema
    table = read_table(sparse[sparse.columns[::-1]], schema)
    assert table.is_sparse and table.n_entries < 7 * len(target)
    assert_reads_as(table, read_table(dense, schema).dense(slice(None), slice(None)))
    np.testing.assert_array_equal(model.predict(sparse), expected.predict(dense))


def test_a_checkpoint_does_not_depend_on_whether_a_frame_is_read_as_entries(dummies, tmp_path):
    *frames, target = dummies
    for X in frames:
        valid = EvalSet(X, target, sample_weight=np.arange(len(X)) % 3)
        model = GBMRegressor(n_estimators=2, checkpoint_dir=tmp_path)
        model.fit(X, target, eval_set=[valid])
    assert model.report_.notes[0].startswith("resumed")


def test_a_memoryview_is_an_array():
    assert (
        fit(memoryview(y[:, None].copy())).booster_.fingerprint
        == fit(y[:, None]).booster_.fingerprint
    )


def test_a_frame_of_a_sparse_matrix_gives_the_matrixs_model():
    matrix = scipy.sparse.random_array((300, 50), density=0.05, rng=0, format="csr")
    frame = pd.DataFrame(matrix.toarray()).astype(pd.SparseDtype(float, 0.0))
    target = matrix @ np.arange(50.0)
    assert load(frame).tables[0].is_sparse
    assert fit(frame, target).booster_.fingerprint == fit(matrix, target).booster_.fingerprint


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_labels_are_predicted_and_scored_a_block_at_a_time(n_jobs):
    labels = np.arange(2000) % 200
    model = GBMClassifier(n_estimators=1, max_depth=2, min_child_weight=0, device="cpu")
    model.set_params(n_jobs=n_jobs).fit(labels[:, None], labels)
    many = np.tile(labels, 100)
    all_scores = 8 * len(many) * 200
    assert peak_bytes(lambda: model.predict(many[:, None])) < all_scores / 4
    assert peak_bytes(lambda: model.score(many[:, None], many)) < all_scores / 4
    expected = model.predict_proba(labels[:, None]).argmax(axis=1)
    np.testing.assert_array_equal(model.predict(many[:, None]), np.tile(expected, 100))
