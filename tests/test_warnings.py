"""A fit that learns nothing or probably misreads its data says so, and an ordinary one is quiet."""

import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.class_weight import compute_sample_weight

from gpugbm import EvalSet, GBMClassifier, GBMRanker, GBMRegressor, Metric
from tests import real_data

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

N = 1000
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3))
y = X[:, 0] + rng.normal(size=N) / 3
TRAIN, VALID = (X[:600], y[:600]), (X[600:], y[600:])


def regressor(**params):
    return GBMRegressor(**{"n_estimators": 3, "device": "cpu"} | params)


def classifier(**params):
    return GBMClassifier(**{"n_estimators": 3, "device": "cpu"} | params)


def only_warning(call, *arguments, **keywords):
    with pytest.warns(UserWarning) as caught:
        call(*arguments, **keywords)
    (warning,) = caught
    assert warning.filename == __file__
    return str(warning.message)


@pytest.mark.parametrize("name", ["diamonds", "loans", "jobs", "lectures", "visits"])
def test_ordinary_fits_are_quiet(name):
    (features, target), test = real_data.load(name, 5000)
    model = (classifier if name in ("loans", "jobs") else regressor)(early_stopping_rounds=3)
    model.set_params(n_estimators=10).fit(features, target, eval_set=[(features, target), test])
    assert model.score(*test) > 0


def test_weights_that_sum_to_one(device):
    model = regressor(device=device.kind)
    text = only_warning(model.fit, X, y, np.full(N, 1 / N))
    assert "min_child_weight=1 " in text and "Scale sample_weight to a mean of 1" in text
    assert model.report_.notes == (text,)


@pytest.mark.parametrize(
    ("model", "arguments", "cause"),
    [
        (regressor(), (X, y, np.full(N, 3 / N)), "can learn little.*Scale sample_weight"),
        (regressor(min_child_weight=0), (X, y, np.full(N, 1 / N)), "reg_lambda=1. Scale"),
        (regressor(objective="poisson"), (X, np.exp(y) / 1e6), "min_child_weight.*log link"),
        (classifier(min_child_weight=20), (X, y > 2.2), "min_child_weight=20.*rare class"),
        (regressor(min_split_loss=1e6), (X, y), "ruled out by min_split_loss"),
        (regressor(reg_alpha=1e6), (X, y), "ruled out by reg_alpha"),
        (regressor(reg_alpha=1e6, min_split_loss=1e6), (X, y), "min_split_loss and reg_alpha"),
        (regressor(monotone_constraints=[-1]), (y[:, None], y), "by monotone_constraints"),
        (regressor(), (X * 0, y), "each column of X has one value"),
        (regressor(), (X, y * 0 + 5), "y is constant"),
        (regressor(objective="poisson"), (X, np.exp(np.c_[y, y - 14])), "targets 1 .*log link"),
        (regressor(objective=lambda y, raw: (raw - y, 0 * y)), (X, y), "objective's hessians"),
    ],
)
def test_a_fit_that_learns_nothing_names_the_cause(model, arguments, cause):
    with pytest.warns(UserWarning, match=cause):
        model.fit(*arguments)


def test_a_ranker_with_a_query_for_each_row():
    assert "qid groups" in only_warning(GBMRanker(n_estimators=2).fit, X, y > 0, qid=range(N))


def test_a_warm_start_is_judged_by_its_own_rounds():
    model = regressor(warm_start=True).fit(X, y).set_params(n_estimators=5)
    assert "min_child_weight" in only_warning(model.fit, X, y, np.full(N, 1 / N))


def test_monotone_constraints_on_three_classes():
    model = classifier(monotone_constraints={0: 1})
    assert "not for any probability" in only_warning(model.fit, X, np.digitize(y, [-1, 1]))
    model.fit(X, y > 0)


PRICES = [Decimal(int(cents)) / 100 for cents in rng.integers(10**6, size=N)]
DAYS = [dt.date(2024, 1, 1) + dt.timedelta(int(day)) for day in rng.integers(200, size=N)]


