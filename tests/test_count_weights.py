"""Counts as weights learn what repeated rows learn, and other weights make no noise look real."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

from gpugbm import GBMClassifier, GBMRegressor
from gpugbm.training import round_grower
from tests.training import deal, fit, fit_on_ranks

SHORT = {"n_estimators": 15, "learning_rate": 0.3, "max_depth": 4, "n_jobs": 1}
# How targets are drawn from a signal, and the estimator for them.
TASKS = {
    "clicks": (lambda rng, signal: rng.logistic(signal) > 1, GBMClassifier),
    "classes": (lambda rng, signal: np.digitize(rng.logistic(signal), [-1, 1]), GBMClassifier),
    "stars": (lambda rng, signal: np.rint(rng.normal(signal)), GBMRegressor),
    "claims": (
        lambda rng, signal: rng.poisson(np.exp(signal - 1)),
        lambda **settings: GBMRegressor(objective="poisson", **settings),
    ),
}
LAYOUTS = {"one": ["advert"], "several": ["advert", "site"], "with a number": ["advert", "hour"]}


def observations(task, n_rows=40_000):
    rng = np.random.default_rng(0)
    advert, site, hour = (rng.integers(0, n, n_rows) for n in (60, 4, 24))
    signal = rng.normal(size=60)[advert] / 2 + site / 4 + np.sin(hour / 4) / 4
    frame = pd.DataFrame(
        {"advert": advert, "site": site, "hour": hour, "day": np.arange(n_rows) % 9}
    )
    frame = frame.astype({"advert": "category", "site": "category"})
    return frame.assign(y=TASKS[task][0](rng, signal))


def counted(frame, keys):
    return frame.groupby([*keys, "y"], observed=True).size().reset_index(name="n")


def averaged(frame, keys):
    return frame.groupby(keys, observed=True)["y"].agg(y="mean", n="size").reset_index()


def assert_learns_what_repeated_rows_do(model, table, columns, scale=1):
    X, repeated = table[columns], table.loc[table.index.repeat(table["n"])]
    predict = getattr(model, "predict_proba", model.predict)
    model.fit(repeated[columns], repeated["y"])
    expected = predict(X)
    model.fit(X, table["y"], table["n"] * scale)
    assert r2_score(expected, predict(X)) > 0.995
    assert model.booster_._model.trees[0].categories


def adverts():
    rng = np.random.default_rng(0)
    rates, shown = rng.uniform(0.05, 0.9, 60), rng.integers(300, 1000, 60)
    clicks = rng.binomial(shown, rates)
    X, y = np.tile(np.arange(60.0), 2)[:, None], np.repeat([1, 0], 60)
    return rates, {"X": X, "y": y, "sample_weight": np.concatenate([clicks, shown - clicks])}


def test_sixty_adverts(device):
    rates, data = adverts()
    model = GBMClassifier(categorical_features=[0], **SHORT, device=device.kind).fit(**data)
    assert r2_score(rates, model.predict_proba(data["X"][:60])[:, 1]) > 0.99


def test_a_few_adverts_of_which_some_have_no_clicks():
    clicks = np.maximum(0, np.arange(20) - 5) * 3
    table = pd.DataFrame(
        {
            "advert": pd.Categorical(np.tile(np.arange(20), 2)),
            "y": np.repeat([1, 0], 20),
            "n": np.concatenate([clicks, 1000 - clicks]),
        }
    )
    assert_learns_what_repeated_rows_do(GBMClassifier(**SHORT), table, ["advert"])


def rates_of_equal_counts():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"advert": np.arange(500), "site": rng.integers(0, 5, 500)})
    rates = rng.binomial(1000, rng.uniform(0.01, 0.1, 500)) / 1000
    return table.astype("category").assign(y=rates, n=1000)


def test_rates_of_equal_counts_beside_another_column():
    model = GBMRegressor(**SHORT)
    assert_learns_what_repeated_rows_do(model, rates_of_equal_counts(), ["advert", "site"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("task", TASKS)
def test_rows_grouped_by_features_and_target(task, layout):
    table = counted(observations(task), LAYOUTS[layout])
    assert_learns_what_repeated_rows_do(TASKS[task][1](**SHORT), table, LAYOUTS[layout])


def test_groups_of_a_column_that_was_then_dropped():
    table = counted(observations("clicks"), ["advert", "day"])
    assert_learns_what_repeated_rows_do(GBMClassifier(**SHORT), table, ["advert"])


@pytest.mark.parametrize("class_weight", ["balanced", {True: 2.7}, {True: 30}])
def test_counts_times_class_weights(class_weight):
    table, model = counted(observations("clicks"), ["advert"]), GBMClassifier(**SHORT)
    model.set_params(class_weight=class_weight)
    assert_learns_what_repeated_rows_do(model, table, ["advert"])


def test_counts_that_were_scaled():
    table, model = counted(observations("clicks"), ["advert"]), GBMClassifier(**SHORT)
    assert_learns_what_repeated_rows_do(model, table, ["advert"], scale=1 / 3)


@pytest.mark.parametrize("columns", [*LAYOUTS.values(), ["advert", "size"]])
@pytest.mark.parametrize("task", ["clicks", "claims"])
def test_rates(task, columns):
    frame = observations(task)
    table = averaged(frame.assign(size=frame["advert"].cat.codes % 3), columns)
    model = GBMRegressor(objective="poisson" if task == "claims" else "squared_error", **SHORT)
    assert_learns_what_repeated_rows_do(model, table.astype({"y": np.float32}), columns)


def test_rates_of_skewed_counts_show_a_real_column_and_not_a_noisy_one():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.arange(600) % 60, rng.integers(0, 100, 600)])
    rates, shown = rng.uniform(0.05, 0.6, 60)[X[:, 0]], np.ceil(rng.lognormal(4, 2, 600))
    y = rng.binomial(shown.astype(int), rates) / shown
    model = GBMRegressor(categorical_features=[0, 1], **SHORT).fit(X, y, shown)
    assert r2_score(rates, model.predict(np.column_stack([X[:, 0], X[::-1, 1]]))) > 0.95


def test_two_rates_for_each_advert():
    rng, X = np.random.default_rng(0), np.arange(1000)[:, None] // 2
    shown, rates = rng.integers(1, 1001, 1000), rng.uniform(0.01, 0.9, 500)[X[:, 0]]
    model = GBMRegressor(categorical_features=[0], **SHORT)
    model.fit(X, rng.binomial(shown, rates) / shown, shown)
    assert r2_score(rates, model.predict(X)) > 0.95


@pytest.fixture
def found(monkeypatch):
    """What each fit has taken its weights for."""
    results, find_repeats = [], round_grower.find_repeats

    def watched(*arguments):
        results.append(find_repeats(*arguments))
        return results[-1]

    monkeypatch.setattr(round_grower, "find_repeats", watched)
    return results


WEIGHTS = {
    "all 1,000": lambda rng, n: np.full(n, 1000),
    "whole": lambda rng, n: rng.integers(1, 1000, n),
    "strata": lambda rng, n: rng.choice([100, 250, 1200], n),
    "real": lambda rng, n: rng.lognormal(6, 1, n),
}
# Categorical columns that say nothing of the target.
NOISE = {
    "one": lambda rng, n: [rng.integers(0, 300, n)],
    "two rows each": lambda rng, n: [np.arange(n) // 2],
    "several": lambda rng, n: [rng.integers(0, 60, n), rng.integers(0, 40, n)],
    "an id": lambda rng, n: [np.arange(n), np.zeros(n), rng.integers(0, 2, n)],
}


@pytest.mark.filterwarnings("ignore:No tree of this fit has a split")
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("noise", NOISE)
def test_large_weights_on_single_observations_are_no_counts(found, noise, weights):
    rng, n_rows = np.random.default_rng(0), 3000
    X, weight = np.column_stack(NOISE[noise](rng, n_rows)), WEIGHTS[weights](rng, n_rows)
    y, settings = rng.normal(size=n_rows), {"categorical_features": [0], "n_estimators": 1}
    for target in (y, y.round(1), y.round()):
        GBMRegressor(**settings).fit(X, target, weight)
    for class_weight in (None, "balanced", {True: 1000}):
        GBMClassifier(class_weight=class_weight, **settings).fit(X, y > 1, weight)
    assert found and not any(found)


@pytest.mark.filterwarnings("ignore:No tree of this fit has a split")
def test_a_survey_that_asks_each_person_each_question_has_no_counts(found):
    rng = np.random.default_rng(0)
    X = np.indices((200, 20)).reshape(2, -1).T
    weight, answers = rng.integers(1, 1000, 200)[X[:, 0]], rng.integers(1, 6, len(X))
    GBMRegressor(categorical_features=[0, 1], n_estimators=1).fit(X, answers, weight)
    assert found and not any(found)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_large_weights_make_no_noise_look_real(weights):
    rng, n_rows = np.random.default_rng(0), 6000
    X = np.column_stack([rng.integers(0, 30, n_rows), rng.integers(0, 1000, n_rows)])
    truth = np.sin(X[:, 0])
    model = GBMRegressor(categorical_features=[0, 1], **SHORT)
    model.fit(X, rng.normal(truth), WEIGHTS[weights](rng, n_rows))
    assert r2_score(truth, model.predict(X)) > 0.9


def test_weights_on_a_panel_of_measurements_make_no_noise_look_real():
    rng, X = np.random.default_rng(0), np.indices((300, 10)).reshape(2, -1).T
    truth, model = np.sin(X[:, 1]), GBMRegressor(categorical_features=[0], **SHORT)
    model.fit(X, rng.normal(truth), rng.integers(1, 1000, len(X)))
    assert r2_score(truth, model.predict(X)) > 0.9


@pytest.mark.parametrize("n_years", [1, 4])
def test_days_of_exposure_make_no_noise_look_real(n_years):
    rng, n_rows = np.random.default_rng(0), 2000
    policy = np.arange(n_rows) // n_years
    X = np.column_stack([policy, np.arange(n_rows) % 4])
    truth, days = np.exp(X[:, 1] / 4) / 100, rng.integers(1, 366, n_rows)
    model = GBMRegressor(objective="poisson", categorical_features=[0], **SHORT)
    model.fit(X, rng.poisson(truth * days) / days, days)
    assert r2_score(truth, model.predict(X)) > 0.9


@pytest.mark.parametrize("group", [counted, averaged, lambda *_: rates_of_equal_counts()])
def test_a_sample_of_the_cells_is_the_same_on_any_ranks(device, monkeypatch, found, group):
    monkeypatch.setattr("gpugbm.training.count_weights._MOST_CELLS", 100)
    monkeypatch.setattr("gpugbm.training.count_weights._MOST_ROWS", 150)
    table = group(observations("clicks"), ["advert", "site"]).astype(float)
    data = {"X": table[["advert", "site"]], "y": table["y"], "sample_weight": table["n"]}
    data = {name: values.to_numpy() for name, values in data.items()}
    params = {"n_estimators": 2, "max_depth": 3, "categorical_features": [0, 1]}
    expected = fit(data, **params).fingerprint
    order = np.random.default_rng(0).permutation(len(table))
    parts = deal({name: rows[order] for name, rows in data.items()}, [1, len(table) - 1], 3)
    assert fit_on_ranks(parts, device.kind, **params).fingerprint == expected
    assert len(found) == 4 and all(found)
