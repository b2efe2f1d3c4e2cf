"""ONNX Runtime, given raw columns, predicts what the model does."""

import json
import subprocess
import sys
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from onnx.reference import ReferenceEvaluator
from scipy import sparse

import gpugbm
from gpugbm import Booster, GBMClassifier, GBMRegressor, Quantile
from gpugbm.booster import model_of
from gpugbm.data.schema import Inputs, Schema
from gpugbm.limits import MAX_COLUMNS
from gpugbm.model.tree import LEAF
from gpugbm.objectives.links import LINKS
from tests import released
from tests.forests import (
    AWKWARD,
    ORDINARY,
    chain_tree,
    coded_schema,
    finish_tree,
    random_booster,
    random_rows,
)

DTYPES = {"double": float, "string": object, "int64": np.int64, "uint64": np.uint64}
FRAME = Inputs(is_frame=True)
SMALL = {"n_estimators": 8, "max_depth": 4, "learning_rate": 0.5, "device": "cpu"}


def load(booster, **choices):
    exported = booster.to_onnx(**choices)
    onnx.checker.check_model(exported, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(exported.SerializeToString(), options)


def signature(arguments):
    return {one.name: (one.type[len("tensor(") : -1], one.shape) for one in arguments}


def metadata(session, key):
    return json.loads(session.get_modelmeta().custom_metadata_map[key])


def feed(session, X):
    """The inputs, made as a server would: from the session's types and metadata alone."""
    if not isinstance(X, pd.DataFrame):
        return {"X": np.asarray(X, float)}
    types, inputs = signature(session.get_inputs()), {}
    for column in metadata(session, "columns"):
        values, name = X.iloc[:, column["index"]], column["input"]
        if column["kind"] == "datetime":
            values = pd.to_datetime(values, utc=True) - pd.Timestamp(0, tz="UTC")
        if column["kind"] in ("datetime", "timedelta"):
            values = values / pd.Timedelta(seconds=1)
        cells = [column["missing"] if pd.isna(cell) else cell for cell in values.astype(object)]
        inputs[name] = np.array(cells, DTYPES[types[name][0]]).reshape(-1, 1)
    return inputs


def assert_close(actual, expected):
    """The sums differ only in their order, so they agree far better than the promised 1e-5."""
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-12, strict=True)


def check(booster, X, base_margin=None):
    session = load(booster)
    inputs, shape = feed(session, X), (len(X), booster.n_outputs)
    if base_margin is not None:
        inputs["base_margin"] = base_margin.reshape(shape)
    results = session.run(None, inputs)
    if booster.classes is None:
        assert_close(results[0], booster.predict(X, base_margin=base_margin).reshape(shape))
    else:
        model = GBMClassifier()
        model.booster_ = booster
        assert results[0].tolist() == model.predict(X, base_margin=base_margin).tolist()
        assert_close(results[1], model.predict_proba(X, base_margin=base_margin))
    return session


def with_categories(*values, ordered=False):
    """A model of one column, "c", in which each category and the missing values have a leaf."""
    rng, codes = np.random.default_rng(0), range(len(values))
    if ordered:
        schema = Schema(1, ("c",), inputs=FRAME, orders={0: values})
        splits = [([code - 0.5, 0, 0], {}) for code in codes]
    else:
        schema = Schema(1, ("c",), {0: values}, inputs=FRAME)
        splits = [([0, 0, 0], {0: np.array([code], np.int32)}) for code in codes]
    trees = [finish_tree(rng, [0, LEAF, LEAF], at, [1, LEAF, LEAF], sets) for at, sets in splits]
    return random_booster(schema=schema, trees=trees)


@pytest.mark.parametrize("seed", range(12))
def test_random_trees_agree_on_thresholds_sets_and_missing_values(seed):
    # The sets lie on both sides of the sizes at which ONNX Runtime turns to bit masks and hashing.
    sizes = dict(enumerate([1, 2, 5, 29, 30, 31, 32, 63, 64, 65, 300], start=3))
    categories = {column: tuple(range(size)) for column, size in sizes.items()}
    schema = Schema(14, categories=categories, orders={2: (3, 0, 1)})
    values = np.concatenate([ORDINARY, AWKWARD])
    booster = random_booster(seed, schema=schema, outputs=1 + seed % 3, depth=6, values=values)
    X = random_rows(schema, 600, np.concatenate([values, np.nextafter(values, -np.inf)]), seed)
    X[:, 2] = np.arange(600) % 5
    X[::7, 3:] = np.resize([-1, 0.5, 1000, np.inf, -0.0], X[::7, 3:].shape)
    check(booster, X)


