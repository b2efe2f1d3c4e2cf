"""Rows as dicts, as they come from JSON, give what the frame gives."""

import datetime as dt
import json
from collections import OrderedDict, defaultdict

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from gpugbm import GBMClassifier, GBMRegressor
from gpugbm.data.columns.times import iso_to_seconds, object_to_seconds


@pytest.fixture(scope="module")
def orders():
    rng, n = np.random.default_rng(0), 400
    start = pd.Timestamp("2026-01-01", tz="Europe/Oslo")
    frame = pd.DataFrame(
        {
            "amount": rng.integers(0, 40, n) / 4,
            "city": rng.choice(["Oslo", "Lima", ""], n),
            "shop": pd.Categorical(2**60 + rng.integers(0, 4, n)),
            "is_gift": pd.array(rng.random(n) < 0.5),
            "placed": start + pd.to_timedelta(rng.integers(0, 9, n) * 400, "ns"),
            "waited": pd.to_timedelta(rng.integers(-4, 5, n) * 30_000.5, "s"),
        }
    )
    y = sum(rng.normal(size=n)[pd.factorize(frame[name])[0]] for name in frame)
    return frame.mask(rng.random(frame.shape) < 0.1), y


@pytest.fixture(scope="module")
def model(orders):
    model = GBMRegressor(n_estimators=20, device="cpu").fit(*orders)
    assert model.feature_importances_.all()
    return model


def from_json(frame):
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return json.loads(json.dumps(rows, default=lambda time: time.isoformat()))


@pytest.mark.filterwarnings("error")
def test_json_gives_the_frames_predictions(orders, model):
    frame, _ = orders
    rows, expected = from_json(frame), model.predict(frame)
    np.testing.assert_array_equal(model.predict(rows), expected)
    np.testing.assert_array_equal(np.concatenate(list(map(model.predict, rows))), expected)
    np.testing.assert_array_equal(model.predict(tuple(map(OrderedDict, rows[:5]))), expected[:5])
    for method in (model.predict_contributions, model.apply):
        np.testing.assert_array_equal(method(rows[0]), method(frame[:1]), strict=True)
    assert model.predict([]).shape == (0,)


def test_the_order_of_keys_and_other_keys_do_not_matter(orders, model):
    row = from_json(orders[0][:1])[0]
    assert model.predict({"basket": [1], **dict(reversed(row.items()))}) == model.predict(row)
    assert model.predict(row | {"city": "Bern"}) == model.predict(row | {"city": None})


@pytest.mark.parametrize("n_before", [0, 1, 50])
@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("amount", "2.5"),
        ("amount", [2.5]),
        ("amount", {"value": 2.5}),
        ("amount", 10**400),
        ("city", 3),
        ("city", True),
        ("shop", "17"),
        ("placed", 1_767_222_000),
        ("placed", "17 May"),
        ("placed", ""),
        ("waited", 90),
        ("waited", "15"),
        ("waited", "P1M"),
        ("waited", "PT"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_wrong_value_names_its_column(orders, model, column, value, n_before):
    *before, row = from_json(orders[0][: n_before + 1])
    with pytest.raises((TypeError, ValueError), match=f"In column '{column}'") as caught:
        model.predict([*before, row | {column: value}])
    assert "mix" not in str(caught.value) or f"Row {n_before} has {value!r}" in str(caught.value)


def test_an_absent_key_is_not_taken_for_missing(orders, model):
    first, second = from_json(orders[0][:2])
    del second["city"]
    for row in (second, defaultdict(float, second)):
        with pytest.raises(ValueError, match=r"Row 1 of X lacks .* 'city'\. Give None"):
            model.predict([first, row])
    with pytest.raises(TypeError, match="Row 1 of X is a list"):
        model.predict([first, list(first.values())])
    with pytest.raises(TypeError, match=r"'amount'.* A dict is one row"):
        model.predict(orders[0].to_dict("list"))


def test_a_time_without_the_zone_of_training_warns(orders, model):
    with pytest.warns(UserWarning, match="'placed' holds times without a time zone"):
        model.predict(from_json(orders[0][:1])[0] | {"placed": "2026-01-01T00:00"})


def test_categories_of_float32_are_found_by_their_decimals():
    frame = pd.DataFrame({"rate": np.float32([0.1, 0.5, 0.3, np.nan] * 10)})
    model = GBMRegressor(categorical_features=["rate"], n_estimators=3, device="cpu")
    expected = model.fit(frame, [1, 2, 3, 9] * 10).predict(frame)
    rows = [{"rate": rate} for rate in (0.1, 0.5, 0.3, 0.30001)] * 10
    for n_rows in (4, 40):
        np.testing.assert_array_equal(model.predict(rows[:n_rows]), expected[:n_rows])


def test_a_fit_asks_for_a_frame():
    for X in ({"a": [1, 2]}, [{"a": 1}, {"a": 2}]):
        with pytest.raises(TypeError, match=r"not dicts\. Make a frame"):
            GBMRegressor().fit(X, [0, 1])


def test_keys_are_never_matched_by_position():
    X = np.random.default_rng(0).normal(size=(200, 2))
    model = GBMClassifier(n_estimators=3, device="cpu").fit(X, X[:, 0] > 0)
    with pytest.raises(ValueError, match="had no names"):
        model.predict({"a": 1.0, "b": -1.0})
    for row in ({1: -1.0, 0: 1.0}, {"1": -1.0, "0": 1.0}, sparse.dok_array([[1.0, -1.0]])):
        np.testing.assert_array_equal(model.predict_proba(row), model.predict_proba([[1.0, -1.0]]))


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("2026-05-17", dt.date(2026, 5, 17)),
        ("2026-05-17 10:30:00,25-03:00", dt.datetime(2026, 5, 17, 13, 30, 0, 250_000)),
        ("1969-12-31T23:59:59.999999999", pd.Timestamp(-1)),
        ("10:30", dt.time(10, 30)),
        ("P2W", dt.timedelta(weeks=2)),
        ("PT36H", dt.timedelta(hours=36)),
        ("-P1DT0.5S", -dt.timedelta(days=1, seconds=0.5)),
        ("P-1DT23H59M59.000000001S", pd.Timedelta(-999_999_999)),
    ],
)
def test_iso_text_is_the_time_that_it_spells(text, time):
    kind = "datetime" if isinstance(time, dt.date) else "timedelta"
    assert iso_to_seconds(text, kind)[0] == object_to_seconds(time)