@pytest.mark.parametrize(
    ("values", "what"),
    [
        (PRICES, "numbers"),
        (PRICES[:100] * 10, "numbers"),
        ([f"${price:,}" for price in PRICES], "numbers"),
        ([*PRICES[1:], "n/a"], "numbers"),
        ([str(price).replace(".", ",") for price in PRICES[:100] * 10], "numbers"),
        (range(N), "numbers"),
        (DAYS, "dates"),
    ],
)
def test_numbers_and_dates_as_text(values, what):
    frame = pd.DataFrame({"x": X[:, 0], "price": list(map(str, values))})
    assert f"'price' holds {what} as text" in only_warning(regressor().fit, frame, y)
    assert not regressor(categorical_features=["price"]).fit(frame, y).report_.notes


@pytest.mark.parametrize(
    ("values", "note"),
    [
        (pd.Categorical(rng.integers(2020, 2024, N)), "numbers as categories.*astype"),
        (rng.integers(10_000, 10_100, N).astype(str), "numbers as categories"),
        ([f"user{number}" for number in range(N)], "another value in nearly every row"),
        ([f"10.5.{number // 200}.{number % 200}" for number in range(N)], "nearly every row"),
        ([f"{number:05}" for number in range(N)], "nearly every row"),
        (np.full(N, np.nan), "no value in any row: 'c'"),
    ],
)
def test_a_doubtful_column_gets_a_note(values, note):
    notes = regressor().fit(pd.DataFrame({"x": X[:, 0], "c": values}), y).report_.notes
    assert pd.Series(notes).str.contains(note).tolist() == [True]


def test_a_batch_of_unseen_categories():
    doses = rng.choice([0.1, 0.2, 0.3], (N, 1))
    model = regressor(categorical_features=[0]).fit(doses, doses[:, 0])
    narrow = doses.astype(np.float32)
    gaps = np.where(rng.random((N, 1)) < 0.5, np.nan, narrow).astype(np.float32)
    for method in model.predict, model.apply, model.predict_contributions:
        assert "column 0 are categories that training did not see" in only_warning(method, gaps)
    text = only_warning(model.fit, doses, doses[:, 0], eval_set=[(narrow, doses[:, 0])])
    assert text.startswith("In eval set 'validation_0'")
    model.predict(narrow[:50])
    model.predict(np.vstack([doses + 1, doses[:200]]))


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        ([0.5, 1.0, 1.1], np.float32([0.5, 1.0, 1.1])),
        (np.float32([0.5, 1.0, 1.1]), [0.5, 1.0, 1.1]),
        ([1, 2, 10**18 + 1], [1.0, 2.0, 1e18]),
        (["Oslo", "Lima", "Bern"], ["Oslo", "Lima", "BERN "]),
    ],
)
def test_categories_that_come_back_in_another_dtype_or_spelling(trained, given):
    before, now = (pd.DataFrame({"c": np.tile(values, 50)}) for values in (trained, given))
    target = np.tile([0, 1, 5], 50)
    model = regressor(categorical_features=["c"], warm_start=True).fit(before, target)
    assert "only in case, padding or dtype" in only_warning(model.predict, now)
    assert "only in case" in only_warning(model.set_params(n_estimators=4).fit, now, target)


def test_a_few_positives_are_enough_for_a_note_only():
    (note,) = classifier().fit(X, y > np.sort(y)[-9]).report_.notes
    assert "can learn little" in note


def test_unseen_categories_of_a_column_that_no_tree_uses_are_harmless():
    frame = pd.DataFrame({"x": X[:, 0], "batch": "first"})
    regressor().fit(frame, y).predict(frame.assign(batch="second"))


def holders():
    yield lambda times: pd.DataFrame({"at": times})
    yield lambda times: pd.DataFrame({"at": pd.Series(list(times.to_pydatetime()), dtype=object)})
    yield lambda times: pytest.importorskip("pyarrow").table({"at": times})
    yield lambda times: pytest.importorskip("polars").DataFrame({"at": pd.Series(times)})


@pytest.mark.parametrize("hold", list(holders()), ids=["pandas", "objects", "Arrow", "Polars"])
def test_times_with_and_without_a_zone(hold):
    naive = pd.date_range("2024-01-01", periods=48, freq="h")
    zoned, hours = naive.tz_localize("Asia/Tokyo"), naive.hour.to_numpy()
    for trained, given, words in (zoned, naive, "times without"), (naive, zoned, "times with a"):
        model = regressor().fit(hold(trained), hours)
        assert words in only_warning(model.predict, hold(given))
        assert words in only_warning(
            model.fit, hold(trained), hours, eval_set=[(hold(given), hours)]
        )
        model.set_params(warm_start=True, n_estimators=4)
        assert words in only_warning(model.fit, hold(given), hours)
    regressor().fit(hold(zoned), hours).predict(hold(zoned.tz_convert("UTC")))