@pytest.mark.parametrize("n_columns", [1, 2])
def test_subtrees_that_differ_only_in_their_ways_for_missing_values_stay_apart(n_columns):
    """ONNX Runtime would merge them. With one column, the model has no other splits than sets."""
    schema = Schema(n_columns, categories={0: (0, 1, 2)})
    last, sets = n_columns - 1, {0: np.array([1], np.int32), 2: np.array([2], np.int32)}
    if n_columns == 1:
        sets |= dict.fromkeys([1, 5], np.array([0], np.int32))
    feature = [0, last, 0, LEAF, LEAF, last, LEAF, LEAF, LEAF]
    left = [1, 3, 5, LEAF, LEAF, 7, LEAF, LEAF, LEAF]
    tree = finish_tree(np.random.default_rng(0), feature, [0] * 9, left, sets)
    value, missing_left = np.array([0, 0, 0, 1, 2, 0, 5, 1, 2.0]), np.isin(range(9), [2, 5])
    tree = replace(tree, value=value, missing_left=missing_left)
    check(random_booster(schema=schema, trees=[tree]), random_rows(schema, 200))


def test_onnxs_own_evaluator_agrees_too():
    booster, X = random_booster(schema=coded_schema(), outputs=2), random_rows(coded_schema(), 100)
    assert_close(ReferenceEvaluator(booster.to_onnx()).run(None, {"X": X})[0], booster.predict(X))


def test_deep_trees_of_small_sets_load():
    """If ONNX Runtime 1.24 rewrote these sets, this would run into the time limit."""
    schema = Schema(3, categories=dict.fromkeys(range(3), tuple(range(25))))
    check(random_booster(schema=schema, depth=12), random_rows(schema, 200))


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("base_score", [[0, 0.1, -0.1], [-650, 650, 650]])
def test_each_link(link, base_score):
    booster = random_booster(outputs=3, link=link, base_score=base_score)
    session = check(booster, random_rows(Schema(5), 50))
    assert signature(session.get_inputs()) == {"X": ("double", ["N", 5])}
    assert signature(session.get_outputs()) == {"variable": ("double", ["N", 3])}
    assert session.run(None, {"X": np.empty((0, 5))})[0].shape == (0, 3)


def test_softmax_does_not_overflow():
    booster = random_booster(outputs=3, link="softmax", base_score=[-1e4, 1e4, 1e4])
    check(booster, random_rows(Schema(5), 50))


@pytest.mark.parametrize("schema", [Schema(5), Schema(5, categories={0: (0, 1)})])
def test_trees_of_one_leaf_no_trees_and_a_very_deep_tree(schema):
    X = random_rows(schema, 40)
    leaves = model_of(random_booster(schema=schema, depth=0, outputs=2)).trees
    others = model_of(random_booster(schema=schema, outputs=2)).trees
    for trees in [(), leaves, others[:3] + leaves + others[3:]]:
        check(random_booster(schema=schema, outputs=2, trees=trees), X)
    check(random_booster(trees=[chain_tree(np.random.default_rng(0), 5, 1500)]), X + 3)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(
    ("values", "unseen", "dtype"),
    [
        (("a", "a\0b", "a ", "Zürich", "東京"), "A", "string"),
        ((0, 1), 2, "double"),
        ((-np.inf, -3, 0.1, 2.5, 10**15), 0.1 + 1e-12, "double"),
        ((0.5, int(1e30)), 1e29, "double"),
        ((-(2**63), 0, 2**53, 2**53 + 1), 2**53 + 2, "int64"),
        ((2**60, 2**61), 2**60 + 1, "int64"),
        ((1, 2**63 + 1, 2**64 - 1), 2**63, "uint64"),
    ],
)
def test_each_type_of_category(values, unseen, dtype, ordered):
    booster = with_categories(*values, ordered=ordered)
    X = pd.DataFrame({"c": pd.Series([*values, unseen, None], dtype=object)})
    assert len(set(booster.predict(X))) >= len(values)
    assert signature(check(booster, X).get_inputs()) == {"c": (dtype, ["N", 1])}


@pytest.mark.parametrize(
    ("values", "missing"),
    [(("", "a"), "<missing>"), (("", "<missing>"), "<missing>_"), (("None", "a"), "")],
)
def test_a_category_that_looks_missing_is_warned_of(values, missing):
    with pytest.warns(UserWarning, match=f"column 'c' .* Give the exported model '{missing}' for"):
        session = check(with_categories(*values), pd.DataFrame({"c": [*values, None]}))
    assert metadata(session, "columns")[0]["missing"] == missing


