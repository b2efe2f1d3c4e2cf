"""cuDF's containers give what pandas' give, and stay on the GPU. See `tests/standins`."""

import functools
import os
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gpugbm import Dataset, EvalSet, GBMClassifier, GBMRanker, GBMRegressor
from gpugbm.data.blocks import ALL
from gpugbm.data.tables.read import read_table
from gpugbm_kernels.device import is_on_gpu, to_host
from tests import standins
from tests.gpu_frames import every_kind

pytestmark = pytest.mark.gpu

X, y = every_kind()
TINY = {"n_estimators": 3, "max_depth": 3, "max_bin": 16}
PREDICTIONS = (
    "predict",
    "predict_proba",
    "decision_function",
    "predict_contributions",
    "predict_interactions",
    "apply",
)


@pytest.fixture
def cudf():
    return standins.import_rapids()[0]


@pytest.fixture
def stream():
    """Any other than the default one, on which cuDF works, and which waits for no other."""
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as other:
        yield other
        assert cupy.cuda.get_current_stream() is other


def on_gpu(value):
    """As its user would make it: cuDF is safe only on the default stream."""
    import cupy

    with cupy.cuda.Stream.null:
        return standins.import_rapids()[0].from_pandas(value)


def fingerprint(model):
    return model.booster_.fingerprint


@functools.cache
def classifier(device, convert=pd.DataFrame.copy):
    labels = np.digitize(y, y.quantile([0.3, 0.6]))
    return GBMClassifier(**TINY, device=device).fit(convert(X), labels)


@pytest.mark.parametrize("kind", ["cuda", "cpu"])
def test_every_kind_of_column_trains_and_predicts_as_in_pandas(stream, kind):
    expected, model, frame = classifier("cpu"), classifier(kind, on_gpu), on_gpu(X)
    assert fingerprint(model) == fingerprint(expected)
    assert model.booster_._model.schema == expected.booster_._model.schema
    for name in PREDICTIONS:
        found = getattr(model, name)(frame)
        assert is_on_gpu(found)
        np.testing.assert_array_equal(found.get(), getattr(expected, name)(X))


def arrow(values, arrow_type):
    return pd.Series(values, dtype=pd.ArrowDtype(arrow_type))


COLUMNS = {
    **dict(X.items()),
    "objects": pd.Series(["b", None, "a"], dtype=object),
    "no text": pd.Series([None] * 3, dtype="str"),
    "no category": pd.Series(pd.Categorical([None] * 3, ["a"])),
    "time categories": pd.Series(pd.Categorical(X["zoned"][:9])),
    "intervals": pd.Series(pd.arrays.IntervalArray.from_breaks([0, 1, 2.5])),
    "long integers": pd.Series([2**62, None, 2**62 + 1], dtype="Int64"),
    "long decimals": pd.Series([Decimal(10**19), None, Decimal(10**19 + 1)]),
    "unsigned": pd.Series([2**64 - 1, 0], dtype=np.uint64),
    "Float32": pd.Series([0.1, None, np.inf], dtype="Float32"),
    "arrow text": arrow(["b", None, "a"], pa.string()),
    "arrow integers": arrow([3, None, 1], pa.int32()),
    "arrow decimals": arrow([Decimal("0.30"), None, Decimal("1.15")], pa.decimal128(5, 2)),
    "arrow times": arrow([-1, None, 10**12], pa.timestamp("us")),
}


@pytest.mark.filterwarnings("ignore:No tree of this fit")
@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_is_read_as_in_pandas(stream, name):
    """A few trees would not show a value that is off by one bit."""
    frame = COLUMNS[name].to_frame("a")
    for categorical in "auto", ["a"]:
        model = GBMRegressor(n_estimators=1, categorical_features=categorical, device="cpu")
        schema, found = (
            model.fit(each, np.arange(len(frame))).booster_._model.schema
            for each in (frame, on_gpu(frame))
        )
        assert found == schema
        values = read_table(on_gpu(frame), schema).dense(slice(1, None), ALL)
        np.testing.assert_array_equal(values.get(), read_table(frame, schema).dense(ALL, ALL)[1:])


def test_nan_is_missing_as_a_null_is(cudf):
    import cupy

    values = np.array([0.5, np.nan, 0.5, 2, np.nan, 2] * 5)
    frame = cudf.DataFrame({"a": cupy.asarray(values)}, nan_as_null=False)
    model = GBMRegressor(**TINY, categorical_features=["a"], device="cpu")
    expected = fingerprint(model.fit(pd.DataFrame({"a": values}), np.isnan(values)))
    assert fingerprint(model.fit(frame, np.isnan(values))) == expected


def test_columns_are_found_by_name(stream):
    shuffled = X[X.columns[::-1]].assign(spare=[[1]] * len(X))
    model = classifier("cuda", on_gpu)
    np.testing.assert_array_equal(model.predict(on_gpu(shuffled)).get(), model.predict(X))


def test_weights_margins_queries_and_eval_sets(stream):
    weight = (X["int"] % 3).astype("Int8")
    relevance = y.rank(pct=True).mul(3).round().astype("Int64").mask(weight == 0)
    per_row = {"sample_weight": weight, "qid": X["int"].astype(str), "base_margin": X["float32"]}

    def fit(device, convert):
        data = convert(X), convert(relevance)
        others = {name: convert(values) for name, values in per_row.items()}
        model = GBMRanker(**TINY, device=device)
        model.fit(*data, **others, eval_set=[EvalSet(*data, **others)])
        predicted = model.predict(data[0], base_margin=others["base_margin"])
        score = model.score(*data, **others)
        return fingerprint(model), model.evals_result_, score, to_host(predicted).tolist()

    assert fit("cuda", on_gpu) == fit("cpu", lambda same: same)


