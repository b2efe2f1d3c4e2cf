"""The short way for a few rows gives what a table does: the same bits, errors and warnings."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from enum import StrEnum

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from gpugbm import GBMClassifier, GBMRegressor
from gpugbm.data import few_rows as readers
from gpugbm.data.schema import Inputs, Schema
from gpugbm.data.tables import encoded
from gpugbm.model import few_rows
from gpugbm.objectives.links import LINKS
from tests.forests import AWKWARD, coded_schema, random_booster, random_rows

LONG_ID = 2**60 + 1
CATEGORIES = {1: ("", "Bern", "Oslo", "Rome"), 2: (0, 1, 2.5, float(2**60), LONG_ID + 2)}
MIXED = Schema(3, ("size", "city", "shop"), CATEGORIES, inputs=Inputs(is_frame=True))
NUMBERS = Schema(3, MIXED.names, inputs=MIXED.inputs)
SCHEMAS = {
    "mixed": MIXED,
    "numbers": NUMBERS,
    "unnamed": Schema(3, inputs=Inputs()),
    "release 0.1.0": Schema(3, MIXED.names, CATEGORIES),
    "empty column": Schema(3, MIXED.names, kinds={1: "empty"}),
    "times": Schema(3, MIXED.names, kinds={1: "datetime"}),
    "numbered": Schema(3, ("2", "1", "0"), inputs=MIXED.inputs),
}
City = StrEnum("City", {"OSLO": "Oslo"})
COLUMNS = {
    "floats": [0.5, np.nan, 2.5],
    "float32": np.float32([0.1, 2.5, -np.inf]),
    "float16": np.float16([1, 2.5, np.nan]),
    "long doubles": np.longdouble([1, 2.5, 0]),
    "complex": [1j, 2, 3],
    "integers": [1, 0, -7],
    "long ids": [LONG_ID, LONG_ID + 2, 1],
    "unsigned": np.uint64([2**64 - 1, 1, 0]),
    "booleans": [True, False, True],
    "nullable": pd.array([1, None, 0], "Int64"),
    "sparse": pd.arrays.SparseArray([0.0, 2.5, 0.0]),
    "NaN": [np.nan] * 3,
    "None": [None] * 3,
    "NA": [pd.NA] * 3,
    "text": ["Oslo", None, "Lima"],
    "text after a gap": [None, "", "Rome"],
    "Python's text": pd.array(["Rome", None, "oslo"], "string[python]"),
    "Arrow's text": pd.array(["Rome", None, ""], "string[pyarrow]"),
    "objects": pd.Series(["Bern", np.nan, None], dtype=object),
    "mixed objects": pd.Series(["Bern", 1, None], dtype=object),
    "numbers as objects": pd.Series([LONG_ID, 2.5, True], dtype=object),
    "too large": pd.Series([10**400, 1, 2], dtype=object),
    "decimals": [Decimal("2.5"), Decimal(1), None],
    "bytes": [b"Oslo", b"", None],
    "enums": pd.Series([City.OSLO] * 3, dtype=object),
    "lists": [[1], [2], None],
    "dates": [date(2020, 1, 1), None, None],
    "ISO 8601": ["2020-01-01", None, "1970-01-01T00:00:00.5+01:00"],
    "datetimes": pd.to_datetime(["2020-01-01", None, None]),
    "categories": pd.Categorical(["Rome", None, "Lima"], ["Rome", "Lima", "Bern"]),
    "object categories": pd.Categorical([None, "Oslo", ""], pd.Index(["Oslo", ""], object)),
    "mixed categories": pd.Categorical([None, "Oslo", "Oslo"], ["Oslo", 1]),
    "integer categories": pd.Categorical([1, None, 9]),
    "float categories": pd.Categorical([2.5, 1.0, None]),
    "intervals": pd.cut([1, 2, 3], 2),
}


def outcome(function, X, **options):
    """All that a caller can see: the result's bytes and layout or the error, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(X, **options)
            seen = result.dtype, result.shape, result.flags.c_contiguous, result.tobytes()
        except Exception as error:
            seen = type(error), str(error)
    return seen, [str(one.message) for one in caught]


