"""A base margin: the intercept on top of it, and the calls that must not lose it."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import sklearn
from sklearn.metrics import accuracy_score, mean_tweedie_deviance, r2_score
from sklearn.model_selection import cross_validate

from gpugbm import Booster, EvalSet, GBMClassifier, GBMRanker, GBMRegressor, Quantile, Tweedie

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

rng = np.random.default_rng(0)
X = rng.normal(size=(2000, 3))
exposure = rng.uniform(1e3, 1e5, len(X))
events = rng.poisson(exposure * 1e-4 * np.exp(X[:, 0] / 2))
margin, weights = rng.normal(size=len(X)), rng.integers(1, 4, len(X))


def intercepts(model, y, margin):
    """A tree of tiny steps adds next to nothing else."""
    model.set_params(n_estimators=1, learning_rate=1e-9).fit(X, y, weights, base_margin=margin)
    return model.booster_.predict(X[:1], raw=True, base_margin=0 * margin[:1])[0]


@pytest.mark.parametrize("objective", ["poisson", Tweedie(1.2)])
@pytest.mark.parametrize("n_estimators", [1, 30])
def test_rare_events_add_up_from_the_first_round(objective, n_estimators):
    model = GBMRegressor(objective=objective, n_estimators=n_estimators)
    model.fit(X, events, base_margin=np.log(exposure))
    total = model.predict(X, base_margin=np.log(exposure)).sum()
    assert total == pytest.approx(events.sum(), rel=0.05)


@pytest.mark.parametrize("shift", [0, 800])  # exp(800) overflows
@pytest.mark.parametrize(("objective", "power"), [("poisson", 1), ("tweedie", 1.5), ("gamma", 2)])
def test_the_intercept_minimises_the_deviance(device, objective, power, shift):
    y = events + 0.5
    best = scipy.optimize.minimize_scalar(
        lambda c: mean_tweedie_deviance(y, np.exp(margin + c), sample_weight=weights, power=power)
    )
    found = intercepts(GBMRegressor(objective=objective, device=device.kind), y, margin + shift)
    assert found + shift == pytest.approx(best.x, abs=1e-5)


def test_the_intercept_is_the_residuals_mean_or_quantile():
    y = 1000 + X[:, 0]
    assert intercepts(GBMRegressor(), y, margin) == pytest.approx(
        np.average(y - margin, weights=weights)
    )
    exact = np.quantile(y - margin, 0.9, weights=weights, method="inverted_cdf")
    assert intercepts(GBMRegressor(objective=Quantile(0.9)), y, margin) == pytest.approx(exact)


@pytest.mark.parametrize("bounds", [[2], [1, 2]])
def test_the_intercepts_of_classes_match_their_shares(device, bounds):
    labels = np.digitize(X[:, 0], bounds)
    scores = 2 * X[:, : len(bounds) + 1]
    given = scores[:, 1] - scores[:, 0] if len(bounds) == 1 else scores
    found = intercepts(GBMClassifier(device=device.kind), labels, given)
    chances = scipy.special.softmax(
        scores + (np.array([0, found]) if len(bounds) == 1 else found), 1
    )
    np.testing.assert_allclose(weights @ chances, np.bincount(labels, weights), rtol=1e-3)


def test_a_fit_with_an_intercept_goes_on_as_one_longer_fit_and_scores_its_eval_set():
    given = {"base_margin": np.log(exposure)}
    model = GBMRegressor(objective="poisson", n_estimators=4, eval_metric="mse")
    given["eval_set"] = [EvalSet(X, events, base_margin=np.log(exposure))]
    whole = model.fit(X, events, **given).booster_
    errors = whole.predict(X, base_margin=np.log(exposure)) - events
    assert model.evals_result_["validation_0"]["mse"][-1] == pytest.approx(np.mean(errors**2))
    model.set_params(n_estimators=1).fit(X, events, **given)
    model.set_params(n_estimators=4, warm_start=True).fit(X, events, **given)
    assert model.booster_.fingerprint == whole.fingerprint


def test_score_takes_the_margin():
    y, qid = X[:, 0] + 3 * margin, np.arange(len(X)) // 20
    for model, target, oracle in (
        (GBMRegressor(), y, r2_score),
        (GBMClassifier(), y > 0, accuracy_score),
    ):
        model.set_params(n_estimators=3).fit(X, target, base_margin=3 * margin)
        expected = oracle(target, model.predict(X, base_margin=3 * margin))
        assert model.score(X, target, base_margin=3 * margin) == expected > 0.8
    ranker = GBMRanker(n_estimators=3).fit(X, y > 0, qid=qid, base_margin=margin)
    with_margin, without = (ranker.score(X, y > 0, qid=qid, base_margin=k * margin) for k in (1, 0))
    assert with_margin > without + 0.05


def test_metadata_routing_passes_the_margin_to_fit_and_to_score():
    model, params = (
        GBMRegressor(objective="poisson", n_estimators=20),
        {"base_margin": np.log(exposure)},
    )
    with sklearn.config_context(enable_metadata_routing=True):
        assert cross_validate(model, X, events, params=params, cv=2)["test_score"].min() > 0.5
    with pytest.warns(UserWarning, match="enable_metadata_routing"):
        assert cross_validate(model, X, events, params=params, cv=2)["test_score"].max() < 0


def test_a_model_that_had_a_margin_warns_without_one(tmp_path):
    model = GBMClassifier(n_estimators=2).fit(X, X[:, 0] > 0, base_margin=margin)
    model.booster_.save(tmp_path / "model.json")
    loaded = Booster.load(tmp_path / "model.json")
    for method in model.predict, model.predict_proba, model.predict_contributions, loaded.predict:
        with pytest.warns(UserWarning, match="trained with a base_margin") as caught:
            method(X)
        assert [warning.filename for warning in caught] == [__file__]
        method(X, base_margin=np.zeros(len(X)))
    model.apply(X)


def test_a_model_that_had_no_margin_warns_that_one_replaces_its_base_score():
    model = GBMRegressor(objective="poisson", n_estimators=1).fit(X, events)
    with pytest.warns(UserWarning, match="replaces its base score"):
        model.predict(X, base_margin=np.log(exposure))


@pytest.mark.parametrize("margins", [(margin, None), (None, margin)])
def test_a_warm_start_warns_when_the_margin_comes_or_goes(margins):
    model = GBMRegressor(n_estimators=2, warm_start=True).fit(X, X[:, 0], base_margin=margins[0])
    with pytest.warns(UserWarning, match="pass one to both fits"):
        model.set_params(n_estimators=3).fit(X, X[:, 0], base_margin=margins[1])


def test_an_eval_set_with_a_margin_that_the_fit_lacks_warns():
    with pytest.warns(UserWarning, match="has a base_margin, but fit has none"):
        GBMRegressor(n_estimators=1).fit(
            X, X[:, 0], eval_set=[EvalSet(X, X[:, 0], base_margin=margin)]
        )