def test_a_frame_of_targets(stream):
    targets, model = X[["float32", "int"]], GBMRegressor(**TINY, device="cpu")
    assert fingerprint(model.fit(X, on_gpu(targets))) == fingerprint(model.fit(X, targets))


@pytest.mark.parametrize("name", ["text", "category", "ids", "boolean", "zoned", "duration"])
def test_labels_come_back_as_for_pandas_and_only_numbers_on_the_gpu(stream, name):
    labels = (
        X[name]
        .dropna()
        .drop_duplicates()[:3]
        .sample(60, replace=True, random_state=0)
        .reset_index(drop=True)
    )
    frame = pd.DataFrame({"a": pd.factorize(labels)[0]})
    expected = GBMClassifier(**TINY, device="cpu").fit(frame, labels)
    model = GBMClassifier(**TINY, device="cpu").fit(on_gpu(frame), on_gpu(labels))
    np.testing.assert_array_equal(model.classes_, expected.classes_, strict=True)
    predicted = model.predict(on_gpu(frame))
    assert is_on_gpu(predicted) == (name in ("ids", "boolean"))
    np.testing.assert_array_equal(to_host(predicted), expected.predict(frame), strict=True)
    assert model.score(on_gpu(frame), on_gpu(labels)) == expected.score(frame, labels)


@pytest.mark.parametrize("places", ["gpu gpu", "gpu host", "host gpu"])
def test_an_index_in_another_order_is_refused(places):
    first, second = (on_gpu if place == "gpu" else lambda same: same for place in places.split())
    frame, model = X[["int"]][::-1], GBMRegressor(**TINY, device="cpu")
    with pytest.raises(ValueError, match="another order"):
        model.fit(first(frame), second(y))
    expected = fingerprint(model.fit(frame, y[::-1]))
    assert fingerprint(model.fit(first(frame), second(y[::-1]))) == expected


def test_a_series_of_constraints_is_read_by_label():
    frame, directions = X[["float32", "int"]], pd.Series({"int": -1, "float32": 0})
    expected, found = (
        fingerprint(GBMRegressor(**TINY, monotone_constraints=given, device="cpu").fit(frame, y))
        for given in ([0, -1], on_gpu(directions))
    )
    assert found == expected


def test_errors_name_their_cause():
    model = GBMRegressor(**TINY)
    with pytest.raises(TypeError, match=r"column 'a'.*list"):
        model.fit(on_gpu(pd.DataFrame({"a": [[1], [2]]})), [0, 1])
    with pytest.raises(ValueError, match="rows and columns"):
        model.fit(on_gpu(X["category"]), y)
    with pytest.raises(ValueError, match="y is missing"):
        model.fit(on_gpu(X), on_gpu(X["nullable"]))


def test_no_rows_reach_the_host(cudf):
    """Only distinct values and trees do, so twice the rows cost no more bytes."""
    softgpu = pytest.importorskip("softgpu")
    wide = X.sample(5000, replace=True, random_state=0, ignore_index=True)
    wide["many"] = [f"id{row}" for row in range(len(wide))]

    def count_bytes(n_copies):
        frame = on_gpu(pd.concat([wide] * n_copies, ignore_index=True))
        model = GBMRegressor(**TINY | {"n_estimators": 1}, device="cuda")
        with softgpu.profile() as counted:
            model.fit(frame, frame["int"]).predict(frame)
        return counted.host["bytes_to_host"]

    assert count_bytes(2) - count_bytes(1) < len(wide) / 2


def run_under_cudf_pandas():
    standins.install()
    import cudf.pandas

    expected, labels = classifier("cpu"), np.digitize(y, y.quantile([0.3, 0.6]))
    answers = {name: getattr(expected, name)(X) for name in PREDICTIONS}
    matrix = X[["float", "int"]].to_numpy()
    of_matrix = GBMRegressor(**TINY, device="cpu").fit(matrix, y)
    target = pd.Series(labels)

    cudf.pandas.install()
    for convert in cudf.from_pandas, lambda same: same:  # a proxy holds either library's object
        frame, series = (cudf.pandas.as_proxy_object(convert(each)) for each in (X, target))
        assert cudf.pandas.is_proxy_object(frame)
        model = GBMClassifier(**TINY).fit(frame, series, eval_set=[(frame, series)])
        assert fingerprint(model) == fingerprint(expected)
        assert model.score(frame, series) == expected.score(X, labels)
        for name, answer in answers.items():
            found = getattr(model, name)(frame)
            assert type(found) is np.ndarray and np.array_equal(found, answer)

        numbers = frame[["float", "int"]]
        for array in numbers.to_numpy(), numbers.values:
            model = GBMRegressor(**TINY).fit(array, cudf.pandas.as_proxy_object(y).to_numpy())
            found = model.predict(array)
            assert type(found) is np.ndarray and np.array_equal(found, of_matrix.predict(matrix))


def test_under_cudf_pandas_all_is_as_with_pandas():
    """In a process of its own, as it replaces pandas for good."""
    script = f"from {__name__} import run_under_cudf_pandas as run; run()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_a_dataset_keeps_its_own_copy_of_a_cudf_target(stream):
    frame, labels = X.iloc[:, :3], pd.Series(np.where(y > np.median(y), "up", "down"), X.index)
    model = GBMClassifier(**TINY | {"n_estimators": 1}, device="cuda")
    with Dataset(on_gpu(frame), on_gpu(labels), max_bin=16) as data:
        found = model.fit(data).booster_.fingerprint
    assert found == model.set_params(device="cpu").fit(frame, labels).booster_.fingerprint