@pytest.mark.parametrize("values", [("a", "\udcff"), (1, 10**30 + 1), (-1, 2**64 - 1)])
def test_categories_that_onnx_cannot_express_are_refused_by_name(values):
    with pytest.raises(ValueError, match=r"ONNX .* column 'c'"):
        with_categories(*values).to_onnx()


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [
        (["no", "sí"], "string"),
        (np.array(["a", "b", "c"], object), "string"),
        ([False, True], "bool"),
        (np.array([-1, 3, 7], np.int8), "int64"),
        (np.array([1, 2**60 + 1], object), "int64"),
        (np.array([0, 1], np.float32), "double"),
    ],
)
def test_a_classifier_gives_labels_and_probabilities(classes, dtype):
    shape = {"link": "logistic"} if len(classes) == 2 else {"link": "softmax", "outputs": 3}
    session = check(random_booster(classes=classes, **shape), random_rows(Schema(5), 50))
    assert list(signature(session.get_outputs()).items()) == [
        ("label", (dtype, ["N"])),
        ("probabilities", ("double", ["N", len(classes)])),
    ]
    assert metadata(session, "classes") == list(classes)
    assert [len(result) for result in session.run(None, {"X": np.empty((0, 5))})] == [0, 0]


@pytest.mark.parametrize(
    "classes",
    [np.array([1, 2], "M8[ns]"), [date(2026, 1, 1), date(2026, 1, 2)], [b"a", b"b"], [1, 2**70]],
)
def test_labels_that_onnx_cannot_express_are_refused(classes):
    with pytest.raises(ValueError, match="cannot express the class labels, such as"):
        random_booster(link="logistic", classes=classes).to_onnx()


def test_columns_keep_their_names_and_all_else_gives_way():
    names = ("label", "probabilities", "base_margin", "", "x3", "\udcff", "a b/é", "Concat_0")
    schema = Schema(8, names, inputs=Inputs(is_frame=True, has_margin=True))
    booster = random_booster(schema=schema, link="logistic", classes=[0, 1])
    session, X = load(booster), random_rows(schema, 30)
    inputs = [*names[:3], "x3_", "x3", "x5", *names[6:], "base_margin_"]
    assert list(signature(session.get_inputs())) == inputs
    assert [column["name"] for column in metadata(session, "columns")] == list(names)
    margin = np.linspace(-1, 1, 30)
    columns = dict(zip(inputs, np.column_stack([X, margin]).T[:, :, None], strict=True))
    _, probabilities = session.run(["label_", "probabilities_"], columns)
    assert_close(probabilities[:, 1], booster.predict(X, base_margin=margin))


def test_named_columns_as_one_matrix():
    schema = coded_schema(names=("X", "b", "variable", "d", "e"))
    booster, X = random_booster(schema=schema), random_rows(schema, 50)
    session = load(booster, matrix=True)
    assert_close(session.run(["variable"], {"X": X})[0][:, 0], booster.predict(X))
    assert tuple(column["name"] for column in metadata(session, "columns")) == schema.names
    for values in [("a", "b"), (0, 2**53 + 1)]:
        with pytest.raises(ValueError, match="matrix cannot hold the categories of the column 'c'"):
            with_categories(*values).to_onnx(matrix=True)


def test_an_array_of_the_most_columns_gives_a_small_file():
    booster = random_booster(schema=Schema(MAX_COLUMNS, categories={7: (1, 2)}))
    assert booster.to_onnx().ByteSize() < 10_000


def test_a_model_over_protobufs_limit_is_refused_before_it_is_built():
    schema = Schema(1, categories={0: tuple(range(16_000))})
    tree = model_of(random_booster(schema=schema, depth=5, rounds=1)).trees[0]
    with pytest.raises(ValueError, match=r"ONNX file holds 2 GB .* booster\[:n\]"):
        random_booster(schema=schema, trees=[tree] * 5000).to_onnx()


@pytest.mark.parametrize("schema", [Schema(5), coded_schema(names=tuple("abcd€"))])
def test_the_bound_on_the_size_holds_and_is_close(schema, monkeypatch):
    booster = random_booster(schema=schema, rounds=200)
    size = booster.to_onnx().ByteSize()
    monkeypatch.setattr("gpugbm.export.onnx._MAX_BYTES", 2 * size)
    booster.to_onnx()
    monkeypatch.setattr("gpugbm.export.onnx._MAX_BYTES", size)
    with pytest.raises(ValueError, match="2 GB"):
        booster.to_onnx()


