"""Several quantiles in one model."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import d2_pinball_score, mean_pinball_loss

from gpugbm import Booster, EvalSet, GBMRegressor, GBMSearchCV, Quantile, cv
from gpugbm.objectives.links import SORTED
from gpugbm_kernels.device import to_host
from tests import real_data

rng = np.random.default_rng(0)
X = rng.normal(size=(600, 3))
y = X[:, 0] + (1 + abs(X[:, 1])) * rng.normal(size=600)
WEIGHT = rng.integers(0, 4, 600)
LEVELS = [0.2, 0.45, 0.5, 0.55]  # so close that their raw scores cross
SMALL = {"n_estimators": 10, "learning_rate": 0.5, "max_depth": 3, "device": "cpu"}


def make(levels=LEVELS, **params):
    return GBMRegressor(objective=Quantile(levels), **SMALL | params)


@pytest.mark.parametrize("has_margin", [False, True])
def test_each_raw_score_is_that_of_its_level_alone(has_margin):
    margins = rng.normal(size=(600, 4)) if has_margin else None
    model = make().fit(X, y, WEIGHT, base_margin=margins)
    raw = model.booster_.predict(X, raw=True, base_margin=margins)
    for output, level in enumerate(LEVELS):
        own = {"base_margin": margins[:, output] if has_margin else None}
        alone = make(level).fit(X, y, WEIGHT, **own).predict(X, **own)
        np.testing.assert_array_equal(raw[:, output], alone)


def test_predictions_are_the_raw_scores_in_order(tmp_path):
    model = make().fit(X, y)
    raw, predicted = model.booster_.predict(X, raw=True), model.predict(X)
    crossed = (np.diff(raw) < 0).any(axis=1)
    assert crossed.sum() > 50
    np.testing.assert_array_equal(predicted, np.sort(raw))
    np.testing.assert_array_equal(model.predict(X[crossed][:3]), predicted[crossed][:3])
    np.testing.assert_allclose(model.predict_contributions(X).sum(axis=-1), raw, atol=1e-12)

    model.booster_.save(tmp_path / "model.json")
    loaded = Booster.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict(X), predicted)
    assert f"Quantile({LEVELS})" in repr(loaded)


@pytest.mark.parametrize("n_levels", [2, 3, 8, 9])
def test_the_link_sorts_any_order(device, n_levels):
    scores = rng.integers(0, 9, (n_levels, 300)).astype(float)
    scores[:, 0] = -np.arange(n_levels)
    given = device.asarray(scores.copy())
    np.testing.assert_array_equal(to_host(SORTED.inverse(given, device)), np.sort(scores, axis=0))
    np.testing.assert_array_equal(to_host(given), scores)


def test_the_metric_and_the_score_are_means_over_the_levels(device):
    model = make(n_estimators=3, device=device.kind)
    model.fit(X, y, eval_set=[EvalSet(X, y, sample_weight=WEIGHT, name="all")])
    by_level = list(zip(LEVELS, model.set_params(device="cpu").predict(X).T, strict=True))
    for found, function in (
        (model.evals_result_["all"]["quantile"][-1], mean_pinball_loss),
        (model.score(X, y, WEIGHT), d2_pinball_score),
    ):
        values = [function(y, own, sample_weight=WEIGHT, alpha=level) for level, own in by_level]
        assert found == pytest.approx(np.mean(values), rel=1e-12)


@pytest.mark.parametrize("name", ["diamonds", "visits"])
def test_on_real_data_sorting_costs_no_level_three_percent(name):
    train, (X_test, y_test) = real_data.load(name)
    levels = [0.1, 0.5, 0.9]
    together = GBMRegressor(objective=Quantile(levels), device="cpu").fit(*train).predict(X_test)
    assert (np.diff(together) >= 0).all()
    for level, own in zip(levels, together.T, strict=True):
        alone = GBMRegressor(objective=Quantile(level), device="cpu").fit(*train).predict(X_test)
        losses = [mean_pinball_loss(y_test, one, alpha=level) for one in (own, alone)]
        assert losses[0] < 1.03 * losses[1]


def test_a_monotone_constraint_holds_for_every_level():
    grid = np.repeat(X[:40], 30, axis=0)
    grid[:, 0] = np.tile(np.linspace(-3, 3, 30), 40)
    predicted = make(monotone_constraints={0: 1}).fit(X, y).predict(grid)
    steps = np.diff(predicted.reshape(40, 30, 4), axis=1)
    assert steps.min() == 0 and (steps.max(axis=(0, 1)) > 0).all()


def test_it_is_continued_resumed_cross_validated_and_searched(tmp_path):
    whole = make(checkpoint_dir=tmp_path).fit(X, y).booster_.fingerprint
    resumed = make(np.array(LEVELS), checkpoint_dir=tmp_path).fit(X, y)
    assert "resumed" in resumed.report_.notes[0] and resumed.booster_.fingerprint == whole
    model = pickle.loads(pickle.dumps(make(n_estimators=4, warm_start=True).fit(X, y)))
    assert model.set_params(n_estimators=10).fit(X, y).booster_.fingerprint == whole
    with pytest.raises(ValueError, match="cannot continue"):
        model.set_params(objective=Quantile([0.1, 0.2, 0.3, 0.4]), n_estimators=11).fit(X, y)

    predictions = cv(make(), X, y, 3).predictions
    assert predictions.shape == (600, 4) and (np.diff(predictions) >= 0).all()
    assert GBMSearchCV(make(), {"max_depth": [1, 2]}, 3).fit(X, y).score(X, y) > 0
    with pytest.raises(ValueError, match="cannot be compared"):
        GBMSearchCV(make(), {"objective": [Quantile([0.1, 0.9]), Quantile([0.2, 0.8])]}).fit(X, y)


def test_levels_in_any_container_are_the_same_setting():
    for hold in (tuple, np.array, pd.Series, iter):
        assert Quantile(hold([0.1, 0.9])) == Quantile([0.1, 0.9])
    assert len({Quantile([0.9]), Quantile(0.9), Quantile(np.array([0.9]))}) == 1


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ([], "one or more"),
        ([0.9, 0.1], "ascending"),
        ([0.5, 0.5], "repeats"),
        ([0.5, 1], "below 1"),
        ([0, 0.5], "above 0"),
        ([[0.1, 0.9]], "a number"),
        ("0.5", "a number"),
    ],
)
def test_bad_levels(levels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Quantile(levels)


def test_what_does_not_fit_several_levels_is_refused():
    with pytest.raises(ValueError, match="need one target, but y has 3"):
        make().fit(X, X)
    with pytest.raises(ValueError, match=r"base_margin has 1 column.* 4 output"):
        make().fit(X, y, base_margin=y)
    for metric in ("rmse", "mae"):
        with pytest.raises(ValueError, match=f"'{metric}' is not a metric"):
            make(eval_metric=metric).fit(X, y, eval_set=[(X, y)])
    with pytest.raises(ValueError, match=r"y has 3 column.* 1 target"):
        make().fit(X, y).score(X, X)