@pytest.mark.parametrize(
    "labels",
    [pd.cut(y, 3), np.where(y > 0, b"up", b"down"), [uuid.UUID(int=int(up)) for up in y > 0]],
    ids=["intervals", "bytes", "UUIDs"],
)
def test_labels_that_come_back_as_text(labels):
    assert "predict(X) == y is false" in only_warning(classifier().fit, X, labels)


def test_the_remedy_for_intervals_works():
    labels = pd.Series(pd.cut(y, 3)).astype(str)
    assert np.mean(classifier(n_estimators=20).fit(X, labels).predict(X) == labels) > 0.8


def test_prices_as_classes_are_noticed_before_any_round():
    rounds = []
    with pytest.raises(UserWarning, match=r"distinct labels in 1,000 rows.*regressor"):
        classifier(callbacks=[rounds.append]).fit(X, np.rint(1000 * y))
    assert not rounds


@pytest.mark.parametrize(
    "last",
    [TRAIN, (TRAIN[0].copy(), list(TRAIN[1])), (pd.DataFrame(TRAIN[0][::-1]), TRAIN[1][::-1])],
    ids=["same", "copy", "reordered"],
)
def test_early_stopping_on_the_training_data(device, last):
    model = regressor(early_stopping_rounds=2, device=device.kind)
    text = only_warning(model.fit, *TRAIN, eval_set=[VALID, last])
    assert "'validation_1', but that is the training data" in text
    model.fit(*TRAIN, eval_set=[last, VALID])
    model.fit(*TRAIN, eval_set=[(TRAIN[0] + 1e-3, TRAIN[1])])


def test_early_stopping_on_training_data_with_absent_rows_but_not_on_held_out_ones():
    model, is_train = regressor(early_stopping_rounds=2), np.arange(N) < 600
    assert "training data" in only_warning(model.fit, X, y, is_train, eval_set=[(X, y)])
    model.fit(X, y, is_train, eval_set=[EvalSet(X, y, sample_weight=~is_train)])


def test_early_stopping_with_a_custom_objective_needs_a_metric():
    model = regressor(objective=lambda y, raw: (raw - y, 1 + 0 * y), early_stopping_rounds=2)
    assert "eval_metric=Metric" in only_warning(model.fit, *TRAIN, eval_set=[VALID])
    for metric in "rmse", Metric(lambda y, guess: abs(y - guess).mean()):
        model.set_params(eval_metric=metric).fit(*TRAIN, eval_set=[VALID])


def test_early_stopping_that_keeps_only_the_first_round():
    model = regressor(n_estimators=20, early_stopping_rounds=3)
    assert "only the first round" in only_warning(model.fit, *TRAIN, eval_set=[(X, -y)])


@pytest.mark.parametrize("how", ["balanced", {True: 9}, "by row"])
def test_early_stopping_with_weighted_classes(device, how):
    labels, valid = TRAIN[1] > 1.3, (VALID[0], VALID[1] > 1.3)
    model = classifier(early_stopping_rounds=5, device=device.kind)
    weights = compute_sample_weight("balanced", labels) if how == "by row" else None
    model.set_params(class_weight=None if how == "by row" else how)
    text = only_warning(model.fit, TRAIN[0], labels, weights, eval_set=[valid])
    assert "compute_sample_weight" in text
    alike = EvalSet(*valid, sample_weight=compute_sample_weight("balanced", valid[1]))
    model.fit(TRAIN[0], labels, weights, eval_set=[alike])
    model.set_params(eval_metric="auc").fit(TRAIN[0], labels, weights, eval_set=[valid])


def test_weights_that_leave_the_classes_shares_alone_are_no_cause_for_a_warning():
    model, weights = classifier(early_stopping_rounds=5), np.linspace(0.1, 3, 600)
    model.fit(TRAIN[0], TRAIN[1] > 1, weights, eval_set=[(VALID[0], VALID[1] > 1)])
