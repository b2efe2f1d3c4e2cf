"""Whole fits on values that other libraries get wrong."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from gpugbm import Booster, GBMClassifier, GBMRegressor
from gpugbm.data.partition import Partition
from tests.data.generated import RandomData
from tests.data.loading import train_on_ranks

EXACT = {"n_estimators": 1, "learning_rate": 1.0, "reg_lambda": 0.0, "device": "cpu"}


def assert_fitted(X, y, **params):
    """One unshrunk tree reproduces a target that is a function of few values."""
    model = GBMRegressor(**EXACT | params).fit(X, y)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-3)  # gradients are fixed point
    return model


def test_categories_match_by_value_across_partitions_and_at_predict():
    effect = {"a": 1.0, "b": 5.0, "c": 2.0, None: -4.0}

    def partition(text, index):
        X = pd.DataFrame({"x": pd.Categorical(text * 50)})
        return Partition(X, [effect[one] for one in text * 50], index=index)

    by_rank = [[partition(["a", "b", None], 0)], [partition(["b", "c"], 1)]]
    booster = train_on_ranks(by_rank, n_estimators=40, learning_rate=0.5)
    later = pd.DataFrame({"x": pd.Categorical(["c", "new", "a", None], ["new", "c", "a"])})
    predicted = booster.predict(later)
    np.testing.assert_allclose(predicted, [2, -4, 1, -4], atol=0.01)
    assert predicted[1] == predicted[3]


@pytest.mark.parametrize(
    "column",
    [
        pd.array(["x", "y", None]),
        pd.array([True, False, None]),
        pd.array([7, 8, None]),
        pd.array([0.5, 1.5, None], "double[pyarrow]"),
        pd.to_datetime(["2024-03-01 10:00:00.001", "2024-03-01 10:00:00.002", None], utc=True),
        np.array([20180130, 20180131, 20180132]),
        np.array([-np.inf, 0, np.inf]),
    ],
)
def test_every_value_can_be_told_apart(column, device):
    rows = np.arange(300) % 3
    assert_fitted(pd.DataFrame({"x": column.take(rows)}), rows**2, device=device.kind)


def test_columns_match_by_name_at_predict():
    X = pd.DataFrame({"a": np.arange(60) % 2, "b": np.arange(60) % 3})
    model = assert_fitted(X, X["a"] * 10 + X["b"])
    np.testing.assert_array_equal(model.predict(X[["b", "a"]].assign(c="x")), model.predict(X))
    with pytest.raises(ValueError, match="'b'"):
        model.predict(X[["a"]])


def test_any_text_survives_the_model_file(tmp_path):
    text = ["", "\0", "a\n", '"', "</script>", "🙂"]
    X = pl.DataFrame(dict.fromkeys(text, text * 60))
    model = GBMClassifier(n_estimators=10, learning_rate=0.5).fit(X, text * 60)
    assert model.predict(X).tolist() == text * 60
    model.booster_.save(tmp_path / "model.json")
    loaded = Booster.load(tmp_path / "model.json")
    np.testing.assert_array_equal(
        loaded.predict(pd.DataFrame(dict.fromkeys(text[::-1], text * 60))),
        model.booster_.predict(X),
    )


def test_sparse_device_and_dense_data_give_one_model(device):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(300, 6)) * (rng.random((300, 6)) < 0.3)).astype(np.float32)
    X[:, 0] = rng.integers(-2, 3, 300) * 1e-42  # denormals
    y = X.sum(axis=1) + np.sign(X[:, 0])
    expected = GBMRegressor(n_estimators=3, device="cpu").fit(X.astype(float), y).booster_
    for held in (device.asarray(X), sparse.csr_array(X), sparse.coo_matrix(X)):
        model = GBMRegressor(n_estimators=3, device=device.kind).fit(held, y)
        assert model.booster_.fingerprint == expected.fingerprint


@pytest.mark.parametrize("seed", range(30))
def test_one_fingerprint_over_containers_and_partitionings(seed):
    rng = np.random.default_rng(seed)
    data = RandomData(rng)
    params = {"n_estimators": 3, "max_depth": 3, "categorical_features": data.categorical}
    expected = train_on_ranks([[data.whole()]], **params)
    assert train_on_ranks(data.scattered(rng), **params).fingerprint == expected.fingerprint