def assert_as_a_table(function, X, **options):
    quick = outcome(function, X, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(few_rows, "read", lambda model, X: None)
        patch.setattr("gpugbm.data.tables.read.FEW_ROWS", -1)
        assert quick == outcome(function, X, **options), X


def is_taken(booster, X):
    return few_rows.read(booster._model, X) is not None


def booster_for(schema, **options):
    return random_booster(schema=schema, rounds=11, **options)


def usual_frame(schema):
    cities = ["Oslo", "Rome", "Bern"] if schema.categories else [3.0, -1.0, 0.0]
    return pd.DataFrame({"size": [0.5, -1.0, 3.0], "city": cities, "shop": [1, 0, 2]})


@pytest.mark.parametrize("name", ["mixed", "numbers", "release 0.1.0", "empty column", "times"])
def test_any_column_in_any_place(name):
    booster, usual = booster_for(SCHEMAS[name]), usual_frame(SCHEMAS[name])
    for values in COLUMNS.values():
        for label in [*usual, "extra"]:
            frame = usual.assign(**{label: values})
            lists = frame.astype(object).to_numpy().tolist()
            dicts = [dict(zip(frame, row, strict=True)) for row in lists]
            for X in (frame, frame[:1], frame[1:2], lists, dicts, dicts[0]):
                assert_as_a_table(booster.predict, X)


@pytest.mark.parametrize("name", ["mixed", "numbers", "release 0.1.0"])
def test_any_column_of_polars(name):
    booster = booster_for(SCHEMAS[name])
    usual = pl.DataFrame(usual_frame(SCHEMAS[name]).to_dict("list"))
    columns = [
        *(pl.Series(["Oslo", None, ""], dtype=kind) for kind in (pl.String, pl.Categorical)),
        *(pl.Series([LONG_ID, None, 1], dtype=kind) for kind in (pl.Int64, pl.Int128, pl.Object)),
        pl.Series([None, 0.1, 2.5], dtype=pl.Float32),
        pl.Series([True, None, False]),
        *(pl.Series([2**31 - 1, None, 1]).cast(kind) for kind in (pl.Date, pl.Duration)),
        *(pl.Series(COLUMNS[name]) for name in ("None", "decimals", "bytes", "lists", "dates")),
    ]
    for values in columns:
        for label in usual.columns:
            frame = usual.with_columns(values.alias(label))
            for X in (frame, frame[:1], frame[1:2], frame[:, ::-1]):
                assert_as_a_table(booster.predict, X)


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_any_labels(schema):
    booster, values = booster_for(schema), np.array([[0.5, np.nan, 1.0, -1.0]])
    for labels in (
        ["size", "city", "shop"],
        ["shop", "city", "size"],
        ["size", "city", "shop", "id"],
        ["size", "city", "shop", "size"],
        ["size", "city", None],
        ["size", "city"],
        [0, 1, 2],
        [2, 1, 0],
        [0, 2, 5],
        pd.MultiIndex.from_product([["a"], ["size", "city", "shop"]]),
    ):
        frame = pd.DataFrame(values[:, : len(labels)], columns=labels)
        for X in (frame, frame.iloc[:, ::-1], frame.iloc[:, ::-1].copy(), frame[:0]):
            assert_as_a_table(booster.predict, X)


def test_the_usual_containers_take_the_short_way():
    mixed, frame = booster_for(MIXED), usual_frame(MIXED)
    for dtype in ("str", "category", object, "string[python]"):
        assert is_taken(mixed, frame.astype({"city": dtype, "shop": "category"}))
    assert is_taken(mixed, frame.assign(time=COLUMNS["datetimes"]).iloc[:, ::-1])
    assert is_taken(mixed, pl.DataFrame(frame.to_dict("list")))
    assert is_taken(mixed, [[0.5, "Oslo", None]])
    assert is_taken(mixed, {"shop": LONG_ID, "city": "Oslo", "size": None, "basket": [1]})
    for time in ("2020-01-01T10:00", date(2020, 1, 1), None):
        assert is_taken(booster_for(SCHEMAS["times"]), [{"size": 1, "city": time, "shop": 2}])
    numbers, X = booster_for(NUMBERS), np.ones((readers.FEW_ROWS + 1, 3), np.float32)
    for kind in (np.asarray, sparse.csr_array, sparse.csr_matrix, pd.DataFrame):
        assert is_taken(numbers, kind(X[1:])) and not is_taken(numbers, kind(X))
    assert readers.FEW_ROWS < encoded._LARGE_BATCH  # Below it, new categories give no warning.


@pytest.mark.parametrize("schema", [Schema(5), coded_schema()], ids=["numbers", "mixed"])
@pytest.mark.parametrize(("link", "outputs"), [(name, n) for name in LINKS for n in (1, 9)])
def test_arrays_under_every_link(schema, link, outputs):
    booster = booster_for(schema, link=link, outputs=outputs, values=AWKWARD, best_iteration=8)
    X = random_rows(schema, 20, AWKWARD)
    with np.errstate(over="ignore", invalid="ignore"):
        arrays = [X.astype(dtype) for dtype in ("f2", "f4", ">f8", "i8", "?", "g", "c8", "O")]
    for rows in (*arrays, X[:1], X[::-2], np.asfortranarray(X), X[0], X[:, 1:], X[:0], [[1], []]):
        assert_as_a_table(booster.predict, rows)
    assert is_taken(booster, X)


@pytest.mark.parametrize("has_margin", [False, True])
def test_arguments_are_checked_alike(has_margin):
    booster = booster_for(Schema(5, inputs=Inputs(has_margin=has_margin)), link="exp")
    for name, values in {
        "raw": (True, np.True_, "no"),
        "iteration_range": ((2, 11), (0, 1), (0, 12), (0, 2.0)),
        "device": ("cpu", "gpu", None),
        "n_jobs": (-2, np.int8(3), 0, np.int8(0), True, 1.0),
        "base_margin": ([2.0], [1, 2]),
    }.items():
        for value in values:
            assert_as_a_table(booster.predict, np.ones((1, 5)), **{name: value})


@pytest.mark.parametrize("schema", [Schema(5), coded_schema()], ids=["numbers", "mixed"])
def test_sparse_rows_sound_or_not(schema):
    booster = booster_for(schema)
    for indptr, indices, values in (
        ([0, 2, 3], [0, 4, 1], [0.5, np.nan, -1.0]),
        ([0, 3, 3], [4, 2, 0], np.float32([3, -0.0, -1])),  # unsorted
        ([0, 3, 3], [2, 2, 2], np.int8([100, 100, 1])),  # added up in their own dtype
        ([0, 3, 3], [2, 2, 1], [0.0, 3.0, 1.0]),
        ([0, 1, 2], [0, 1, 9], [True, True, True]),  # with an entry that no row has
        ([0, 1, 2], [0, 5], [1.0, 1.0]),
        ([0, 1, 2], [0, -1], [1.0, 1.0]),
        ([0, 2, 1], [0, 1], [1.0, 1.0]),
        ([1, 1, 2], [0, 1], [1.0, 1.0]),
        ([0, 1, 3], [0, 1], [1.0, 1.0]),
        ([0, 1, 2], [0, 1], [1.0]),
        ([0, 2], [0, 1], [1.0, 1.0]),
        ([0, 1, 2], [0, 1], [1j, 1.0]),
    ):
        X = sparse.csr_array((2, 5))
        X.indptr, X.indices, X.data = np.int32(indptr), np.int32(indices), np.array(values)
        assert_as_a_table(booster.predict, X)
    for X in (sparse.csr_array(np.ones(5)), sparse.csr_array((1, 4)), sparse.csc_array(np.eye(5))):
        assert_as_a_table(booster.predict, X)


@pytest.mark.parametrize("labels", [["no", "yes"], [3, 5, 8]])
def test_classifiers(labels):
    X = np.random.default_rng(0).normal(size=(300, 3))
    model = GBMClassifier(n_estimators=5, device="cpu").fit(X, np.resize(labels, 300))
    for method in (model.predict, model.predict_proba, model.decision_function):
        assert_as_a_table(method, X[:20])
        by_row = np.concatenate([method(row[None]) for row in X[:40]])
        np.testing.assert_array_equal(by_row, method(X[:40]), strict=True)


def test_nothing_cached_is_pickled_or_outlives_a_warm_start():
    X = np.random.default_rng(0).normal(size=(600, 3))
    y, inputs = X[:, 0] * X[:, 1], (X[:1], X, sparse.csr_array(X[:1]), sparse.csr_array(X))
    model = GBMRegressor(n_estimators=9, warm_start=True, device="cpu").fit(X, y)
    sizes = len(pickle.dumps(model)), len(pickle.dumps(model._model))
    before = [model.predict(rows) for rows in inputs]
    assert sizes == (len(pickle.dumps(model)), len(pickle.dumps(model._model)))
    model.set_params(n_estimators=18).fit(X, y)
    whole = GBMRegressor(n_estimators=18, device="cpu").fit(X, y)
    for rows, first_half in zip(inputs, before, strict=True):
        np.testing.assert_array_equal(model.predict(rows), whole.predict(rows))
        np.testing.assert_array_equal(model.predict(rows, iteration_range=(0, 9)), first_half)


def test_threads_share_a_model_that_has_never_predicted():
    X = random_rows(coded_schema(), 400)
    booster, expected = booster_for(coded_schema()), booster_for(coded_schema()).predict(X)
    with ThreadPoolExecutor(8) as pool:
        by_row = np.concatenate(list(pool.map(booster.predict, X[:, None])))
    np.testing.assert_array_equal(by_row, expected)