@pytest.fixture(scope="module")
def orders():
    rng, n_rows = np.random.default_rng(0), 600
    X = pd.DataFrame(
        {
            "amount": rng.lognormal(size=n_rows).astype(np.float32),
            "items": pd.array(rng.integers(9, size=n_rows), "Int64"),
            "gift": pd.array(rng.random(n_rows) < 0.3, "boolean"),
            "country": rng.choice(["DE", "FR", "NO", "PE"], n_rows),
            "shop": pd.Categorical(2**62 + rng.integers(5, size=n_rows)),
            "size": pd.Categorical(rng.choice(list("SML"), n_rows), list("SML"), ordered=True),
            "placed": pd.to_datetime(rng.integers(17e8, 18e8, n_rows), unit="s", utc=True),
            "wait": pd.to_timedelta(rng.integers(5000, size=n_rows), "ms"),
        }
    )
    y = sum(pd.factorize(X[name], sort=True)[0] / X[name].nunique() for name in X)
    X = X.mask(rng.random(X.shape) < 0.05).assign(note=None)
    return X, y


def test_a_frame_of_every_kind_of_column(orders):
    X, y = orders
    model = GBMRegressor(**SMALL).fit(X, y)
    assert model.feature_importances_[:-1].all()
    session = check(model.booster_, X.assign(country=X["country"].replace("PE", "new")))
    types = {name: dtype for name, (dtype, _) in signature(session.get_inputs()).items()}
    others = {"country": "string", "shop": "int64", "size": "string"}
    assert types == dict.fromkeys(X, "double") | others
    assert session.get_modelmeta().custom_metadata_map["fingerprint"] == model.booster_.fingerprint
    assert session.run(None, feed(session, X[:0]))[0].shape == (0, 1)


def test_fitted_models_of_each_kind(orders):
    X, y = orders
    stopped = GBMRegressor(**SMALL, early_stopping_rounds=2)
    stopped.fit(X, y, eval_set=[(X, y.mean() + (y - y.mean()) * 0.6)])
    assert stopped.best_iteration_ < stopped.booster_.n_rounds - 1
    for model in [
        stopped,
        GBMRegressor(**SMALL, objective=Quantile([0.45, 0.5, 0.55])).fit(X, y),
        GBMClassifier(**SMALL).fit(X, np.column_stack([y > 3, y > 4])),
        gpugbm.cv(GBMClassifier(**SMALL), X, np.digitize(y, [3, 4]), folds=2).estimator,
    ]:
        check(model.booster_, X)
    margin = np.linspace(-1, 1, len(y))
    model = GBMRegressor(**SMALL, objective="poisson").fit(X, y, base_margin=margin)
    session = check(model.booster_, X, margin)
    assert signature(session.get_inputs())["base_margin"] == ("double", ["N", 1])


def test_columns_without_names(orders):
    X, y = orders
    numbered = X[["amount", "country"]].set_axis([0, 1], axis=1)
    session = check(GBMRegressor(**SMALL).fit(numbered, y).booster_, numbered)
    assert list(signature(session.get_inputs())) == ["x0", "x1"]
    wide = sparse.random_array((len(y), 2000), density=0.02, format="csr", rng=0)
    check(GBMRegressor(**SMALL).fit(wide, y).booster_, wide[:50].toarray())


@pytest.mark.parametrize("name", released.calls())
def test_models_of_the_first_release(name):
    booster = Booster.load(Path(__file__).parent / f"samples/0.1.0/models/{name}.json")
    arguments = released.calls()[name][1]
    X = arguments["X"]
    if name == "long-ids":
        X = X.to_pandas()
    check(booster, X if booster.feature_names else np.asarray(X), arguments.get("base_margin"))


def test_a_process_without_gpugbm_serves_the_file(tmp_path):
    booster = with_categories("a", "b")
    onnx.save(booster.to_onnx(), tmp_path / "model.onnx")
    script = """
import sys, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
print(session.run(None, {"c": [["a"], ["b"], [""]]})[0].ravel().tolist())
assert not {"gpugbm", "numba", "onnx", "pandas"} & set(sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert_close(np.array(json.loads(printed)), booster.predict([["a"], ["b"], [None]]))


def test_without_onnx_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    for name in [name for name in sys.modules if name.startswith("gpugbm.export.onnx")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match='extra "onnx"'):
        random_booster().to_onnx()


def test_categories_of_float32_are_found_by_their_value_and_by_their_decimals():
    frame = pd.DataFrame({"rate": np.float32([0.1, 0.5, 0.3, np.nan] * 10)})
    model = GBMRegressor(categorical_features=["rate"], **SMALL).fit(frame, [1, 2, 3, 9] * 10)
    for rates in (frame[:4].to_numpy(float), [[0.1], [0.5], [0.3], [0.30001]]):
        (predicted,) = load(model.booster_).run(None, {"rate": rates})
        np.testing.assert_allclose(predicted[:, 0], model.predict(frame[:4]))
