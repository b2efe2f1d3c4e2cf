"""Model format 2 is fixed. Never replace a sample: add one beside it."""

import codecs
import gzip
import io
import json
import math
import pickle
import shutil
import tempfile
from dataclasses import astuple
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest

from gpugbm import Booster, GBMClassifier
from gpugbm.data.schema import Inputs, Schema
from gpugbm.model import model_file
from gpugbm.model.format_1 import schema_to_document
from tests.forests import random_booster

SAMPLES = Path(__file__).parent / "samples"
SAMPLE = SAMPLES / "version-2.json"
EXPECTED = json.loads((SAMPLES / "version-2.expected.json").read_text())

row = np.arange(240)
X = pd.DataFrame(
    {
        "weight": np.where(row % 17 == 0, np.nan, row * 37 % 101 / 4),
        "town": np.array(["Oslo", "Lima", "Zürich", None])[row % 4],
        "shop": pd.Categorical(np.array([-4, 7, 2**60 + 1])[row % 3]),
        "size": pd.Categorical.from_codes(row % 5 - 1, ["S", "M", "L", "XL"], ordered=True),
        "sold": pd.to_datetime(row * 13 % 97 * 86_400, unit="s", utc=True),
        "waited": pd.to_timedelta(row * 11 % 7, unit="h"),
        "note": None,
    }
)
score = row * 37 % 101 // 12 + 3 * (row % 4 == 1) + 4 * (row % 3 == 2) + 2 * (row % 5)
y = np.digitize(score + row * 13 % 97 // 12 + row * 11 % 7, [15, 20])


def fit(**params):
    """The call that made the samples."""
    model = GBMClassifier(
        n_estimators=3,
        max_depth=3,
        learning_rate=0.5,
        subsample=0.9,
        random_state=2**60,
        class_weight={0: 2},
        monotone_constraints={"size": 1},
        early_stopping_rounds=5,
        device="cpu",
    )
    return model.set_params(**params).fit(X[60:], y[60:], eval_set=[(X[:60], y[:60])])


pytestmark = pytest.mark.filterwarnings("ignore:With 3 classes", "ignore:The training weights")


@pytest.mark.parametrize("name", ["json", "pickle", "checkpoints"])
def test_each_sample_loads_whole_and_goes_on(name):
    path = SAMPLES / f"version-2.{name}"
    booster = pickle.loads(path.read_bytes()) if name == "pickle" else Booster.load(path)
    assert booster.fingerprint == EXPECTED["fingerprint"]
    assert booster.predict(X[:20]).tolist() == EXPECTED["probabilities"]
    booster.save(file := io.StringIO())
    assert file.getvalue() == SAMPLE.read_text()
    model = GBMClassifier(**booster.params).set_params(warm_start=booster, n_estimators=5)
    model.fit(X[60:], y[60:], eval_set=[(X[:60], y[:60])])
    assert model.booster_.__getstate__() == fit(n_estimators=5).booster_.__getstate__()


def test_the_same_call_finds_its_checkpoint(tmp_path):
    shutil.copytree(SAMPLES / "version-2.checkpoints", tmp_path, dirs_exist_ok=True)
    assert fit(checkpoint_dir=tmp_path).report_.notes[0].startswith("resumed after 3 rounds")


def test_a_model_tells_its_columns():
    assert tuple(map(astuple, Booster.load(SAMPLE).columns)) == (
        ("weight", "number", None, False),
        ("town", "text", ("Lima", "Oslo", "Zürich"), False),
        ("shop", "number", (-4, 7, 2**60 + 1), False),
        ("size", "text", ("S", "M", "L", "XL"), True),
        ("sold", "datetime", None, False),
        ("waited", "timedelta", None, False),
        ("note", "empty", None, False),
    )
    assert pd.DataFrame(random_booster().columns).to_dict("list") == {
        "name": [None] * 5,
        "kind": ["number"] * 5,
        "categories": [None] * 5,
        "ordered": [False] * 5,
    }


def predict_as_documented(document, values):
    """Only what docs/model-format.md says, for one row as a dict."""
    row = []
    for column in document["columns"]:
        value = values[column["name"]]
        if "categories" in column:
            known = column["categories"]
            known = [int(one["value"]) if isinstance(one, dict) else one for one in known]
            value = known.index(value) if value in known else None
        elif column["kind"] in ("datetime", "timedelta"):
            value = value.timestamp() if column["kind"] == "datetime" else value.total_seconds()
        row.append(None if value != value else value)
    scores = list(document["base_score"])
    for index, tree in enumerate(document["trees"][: (document["best_iteration"] + 1) * 3]):
        node, sets = 0, {split["node"]: split["left"] for split in tree["categories"]}
        while tree["feature"][node] >= 0:
            value = row[tree["feature"][node]]
            if value is None:
                goes_left = tree["missing_left"][node]
            else:
                threshold = float(tree["threshold"][node])
                goes_left = value in sets[node] if node in sets else value < threshold
            node = tree["left"][node] + (not goes_left)
        scores[index % len(scores)] += tree["value"][node]
    return [math.exp(score) / sum(map(math.exp, scores)) for score in scores]


def test_a_program_without_gpugbm_can_predict_from_the_file():
    document = json.loads(SAMPLE.read_text("ascii"), parse_constant=pytest.fail)
    assert {column for tree in document["trees"] for column in tree["feature"]} == {*range(-1, 6)}
    found = [predict_as_documented(document, values) for values in X.to_dict("records")]
    np.testing.assert_allclose(found, Booster.load(SAMPLE).predict(X), rtol=1e-12)
    manual = (SAMPLES.parents[1] / "docs" / "model-format.md").read_text(encoding="utf-8")
    parts = [document, document["inputs"], document["progress"], document["trees"][0]]
    keys = {key for part in parts + document["columns"] for key in part}
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_keys_of_a_later_release_are_ignored():
    document = json.loads(SAMPLE.read_text())
    for part in document, document["columns"][1], document["inputs"], document["trees"][0]:
        part["later"] = [1]
    assert model_file.from_document(document).fingerprint == EXPECTED["fingerprint"]


@pytest.mark.parametrize(
    ("column", "damage"),
    [
        (0, {"index": 1}),
        (0, {"name": "town"}),
        (0, {"kind": "text"}),
        (0, {"kind": "colour"}),
        (0, {"has_zone": True}),
        (1, {"categories": ["b", "a", "c"]}),
        (1, {"categories": "abc"}),
        (1, {"ordered": True}),
        (2, {"categories": [0, True, 2]}),
        (2, {"kind": "text"}),
        (3, {"categories": ["S", "S"]}),
        (3, {"categories": ["S", 1]}),
        (3, {"categories": [{"type": "float", "value": "nan"}], "kind": "number"}),
        (3, {"categories": []}),
        (3, {"ordered": 1}),
    ],
)
def test_a_damaged_column_is_refused(column, damage):
    document = json.loads(SAMPLE.read_text())
    document["columns"][column] |= damage
    with pytest.raises(ValueError, match="damaged"):
        model_file.from_document(document)


def test_columns_come_back_exactly_and_plain_unnamed_ones_take_no_room():
    text = ("", " ", "\0", "1", "nan", '"', "é", "\ud800", "🙂")
    schema = Schema(
        2**24,
        categories={5: (-np.inf, -3, 5e-324, 0.1, 2**53, 2**63 + 1, np.inf), 9: (0.5, 86400)},
        kinds={9: "datetime", 3: "empty"},
        inputs=Inputs(True, True, {9: False}),
        orders={0: text},
    )
    random_booster(schema=schema, rounds=0).save(file := io.BytesIO())
    assert len(file.getvalue()) < 1500
    json.loads(file.getvalue(), parse_constant=pytest.fail)
    again = Booster.load(io.BytesIO(file.getvalue()))._model.schema
    assert (repr(again.categories), again, again.inputs) == (
        repr(schema.categories),
        schema,
        schema.inputs,
    )


@pytest.mark.parametrize(
    ("dtype", "labels", "expected"),
    [
        ("str", [["str", "a"], ["str", "b"]], ["a", "b"]),
        ("bool", [["bool", "False"], ["bool", "True"]], [False, True]),
        ("uint64", [["int", "0"], ["int", str(2**64 - 1)]], [0, 2**64 - 1]),
        ("float32", [["float", "0.5"], ["float", "inf"]], [0.5, np.inf]),
        ("bytes", [["bytes", "00ff"], ["bytes", "61"]], [b"\0\xff", b"a"]),
        ("datetime64[ns]", [["int", "1"], ["int", str(2**60 + 1)]], [1, 2**60 + 1]),
        ("timedelta64[15m]", [["int", "-1"], ["int", "90"]], [-1, 90]),
    ],
)
def test_format_1_keeps_its_labels_and_inputs(dtype, labels, expected):
    document = json.loads((SAMPLES / "0.1.0" / "models" / "binary.json").read_text())
    document["classes"] = {"dtype": dtype, "labels": labels}
    zones = [{"column": 3, "has_zone": True}]
    document["inputs"] = {"is_frame": True, "has_margin": False, "datetimes": zones}
    model = model_file.from_document(document)
    np.testing.assert_array_equal(model.classes, np.array(expected, dtype), strict=True)
    assert model.schema.inputs == Inputs(True, False, {3: True})
    assert schema_to_document(model.schema) == document["schema"] and Booster(model).params is None


@pytest.mark.parametrize("opener", [open, gzip.open, fsspec.open], ids=["plain", "gzip", "fsspec"])
@pytest.mark.parametrize("kind", "tb")
def test_an_open_file_serves_as_the_path(opener, kind, tmp_path):
    booster, path = Booster.load(SAMPLE), tmp_path / "model"
    with opener(path, f"w{kind}") as file:
        booster.save(file)
        assert not file.closed
    with opener(path, f"r{kind}") as file:
        assert Booster.load(file).__getstate__() == booster.__getstate__()


def test_an_open_file_is_used_from_where_it_stands():
    booster = Booster.load(SAMPLE)
    for mode, start in ("w+", "header"), ("w+b", b"header"):
        with tempfile.NamedTemporaryFile(mode) as file:
            file.write(start)
            booster.save(file)
            with pytest.raises(ValueError, match="at its end"):
                Booster.load(file)
            file.seek(len(start))
            assert Booster.load(file).fingerprint == booster.fingerprint
    booster.save(codecs.getwriter("ascii")(buffer := io.BytesIO()))
    assert buffer.getvalue() == SAMPLE.read_bytes()
    (checkpoint,) = (SAMPLES / "version-2.checkpoints").iterdir()
    with checkpoint.open() as file:
        assert Booster.load(file).fingerprint == booster.fingerprint


def test_a_path_that_can_read_and_write_is_still_a_path(tmpdir):
    Booster.load(SAMPLE).save(tmpdir / "model.json")
    assert Booster.load(tmpdir / "model.json").fingerprint == EXPECTED["fingerprint"]
    with pytest.raises(IsADirectoryError, match="is a folder"):
        Booster.load(SAMPLE).save(tmpdir)


def test_an_open_file_is_flushed_and_is_not_rewound(tmp_path):
    booster = GBMClassifier(n_estimators=1).fit([[0], [1]] * 9, [0, 1] * 9).booster_
    with (tmp_path / "model.json").open("w+") as file:
        booster.save(file)
        assert Booster.load(file.name).fingerprint == booster.fingerprint
        with pytest.raises(ValueError, match=r"at its end: rewind it with seek\(0\)"):
            Booster.load(file)
